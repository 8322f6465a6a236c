"""Keys that are derived from a node's fields, and entries that are nodes with no lowering."""

import dataclasses
import gzip
import types
import warnings

import numpy as np
import pytest
from deferring import compare, outcomes, reading, write_photos
from PIL import Image

import stoker
from stoker.compiler import registry
from stoker.compiler.graph import sources
from stoker.compiler.graph.nodes import Primitive, ValueSpec, leaf
from stoker.compiler.lazy import files
from stoker.compiler.memo import arguments

pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.usefixtures("keeps_all"),
]


def test_a_key_has_every_field_and_every_input():
    @dataclasses.dataclass(frozen=True)
    class Blur(Primitive):
        radius: float = 1
        table: bytes = b""
        note: str = dataclasses.field(default="", compare=False)

    def key(primitive, data=b"a", shape=(2, 2), other=None):
        first, second = (leaf(Primitive(), None, sources.Source(x)) for x in (data, other))
        node = first.then(primitive, ValueSpec(np.ndarray, "u1", shape))
        return (node._replace(inputs=(first, second)) if other else node).key()

    keys = [key(x) for x in (Blur(), Blur(1.0), Blur(2), Blur(table=b"1"))]
    keys += [key(Blur(), b"b"), key(Blur(), shape=(1, 4))]
    keys += [key(Blur(), other=x) for x in (b"a", b"b")]
    assert len({*keys}) == len(keys)
    assert key(Blur(note="ignored")) == keys[0]


def test_constants_are_keyed_with_their_types():
    values = [1, 1.0, True, "1", b"1", [1], (1,), {1: 1}, np.int32(1), np.uint32(1), 0.0, -0.0]
    values += [float, np.float64, np.dtype("<f8"), np.dtype(">f8"), Image.Resampling.LANCZOS]
    values += [np.ones(1), np.ones(1, "f4"), np.ones((1, 1)), np.nan, -np.nan, [1.0], slice(1)]

    def text_of(value):
        return arguments.Inputs(takes_images=False).freeze_all([value], {})[0]

    assert len({*map(text_of, values)}) == len(values)
    for value in print, object(), np.ones(1, object), [np.random.default_rng()]:
        with pytest.raises(arguments.Unkeyable):
            text_of(value)


@pytest.fixture
def define(monkeypatch):
    """Add entries for one test."""

    def add(owner, name, *effect, **details):
        registry.load()
        monkeypatch.setitem(registry.OPS, id(getattr(owner, name)), None)
        registry.define(owner, name, *effect, **details)

    return add


@pytest.fixture(params=["settled", "new"])
def tables(request, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "SETTLED_NS", 1 if request.param == "settled" else 10**12)
    for at in range(3):
        (tmp_path / f"{at}.txt").write_text(f"{at} 2\n3 4.5\n")
    return sorted(map(str, tmp_path.iterdir()))


def cached_and_eager(dataset, epochs=3, between=lambda epoch: None):
    """Assert that a cached loader and an eager one agree. Return the first one's hits."""
    cached = stoker.DataLoader(dataset, collate_fn=list, cache_bytes="1MB")
    eager = stoker.DataLoader(dataset, collate_fn=list, compile=False)
    for epoch in range(epochs):
        between(epoch)
        assert outcomes(cached) == outcomes(eager)
    return cached.stats().cache_hits


@pytest.mark.parametrize(
    ("call", "hits"),
    [
        ("np.loadtxt(path)", 6),
        ("np.loadtxt(fname=path, dtype=np.float32, usecols=(1,))", 6),
        ("np.loadtxt(path, unpack=True)", 6),
        ("np.loadtxt(path, converters=lambda text: random.random())", 0),
        ("np.loadtxt(path, dtype=str)", 6),
        ("np.loadtxt(path, dtype=int)", 0),
        ("np.loadtxt(path + '.missing')", 0),
        ("np.loadtxt(['1 2', path[-5] + ' 4'])", 0),
    ],
)
def test_one_entry_reads_a_file_through_the_cache(tables, call, hits):
    body = f"x = {call}\nx += x\nreturn x, x.flags.owndata"
    assert cached_and_eager(reading(tables, body)) == hits


