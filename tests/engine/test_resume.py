"""state_dict() and load_state_dict()."""

import copy
import io
import itertools
import json
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from support import FORK, Calls, Counting, Shards, assert_same, noisy, run_script, seed_all
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler

import stoker
from stoker.plan import plain

FIXTURES = Path(__file__).parents[1] / "fixtures"


def stored(loader):
    file = io.BytesIO()
    torch.save(loader.state_dict(), file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def indices(batches):
    return [batch[0].tolist() for batch in batches]


def interrupted(build, stops, epochs=3):
    """The batches of a run that is saved after each count in `stops`, and goes on elsewhere."""
    seed_all(0)
    loader, seen, total = build(), [], None
    while total is None or len(seen) < total:
        for batch in loader:
            seen.append(batch)
            if len(seen) in stops:
                state, loader = stored(loader), build()
                seed_all(len(seen))
                loader.load_state_dict(state)
                break
        total = epochs * BATCHES
    return seen


BATCHES = 6


class OwnSeed:
    def __init__(self, size):
        self.size, self.rng = size, np.random.default_rng(5)

    def __iter__(self):
        return iter(self.rng.permutation(self.size).tolist())


class Stateful:
    """torchdata's convention. Its order cannot be replayed, as each object starts differently."""

    def __init__(self, size):
        self.size, self.epoch_number, self.place = size, 0, 0

    def __len__(self):
        return self.size

    def __iter__(self):
        order = random.Random(self.epoch_number).sample(range(self.size), self.size)
        while self.place < self.size:
            self.place += 1
            yield order[self.place - 1]
        self.epoch_number, self.place = self.epoch_number + 1, 0

    def state_dict(self):
        return {"at": (self.epoch_number, np.int64(self.place))}

    def load_state_dict(self, state):
        self.epoch_number, self.place = state["at"]


ORDERS = {
    "generator": lambda data: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "sampler's generator": lambda data: {
        "sampler": RandomSampler(data, True, generator=torch.Generator().manual_seed(1))
    },
    "own seed": lambda data: {"sampler": OwnSeed(len(data))},
    "stateful": lambda data: {"sampler": Stateful(len(data))},
}
WAYS = {
    "inline": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "dynamic": {"num_workers": 2, "schedule": "dynamic"},
}


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("size", [24, 22])
def test_the_order_is_exact_however_often_it_is_resumed(order, way, size):
    def build():
        dataset = Calls(noisy, size)
        return stoker.DataLoader(dataset, 4, **ORDERS[order](dataset), **WAYS[way])

    stops = {1, 2, 5, 6, 9, 12}
    assert indices(interrupted(build, stops)) == indices(interrupted(build, ()))


def test_dynamic_augmentations_are_exact_at_any_count():
    counts = itertools.cycle([2, 0, "auto", 3, 1])

    def build():
        dataset, options = Calls(noisy, 24), {"schedule": "dynamic", "num_workers": next(counts)}
        return stoker.DataLoader(dataset, 4, **ORDERS["generator"](dataset), **options)

    assert_same(interrupted(build, {1, 4, 6, 7, 11}), interrupted(build, ()))


class Lazy:
    def __iter__(self):
        return (random.randrange(1000) for _ in range(400))


@pytest.mark.parametrize("way", ["inline", "workers", "dynamic"])
@pytest.mark.parametrize("options", [{"shuffle": True}, {"sampler": Lazy()}])
@pytest.mark.parametrize("stop", [0, 3, 250])
def test_global_shuffles_resume_without_loading_or_touching_the_trainers_stream(way, options, stop):
    reads = FORK.Value("i")

    def read(index):
        with reads.get_lock():
            reads.value += 1
        return index

    def build():
        context = {"multiprocessing_context": "fork"} if WAYS[way] else {}
        return stoker.DataLoader(Calls(read, 400), None, **options, **WAYS[way], **context)

    loader = build()
    batches = iter(loader)
    list(itertools.islice(batches, stop))
    state, rest = stored(loader), list(batches)
    loader, reads.value = build(), 0
    loader.load_state_dict(state)
    assert loader.state_dict() == state
    seed_all(99)
    assert list(loader) == rest
    assert reads.value == 400 - stop
    assert (random.random(), torch.rand(1)) == (seed_all(99) or random.random(), torch.rand(1))


@pytest.mark.parametrize("stop", [3, 6])
def test_later_epochs_match_when_the_user_restores_torchs_generator(stop):
    def build():
        return stoker.DataLoader(Calls(noisy, 24), 4, True, num_workers=2)

    loader = build()
    batches = iter(loader)
    list(itertools.islice(batches, stop))
    state, generator = stored(loader), torch.get_rng_state()
    expected = [*indices(batches), *indices(loader)]
    loader = build()
    loader.load_state_dict(state)
    torch.set_rng_state(generator)
    assert [*indices(loader), *(indices(loader) if stop < 6 else [])] == expected


def test_static_workers_do_not_repeat_their_first_draws():
    loader = stoker.DataLoader(Calls(noisy), 2, num_workers=1)
    before = next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert not torch.equal(next(iter(loader))[1], before[1])


def test_batches_delivered_out_of_order_are_not_repeated():
    go = FORK.Event()
    dataset = Calls(lambda i: i if i != 1 or go.wait() else None, 20)
    options = {"num_workers": 2, "in_order": False, "multiprocessing_context": "fork"}
    loader = stoker.DataLoader(dataset, None, **options)
    seen = list(itertools.islice(loader, 6))
    go.set()
    for count in (1, None):
        loader.load_state_dict(stored(loader))
        seen += itertools.islice(loader, count)
    assert sorted(seen) == list(range(20))


def sharded(rank, **options):
    dataset = Calls(int, 24)
    return stoker.DataLoader(dataset, 3, sampler=DistributedSampler(dataset, 2, rank), **options)


def test_one_ranks_state_serves_another_and_restores_the_samplers_epoch(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    saver, shuffled = sharded(0, num_workers=1), stoker.DataLoader(Calls(int), shuffle=True)
    saver.sampler.set_epoch(4)
    next(iter(saver)), next(iter(shuffled))
    states = stored(saver), stored(shuffled)
    monkeypatch.setenv("RANK", "1")
    other, expected = sharded(1, num_workers=1), sharded(1)
    expected.sampler.set_epoch(4)
    other.load_state_dict(states[0])
    assert_same(list(other), list(expected)[1:])
    shuffled.load_state_dict(states[1])
    with pytest.warns(stoker.StokerWarning, match="that rank's generators"):
        assert len(list(shuffled)) == 8


@pytest.mark.parametrize("set_first", [False, True])
def test_a_finished_state_leaves_set_epoch_to_the_user(set_first):
    saver, loader, expected = sharded(0), sharded(0), sharded(0)
    list(itertools.islice(saver, 4))
    steps = [lambda: loader.load_state_dict(stored(saver)), lambda: loader.sampler.set_epoch(1)]
    for step in reversed(steps) if set_first else steps:
        step()
    expected.sampler.set_epoch(1)
    assert_same(list(loader), list(expected))


def test_a_finished_state_starts_the_next_epoch_in_any_loader():
    saver, other = stoker.DataLoader(Calls(int), 4), stoker.DataLoader(Calls(int, 5), None)
    for state in (stored(saver), (list(itertools.islice(saver, 2)), stored(saver))[1]):
        other.load_state_dict(state)
        assert list(other) == list(range(5))


@pytest.mark.parametrize("way", ["inline", "workers", "persistent"])
@pytest.mark.parametrize("length", [12, 10])
@pytest.mark.parametrize("kind", ["stateful", "replayed"])
@pytest.mark.filterwarnings("ignore:To resume")
def test_a_stream_goes_on_after_every_batch(way, length, kind):
    def build():
        stream = Counting(length) if kind == "stateful" else Shards([length, 5], noisy)
        return stoker.DataLoader(stream, 4, **WAYS[way])

    whole = list(build())
    take = (lambda batches: [x.tolist() for x in batches]) if kind == "stateful" else indices
    for stop in range(len(whole) + 1):
        loader = build()
        batches = iter(loader)
        list(itertools.islice(batches, stop))
        state, loader = stored(loader), build()
        loader.load_state_dict(state)
        assert take(loader) == take(whole[stop:] or whole)


def test_a_stateful_stream_is_not_read_again_and_another_warns():
    reads = []
    loader = stoker.DataLoader(Counting(12, lambda i: reads.append(i) or i), 4)
    next(iter(loader))
    loader.load_state_dict(stored(loader))
    list(loader)
    assert reads == list(range(12))
    loader = stoker.DataLoader(Shards([12]), 4)
    next(iter(loader))
    loader.load_state_dict(stored(loader))
    with pytest.warns(
        stoker.StokerWarning, match="1 batches of the IterableDataset are read again"
    ):
        assert len(list(loader)) == 2


@pytest.mark.filterwarnings("ignore:To resume")
@pytest.mark.parametrize("state_dict", [lambda self: 1 / 0, lambda self: {"x": object()}])
def test_a_state_that_cannot_be_taken_falls_back_to_a_replay(state_dict):
    kind = type("Awkward", (Counting,), {"state_dict": state_dict})
    saver, loader = stoker.DataLoader(kind(6), 2), stoker.DataLoader(kind(6), 2)
    next(iter(saver))
    loader.load_state_dict(stored(saver))
    assert torch.cat(list(loader)).tolist() == [2, 3, 4, 5]


class Unrepeatable:
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(1000), 12))


