"""The compiler's invariants, through the loader."""

import random
import sys
import warnings

import numpy as np
import pytest
import torch
from compiling import compare, counted, dataset_of, defined, is_batched
from support import FORK, assert_parity, assert_same, own_processes, run_script, seed_all
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset, random_split

import stoker
from stoker import torch_internals
from stoker.compiler import registry
from stoker.compiler.batch import objects
from stoker.fetch.map_style import MapPipeline

SCALE = 1.0


class Rows(torch.utils.data.Dataset):
    shift = 0.0

    def __init__(self, size=64):
        self.x, self.y = np.arange(size * 3.0).reshape(size, 3), list(range(size))
        self.transform = None

    def __len__(self):
        return len(self.x)

    def __scaled(self, row):
        return row * SCALE + self.shift

    def __getitem__(self, index):
        row = torch.tensor(self.__scaled(self.x[index]), dtype=torch.float32)
        if self.transform:
            row = self.transform(row)
        return row, self.y[index]


class Noisy(Rows):
    def __getitem__(self, index):
        row, label = super().__getitem__(index)
        if random.random() < 0.5:
            row = row.flip(0)
        return row + torch.rand(1), label


@pytest.fixture(autouse=True)
def counts():
    with counted() as counts:
        yield counts


def nested(kind=Noisy):
    first, _ = random_split(kind(), [40, 24], torch.Generator().manual_seed(0))
    return Subset(ConcatDataset([first, Subset(kind(), range(9))]), [*range(48, 0, -1)])


def stacked(kind=Rows):
    table = TensorDataset(torch.rand(24, 3, generator=torch.Generator()), torch.arange(24))
    parts = StackDataset(nested(kind), ConcatDataset([table, table]))
    return Subset(StackDataset(pair=parts, rows=nested(kind)), range(40))


def test_a_stack_keeps_its_own_order_of_draws():
    assert_parity(lambda kind: kind(stacked(Noisy), 8, shuffle=True))


@pytest.mark.parametrize("make", [Rows, Noisy, nested, stacked])
def test_helpers_parents_and_wrappers_are_followed(make, counts):
    assert is_batched(make())
    assert_parity(lambda kind: kind(make(), 8, shuffle=True))
    assert counts["eager"] == 0 < counts["compiled"]


def test_a_new_worker_compiles_once_it_has_worked_a_while(monkeypatch):
    monkeypatch.setattr("stoker.pipeline._COLD_SECONDS", 1e-9)
    reads, read = FORK.Value("i"), MapPipeline.run

    def counting(*arguments):
        reads.value += 1
        return read(*arguments)

    monkeypatch.setattr(MapPipeline, "run", counting)
    assert_parity(lambda kind: kind(Noisy(), 8, num_workers=1, multiprocessing_context="fork"), 1)
    assert 1 <= reads.value <= 2


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.parametrize("persistent", [False, True])
def test_workers_give_torchs_batches(context, persistent):
    def build(kind):
        method = context if kind is stoker.DataLoader else "fork"
        options = {"multiprocessing_context": method, "persistent_workers": persistent}
        return kind(Noisy(), 8, shuffle=True, num_workers=2, **options)

    assert_parity(build)


def test_the_dynamic_schedule_gives_the_same_at_any_count():
    runs = []
    for workers, compiles in (0, False), (0, True), (2, True), ("auto", True):
        seed_all(1)
        options = {"num_workers": workers, "schedule": "dynamic", "compile": compiles}
        runs.append([*stoker.DataLoader(Noisy(), 11, shuffle=True, **options), torch.rand(1)])
    for run in runs[1:]:
        assert_same(run, runs[0])


def changes(monkeypatch):
    return [
        lambda data: data.x.fill(5),
        lambda data: setattr(data, "x", data.x.astype(np.int8)),
        lambda data: data.y.reverse(),
        lambda data: setattr(data, "transform", lambda row: -row),
        lambda _data: monkeypatch.setitem(globals(), "SCALE", 3.0),
        lambda _data: monkeypatch.setattr(Rows, "shift", 2.0),
        lambda _data: monkeypatch.setattr(Rows, "_Rows__scaled", lambda _self, row: row + 9),
        lambda _data: monkeypatch.setattr(torch, "tensor", lambda *_, **__: torch.zeros(3)),
        lambda _data: monkeypatch.setattr(torch.Tensor, "flip", lambda row, _axis: row),
    ]


