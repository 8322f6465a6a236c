"""The seeds of the epochs after a resumed one, on the rank that saved and on the others."""

import json

import pytest
import torch
from support import Calls, noisy, seed_all
from torch.utils.data import DistributedSampler

import stoker
from stoker import ranks
from stoker.engine.sampling import seed_source

EPOCHS, BATCHES = 3, 3


def build(generator=None, *, shuffle=False, workers=0, **options):
    rank, world = ranks.rank_and_world()
    dataset = Calls(noisy, 2 * BATCHES * world)
    sampler = None if shuffle else DistributedSampler(dataset, world, rank)
    options |= {"num_workers": workers, "schedule": "dynamic", "generator": generator}
    return stoker.DataLoader(dataset, 2, shuffle, sampler, **options)


def run(loader, state=None, *, step=int, before_epoch=int, after_epoch=int):
    """Return the batches, and the state after each. An epoch's last follows its closing work."""
    batches, states = [], []
    if state is not None:
        loader.load_state_dict(json.loads(json.dumps(state)))
    for epoch in loader.epochs(EPOCHS):
        before_epoch(epoch)
        for batch in loader:
            step()
            batches.append([part.tolist() for part in batch])
            states.append(loader.state_dict())
        after_epoch()
        states[-1] = loader.state_dict()
    return batches, states


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("seed", [0, 7])
@pytest.mark.parametrize(
    "loop",
    [
        pytest.param({}, id="no draws"),
        pytest.param({"step": lambda: torch.randn(333)}, id="dropout"),
        pytest.param({"after_epoch": lambda: list(build())}, id="validation"),
    ],
)
def test_later_epochs_are_exact_though_the_global_generator_is_not_restored(shuffle, seed, loop):
    seed_all(0)
    whole, states = run(build(shuffle=shuffle), **loop)
    for done in 1, 3, 5:
        seed_all(seed)
        rest, later = run(build(shuffle=shuffle), states[done - 1], **loop)
        assert rest == whole[done:]
        seed_all(seed)
        assert run(build(shuffle=shuffle), later[0], **loop)[0] == whole[done + 1 :]


@pytest.mark.parametrize("options", [{"workers": "auto"}, {"workers": 2, "persistent_workers": 1}])
def test_a_plain_loop_with_workers_is_exact(options):
    def epochs(loader, first):
        for epoch in range(first, EPOCHS):
            loader.sampler.set_epoch(epoch)
            yield from (batch[1].tolist() for batch in loader)

    with build(**options) as saver, build(**options) as loader:
        batches = epochs(saver, 0)
        next(batches)
        state, rest = saver.state_dict(), list(batches)
        loader.load_state_dict(state)
        assert list(epochs(loader, 0)) == rest


def test_the_trainer_draws_what_it_would_after_a_state_without_seeds():
    def draws(state):
        seen = []
        seed_all(7)
        run(build(shuffle=True), state, step=lambda: seen.append(torch.rand(()).item()))
        return seen

    seed_all(0)
    state = run(build(shuffle=True))[1][1]
    assert draws(state) == draws({key: x for key, x in state.items() if key != "seeds"})


@pytest.mark.parametrize("done", [4, 6])
@pytest.mark.parametrize("seed_of", [lambda epoch: 5 + epoch, lambda epoch: 5])
def test_a_program_that_seeds_every_epoch_keeps_its_seeds(done, seed_of):
    loop = {"before_epoch": lambda epoch: torch.manual_seed(seed_of(epoch))}
    whole, states = run(build(), **loop)
    seed_all(0)
    assert run(build(), states[done - 1], **loop)[0] == whole[done:]


def test_a_generator_that_is_restored_after_iter_is_not_advanced_twice():
    seed_all(0)
    saver = build()
    batches = iter(saver)
    next(batches)
    state, generator = saver.state_dict(), torch.get_rng_state()
    expected = [batch[1].tolist() for batch in [*batches, *saver]]
    seed_all(0)
    (loader := build()).load_state_dict(state)
    batches = iter(loader)
    torch.set_rng_state(generator)
    assert [batch[1].tolist() for batch in [*batches, *loader]] == expected


