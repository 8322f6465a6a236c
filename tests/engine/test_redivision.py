"""An epoch that is resumed on another number of ranks, and the positions of resumed batches."""

import functools
import itertools
import json
import random
import warnings
from collections import Counter

import pytest
import torch
from launching import ON_LOOPBACK
from support import Calls, Counting, Shards, noisy, run_script
from torch.utils.data import BatchSampler, DistributedSampler, Subset

import stoker
from stoker import ranks

pytestmark = pytest.mark.filterwarnings("ignore:.* samples do not divide among")


def distributed(dataset, remainder="pad", **options):
    return DistributedSampler(
        dataset, *ranks.rank_and_world()[::-1], drop_last=remainder == "drop", **options
    )


def chunks(dataset, remainder="pad", **options):
    return stoker.ChunkSampler(dataset, 5, 2, remainder=remainder, **options)


def loader_of(sampler=distributed, size=60, batch_size=4, **options):
    dataset = Calls(int, size)
    return stoker.DataLoader(dataset, batch_size, sampler=sampler(dataset), **options)


@pytest.fixture
def job(monkeypatch):
    """Return a function that runs each rank in turn, for some steps or to the epoch's end."""

    def run(world, build, states=None, steps=None):
        batches, saved = [], []
        monkeypatch.setenv("WORLD_SIZE", str(world))
        for rank in range(world):
            monkeypatch.setenv("RANK", str(rank))
            with build() as loader:
                if states:
                    loader.load_state_dict(states[rank % len(states)])
                else:
                    getattr(loader.sampler, "set_epoch", int)(3)
                numbered = list(itertools.islice(loader.enumerate(), steps))
                saved.append(json.loads(json.dumps(loader.state_dict())))
                if steps is None and numbered:
                    positions = [position for position, _ in numbered]
                    assert positions[0] >= 0
                    assert positions == list(range(positions[0], positions[-1] + 1))
                    assert positions[-1] + 1 == len(loader)
            batches.append([torch.as_tensor(x).reshape(-1).tolist() for _, x in numbered])
        return batches, saved

    return run


def samples(batches):
    return [x for rank in batches for batch in rank for x in batch]


@pytest.mark.parametrize("seed", range(4))
def test_no_sample_is_lost_or_repeated_over_several_changes(job, seed):
    rng = random.Random(seed)
    for _ in range(8):
        kind, size, drop_last = rng.choice([distributed, chunks]), rng.randint(9, 90), seed == 3
        remainder = rng.choice(["pad", "drop", *["keep", None] * (kind is chunks)])
        sampler = functools.partial(kind, remainder=remainder)
        seen, states, before, last = [], None, None, rng.randint(1, 3)
        for stage in range(last + 1):
            world, batch_size = rng.randint(1, 4), rng.randint(1, 5)
            build = functools.partial(loader_of, sampler, size, batch_size, drop_last=drop_last)
            rest, _ = job(world, build, states)
            shortest, left = min(map(len, rest)), {*range(size)} - {*seen}
            if (world, batch_size) != before and seen:
                counts = Counter(samples(rest))
                dropped = (world - 1) * (remainder == "drop") + drop_last * (world * batch_size - 1)
                assert counts.keys() <= left and len(left - counts.keys()) <= dropped
                may_pad = remainder == "pad" or (remainder is None and batch_size == 1)
                assert counts.total() - len(counts) < (world if may_pad or len(left) < world else 1)
                assert remainder == "keep" or shortest == max(map(len, rest))
            if shortest < 2 or len({*map(len, rest)}) > 1:
                break
            steps = rng.randint(1, shortest - 1)
            head, states = job(world, build, states, steps)
            assert head == [batches[:steps] for batches in rest]
            states, before = states[: rng.choice([1, world])], (world, batch_size)
            assert job(world, build, states)[0] == [batches[steps:] for batches in rest]
            seen += samples(head)
            if stage == last or size - len({*seen}) < 20:
                break


@pytest.mark.parametrize("sampler", [distributed, chunks])
@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 2, "persistent_workers": True},
        {"num_workers": "auto"},
        {"batch_size": None},
    ],
    ids=["workers", "auto", "unbatched"],
)
def test_every_kind_of_loader_divides_the_rest(job, sampler, options):
    build = functools.partial(loader_of, sampler, **options)
    head, states = job(2, build, steps=3)
    rest, _ = job(3, build, states[:1])
    assert sorted(samples(head + rest)) == list(range(60))


@pytest.mark.parametrize("sampler", [distributed, chunks])
@pytest.mark.parametrize("workers", [0, "auto"])
def test_later_epochs_are_those_of_the_new_ranks(job, sampler, workers):
    def in_epoch_four():
        (loader := loader_of(sampler, num_workers=workers)).sampler.set_epoch(4)
        return loader

    build = functools.partial(loader_of, sampler, num_workers=workers)
    _, middle = job(2, build, steps=3)
    for ended in job(2, build)[1], job(3, build, middle)[1]:
        got, _ = job(3, in_epoch_four, ended[:1])
        assert got[2] == [x.tolist() for x in in_epoch_four()]
    (loader := build()).load_state_dict(middle[0])
    epochs = {epoch: [x.tolist() for x in loader] for epoch in loader.epochs(5)}
    assert len(epochs[3]) == 3 and epochs[4] == got[2]