def test_a_readers_record_is_never_stale(tables, monkeypatch):
    dataset = reading(tables, "np.loadtxt(path, skiprows=self.skip)", skip=0)

    def change(epoch):
        if epoch == 1:
            with open(tables[0], "a") as file:
                file.write("7 8\n")
        elif epoch == 2:
            monkeypatch.setattr(np, "__version__", "0")
        elif epoch == 3:
            dataset.skip = 1

    assert cached_and_eager(dataset, 4, change) == 2


def test_equal_contents_under_another_ending_are_read_anew(tables, tmp_path):
    for name in "a.gz", "a.txt":
        (tmp_path / name).write_bytes(gzip.compress(b"1 2", mtime=0))
    paths = [str(tmp_path / name) for name in ("a.gz", "a.txt")]
    assert cached_and_eager(reading(paths, "np.loadtxt(path)")) == 2


def test_a_readers_warning_names_the_datasets_line_in_every_epoch(tables):
    open(tables[2], "w").close()
    dataset, filters = reading(tables, "np.loadtxt(path)"), [*warnings.filters]
    loader, seen = stoker.DataLoader(dataset, collate_fn=list, cache_bytes="1MB"), []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        list(loader)
    for run in lambda: list(loader), lambda: dataset[2]:
        with pytest.warns(UserWarning, match="no data") as caught:
            run()
        seen.append([(x.filename, x.lineno) for x in caught])
    assert seen[0] == seen[1]
    assert (loader.stats().cache_hits, warnings.filters) == (2, filters)


@pytest.fixture
def library(monkeypatch, define):
    """A pure function of a package that the compiler does not follow, and its calls."""
    made, module = [], types.ModuleType("numpy.extras")
    source = "def halved(x, by):\n    made.append(by)\n    return np.asarray(x)[::2] / by"
    exec(source, vars(module))
    vars(module).update(np=np, made=made)
    define(module, "halved", is_fresh=True)
    return module


@pytest.mark.parametrize("value", ["image", "np.array(image)"])
@pytest.mark.parametrize(
    ("by", "is_deferred"), [("2", True), ("0", False), ("'a'", False), ("random.random()", False)]
)
def test_a_pure_call_is_deferred_once_it_has_succeeded(tmp_path, library, value, by, is_deferred):
    body = "image = Image.open(path).convert('RGB').resize((8, 8))\n"
    body += f"x = self.halved({value}, {by})\nreturn x if i else (x.shape, str(x.dtype))"
    dataset = reading(write_photos(tmp_path, 2), body, halved=library.halved)
    cached_and_eager(dataset, 2)
    assert len(library.made) == 8 - is_deferred  # only the first sample never needs the values


def test_a_pure_step_on_an_image_is_a_node(tmp_path):
    body = "image = Image.open(path).convert('RGB').rotate(self.angle, expand=True)\n"
    body += "return image.crop((2, 2, 20, 20)), image.size, image"
    dataset = reading(write_photos(tmp_path), body, angle=30)
    assert cached_and_eager(dataset, 4, lambda x: setattr(dataset, "angle", 30 + x // 2)) >= 16
    assert compare(dataset, collate_fn=list)


@pytest.mark.parametrize(("switches", "is_slow"), [((0, 1), False), ((1, 0), True), ((1, 1), True)])
def test_waiting_for_a_core_is_not_slow_storage(monkeypatch, switches, is_slow):
    now = types.SimpleNamespace(seconds=0.0, switches=np.zeros(2))
    monkeypatch.setattr(files, "clock", lambda: now.seconds)
    monkeypatch.setattr(files, "context_switches", lambda: (*now.switches,))

    def read():
        now.seconds += 1000
        now.switches += switches

    access, task = files.Files([], None, None), types.SimpleNamespace(number=0)
    for position in range(5):
        access.begin_sample(task, position, position)
        access.timed(read)
    assert access.is_slow == is_slow
