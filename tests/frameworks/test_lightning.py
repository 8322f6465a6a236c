"""Lightning: fitting, its own sampler, and resuming from each kind of checkpoint."""

import csv
import importlib
import pickle

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from support import Calls, Counting, assert_same, run_script, seed_all
from torch.utils.data import DistributedSampler
from training import Counter, Stock, fails_at_five, sample, script_settings

import stoker
from stoker.callbacks import LightningCallback


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch, _number):
        self.seen.append(batch)
        return self.layer(torch.ones(1)).square().sum()

    def validation_step(self, _batch, _number):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loader, folder, checkpoint=None, saving=None, validation=None, **options):
    seed_all(0)
    model = Recorder()
    saver = ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving or {})
    trainer = lightning.Trainer(
        **{"max_epochs": 3, "accelerator": "cpu", "num_sanity_val_steps": 0} | options,
        callbacks=[saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, loader, validation, ckpt_path=checkpoint, weights_only=True)
    return model.seen


def indices(batches):
    return [batch[0].tolist() for batch in batches]


@pytest.mark.parametrize("options", [{}, {"num_workers": 2, "persistent_workers": True}])
@pytest.mark.parametrize("limit", [None, 3])
def test_batches_are_the_stock_runs(tmp_path, options, limit):
    ours, stock = (k(Calls(sample, 24), 4, True, **options) for k in (stoker.DataLoader, Stock))
    seen = fit(ours, tmp_path / "ours", limit_train_batches=limit)
    assert_same(seen, fit(stock, tmp_path / "stock", limit_train_batches=limit))
    assert ours.stats().batches == len(seen)


def distributed(workers, kind=stoker.DataLoader):
    dataset = Calls(sample, 24)
    sampler = DistributedSampler(dataset, num_replicas=1, rank=0)
    return kind(dataset, 4, sampler=sampler, num_workers=workers)


EVERY_STEP = {"every_n_train_steps": 1}


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize(
    ("step", "saving", "options"),
    [
        pytest.param(8, EVERY_STEP, {}, id="mid-epoch"),
        pytest.param(12, EVERY_STEP, {}, id="last batch"),
        pytest.param(12, {}, {}, id="epoch end"),
        pytest.param(6, EVERY_STEP, {"limit_train_batches": 4}, id="limited, mid-epoch"),
        pytest.param(8, EVERY_STEP, {"limit_train_batches": 4}, id="limited, last batch"),
        pytest.param(6, EVERY_STEP, {"limit_train_batches": 0.5}, id="halved, last batch"),
        pytest.param(8, {}, {"limit_train_batches": 4}, id="limited, epoch end"),
        pytest.param(8, EVERY_STEP, {"max_steps": 16}, id="by steps, mid-epoch"),
        pytest.param(12, EVERY_STEP, {"max_steps": 16}, id="by steps, last batch"),
        pytest.param(9, {}, {"val_check_interval": 3}, id="validation, mid-epoch"),
        pytest.param(12, {}, {"val_check_interval": 3}, id="validation, epoch end"),
    ],
)
def test_a_resumed_run_goes_on_in_the_same_order(tmp_path, workers, step, saving, options):
    if "val_check_interval" in options:
        options = options | {"validation": Stock(Calls(int, 2))}
    whole = fit(distributed(workers), tmp_path, None, saving, **options)
    checkpoint = tmp_path / f"step={step}.ckpt"
    rest = fit(distributed(workers), tmp_path / "again", checkpoint, saving, **options)
    assert indices(rest) == indices(whole[step:])


@pytest.mark.parametrize("workers", [0, 2, "auto"])
@pytest.mark.parametrize(("step", "limit"), [(12, None), (8, 4)])
def test_an_epochs_end_under_max_steps(tmp_path, workers, step, limit):
    """Lightning itself cuts the next epoch short here, under any loader."""
    options = {"max_steps": step + 3, "limit_train_batches": limit}
    whole = fit(distributed(workers), tmp_path, **options)
    checkpoint = tmp_path / f"step={step}.ckpt"
    rest = fit(distributed(workers), tmp_path / "again", checkpoint, **options)
    fit(distributed(0, Stock), tmp_path / "stock", **options)
    checkpoint = tmp_path / "stock" / checkpoint.name
    stock = fit(distributed(0, Stock), tmp_path / "stock again", checkpoint, **options)
    assert indices(rest) == indices(stock) == indices(whole[step : step + len(stock)]) != []


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 2)])
@pytest.mark.parametrize("saving", [EVERY_STEP, {}], ids=["every step", "epoch end"])
def test_another_number_of_ranks_finishes_the_epoch(tmp_path, before, after, saving):
    """Each rank is played in turn, by a sampler that is told its place."""

    def run(world, rank, checkpoint=None):
        sampler = DistributedSampler(dataset := Calls(sample, 36), world, rank)
        loader = stoker.DataLoader(dataset, 3, sampler=sampler)
        folder = tmp_path / f"{world}-{rank}"
        return indices(fit(loader, folder, checkpoint, saving, max_epochs=2))

    first = [run(before, rank) for rank in range(before)]
    for step in (3, 12 // before) if saving else (12 // before,):
        checkpoint = tmp_path / f"{before}-0" / f"step={step}.ckpt"
        ranks = [run(after, rank, checkpoint) for rank in range(after)]
        head = [x for batches in first for batch in batches[:step] for x in batch]
        rest = [x for batches in ranks for batch in batches[: -12 // after] for x in batch]
        later = [x for batches in ranks for batch in batches[-12 // after :] for x in batch]
        assert sorted({*head, *rest}) == sorted(later) == list(range(36))
        assert len(head + rest) < 36 + after


@pytest.mark.parametrize("step", [8, 12])
def test_auto_resumes_with_the_same_augmentations(tmp_path, step):
    def build():
        generator = torch.Generator().manual_seed(1)
        return stoker.DataLoader(
            Calls(sample, 24), 4, True, num_workers="auto", generator=generator
        )

    whole = fit(build(), tmp_path, None, EVERY_STEP)
    rest = fit(build(), tmp_path / "again", tmp_path / f"step={step}.ckpt", EVERY_STEP)
    assert_same(rest, whole[step:])


def test_a_plain_shuffle_finishes_its_epoch(tmp_path):
    def build():
        return stoker.DataLoader(Calls(sample, 24), 4, True, num_workers=2)

    whole = fit(build(), tmp_path, None, EVERY_STEP, max_epochs=2)
    rest = fit(build(), tmp_path / "again", tmp_path / "step=8.ckpt", EVERY_STEP, max_epochs=2)
    assert indices(rest) == indices(whole[8:])


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(("step", "limit"), [(1, None), (4, None), (5, None), (6, None), (2, 2)])
def test_a_stream_loses_no_batch_to_lightnings_read_ahead(tmp_path, workers, step, limit):
    def run(folder, checkpoint):
        loader = stoker.DataLoader(Counting(6 if workers else 12), 2, num_workers=workers)
        return fit(loader, folder, checkpoint, EVERY_STEP, max_epochs=2, limit_train_batches=limit)

    whole = run(tmp_path, None)
    assert_same(run(tmp_path / "again", tmp_path / f"step={step}.ckpt"), whole[step:])


@pytest.mark.parametrize("step", [1, 3, 5])
def test_a_loader_beside_a_stream_loses_no_batch_to_the_read_ahead(tmp_path, step):
    def run(folder, checkpoint):
        loaders = [stoker.DataLoader(x, 2) for x in (Counting(12), Calls(int, 12))]
        return fit(loaders, folder, checkpoint, EVERY_STEP, max_epochs=2)

    whole = run(tmp_path, None)
    assert_same(run(tmp_path / "again", tmp_path / f"step={step}.ckpt"), whole[step:])


class Reloading(lightning.LightningDataModule):
    def train_dataloader(self):
        return distributed("auto")

    def val_dataloader(self):
        """It draws a seed only the first time, which is in another epoch after a resume."""
        return Stock(Calls(int, 2), num_workers=1, persistent_workers=True)


@pytest.mark.parametrize("reload", [0, 1])
def test_augmentations_are_exact_whatever_else_draws_seeds(tmp_path, reload):
    options = {"reload_dataloaders_every_n_epochs": reload, "max_epochs": 4}
    whole = fit(Reloading(), tmp_path, None, EVERY_STEP, **options)
    assert len({batch[1].sum().item() for batch in whole}) == len(whole)
    for step in 8, 12:
        checkpoint = tmp_path / f"step={step}.ckpt"
        rest = fit(Reloading(), tmp_path / f"{step}", checkpoint, EVERY_STEP, **options)
        assert_same(rest, whole[step:])


def test_a_plain_shuffle_under_auto_keeps_its_order_in_later_epochs(tmp_path):
    def run(folder, checkpoint):
        loader = stoker.DataLoader(Calls(sample, 24), 4, True, num_workers="auto")
        return fit(loader, folder, checkpoint, EVERY_STEP)

    whole = run(tmp_path, None)
    assert_same(run(tmp_path / "again", tmp_path / "step=8.ckpt"), whole[8:])


def test_options_take_effect(tmp_path):
    counter = Counter()
    dataset = Calls(fails_at_five, 24)
    loader = stoker.DataLoader(
        dataset, 4, num_workers="auto", on_error="skip", device_transform=counter
    )
    with pytest.warns(stoker.StokerWarning):
        seen = fit(loader, tmp_path, max_epochs=1)
    assert counter.batches == len(seen) == 6
    assert indices(seen)[1] == [4, 6, 7]


class Forwarding(stoker.DataLoader):
    def __init__(self, dataset, **options):
        super().__init__(dataset, **options)


@pytest.mark.parametrize("package", ["lightning.pytorch", "lightning.fabric", "pytorch_lightning"])
@pytest.mark.parametrize("kind", [stoker.DataLoader, Forwarding])
def test_a_rebuilt_loader_keeps_auto_and_its_options(package, kind):
    loader = kind(range(4), batch_size=2, num_workers="auto", device_transform=sum)
    rebuild = importlib.import_module(f"{package}.utilities.data")._update_dataloader
    rebuilt = rebuild(loader, [3, 2, 1, 0])
    assert (list(rebuilt), rebuilt.device_transform) == ([5, 1], sum)
    assert rebuilt._options() == loader._options()


class Delegating:
    def __init__(self):
        self.inner = DistributedSampler(range(24), num_replicas=1, rank=0)
        self.set_epoch = self.inner.set_epoch

    def __len__(self):
        return 24

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize("step", [8, 12])
def test_a_wrapped_sampler_resumes(tmp_path, step):
    def run(folder, checkpoint):
        loader = stoker.DataLoader(Calls(sample, 24), 4, sampler=Delegating(), num_workers=2)
        return indices(fit(loader, folder, checkpoint, EVERY_STEP))

    whole = run(tmp_path, None)
    assert run(tmp_path / "again", tmp_path / f"step={step}.ckpt") == whole[step:]


TWO_RANKS = """
    import warnings
    from pathlib import Path

    import lightning, stoker, torch
    from lightning.pytorch.callbacks import ModelCheckpoint
    from support import Calls, Counting, assert_same, seed_all
    from test_lightning import Recorder, indices
    from training import Counter, Stock, sample

    def fit(loader, folder, checkpoint=None, **options):
        seed_all(0)
        model = Recorder()
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=3, logger=False,
            enable_progress_bar=False, **options,
            callbacks=[ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=1)],
        )
        trainer.fit(model, loader, ckpt_path=checkpoint, weights_only=True)
        return model.seen, trainer.train_dataloader

    def build(kind, **options):
        return kind(Calls(sample, 48), 4, shuffle=True, **options)

    counter = Counter()
    given = build(stoker.DataLoader, num_workers=2, device_transform=counter)
    ours, used = fit(given, "static")
    assert used is not given and isinstance(used.sampler, torch.utils.data.DistributedSampler)
    assert used.stats().batches == counter.batches == 18
    assert_same(ours, fit(build(Stock, num_workers=2), "stock")[0])

    for workers, limit, steps in (2, None, (8, 12)), ("auto", 4, (6, 8)):
        options = {"limit_train_batches": limit}
        whole, used = fit(build(stoker.DataLoader, num_workers=workers), f"{workers}", **options)
        assert used._options().auto == (workers == "auto")
        for step in steps:
            loader = build(stoker.DataLoader, num_workers=workers)
            rest, _ = fit(loader, f"{workers}-{step}", f"{workers}/step={step}.ckpt", **options)
            assert indices(rest) == indices(whole[step:]), (workers, step)

    whole, _ = fit(stoker.DataLoader(Counting(8), 2), "stream")
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        rest, _ = fit(stoker.DataLoader(Counting(8), 2), "stream-6", "stream/step=6.ckpt")
    assert any("every rank starts its stream afresh" in str(one.message) for one in seen)
    assert_same(rest, whole[4:])
    Path(f"done-{torch.distributed.get_rank()}").touch()
    torch.distributed.barrier()
"""


def test_two_ranks_with_lightnings_own_sampler(tmp_path):
    run_script(tmp_path, TWO_RANKS, **script_settings())
    assert len(list(tmp_path.glob("done-*"))) == 2


KILLED = """
    import multiprocessing, os, signal, sys, uuid
    from pathlib import Path

    import lightning, stoker, torch, torch._dynamo
    from lightning.pytorch.callbacks import ModelCheckpoint
    from support import Calls
    from training import Stock, sample

    class Model(lightning.LightningModule):
        def __init__(self, last_step):
            super().__init__()
            self.layer, self.last_step = torch.nn.Linear(3, 1), last_step
            for weights in self.parameters():
                torch.nn.init.ones_(weights)

        def training_step(self, batch, _number):
            if self.global_step == self.last_step:
                torch.distributed.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
            return (self.layer(batch[1])[:, 0] - batch[0] / 16).square().mean()

        def validation_step(self, _batch, _number):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    def train(rank, meeting, folder, seeds, has_generator, last_step):
        os.environ["LOCAL_RANK"] = str(rank)
        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", meeting, rank=rank, world_size=2)
        torch.manual_seed(seeds[rank])
        dataset = Calls(sample, 16)
        loader = stoker.DataLoader(
            dataset, 2, sampler=torch.utils.data.DistributedSampler(dataset), num_workers="auto",
            generator=torch.Generator().manual_seed(seeds[rank]) if has_generator else None,
        )
        saved = sorted(folder.glob("step=*.ckpt"))
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=4, logger=False,
            enable_progress_bar=False, enable_model_summary=False,
            callbacks=[ModelCheckpoint(folder, "{step:02}", save_top_k=-1, every_n_train_steps=1)],
        )
        checkpoint = saved[-1] if saved else None
        validation = Stock(Calls(int, 2))
        trainer.fit(Model(last_step), loader, validation, ckpt_path=checkpoint, weights_only=True)

    def run(*how):
        meeting = (Path.cwd() / uuid.uuid4().hex).as_uri()
        start = multiprocessing.get_context("fork").Process
        ranks = [start(target=train, args=(rank, meeting, *how)) for rank in range(2)]
        [one.start() for one in ranks], [one.join() for one in ranks]
        return {one.exitcode for one in ranks}

    has_generator = sys.argv[1] == "generator"
    for seeds, later_seeds in ((0, 0), (0, 0)), ((1, 2), (3, 4)):
        whole, killed = (Path(uuid.uuid4().hex) for _ in range(2))
        assert run(whole, seeds, has_generator, None) == {0}
        assert -signal.SIGKILL in run(killed, seeds, has_generator, 6)  # in mid-epoch
        assert -signal.SIGKILL in run(killed, later_seeds, has_generator, 8)  # at its end
        assert run(killed, later_seeds, has_generator, None) == {0}
        ends = [torch.load(x / "step=16.ckpt")["state_dict"] for x in (whole, killed)]
        print(all(torch.equal(weights, ends[1][name]) for name, weights in ends[0].items()))
"""


@pytest.mark.parametrize("source", ["global", "generator"])
def test_a_killed_run_on_two_ranks_ends_in_the_unbroken_runs_weights(tmp_path, source):
    """With one seed, and with a seed for each rank that the resumed processes do not have."""
    assert run_script(tmp_path, KILLED, source, **script_settings()) == "True\n" * 2


@pytest.mark.parametrize("name", ["LightningCallback", "TransformersCallback"])
def test_a_callback_pickled_by_e4b2cf8_opens(name):
    pickled = (
        f"ccopy_reg\n_reconstructor\np0\n(cstoker.callbacks\n{name}\np1\nc__builtin__\nobject\np2\n"
        "Ntp3\nRp4\n(dp5\nV_readings\np6\ng0\n(cstoker.callbacks\n_Readings\np7\ng2\nNtp8\nRp9\n"
        "(dp10\nV_before\np11\n(lp12\nI0\naI0\naI0\naI0\nasbsb."
    )
    callback, loader = pickle.loads(pickled.encode()), stoker.DataLoader(range(4))
    list(loader)
    assert type(callback) is getattr(stoker.callbacks, name)
    assert callback._readings.since_last([loader])["stoker/workers"] == 0


@pytest.mark.parametrize("patched", [False, True])
def test_the_callback_logs_to_the_users_logger(tmp_path, patched):
    kind, logger = Stock if patched else stoker.DataLoader, CSVLogger(tmp_path)
    callbacks = [pickle.loads(pickle.dumps(LightningCallback()))]
    options = {"max_epochs": 2, "log_every_n_steps": 3, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", logger=logger, callbacks=callbacks, **options)
    with stoker.patch():
        trainer.fit(Recorder(), kind(Calls(sample, 24), 4, num_workers=2))
    with open(f"{logger.log_dir}/metrics.csv") as file:
        rows = list(csv.DictReader(file))
    assert [(row["step"], row["stoker/workers"]) for row in rows] == [
        (f"{x}", "2.0") for x in (2, 5, 8, 11)
    ]
    assert all(0 < float(row["stoker/waiting_share"]) <= 1 for row in rows)


def test_the_callback_says_when_it_has_nothing_to_log(tmp_path):
    options = {"max_epochs": 1, "log_every_n_steps": 1, "logger": CSVLogger(tmp_path)}
    trainer = lightning.Trainer(accelerator="cpu", callbacks=[LightningCallback()], **options)
    with pytest.warns(stoker.StokerWarning, match="nothing to log"):
        trainer.fit(Recorder(), Stock(Calls(sample, 8), 4))
