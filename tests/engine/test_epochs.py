"""`loader.epochs`, and a whole run that is killed and resumed."""

import json
from pathlib import Path

import pytest
import torch
from launching import ON_LOOPBACK
from support import Calls, Counting, assert_same, run_script
from torch.utils.data import BatchSampler, DistributedSampler

import stoker


class Unsized:
    """A batch sampler whose end is not known until it has come."""

    def __iter__(self):
        return iter([[0, 1], [2, 3], [4, 5]])


def distributed():
    return DistributedSampler(range(6), 1, 0)


LOADERS = {
    "plain": lambda: stoker.DataLoader(Calls(int, 6), 2),
    "sampler": lambda: stoker.DataLoader(Calls(int, 6), 2, sampler=distributed(), num_workers=1),
    "batches": lambda: stoker.DataLoader(
        Calls(int, 6), batch_sampler=BatchSampler(distributed(), 2, False), num_workers="auto"
    ),
    "unsized": lambda: stoker.DataLoader(Calls(int, 6), batch_sampler=Unsized()),
    "stream": lambda: stoker.DataLoader(Counting(6), 2),
}


def run(loader, most=None):
    """The steps, and each state with the number of steps before it."""
    steps, states = [], []

    def save():
        states.append((len(steps), json.loads(json.dumps(loader.state_dict()))))

    for epoch in loader.epochs(3):
        save()
        for count, batch in enumerate(loader, 1):
            steps.append((epoch, batch.tolist()))
            if count == most:
                break
            save()
        if most is None:
            save()
    save()
    return steps, states


@pytest.mark.parametrize("name", LOADERS)
def test_a_state_from_any_place_in_the_loop_gives_the_rest_of_the_run(name):
    steps, states = run(LOADERS[name]())
    assert [epoch for epoch, _ in steps] == [0] * 3 + [1] * 3 + [2] * 3
    for done, state in states:
        (loader := LOADERS[name]()).load_state_dict(state)
        assert loader.state_dict() == state
        assert run(loader)[0] == steps[done:]


def test_it_sets_the_samplers_epoch():
    sampler, expected = distributed(), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        expected += sampler
    assert [x for _, batch in run(LOADERS["batches"]())[0] for x in batch] == expected


def test_an_epoch_that_the_loop_has_left_is_over():
    steps, states = run(LOADERS["sampler"](), most=1)
    for done, state in states:
        (loader := LOADERS["sampler"]()).load_state_dict(state)
        assert run(loader, most=1)[0] == steps[done:]


def test_every_loop_begins_at_0_as_range_does():
    loader = LOADERS["sampler"]()
    list(loader)
    first, second = run(loader), run(loader)
    assert first[0] == second[0] == run(LOADERS["sampler"]())[0]
    assert (list(loader.epochs(2)), list(loader.epochs(3))) == ([0, 1], [0, 1, 2])
    for done, state in second[1][::5]:
        (resumed := LOADERS["sampler"]()).load_state_dict(state)
        assert run(resumed)[0] == second[0][done:]


def test_a_loaded_state_serves_one_loop():
    steps, states = run(LOADERS["plain"]())
    for done, state in states:
        (loader := LOADERS["plain"]()).load_state_dict(state)
        assert (run(loader)[0], run(loader)[0]) == (steps[done:], steps)


def test_a_loaded_state_waits_for_a_loop_that_reaches_its_epoch():
    steps, states = run(LOADERS["plain"]())
    done, state = next(x for x in states if x[0] == 7)
    (loader := LOADERS["plain"]()).load_state_dict(state)
    assert list(loader.epochs(1)) == list(loader.epochs(2)) == []
    assert run(loader)[0] == steps[done:]


def test_a_state_from_a_plain_loop_has_a_number_only_through_its_sampler():
    for name in "plain", "sampler":
        loader, resumed = LOADERS[name](), LOADERS[name]()
        getattr(loader.sampler, "set_epoch", int)(1)
        list(loader)
        resumed.load_state_dict(loader.state_dict())
        if name == "sampler":
            assert list(resumed.epochs(4)) == [2, 3]
            continue
        with pytest.raises(ValueError, match=r"no epoch number.*range"):
            resumed.epochs(4)


def test_a_damaged_number_or_a_wrong_count_is_refused():
    loader = LOADERS["plain"]()
    state = run(LOADERS["plain"]())[1][4][1]
    state["loop"]["epoch"] += 1
    with pytest.raises(ValueError, match="damaged"):
        loader.load_state_dict(state)
    with pytest.raises(TypeError, match="number of epochs"):
        loader.epochs(2.5)
    assert list(loader.epochs(1)) == [0]


