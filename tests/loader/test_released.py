"""What users of the release rely on: its seeds, its stored states and pickles, and its names.

Commit cdf2ff4 wrote fixtures/released.json and fixtures/released.json.xz, by running released.py.
Commit e4b2cf8 wrote fixtures/released-e4b2cf8.json.xz, by running released_e4b2cf8.py.
A failure here is a broken promise, so fix the source and leave the fixtures alone.
"""

import json
import lzma
import pkgutil

import pytest
import released
import released_e4b2cf8 as e4b2cf8

import stoker

PINNED = json.loads((released.FIXTURES / "released.json").read_text())
STORED = json.loads(lzma.decompress((released.FIXTURES / "released.json.xz").read_bytes()))
E4B2CF8 = json.loads(lzma.decompress(e4b2cf8.FIXTURE.read_bytes()))

# Some programs earn a warning by design. A state that was not taken up shows in the batches.
pytestmark = pytest.mark.filterwarnings("ignore::stoker.StokerWarning")


@pytest.mark.parametrize("run", PINNED["digests"])
def test_a_seeded_run_repeats(run):
    assert released.digests(run) == PINNED["digests"][run]


@pytest.mark.parametrize("case", STORED["states"])
def test_a_stored_state_goes_on_with_the_same_batches(case):
    stored = STORED["states"][case]
    assert released.resumed(case, stored["state"]) == stored["epochs"]


def assert_keeps(new, old, where="state"):
    """Keys may be added, and a value that was absent may be given."""
    if isinstance(old, dict):
        assert isinstance(new, dict), where
        for key, part in old.items():
            assert key in new, f"{where} has lost {key!r}"
            assert_keeps(new[key], part, f"{where}[{key!r}]")
    elif isinstance(old, list):
        assert isinstance(new, list) and len(new) >= len(old), where
        for place, part in enumerate(old):
            assert_keeps(new[place], part, f"{where}[{place}]")
    elif old != "NoneType":
        assert new == old, where


@pytest.mark.parametrize(
    "case",
    [
        "static-persistent/end",
        "owned-generators/middle",
        "stateful-sampler/middle",
        "chunk-sampler/middle",
        "stateful-stream/middle",
        "replayed-stream-persistent/middle",
        "skip/middle",
    ],
)
def test_a_new_state_has_the_stored_keys_at_every_level(case):
    state, stored = released.state_of(case), STORED["states"][case]
    assert state["stoker_format"] == 1
    assert_keeps(released.layout(state), released.layout(stored["state"]))
    state.pop("seeds", None)  # with it, later epochs are the unbroken run's, whatever the seed here
    assert released.resumed(case, json.loads(json.dumps(state))) == stored["epochs"]


def test_the_state_from_before_the_first_epoch():
    loader = stoker.DataLoader(range(4), 4)
    assert loader.state_dict() == PINNED["unstarted"]
    loader.load_state_dict(PINNED["unstarted"])
    assert released.plain(list(loader)) == [[0, 1, 2, 3]]


def test_a_chunk_samplers_state():
    pinned, sampler = PINNED["chunk_sampler"], released.chunk_sampler()
    assert released.chunk_state() == pinned
    sampler.load_state_dict(pinned["state"])
    assert list(sampler) == pinned["rest"]


@pytest.mark.parametrize("name", STORED["pickles"])
def test_a_pickled_loader_gives_its_batches_with_its_options(name):
    stored = STORED["pickles"][name]
    got = released.unpickled(stored["pickle"])
    assert got["epochs"] == stored["gives"]["epochs"]
    assert got["options"].items() >= stored["gives"]["options"].items()


def test_every_import_path_leads_somewhere():
    def is_lost(path):
        try:
            pkgutil.resolve_name(path)
        except (ImportError, AttributeError):
            return True
        return False

    assert list(filter(is_lost, PINNED["paths"])) == []
    exported = {x.removeprefix("stoker:") for x in PINNED["paths"] if x.startswith("stoker:")}
    assert {name for name in exported if "." not in name} <= set(stoker.__all__)


def test_every_call_still_fits_its_signature():
    for path, old in PINNED["signatures"].items():
        new = released.parameters(pkgutil.resolve_name(path))
        positional = [x for x in old if "POSITIONAL" in x[1]]
        assert new[: len(positional)] == positional, path
        assert [x for x in old if x not in new] == [], path
        required = [x for x in new if x[2] is None and not x[1].startswith("VAR")]
        assert [x for x in required if x not in old] == [], path


def test_results_keep_their_attributes():
    for name, result in released.results().items():
        assert [x for x in PINNED["attributes"][name] if not hasattr(result, x)] == [], name


@pytest.mark.parametrize("name", E4B2CF8["runs"])
def test_a_seeded_loop_over_epochs_repeats(name):
    assert e4b2cf8.whole_run(name) == E4B2CF8["runs"][name]


@pytest.mark.parametrize("case", E4B2CF8["states"])
def test_a_state_of_e4b2cf8_opens_whole_and_gives_the_rest_of_its_run(case):
    name, stored = case.split("/")[0], E4B2CF8["states"][case]
    loader = e4b2cf8.RESUMABLE[name]()
    loader.load_state_dict(stored["state"])
    assert loader.state_dict() == stored["state"]
    assert e4b2cf8.whole_run(name, stored["state"]) == stored["epochs"]


@pytest.mark.parametrize("name", E4B2CF8["loaders"])
def test_a_loader_pickled_by_e4b2cf8_gives_its_batches_with_its_options(name):
    stored = E4B2CF8["loaders"][name]
    got = e4b2cf8.loader_contents(stored["pickle"])
    assert got["epochs"] == stored["gives"]["epochs"]
    assert got["options"].items() >= stored["gives"]["options"].items()


@pytest.mark.parametrize("name", E4B2CF8["objects"])
def test_an_object_pickled_by_e4b2cf8_keeps_its_contents(name):
    stored = E4B2CF8["objects"][name]
    got, expected = e4b2cf8.object_contents(name, stored["pickle"]), stored["gives"]
    assert got.items() >= expected.items() if isinstance(expected, dict) else got == expected