@pytest.mark.parametrize(
    ("saved", "present", "environment", "cause"),
    [
        ((Calls(int, 16), 4), (Calls(int, 12), 4), {}, "dataset length is 16"),
        ((Calls(int, 12), 2), (Calls(int, 12), 4), {}, "batch size is 2"),
        ((Calls(int, 12), 4), (Calls(int, 12), 4), {"WORLD_SIZE": "4"}, "world size is 2"),
        ((Counting(12), 4), (Counting(12), 4), {"RANK": "1"}, "rank is 0"),
        ((Counting(12), 4), (Calls(int, 12), 4), {}, "kind is iterable"),
        ((Calls(int), 4, None, Unrepeatable()),) * 2 + ({}, "another order"),
    ],
)
def test_a_state_that_does_not_fit_warns_and_starts_afresh(
    monkeypatch, saved, present, environment, cause
):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    saver, loader = stoker.DataLoader(*copy.deepcopy(saved)), stoker.DataLoader(*present)
    next(iter(saver))
    state = stored(saver)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    loader.load_state_dict(state)
    with pytest.warns(stoker.StokerWarning, match=cause):
        assert len(list(loader)) == 3


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (lambda state: state["epoch"].update(delivered=2), "damaged"),
        (lambda state: state["epoch"].pop("opening"), "damaged"),
        (lambda state: state.pop("digest"), "damaged"),
        (lambda state: state.update(stoker_format=99), "Upgrade stoker"),
        (lambda state: state.clear(), "not a state"),
    ],
)
def test_a_damaged_state_is_refused_and_changes_nothing(damage, text):
    loader = stoker.DataLoader(Calls(int), None)
    next(iter(loader))
    loader.load_state_dict(state := stored(loader))
    damage(state)
    with pytest.raises(ValueError, match=text):
        loader.load_state_dict(state)
    assert list(loader) == list(range(1, 8))


