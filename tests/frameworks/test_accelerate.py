"""Accelerate: `prepare`, `skip_first_batches` and `save_state`."""

import itertools

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from launching import torchrun
from support import Calls, Shards, assert_same, run_script, seed_all
from training import Counter, Stock, assert_loader_is_drop_in, sample, script_settings

import stoker


def accelerator(**configuration):
    return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**configuration))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("configuration", [{}, {"use_seedable_sampler": True}])
def test_prepare_keeps_the_engine(workers, configuration):
    def build(kind):
        loader = kind(Calls(sample, 22), 4, shuffle=True, num_workers=workers)
        return accelerator(**configuration).prepare(loader)

    assert_loader_is_drop_in(build, lambda batch: batch[1])


def test_prepare_keeps_the_engine_for_a_stream():
    assert_loader_is_drop_in(
        lambda kind: accelerator().prepare(kind(Shards([5, 8]), 2, num_workers=2)),
        lambda batch: batch[3],
    )


@pytest.mark.parametrize("dispatch", [False, True])
def test_options_survive_prepare_and_skipping(dispatch):
    def build(**options):
        seed_all(0)
        return stoker.DataLoader(Calls(sample, 24), 4, num_workers="auto", **options)

    expected, counter = list(build()), Counter()
    prepared = accelerator(dispatch_batches=dispatch).prepare(build(device_transform=counter))
    assert_same(list(prepared), expected)
    rest = skip_first_batches(prepared, 4)
    assert [batch[0].tolist() for batch in rest] == [[16, 17, 18, 19], [20, 21, 22, 23]]
    assert rest._options().auto and type(rest.num_workers) is int
    assert counter.batches == 6 + rest.stats().batches > 6


@pytest.mark.parametrize("first", ["stoker", "accelerate"])
def test_either_may_be_imported_first(tmp_path, first):
    source = f"""
        import {first}
        from accelerate.data_loader import prepare_data_loader, skip_first_batches
        import inspect, pickle, stoker

        loader = stoker.DataLoader(range(6), 2, num_workers="auto", device_transform=sum)
        rest = skip_first_batches(prepare_data_loader(dataloader=loader), num_batches=1)
        for one in rest, pickle.loads(pickle.dumps(rest.base_dataloader)):
            assert list(one) == [5, 9] and one._options().auto
        assert "num_batches" in inspect.signature(skip_first_batches).parameters
    """
    run_script(tmp_path, source)


def test_a_stock_loader_stays_stock():
    accelerator().prepare(stoker.DataLoader(Calls(sample)))
    assert type(accelerator().prepare(Stock(Calls(sample))).base_dataloader) is Stock


def test_save_state_and_resume(tmp_path):
    def start(kind):
        seed_all(0)
        runner, model = accelerator(use_seedable_sampler=True), torch.nn.Linear(3, 1)
        loader = kind(Calls(sample, 24), 4, shuffle=True, num_workers=2)
        return runner, *runner.prepare(model, torch.optim.SGD(model.parameters(), 0.1), loader)

    def steps(runner, model, optimizer, loader):
        for batch in loader:
            optimizer.zero_grad()
            runner.backward(model(batch[1]).square().mean())
            optimizer.step()
            yield batch

    def interrupted(kind, folder):
        parts, whole = start(kind), []
        for batch in steps(*parts):
            whole.append(batch[0])
            if len(whole) == 2:
                parts[0].save_state(folder)
        runner, model, optimizer, loader = start(kind)
        runner.load_state(folder)
        loader = runner.skip_first_batches(loader, 2)
        rest = list(steps(runner, model, optimizer, loader))
        assert_same([batch[0] for batch in rest], whole[2:])
        return loader, (rest, model.weight.detach())

    loader, ours = interrupted(stoker.DataLoader, tmp_path / "ours")
    assert loader.stats().batches == 4
    assert_same(ours, interrupted(Stock, tmp_path / "stock")[1])


def test_losing_the_engine_to_torchdata_warns():
    with pytest.warns(stoker.StokerWarning, match="use_stateful_dataloader.*skip_first_batches"):
        accelerator(use_stateful_dataloader=True).prepare(stoker.DataLoader(Calls(sample)))


def test_skipping_an_unprepared_loader_warns():
    with pytest.warns(stoker.StokerWarning, match="unprepared.*prepare"):
        skip_first_batches(stoker.DataLoader(Calls(sample)), 2)


def test_two_ranks(tmp_path):
    source = """
        import stoker, torch
        from accelerate import Accelerator
        from support import Calls
        from training import assert_loader_is_drop_in, sample

        runner = Accelerator(cpu=True)
        seen = assert_loader_is_drop_in(
            lambda kind: runner.prepare(kind(Calls(sample, 24), 4, shuffle=True, num_workers=2)),
            lambda batch: batch[1],
        )
        auto = runner.prepare(stoker.DataLoader(Calls(sample, 24), 4, True, num_workers="auto"))
        for epoch in seen[:3], list(auto):
            everyone = runner.gather(torch.cat([batch[0] for batch in epoch]))
            assert runner.num_processes == 2 and sorted(everyone.tolist()) == list(range(24))
        assert auto.stats().batches == 3
        runner.end_training()
    """
    run_script(tmp_path, source, prefix=torchrun(2), **script_settings())


def test_a_registered_loader_resumes_on_another_number_of_ranks(tmp_path):
    def build(world, rank):
        sampler = torch.utils.data.DistributedSampler(range(24), world, rank)
        loader, owner = stoker.DataLoader(range(24), 2, sampler=sampler), accelerator()
        owner.register_for_checkpointing(loader)
        return loader, owner

    seen = []
    for rank in 1, 0:
        loader, owner = build(2, rank)
        seen += itertools.islice(loader, 3)
    owner.save_state(tmp_path)
    for rank in range(3):
        loader, owner = build(3, rank)
        owner.load_state(tmp_path)
        seen += loader
    assert sorted(torch.cat(seen).tolist()) == list(range(24))