def test_ranks_that_share_a_state_draw_apart(job):
    def build():
        dataset = Calls(lambda index: noisy(index)[1], 24)
        return stoker.DataLoader(dataset, 4, sampler=distributed(dataset), num_workers=1)

    head, states = job(1, build, steps=2)
    assert len({*samples(head + job(2, build, states)[0])}) == 24


def test_a_subset_a_batch_sampler_and_another_remainder(job):
    def build(remainder):
        dataset = Subset(range(200), range(182, 0, -3))
        batches = BatchSampler(chunks(dataset, remainder), 4, drop_last=False)
        return stoker.DataLoader(dataset, batch_sampler=batches)

    head, states = job(4, functools.partial(build, "drop"), steps=2)
    rest, _ = job(3, functools.partial(build, "keep"), states[:1])
    assert sorted(samples(head + rest)) == list(range(2, 183, 3))


@pytest.mark.parametrize("sampler", [distributed, chunks])
def test_a_state_from_before_divisions_were_recorded(job, sampler):
    build = functools.partial(loader_of, sampler)
    head, states = job(2, build, steps=3)
    del states[1]["progress"]
    assert sorted(samples(head + job(3, build, states[1:])[0])) == list(range(60))


class Reversed(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


@pytest.mark.parametrize(
    ("saved", "present", "cause"),
    [
        ({}, {"sampler": functools.partial(distributed, seed=1)}, "another order"),
        ({}, {"sampler": chunks}, "another order"),
        ({}, {"size": 72}, "dataset length"),
        ({"in_order": False}, {}, "in_order=False"),
        ({"sampler": lambda x: Reversed(x, *ranks.rank_and_world()[::-1])},) * 2 + ("world size",),
    ],
)
def test_every_rank_starts_afresh_if_the_rest_is_not_known(job, saved, present, cause):
    _, states = job(2, functools.partial(loader_of, **saved), steps=3)
    with pytest.warns(stoker.StokerWarning, match=cause) as seen:
        rest, _ = job(3, functools.partial(loader_of, **present), states[:1])
    assert len(seen) == 3 and sorted(samples(rest)) == list(range(present.get("size", 60)))


def test_killed_on_two_ranks_and_resumed_on_three(tmp_path):
    source = """
        import multiprocessing, os, signal, torch, stoker
        from pathlib import Path
        dist = torch.distributed

        def train(rank, world, last_step):
            meeting = Path(f"meeting-{world}").absolute().as_uri()
            dist.init_process_group("gloo", meeting, rank=rank, world_size=world)
            sampler = torch.utils.data.DistributedSampler(range(60))
            loader = stoker.DataLoader(range(60), 6 // world, sampler=sampler, num_workers="auto")
            if os.path.exists("state.pt"):
                loader.load_state_dict(torch.load("state.pt", weights_only=True))
            for epoch in loader.epochs(3):
                for step, batch in loader.enumerate():
                    everyones = [torch.empty_like(batch) for _ in range(world)]
                    dist.all_gather(everyones, batch)
                    if rank == 0:
                        print([epoch, step, sorted(torch.cat(everyones).tolist())], flush=True)
                        torch.save(loader.state_dict(), "state.pt")
                    dist.barrier()
                    if (epoch, step) == last_step:
                        os.kill(os.getpid(), signal.SIGKILL)

        start = multiprocessing.get_context("fork").Process
        for world, last_step in (2, (1, 3)), (3, None):
            processes = [start(target=train, args=(x, world, last_step)) for x in range(world)]
            [one.start() for one in processes], [one.join() for one in processes]
            assert any(one.exitcode for one in processes) == (world == 2)
    """
    steps = [json.loads(x) for x in run_script(tmp_path, source, **ON_LOOPBACK).splitlines()]
    assert [step[:2] for step in steps] == [[x, y] for x in range(3) for y in range(10)]
    for epoch in range(3):
        order = DistributedSampler(range(60), 1, 0)
        order.set_epoch(epoch)
        expected = [sorted(batch) for batch in BatchSampler(order, 6, drop_last=False)]
        assert [batch for number, _, batch in steps if number == epoch] == expected


class Wrapping(stoker.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@pytest.mark.parametrize(
    "build",
    [
        lambda: stoker.DataLoader(range(12), 2, shuffle=True),
        lambda: stoker.DataLoader(range(12), 2, num_workers=2, persistent_workers=True),
        lambda: stoker.DataLoader(Counting(12), 2),
        lambda: stoker.DataLoader(Shards([2, 10], int), 2, num_workers=2),
        lambda: Wrapping(range(12), 2),
    ],
    ids=["shuffled", "persistent", "stream with a state", "replayed streams", "subclass"],
)
def test_positions_go_on_after_each_resume(build):
    state, positions = build().state_dict(), []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "To resume")
        for steps in 3, 1, None:
            with build() as loader:
                loader.load_state_dict(state)
                positions += [at for at, _ in itertools.islice(loader.enumerate(), steps)]
                state = loader.state_dict()
                assert [at for at, _ in loader.enumerate()] == list(range(6))
    assert positions == list(range(6))


def test_positions_begin_at_zero_when_the_epoch_starts_afresh():
    saver, loader = (stoker.DataLoader(Shards([8], x), 2) for x in (int, float))
    next(iter(saver))
    loader.load_state_dict(saver.state_dict())
    with pytest.warns(stoker.StokerWarning) as seen:
        assert [at for at, _ in loader.enumerate()] == [0, 1, 2, 3]
    assert "afresh" in str(seen[-1].message)
