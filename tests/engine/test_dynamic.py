"""The dynamic schedule: work stealing, and the same data at any worker count."""

import collections
import itertools
import os
import random
import sys
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support import (
    FORK,
    PATIENCE,
    Calls,
    assert_same,
    noisy,
    run_epochs,
    seed_all,
)
from torch.utils.data import DistributedSampler, TensorDataset, default_collate, random_split

import stoker
from stoker.fetch.interface import Samples
from stoker.fetch.map_style import MapPipeline
from stoker.plan import keys
from stoker.torch_internals import collate_registry

COUNTS = [0, 1, 2, 7, "auto"]


def dynamic(dataset, workers, batch_size=8, **options):
    if workers:
        options.setdefault("multiprocessing_context", "fork")
    return stoker.DataLoader(
        dataset, batch_size, num_workers=workers, schedule="dynamic", **options
    )


class Jitter:
    state = np.random.RandomState(0)

    def __init__(self):
        self.steps = [types.SimpleNamespace(rng=np.random.default_rng(0))]

    def __call__(self):
        rng = self.steps[0].rng
        return rng.random(), rng.spawn(1)[0].random(), self.state.randn()


class Augmented(Calls):
    def __init__(self, size=43):
        self.size, self.transform = size, Jitter()
        self.rng, self.torch_rng = random.Random(0), torch.Generator()

    def __getitem__(self, index):
        time.sleep(os.urandom(1)[0] * 1e-5)  # the timing differs from run to run
        draws = [random.random(), random.gauss(0, 1), np.random.rand(), np.random.randn()]
        draws += [torch.rand((), dtype=torch.float64).item(), self.rng.random(), *self.transform()]
        draws.append(torch.rand((), generator=self.torch_rng, dtype=torch.float64).item())
        image = torch.rand(120, 100, 3).permute(2, 0, 1)
        return index, torch.tensor(draws, dtype=torch.float64), image, image.sum()


def mixup(samples):
    return default_collate(samples), torch.randperm(len(samples))


def runs_at_every_count(build, epochs=2, stop_after=None, counts=COUNTS):
    runs = []
    for workers in counts:
        seed_all(3)
        runs.append(run_epochs(build(workers), epochs, stop_after))
    for run in runs[1:]:
        assert_same(run, runs[0])
    return runs[0]


@pytest.mark.parametrize(
    "options",
    [{"shuffle": True}, {"collate_fn": mixup, "batch_size": 20}, {"batch_size": None}],
)
def test_the_same_data_and_trainer_stream_at_every_count(options):
    runs_at_every_count(lambda workers: dynamic(Augmented(), workers, **options))


def test_the_same_data_from_persistent_and_spawned_workers():
    def build(options):
        return dynamic(Augmented(), 2 if options else 0, shuffle=True, **options)

    ways = [{}, {"persistent_workers": True}, {"multiprocessing_context": "spawn"}]
    runs_at_every_count(build, 3, stop_after=2, counts=ways)


class LazyShuffle:
    def __iter__(self):
        return (random.randrange(9) + int(torch.randint(9, ())) for _ in range(300))


@pytest.mark.parametrize("stop_after", [None, 70])
def test_a_sampler_that_draws_as_it_goes(stop_after):
    def build(workers):
        return dynamic(Calls(int), workers, None, sampler=LazyShuffle())

    runs_at_every_count(build, 2, stop_after)


def test_a_shuffle_gives_torchs_order():
    orders = []
    for loader in (
        dynamic(Calls(int, 500), 2, 2, shuffle=True),
        torch.utils.data.DataLoader(Calls(int, 500), 2, shuffle=True),
    ):
        seed_all(0)
        orders.append(torch.cat(list(loader)).tolist())
    assert orders[0] == orders[1]


def test_draws_differ_between_samples_generators_epochs_and_ranks():
    dataset, draws = Augmented(32), []
    for rank in range(2):
        seed_all(0)
        loader = dynamic(dataset, 0, sampler=DistributedSampler(dataset, 2, rank, shuffle=False))
        draws += [x for _ in range(2) for batch in loader for x in batch[1].flatten().tolist()]
    assert len(set(draws)) == len(draws) == 2 * 32 * 10