@pytest.mark.parametrize("world", [1, 2])
def test_a_kill_at_every_step_ends_in_the_same_weights(tmp_path, world):
    source = """
        import multiprocessing, os, signal, sys, uuid, torch, torch._dynamo
        from pathlib import Path
        sys.path.insert(0, sys.argv[1])
        import resumable
        world, dist = int(sys.argv[2]), torch.distributed

        def die():
            if world > 1:
                dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

        def rank(number, meeting, name, after_step):
            torch.set_num_threads(1)
            if world > 1:
                dist.init_process_group("gloo", meeting, rank=number, world_size=world)
            resumable.train(Path(name), after_step)

        def run(*how):
            meeting = (Path.cwd() / uuid.uuid4().hex).as_uri()
            start = multiprocessing.get_context("fork").Process
            ranks = [start(target=rank, args=(at, meeting, *how)) for at in range(world)]
            [one.start() for one in ranks], [one.join() for one in ranks]
            return any(one.exitcode for one in ranks)

        assert not run("whole.pt", int)
        kills = 0
        while kills < 20 and run("killed.pt", die):
            kills += 1
        whole, killed = (torch.load(x, weights_only=False) for x in ("whole.pt", "killed.pt"))
        print(kills, all(torch.equal(x, killed["model"][k]) for k, x in whole["model"].items()))
    """
    examples = str(Path(__file__).parents[2] / "examples")
    assert run_script(tmp_path, source, examples, str(world), **ON_LOOPBACK) == "12 True\n"


def test_a_state_that_is_loaded_inside_the_loop_rolls_back():
    steps, states = run(LOADERS["sampler"]())
    loader, seen, state = LOADERS["sampler"](), [], states[1][1]
    for epoch in loader.epochs(3):
        for batch in loader:
            if epoch == 2 and state:
                state = loader.load_state_dict(state)
                seen = steps[:1]
                break
            seen.append((epoch, batch.tolist()))
    assert seen == steps


def test_a_whole_epoch_counts_though_the_loop_is_left_and_a_stream_hears_its_number():
    loader, heard = LOADERS["stream"](), []
    loader.dataset.set_epoch = heard.append
    for _ in loader.epochs(3):
        list(loader)
        break
    (resumed := LOADERS["stream"]()).load_state_dict(loader.state_dict())
    resumed.dataset.set_epoch = heard.append
    assert list(resumed.epochs(3)) == heard[1:] == [1, 2]


def test_a_list_of_the_numbers_is_warned_of_and_its_states_have_none():
    loader, resumed = stoker.DataLoader(range(8), 2), stoker.DataLoader(range(8), 2)
    assert list(loader.epochs(3)) == [0, 1, 2]
    with pytest.warns(stoker.StokerWarning, match="Loop over it directly"):
        next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.raises(ValueError, match="no epoch number"):
        resumed.epochs(3)


def test_a_look_at_a_batch_that_uses_up_the_state_is_warned_of():
    _, states = run(LOADERS["sampler"]())
    loader = LOADERS["sampler"]()
    loader.load_state_dict(states[0][1])
    next(iter(loader))
    with pytest.warns(stoker.StokerWarning, match="used up by an iter"):
        loader.epochs(3)


@pytest.mark.parametrize("stop", [2, 3], ids=["in an epoch", "between epochs"])
@pytest.mark.parametrize("is_zipped", [False, True])
def test_two_loaders_resume_with_the_unbroken_runs_seeds(is_zipped, stop):
    def run(states=(), stop=None):
        torch.manual_seed(0)
        dataset = Calls(lambda index: (index, torch.rand(())), 12)
        both = [stoker.DataLoader(dataset, 4, True, schedule="dynamic") for _ in range(2)]
        for loader, state in zip(both, states, strict=False):
            loader.load_state_dict(state)
        seen = []
        for _ in both[0].epochs(3):
            torch.rand(3)
            for batch in zip(*both, strict=False) if is_zipped else both[0]:
                seen.append(batch)
                if len(seen) == stop == 2:
                    return seen, [loader.state_dict() for loader in both]
            seen += [] if is_zipped else list(both[1])
            if stop:
                return seen, [loader.state_dict() for loader in both]
        return seen, None

    head, states = run(stop=stop)
    assert_same(head + run(states)[0], run()[0])