def test_the_state_is_small_whatever_the_dataset():
    loader = stoker.DataLoader(Calls(int, 1_000_000), 1000, shuffle=True)
    next(iter(loader))
    assert len(json.dumps(loader.state_dict())) < 20_000


def test_plain_data_survives_whole():
    value = {1: (None, 2.5, b"\0"), "a": [{3}, np.arange(3.0), np.int8(4), torch.ones(2, 1)]}
    assert_same(plain.loads(plain.dumps(value)), value)


def fixture_loaders():
    options = {"generator": torch.Generator().manual_seed(0), "schedule": "dynamic"}
    return {
        "map": stoker.DataLoader(Calls(noisy, 12), 4, shuffle=True, **options),
        "stream": stoker.DataLoader(Counting(6), 2, num_workers=2),
    }


def test_states_of_format_1_open_in_a_new_process(tmp_path):
    source = f"""
        import json, sys
        sys.path.append({str(Path(__file__).parent)!r})
        import test_resume
        saved = json.load(open({str(FIXTURES / "state-format-1.json")!r}))
        for name, loader in test_resume.fixture_loaders().items():
            loader.load_state_dict(saved[name]["state"])
            print(test_resume.as_lists(list(loader)) == saved[name]["rest"])
    """
    assert run_script(tmp_path, source) == "True\nTrue\n"


def as_lists(value):
    return value.tolist() if torch.is_tensor(value) else [as_lists(item) for item in value]