@pytest.mark.parametrize("change", range(9))
def test_a_change_shows_in_the_next_batch(change):
    runs = []
    for kind in stoker.DataLoader, torch.utils.data.DataLoader:
        with pytest.MonkeyPatch.context() as patch:
            seed_all(0)
            batches = iter(kind(data := Noisy(), 8))
            early = [next(batches), next(batches)]
            changes(patch)[change](data)
            runs.append([*early, *batches])
    assert_same(*runs)


@pytest.mark.parametrize("change", range(9))
def test_auto_loads_in_the_trainer_what_was_there_at_iter(change, monkeypatch):
    seed_all(0)
    expected = list(stoker.DataLoader(Noisy(), 8, schedule="dynamic", compile=False))
    seed_all(0)
    data = Noisy()
    batches = iter(stoker.DataLoader(data, 8, num_workers="auto", multiprocessing_context=FORK))
    changes(monkeypatch)[change](data)
    assert own_processes() == []
    assert_same(list(batches), expected)


def test_a_rare_side_effect_keeps_auto_out_of_the_trainer():
    data = dataset_of("if i == 17:\n self.seen.append(i)\nreturn self.x[i]", x=np.ones(24), seen=[])
    loader = stoker.DataLoader(data, 8, num_workers="auto", multiprocessing_context="fork")
    assert (len(list(loader)), data.seen) == (3, [])
    assert "changes a container" in str(loader.explain())


def test_an_error_in_the_trainer_is_that_of_the_dataset_at_iter():
    data = dataset_of("assert self.x[i] < 20, f'{i} is big'\nreturn self.x[i]", x=np.arange(24))
    batches = iter(stoker.DataLoader(data, 8, num_workers="auto"))
    data.x.fill(0)
    assert own_processes() == []
    assert next(batches)[1] + next(batches)[1] == 10
    with pytest.raises(AssertionError, match="20 is big"):
        next(batches)


def test_skipping_leaves_out_the_same_samples():
    data = dataset_of("self.x[i if i != 11 else 99]", x=np.arange(24))
    with pytest.warns(stoker.StokerWarning, match="Skipped the sample at index 11"):
        got = torch.cat(list(stoker.DataLoader(data, 8, on_error="skip")))
    assert got.tolist() == [i for i in range(24) if i != 11]


def test_a_collate_that_edits_its_samples_still_reaches_the_dataset():
    def collate(samples):
        return [sample.add_(1).sum().item() for sample in samples]

    for body in "self.x[i]", "self.x[i] * 1", "self.x[i].float()", "self.x[0]":
        compare(lambda: dataset_of(body, x=torch.zeros(24, 2)), collate_fn=collate, count=2)  # noqa: B023


def test_a_dataclass_reaches_the_collate():
    source = "import dataclasses\n@dataclasses.dataclass\nclass Pair:\n x: object\n y: int = 0"
    attributes = {"Pair": defined(source)["Pair"], "x": np.ones((24, 2))}
    assert compare(lambda: dataset_of("self.Pair(self.x[i] * 2, i)", **attributes), collate_fn=list)


def test_a_batch_is_the_users_own_and_can_grow():
    data = dataset_of("self.x[i], self.x[i]", x=torch.zeros(24, 2))
    left, right = next(iter(stoker.DataLoader(data, 8)))
    left.add_(1).resize_(99, 2)
    assert right.sum() == data.x.sum() == 0
    assert data.x.untyped_storage().resizable()


def test_a_memory_map_is_read_where_it_is(tmp_path):
    np.arange(99, dtype=np.uint16).tofile(tmp_path / "tokens")
    mapped = np.memmap(tmp_path / "tokens", np.uint16, "r")
    body = "torch.from_numpy(self.x[i : i + 8].astype(np.int64))"
    assert is_batched(dataset_of(body, x=mapped))
    assert compare(lambda: dataset_of(body, x=mapped), shuffle=True) == 1


def test_a_file_that_was_edited_after_its_import_is_not_trusted(tmp_path, monkeypatch):
    source = (
        "class Data:\n def __len__(self): return 16\n def __getitem__(self, i): return i + {}\n"
    )
    (tmp_path / "edited_data.py").write_text(source.format(1))
    monkeypatch.syspath_prepend(tmp_path)
    loader = stoker.DataLoader(__import__("edited_data").Data(), 8)
    (tmp_path / "edited_data.py").write_text(source.format(2))
    assert next(iter(loader))[0] == 1
    assert "source differs" in str(loader.explain())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("fault", ["values", "error"])