def test_the_cut_and_the_keys_never_change():
    assert [end for _, end in keys.cut(20)] == [2, 5, 7, 10, 12, 15, 17, 20]
    assert keys.cut(3) == [(0, 1), (1, 2), (2, 3)]
    assert [keys.piece_count(size) for size in (1, 3, 8, 64)] == [1, 3, 8, 8]
    name = keys.piece_name(2**62 + 5, 3, 1, np.int64(-7))
    assert keys.global_keys(name) == (17967024086122719039, 392124622, 158305115)
    assert keys.owned_key(name, b"dataset.rng") == 3867100535728370123
    assert keys.derived_seed(5, "epoch", 2) == 1618657046120151071
    loader = dynamic(Augmented(), 0, generator=torch.Generator().manual_seed(0), collate_fn=mixup)
    (_, draws, _, _), order = next(iter(loader))
    assert draws[5].tolist() == pytest.approx(
        [
            0.468551,
            0.581413,
            0.557474,
            1.056118,
            0.89797,
            0.797327,
            0.789706,
            0.633035,
            -0.849863,
            0.85416,
        ],
        abs=1e-6,
    )
    assert order.tolist() == [7, 2, 0, 1, 5, 3, 6, 4]


@pytest.fixture
def events_keep_no_state(monkeypatch):
    """The proof for sharing a batch knows nothing of the events that these tests wait on."""
    monkeypatch.setattr("stoker.pipeline.is_stateless", lambda _: True)


@pytest.mark.usefixtures("events_keep_no_state")
def test_several_workers_share_a_batch_and_one_collates_it():
    barrier = FORK.Barrier(4)

    def read(index):
        barrier.wait(PATIENCE)  # passes only with four samples of the one batch in hand at once
        return index, os.getpid()

    part, _ = random_split(Calls(read, 10), [8, 2])
    ((samples, collator),) = dynamic(part, 4, collate_fn=lambda rows: (rows, os.getpid()))
    indices, pids = zip(*samples, strict=True)
    assert list(indices) == part.indices
    assert len(set(pids)) == 4
    assert collator in pids


@pytest.mark.usefixtures("events_keep_no_state")
def test_idle_workers_take_pieces_of_a_batch_that_runs_long():
    taken = FORK.Event()

    def read(index):
        if index == 47:
            taken.set()
        return index if index != 40 or taken.wait(PATIENCE) else None

    assert torch.cat(list(dynamic(Calls(read, 80), 2))).tolist() == list(range(80))


def test_each_sample_is_read_once():
    reads = FORK.Array("i", 400)

    def read(index):
        time.sleep(0.002)
        reads[index] += 1

    assert sum(dynamic(Calls(read, 400), 7, 16, collate_fn=len, prefetch_factor=1)) == 400
    assert list(reads) == [1] * 400