class Shuffling(torch.utils.data.IterableDataset):
    def __init__(self):
        self.rng = random.Random(0)

    def __iter__(self):
        info = torch.utils.data.get_worker_info()
        items = list(range(20))[info.id :: info.num_workers] if info else list(range(20))
        random.shuffle(items)
        self.rng.shuffle(items)
        return iter(items)


@pytest.mark.filterwarnings("ignore:To resume")
@pytest.mark.parametrize("way", ["inline", "workers", "persistent"])
def test_a_stream_that_shuffles_is_replayed_in_its_old_order(way):
    loader = stoker.DataLoader(Shuffling(), None, **WAYS[way])
    list(loader)
    seen = []
    for count in (5, 4, None):
        seen += itertools.islice(loader, count)
        state, loader = stored(loader), stoker.DataLoader(Shuffling(), None, **WAYS[way])
        loader.load_state_dict(state)
    assert sorted(seen) == list(range(20))


class UnrepeatableIterator:
    def __init__(self):
        self.left = random.SystemRandom().sample(range(20), 20)

    def __iter__(self):
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


class Underestimate(list):
    def __len__(self):
        return 2


@pytest.mark.parametrize(
    "options",
    [
        {
            "batch_size": 2,
            "sampler": type("S", (), {"__iter__": lambda _: UnrepeatableIterator()})(),
        },
        {"batch_sampler": Underestimate([i, i + 1] for i in range(0, 20, 2))},
    ],
)
def test_a_samplers_stateful_iterator_and_a_length_that_is_too_small(options):
    loader = stoker.DataLoader(Calls(int), **options)
    seen = list(itertools.islice(loader, 2))
    loader.load_state_dict(stored(loader))
    assert sorted(torch.cat([*seen, *loader]).tolist()) == list(range(20))


class Wrapper:
    """It has no `epoch` and no `set_epoch`, and keeps its sampler in a container."""

    def __init__(self, sampler):
        self.parts = {"only": [sampler]}

    def __len__(self):
        return len(self.parts["only"][0])

    def __iter__(self):
        yield from self.parts["only"][0]


NESTINGS = {
    "sampler": lambda inner: {"batch_size": 4, "sampler": Wrapper(inner)},
    "batches": lambda inner: {"batch_sampler": Wrapper(BatchSampler(Wrapper(inner), 4, False))},
}
INNER = {
    "distributed": lambda rank=0, ranks=1: DistributedSampler(range(24), ranks, rank),
    "chunks": lambda rank=0, ranks=1: stoker.ChunkSampler(
        range(24), 3, num_replicas=ranks, rank=rank
    ),
}


def listed(batches):
    return [batch.tolist() for batch in batches]


@pytest.mark.parametrize("nesting", NESTINGS)
@pytest.mark.parametrize("kind", INNER)
@pytest.mark.parametrize("stop", [0, 2, 6])
def test_a_nested_samplers_epoch_comes_back_without_set_epoch(nesting, kind, stop):
    inner = INNER[kind]()
    saver, loader = (
        stoker.DataLoader(range(24), **NESTINGS[nesting](x)) for x in (inner, INNER[kind]())
    )
    inner.set_epoch(3)
    batches = iter(saver)
    list(itertools.islice(batches, stop))
    if stop == 6:
        assert not list(batches)
        inner.set_epoch(4)
    loader.load_state_dict(stored(saver))
    assert listed(loader) == listed(saver if stop == 6 else batches)


@pytest.mark.parametrize("kind", INNER)
def test_another_ranks_state_reaches_a_nested_sampler(monkeypatch, kind):
    def build(rank, epoch):
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", str(rank))
        (inner := INNER[kind](rank, 2)).set_epoch(epoch)
        return stoker.DataLoader(range(24), **NESTINGS["batches"](inner))

    next(iter(saver := build(0, 5)))
    state, loader = stored(saver), build(1, 0)
    loader.load_state_dict(state)
    assert listed(loader) == listed(build(1, 5))[1:]


class CountsFirst:
    def __init__(self):
        self.passes = 0

    def __len__(self):
        return 24

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(range(24), 24))


class CountsLast(CountsFirst):
    """It also has a cursor, and a list that every pass makes anew."""

    def __iter__(self):
        self.order, self.place = random.Random(self.passes).sample(range(24), 24), 0
        for self.place, index in enumerate(self.order, 1):  # noqa: B020
            yield index
        self.passes, self.place = self.passes + 1, 0