@pytest.mark.parametrize("words", [0, 1, 63, 64, 65, 68, 192, 5000])
def test_advancing_follows_any_number_of_draws(words):
    leader, follower = (torch.Generator().manual_seed(seed) for seed in (1, 2))
    states = follower.get_state(), leader.get_state()
    for generator in leader, follower:
        torch.rand(words, generator=generator)
    assert torch.equal(seed_source.advance_like(*states, leader.get_state()), follower.get_state())


def test_advancing_gives_up_on_a_generator_that_was_rewound(monkeypatch):
    monkeypatch.setattr(seed_source, "_MAX_WORDS", 1000)
    generator = torch.Generator().manual_seed(1)
    earlier, _ = generator.get_state(), torch.rand(9, generator=generator)
    assert seed_source.advance_like(earlier, generator.get_state(), earlier) is None


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_generator_that_a_validation_loader_shares_goes_on(shuffle):
    def train(state):
        generator = torch.Generator().manual_seed(0)
        validation = build(generator)
        return run(build(generator, shuffle=shuffle), state, after_epoch=lambda: list(validation))

    whole, states = train(None)
    for done in 2, 3, 6:
        assert train(states[done - 1])[0] == whole[done:]


@pytest.fixture
def on_rank(monkeypatch):
    """Return a function that runs the loop as one of two ranks."""

    def train(rank, seed, has_generator, state=None):
        monkeypatch.setenv("WORLD_SIZE", "2")
        monkeypatch.setenv("RANK", str(rank))
        seed_all(seed)
        return run(build(torch.Generator().manual_seed(seed) if has_generator else None), state)

    return train


@pytest.mark.parametrize("has_generator", [False, True])
@pytest.mark.parametrize("done", [1, 3, 5])
def test_another_ranks_state_gives_this_ranks_augmentations(on_rank, has_generator, done):
    state, whole = on_rank(0, 0, has_generator)[1][done - 1], on_rank(1, 0, has_generator)[0]
    assert on_rank(1, 0, has_generator, state)[0] == whole[done:]


@pytest.mark.parametrize("has_generator", [False, True])
def test_the_state_of_a_rank_with_another_seed_warns_and_keeps_the_order(on_rank, has_generator):
    state, whole = on_rank(0, 0, has_generator)[1][0], on_rank(1, 1, has_generator)[0]
    with pytest.warns(stoker.StokerWarning, match="another seed"):
        rest = on_rank(1, 1, has_generator, state)[0]
    assert [batch[0] for batch in rest] == [batch[0] for batch in whole[1:]]


def test_a_sampler_that_draws_on_the_gpu_is_replayed_under_the_saved_state(monkeypatch):
    """A CPU generator stands in for CUDA's, which has the same methods."""
    cuda = torch.Generator().manual_seed(0)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", int)
    monkeypatch.setattr(torch.cuda, "default_generators", (cuda,))

    class OnDevice:
        def __iter__(self):
            return iter(torch.randperm(20, generator=torch.cuda.default_generators[0]).tolist())

    saver, loader = (stoker.DataLoader(range(20), None, sampler=OnDevice()) for _ in range(2))
    next(batches := iter(saver))
    loader.load_state_dict(saver.state_dict())
    trainers = cuda.manual_seed(1).get_state()
    assert list(loader) == list(batches)
    assert torch.equal(cuda.get_state(), trainers)


@pytest.mark.parametrize("schedule", ["static", "dynamic"])
def test_the_state_of_a_generator_on_another_device_does_not_fit(schedule):
    class OnGpu(torch.Generator):
        def get_state(self):
            return torch.zeros(16, dtype=torch.uint8)  # CUDA's is a seed and an offset

    saver, loader = (
        stoker.DataLoader(range(8), 2, generator=kind(), schedule=schedule)
        for kind in (OnGpu, torch.Generator)
    )
    next(iter(saver))
    loader.load_state_dict(saver.state_dict())
    with pytest.warns(stoker.StokerWarning, match="on another device"):
        assert len(list(loader)) == 4


def test_a_state_holds_no_tensor_and_loads_under_a_default_device():
    seed_all(0)
    whole, states = run(build())
    loader = build()
    with torch.device("meta"):
        loader.load_state_dict(states[1])
        assert loader.state_dict() == json.loads(json.dumps(states[1]))
    assert run(loader)[0] == whole[2:]
