"""A loader inside a function under `torch.compile`."""

import os

import numpy as np
import pytest
import torch
from PIL import Image
from support import assert_same, seed_all
from torch.utils.data import IterableDataset, TensorDataset

import stoker
from stoker import torch_internals

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
LOADING = tuple(os.path.join(stoker.__path__[0], x) for x in ("compiler", "fetch", "pipeline.py"))


class Photos:
    def __init__(self, folder):
        self.path = folder / "a.jpg"
        Image.effect_noise((64, 48), 40).convert("RGB").save(self.path)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        image = Image.open(self.path).convert("RGB").resize((16, 16))
        return (torch.from_numpy(np.array(image)),)


class Rows:
    def __init__(self, _folder):
        self.rows = np.arange(32.0).reshape(8, 4)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return (torch.tensor(self.rows[index]) / 3,)


class Stream(IterableDataset):
    def __init__(self, _folder):
        pass

    def __iter__(self):
        return ((torch.full((2,), at),) for at in range(8))


def tensors(_folder):
    return TensorDataset(torch.arange(32.0).reshape(8, 4))


def train(loader):
    sums = [next(iter(loader))[0].sum()]
    for _ in loader.epochs(2) if hasattr(loader, "epochs") else range(2):
        for (batch,) in loader:
            sums.append(batch.sum())
    for _, (batch,) in loader.enumerate() if hasattr(loader, "epochs") else enumerate(loader):
        sums.append(batch.sum())
    if hasattr(loader, "epochs"):
        loader.state_dict(), loader.stats(), loader.close()
    return sums


@pytest.fixture
def traced():
    """The functions that load batches, and that Dynamo has tried to compile."""
    from torch._dynamo.convert_frame import input_codes

    torch.compiler.reset()
    yield lambda: [
        code
        for reference in input_codes.seen
        if (code := reference()) and code.co_filename.startswith(LOADING)
    ]
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (Photos, {}),
        (Photos, {"num_workers": "auto"}),
        (Rows, {}),
        (Rows, {"num_workers": "auto"}),
        (Rows, {"num_workers": 1, "persistent_workers": True}),
        (tensors, {"num_workers": 1}),
        (Stream, {}),
    ],
)
def test_a_compiled_loop_gets_torchs_batches(make, options, tmp_path, traced):
    dataset = make(tmp_path)
    seed_all(0)
    expected = train(torch.utils.data.DataLoader(dataset, 2))
    seed_all(0)
    got = torch.compile(train, backend="eager")(stoker.DataLoader(dataset, 2, **options))
    assert_same(got, expected)
    assert not traced()


def test_a_patched_loader_is_not_traced(tmp_path, traced):
    loader = torch.utils.data.DataLoader(Photos(tmp_path), 2)
    expected = train(loader)
    with stoker.patch():
        assert_same(torch.compile(train, backend="eager")(loader), expected)
    assert not traced()


def test_callees_are_not_traced_where_torch_cannot_mark_code(monkeypatch, traced):
    def inner(tensor):
        return tensor + torch.compiler.is_compiling()

    with monkeypatch.context() as patch:
        patch.delattr(torch._C._dynamo.eval_frame, "set_code_exec_strategy", raising=False)
        outer = torch_internals.untraced(lambda tensor: inner(tensor) * 2)
    assert torch.compile(lambda tensor: outer(tensor) + 1, backend="eager")(torch.ones(1)) == 3