class DatesItself(DistributedSampler):
    def __init__(self):
        super().__init__(range(24), 1, 0)

    def __iter__(self):
        yield from super().__iter__()
        self.set_epoch(self.epoch + 1)


@pytest.mark.parametrize("kind", [CountsFirst, CountsLast, DatesItself, lambda: Stateful(24)])
@pytest.mark.parametrize(("way", "stop"), [("inline", 1), ("inline", 6), ("workers", 4)])
@pytest.mark.parametrize("rolls_back", [False, True])
def test_a_sampler_that_counts_its_own_epochs_goes_on_counting(kind, way, stop, rolls_back):
    def build():
        return stoker.DataLoader(range(24), 4, sampler=Wrapper(kind()), **WAYS[way])

    saver = build()
    list(saver)
    batches = iter(saver)
    list(itertools.islice(batches, stop))
    state, expected = stored(saver), [x for x in (listed(batches), listed(saver)) if x]
    loader = saver if rolls_back else build()
    loader.load_state_dict(state)
    assert [listed(loader) for _ in expected] == expected


class ShufflesInPlace:
    def __init__(self, rng):
        self.order, self.rng = list(range(3)), rng

    def __len__(self):
        return 3

    def __iter__(self):
        (self.rng or random).shuffle(self.order)
        yield from self.order


@pytest.mark.parametrize("stop", [0, 1, 3])
@pytest.mark.parametrize("seeded", [False, True])
def test_a_list_shuffled_in_place_gives_the_right_order_or_a_warning(stop, seeded):
    """With three indices, the last delivered one often agrees by chance."""
    for seed in range(20):
        random.seed(seed)
        samplers = [ShufflesInPlace(random.Random(seed) if seeded else None) for _ in range(2)]
        saver, loader = (stoker.DataLoader(range(3), sampler=x) for x in samplers)
        list(saver), list(saver)
        batches = iter(saver)
        list(itertools.islice(batches, stop))
        state, trainers = stored(saver), random.getstate()
        expected = listed(batches) or listed(saver)
        with warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            loader.load_state_dict(state)
            random.setstate(trainers)
            got = listed(loader)
        assert got == expected or any("state_dict" in str(one.message) for one in seen)


def test_a_finished_state_warns_if_its_generator_cannot_be_restored():
    saver, loader = (stoker.DataLoader(range(8), n, **ORDERS["generator"](None)) for n in (2, 4))
    list(saver)
    loader.load_state_dict(stored(saver))
    with pytest.warns(stoker.StokerWarning, match="batch size is 2.*Later epochs"):
        assert len(list(loader)) == 2


def test_a_number_that_the_loop_steers_by_and_has_restored_stays():
    class Steered:
        def __init__(self, offset):
            self.offset = offset

        def __iter__(self):
            return (self.offset + index for index in range(4))

    saver, loader = (stoker.DataLoader(range(20), None, sampler=Steered(x)) for x in (0, 10))
    batches = iter(saver)
    saver.sampler.offset = 10
    next(batches)
    loader.load_state_dict(stored(saver))
    assert list(loader) == list(batches) == [11, 12, 13]


def test_the_samplers_history_is_optional_and_checked():
    saver, loader = (stoker.DataLoader(range(24), 4, sampler=CountsFirst()) for _ in range(2))
    list(saver), list(saver)
    state = stored(saver)
    state["sampler_history"]["attributes"]["sampler.sampler.passes"][1] = 7
    with pytest.raises(ValueError, match="damaged"):
        loader.load_state_dict(state)
    state["sampler_history"]["version"] = 2
    loader.load_state_dict(state)
    with pytest.warns(stoker.StokerWarning, match="another order"):
        list(loader)


def test_a_stream_that_starts_every_pass_from_a_loaded_state_warns():
    class Sticks(Counting):
        def __iter__(self):
            start = self.start
            yield from super().__iter__()
            self.start = start

    saver, loader = stoker.DataLoader(Sticks(8), 2), stoker.DataLoader(Sticks(8), 2)
    next(iter(saver))
    loader.load_state_dict(stored(saver))
    assert len(list(loader)) == 3
    with pytest.warns(stoker.StokerWarning, match="loaded state only once"):
        list(loader)