@pytest.mark.parametrize("on_error", ["raise", "skip"])
def test_a_short_epoch_among_many_workers_is_that_of_one(on_error):
    def read(index):
        return noisy(index // (index not in (23, 46))), torch.rand(40_000)

    def epoch(workers):
        seed_all(1)
        batches, seen = iter(dynamic(Calls(read, 64), workers, 16, on_error=on_error)), []
        for _ in range(4):
            try:
                seen.append(next(batches))
            except ZeroDivisionError as error:
                seen.append(str(error).rpartition("It happened on")[2])
        return seen

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", stoker.StokerWarning)
        assert_same(epoch(14), epoch(1))


@pytest.mark.usefixtures("events_keep_no_state")
def test_samples_that_do_not_pickle_are_loaded_by_the_owner():
    dataset = Calls(lambda i: (i, threading.Lock()), 32)
    loader = dynamic(dataset, 4, collate_fn=lambda rows: [i for i, _ in rows])
    assert [i for batch in loader for i in batch] == list(range(32))


@pytest.mark.parametrize("workers", [0, 1, 4])
def test_the_first_failing_sample_is_the_one_reported(workers):
    batches = iter(dynamic(Calls(lambda i: 1 // (i not in (3, 6)), 16), workers))
    with pytest.raises(ZeroDivisionError) as caught:
        next(batches)
    assert "the sample at index 3" in str(caught.value) + "".join(
        getattr(caught.value, "__notes__", [])
    )
    assert len(list(batches)) == 1


def test_out_of_order_batches_come_as_they_are_ready():
    go = FORK.Event()
    dataset = Calls(lambda i: i if i or go.wait(PATIENCE) else None, 30)
    batches = iter(dynamic(dataset, 2, None, in_order=False))
    early = [next(batches) for _ in range(10)]
    go.set()
    assert 0 not in early
    assert sorted([*early, *batches]) == list(range(30))


def test_mixed_dtypes_always_promote():
    dataset = Calls(lambda i: torch.ones(9000, dtype=torch.float64 if i else torch.int8))
    run = runs_at_every_count(lambda workers: dynamic(dataset, workers), 1, counts=[0, 2])
    assert run[0][0].dtype == torch.float64


class Remembering(Calls):
    def __getitem__(self, index):
        self.recent.append(index)
        return index


@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_changing_state_warns_once_by_name(workers):
    dataset = Remembering(None, 200)
    dataset.recent = collections.deque(maxlen=5)
    loader = dynamic(dataset, workers)
    with pytest.warns(stoker.StokerWarning, match=r"changes dataset\.recent") as caught:
        list(loader), list(loader)
    assert [one.category for one in caught].count(stoker.StokerWarning) == 1


def reseed(worker):
    torch.utils.data.get_worker_info().dataset.rng.seed(worker)


class OwnGenerator(Calls):
    def __init__(self, used=True):
        self.size, self.rng, self.used = 8, random.Random(0), used

    def __getitem__(self, index):
        return self.rng.random() if self.used else 0


def test_a_copied_generator_warns_once_under_the_static_schedule():
    loader = stoker.DataLoader(OwnGenerator(), num_workers=2)
    with pytest.warns(stoker.StokerWarning, match=r"copy of dataset\.rng") as caught:
        list(loader), list(loader)
    assert len(caught) == 1
    assert list(stoker.DataLoader(OwnGenerator(), num_workers=2, worker_init_fn=reseed))
    assert list(stoker.DataLoader(OwnGenerator(), num_workers=1))
    assert list(stoker.DataLoader(OwnGenerator(used=False), num_workers=2))


@pytest.mark.parametrize("generator", [None, torch.Generator(), torch.default_generator])
def test_a_long_shuffled_epoch_draws_from_the_trainer_only_at_its_start(generator):
    loader = stoker.DataLoader(range(900), 2, True, schedule="dynamic", generator=generator)
    batches = iter(loader)
    before = torch.get_rng_state()
    assert sorted(torch.cat(list(batches)).tolist()) == list(range(900))
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("options", "allowed"),
    [
        ({"num_workers": "many"}, 'an integer of 0 or more, or "auto"'),
        ({"num_workers": 1.5}, "an integer"),
        ({"threads": 0}, "an integer of 1 or more"),
        ({"num_workers": "auto", "schedule": "static"}, 'schedule="dynamic" or None'),
        ({"schedule": "fast"}, '"static", "dynamic" or None'),
        ({"prefetch_bytes": "lots"}, '"512MB"'),
        ({"on_error": "ignore"}, '"raise" or "skip"'),
        ({"max_restarts": -1}, "0 or more"),
        ({"exclude": [1]}, "attribute names"),
        ({"track_changes": "no"}, "True or False"),
    ],
)
def test_a_bad_value_lists_what_is_allowed(options, allowed):
    with pytest.raises(ValueError, match=allowed):
        stoker.DataLoader(Calls(int), **options)


def test_generators_behind_closures_methods_and_long_concatenations():
    rng, bound = np.random.default_rng(0), random.Random(0).random
    parts = [Calls(lambda _: rng.random() + bound(), 2), *(OwnGenerator() for _ in range(70))]
    dataset = torch.utils.data.ConcatDataset(parts)
    runs_at_every_count(lambda workers: dynamic(dataset, workers, 64), counts=[0, 2])


HELPERS = """
import random, torch
import numpy as np
rng, other, words = np.random.default_rng(0), random.Random(1), torch.Generator()
def jitter(): return other.random()
class Noise:
    state = np.random.RandomState(2)
    @classmethod
    def draw(cls): return cls.state.rand()
"""
USER = """
import functools, random, time, torch
import numpy as np
import drawing_helpers
from drawing_helpers import Noise, jitter
own, for_collate, table = np.random.default_rng(3), random.Random(4), {"a": random.Random(5)}
def by_default(rng=random.Random(6), *, named=np.random.RandomState(7)):
    return rng.random() + named.rand()
class Data:
    def __init__(self): self.many = [random.Random(8 + i) for i in range(65)]
    def __len__(self): return 24
    @property
    def noise(self): return [table[key].random() for key in "a"][0]
    def __getitem__(self, i):
        from drawing_helpers import words
        time.sleep(0.001)
        draws = own.random(), drawing_helpers.rng.random(), jitter(), Noise.draw(), by_default()
        return *draws, self.noise, torch.rand((), generator=words).item(), self.many[64].random()
def collate(rows): return rows, for_collate.random()
"""


def test_generators_in_globals_give_the_same_data_and_stay_unchanged(monkeypatch):
    for name, text in ("drawing_helpers", HELPERS), ("drawing_user", USER):
        monkeypatch.setitem(sys.modules, name, user := types.ModuleType(name))
        exec(text, vars(user))
    before = user.own.bit_generator.state, user.for_collate.getstate()
    run = runs_at_every_count(
        lambda workers: dynamic(user.Data(), workers, 4, collate_fn=user.collate),
        counts=[0, 3, "auto"],
    )
    batches = [step[0] for step in run if len(step) == 2]
    draws = [x for rows, last in batches for x in (last, *itertools.chain(*rows))]
    assert len(set(draws)) == len(draws) == 2 * (24 * 8 + 6)
    assert (user.own.bit_generator.state, user.for_collate.getstate()) == before


@pytest.mark.parametrize("sentinel", [object(), {"label": -1}, torch.zeros(2)])
def test_a_sentinel_keeps_its_identity_for_the_collate(sentinel):
    options = {"collate_fn": lambda rows: sum(row is sentinel for row in rows)}
    assert list(dynamic(Calls(lambda _: time.sleep(0.002) or sentinel, 16), 4, **options)) == [8, 8]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_samplers_views_and_its_error_come_as_they_were_drawn(workers):
    def batches():
        order = np.arange(4)
        for _ in range(6):
            order += 1
            yield order[:2]
        raise OSError("the sampler's")

    seen = []
    with pytest.raises(OSError, match="the sampler's"):
        seen.extend(x.tolist() for x in dynamic(Calls(int), workers, 1, batch_sampler=batches()))
    assert seen == [[i, i + 1] for i in range(1, 7)]


def test_a_worker_that_disagrees_on_gathering_gives_whole_batches():
    def register(_worker):
        collate_registry[torch.Tensor] = lambda batch, *, collate_fn_map=None: torch.stack(batch)

    for workers in 2, "auto":
        loader = dynamic(TensorDataset(torch.arange(256)), workers, 64, worker_init_fn=register)
        assert [rows.tolist() for (rows,) in loader] == torch.arange(256).view(4, 64).tolist()


def test_a_batch_that_lacks_samples_raises(monkeypatch):
    read = MapPipeline._read_all
    monkeypatch.setattr(MapPipeline, "_read_all", lambda *x: Samples(read(*x).values[1:], []))
    with pytest.raises(RuntimeError, match="has 8 indices, but 7 samples"):
        list(stoker.DataLoader(Calls(lambda i: (i, str(i))), 8, collate_fn=list, compile=False))


class Named(Calls):
    def __getitem__(self, index):
        time.sleep(0.005)
        image = torch.zeros(3)
        image.path = f"{index}.jpg"
        return image


def test_the_collate_sees_the_attributes_of_every_tensor():
    loader = dynamic(Named(None, 32), 4, 32, collate_fn=lambda rows: [x.path for x in rows])
    assert list(loader) == [[f"{index}.jpg" for index in range(32)]]


class Multiscale(Calls):
    side = 0

    def __getitem__(self, index):
        if index % 16 == 0:
            self.side = 1 + index // 16
        time.sleep(0.002)
        return self.side


@pytest.mark.filterwarnings("ignore:Loading samples changes")
@pytest.mark.parametrize("workers", [4, "auto"])
def test_state_that_passes_between_samples_gets_whole_batches(workers):
    batches = [batch.tolist() for batch in dynamic(Multiscale(None, 96), workers, 16)]
    assert batches == [[side] * 16 for side in range(1, 7)]


class Steered:
    hardest = 0

    def __iter__(self):
        return ([self.hardest] * 2 for _ in range(200))


@pytest.mark.parametrize("at", [0, 37, 150])
def test_a_steered_sampler_is_reported(at):
    sampler = Steered()
    with pytest.warns(stoker.StokerWarning, match=r"changed sampler\.hardest in mid-epoch"):
        for number, _ in enumerate(dynamic(range(8), 2, 1, batch_sampler=sampler)):
            if number == at:
                sampler.hardest = 7


class SteeredByWeights:
    def __init__(self):
        self.weights = [1] * 200_000

    def __iter__(self):
        return ([self.weights[0]] * 2 for _ in range(400))


def test_a_sampler_with_large_inputs_is_still_watched_at_intervals():
    sampler = SteeredByWeights()
    with pytest.warns(stoker.StokerWarning, match=r"changed sampler\.weights"):
        for number, _ in enumerate(dynamic(range(8), 0, 1, batch_sampler=sampler)):
            if number == 140:
                sampler.weights[0] = 2


def test_loading_on_another_thread_never_touches_the_global_generators(monkeypatch):
    monkeypatch.setattr("multiprocessing.get_start_method", lambda **_: "fork")  # for the events
    reading, drawn = FORK.Event(), FORK.Event()

    def read(index):
        reading.set()
        return drawn.wait(PATIENCE) and index

    seed_all(0)
    batches = iter(dynamic(Calls(read), 0))
    before = torch.get_rng_state()
    with ThreadPoolExecutor(1) as thread:
        loaded = thread.submit(list, batches)
        assert reading.wait(PATIENCE)
        draws = [torch.rand(())]
        drawn.set()
        assert loaded.result()[0].tolist() == list(range(8))
    draws.append(torch.rand(()))
    torch.set_rng_state(before)
    assert draws == [torch.rand(()), torch.rand(())]


MAKERS = [random.Random, np.random.RandomState, np.random.default_rng]
MAKERS.append(lambda seed: torch.Generator().manual_seed(seed))


class Pair(Calls):
    def __init__(self, first, second):
        self.size, self.generators = 24, (first, second)

    def __getitem__(self, index):
        return [
            torch.rand((), generator=x).item() if type(x) is torch.Generator else x.random()
            for x in self.generators
        ]


@pytest.mark.parametrize("make", MAKERS)
def test_owned_generators_keep_their_relations(make):
    def draws(first, second, workers="auto"):
        seed_all(0)
        batches = list(dynamic(Pair(make(first), make(second)), workers))
        return [torch.cat(column).tolist() for column in zip(*batches, strict=True)]

    equal, differing = draws(5, 5), draws(5, 6)
    assert equal[0] == equal[1] == differing[0] != differing[1]
    assert draws(7, 7)[0] != equal[0]
    assert draws(5, 6, workers=0) == differing


@pytest.mark.parametrize("make", MAKERS[:3])
def test_unseeded_generators_follow_the_trainers_seed(make):
    run = runs_at_every_count(lambda n: dynamic(Pair(make(), make()), n), 1, counts=[0, "auto"])
    assert not torch.equal(*run[0][0])