def test_a_faulty_rule_ends_in_the_code_as_written_and_one_warning(fault, workers, monkeypatch):
    def kernel(step, *_arguments, **_keywords):
        shape = step.size, *step.spec.shape
        return np.zeros(shape, step.spec.dtype) if fault == "values" else 1 / 0

    registry.load()
    monkeypatch.setattr(registry.OPS[id(torch.tensor)], "kernel", kernel)
    monkeypatch.setattr("stoker.pipeline._COLD_SECONDS", 0)
    options = {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {}
    loader = stoker.DataLoader(Rows(), 8, **options)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", stoker.StokerWarning)
        got = [*loader, *loader]
    assert_same(got, list(torch.utils.data.DataLoader(Rows(), 8)) * 2)
    assert ["fault in stoker" in str(one.message) for one in seen] == [True]


def test_rules_that_cannot_be_imported_are_left_out(monkeypatch):
    pd = pytest.importorskip("pandas")
    registry.load()
    monkeypatch.delitem(sys.modules, "stoker.compiler.libraries.pandas")
    monkeypatch.setitem(registry._unloaded, "pandas", "pandas")
    monkeypatch.setattr(registry, "FAILED_LIBRARIES", {})
    monkeypatch.delitem(objects.TYPE_HANDLERS, pd.Series)
    monkeypatch.delattr(pd, "RangeIndex")  # stands for any name that the rules need
    for x in pd.Series(range(24)), np.arange(24):
        compare(lambda: dataset_of("self.x[i]", x=x))  # noqa: B023
        assert is_batched(dataset_of("self.x[i]", x=x)) == (type(x) is np.ndarray)


def test_hooks_under_new_names_are_not_passed_over(monkeypatch):
    monkeypatch.setattr(torch_internals, "_HOOKS", ("_hooks_of_an_older_torch",))
    monkeypatch.setattr(torch_internals, "module_call", torch_internals._module_call())
    assert not torch_internals.only_forwards(torch.nn.Identity())


def test_it_can_be_turned_off(counts, monkeypatch):
    list(loader := stoker.DataLoader(Rows(), 8, compile=False))
    monkeypatch.setenv("STOKER_COMPILE", "0")
    list(stoker.DataLoader(Rows(), 8))
    assert counts == {"eager": 16}
    assert not loader.explain().compiled
    with pytest.raises(ValueError, match="compile must be True or False"):
        stoker.DataLoader(Rows(), compile="yes")


def test_explain_and_stats_name_the_line_the_reason_and_the_cure():
    loader = stoker.DataLoader(dataset_of("x = i + 1\nself.last = x\nreturn x"), 8)
    (obstacle,) = loader.explain().obstacles
    assert (obstacle.line, obstacle.reason) == (5, "it sets the attribute last")
    assert "self.last = x" in str(loader.explain()) and obstacle.cure in str(loader.explain())
    list(loader)
    assert "it sets the attribute last" in " ".join(str(loader.stats()).split())
    looping = stoker.DataLoader(dataset_of("self.x[i].sum()", x=np.ones((24, 2))), 8).explain()
    assert looping.compiled and "sum is called for each sample" in str(looping)


def test_it_imports_no_library_that_the_user_has_not(tmp_path):
    source = """
        import sys, torch, stoker
        from support import Calls
        loader = stoker.DataLoader(Calls(lambda i: torch.tensor(i) * 2), 4)
        list(loader)
        print(loader.explain().compiled, {"pandas", "PIL", "torchvision"} & sys.modules.keys())
    """
    assert run_script(tmp_path, source) == "True set()\n"


def test_trying_a_dataset_leaves_no_traceback_on_an_error_that_it_keeps():
    data = dataset_of("if i == 9:\n raise self.error\nreturn i", error=ValueError())
    assert "an error that it keeps" in str(stoker.DataLoader(data, 8).explain())
    assert data.error.__traceback__ is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.uint8, torch.int64])
def test_a_number_is_compared_in_the_dtype_that_torch_takes(dtype):
    x = torch.tensor([5, 6, 7, 0.1, 2**24, 255, -0.0, 0.5] * 3, dtype=torch.float64).to(dtype)
    body = "x = self.x[i]\nreturn x <= 0.1, x == 2**24 + 1, x > -1, x != 0, x >= 0.5, x < 1e-50"
    assert compare(lambda: dataset_of(body, x=x)) == 1
