"""Whatever torch can deliver arrives whole."""

import dataclasses
import io
import types

import numpy as np
import pytest
import torch
from support import Calls, assert_parity, assert_same, big, first

import stoker

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(parse|nested tensors|quantize|TypedStorage):UserWarning"
)


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Box:
    content: object


def tagged(size):
    tensor = torch.arange(float(size)).as_subclass(Tagged)
    tensor.tag = "kept"
    return tensor


def frozen_array(size):
    return np.frombuffer(bytes(size), np.uint8)


PAYLOADS = {
    "empty": lambda n: torch.empty(0, n),
    "0-d": lambda n: torch.tensor(float(n)),
    "strided": lambda n: torch.arange(6 * n).view(6, n)[1:, ::2],
    "transposed": lambda n: torch.rand(3, n).t(),
    "expanded": lambda n: torch.rand(n).expand(4, n),
    "channels-last": lambda n: torch.rand(2, 3, n, 2).to(memory_format=torch.channels_last),
    "bfloat16": lambda n: torch.rand(n).bfloat16(),
    "complex": lambda n: torch.rand(n, dtype=torch.complex64),
    "leaf": lambda n: torch.rand(n, requires_grad=True),
    "parameter": lambda n: torch.nn.Parameter(torch.rand(n)),
    "coo": lambda n: torch.rand(2, n).to_sparse(),
    "csr": lambda n: torch.rand(2, n).to_sparse_csr(),
    "nested": lambda n: torch.nested.nested_tensor([torch.rand(n), torch.rand(2)]),
    "meta": lambda n: torch.empty(n, device="meta"),
    "subclass": tagged,
    "array": lambda n: np.random.rand(n, 2),
    "fortran": lambda n: np.asfortranarray(np.random.rand(n, 2)),
    "array-slice": lambda n: np.random.rand(n, 4)[:, ::2],
    "read-only": frozen_array,
    "records": lambda n: np.zeros(n, [("a", "i4"), ("b", "U3")]),
    "dates": lambda n: np.arange(n).astype("datetime64[s]"),
    "objects": lambda n: np.array([None, "x"] * n, object),
    "text": lambda n: ["é" * n * 9, b"\0" * n * 9, bytearray(n)],
    "custom": lambda n: Box(types.SimpleNamespace(x={1: (torch.rand(n), np.ones(n))})),
    "many": lambda n: [torch.rand(n // 4) for _ in range(100)],
}


FORMS = [lambda x: x, lambda x: [x, torch.ones(2)], lambda x: (x,), lambda x: {"x": x}]


@pytest.mark.parametrize("name", PAYLOADS)
def test_payload_equals_torchs(name):
    dataset = Calls(lambda i: FORMS[i // 2](PAYLOADS[name]((4, 20_000)[i % 2])), 2 * len(FORMS))
    options = {"num_workers": 1, "collate_fn": first, "multiprocessing_context": "fork"}
    assert_parity(lambda kind: kind(dataset, **options), 1)


@pytest.mark.parametrize("size", [4, 20_000])
def test_a_stacked_subclass_keeps_its_type(size):
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    assert_parity(lambda kind: kind(Calls(lambda _: tagged(size), 4), 2, **options), 1)


def through_a_worker(make):
    dataset = Calls(lambda _: make(), 1)
    (batch,) = stoker.DataLoader(dataset, num_workers=1, collate_fn=first)
    return batch


def test_a_subclass_keeps_its_attributes():
    assert through_a_worker(lambda: tagged(9)).tag == "kept"


def test_lazy_conjugation_and_negation_keep_their_sign():
    values = torch.tensor([1 + 2j, 3 - 4j])
    conjugate, negated = through_a_worker(lambda: (values.conj(), values.conj().imag))
    assert conjugate.tolist() == [1 - 2j, 3 + 4j]
    assert negated.tolist() == [-2, 4]


def test_a_quantized_tensor_arrives():
    tensor = torch.quantize_per_tensor(torch.rand(9), 0.1, 0, torch.qint8)
    assert torch.equal(through_a_worker(lambda: tensor).dequantize(), tensor.dequantize())


@pytest.mark.parametrize("size", [4, 20_000])
def test_views_of_one_tensor_still_alias(size):
    def make():
        whole = torch.zeros(size)
        return {"whole": whole, "tail": whole[1:], "deep": [whole]}

    batch = through_a_worker(make)
    batch["whole"][1] = 5
    assert batch["tail"][0] == 5
    assert batch["deep"][0] is batch["whole"]


def test_whole_views_of_one_tensor_still_alias():
    whole = torch.zeros(2, 3)
    one, same, flat = through_a_worker(lambda: [whole, whole, whole.view(-1)])
    flat[0] = 5
    assert one is same
    assert one[0, 0] == 5


def test_a_sliver_of_the_dataset_travels_alone():
    data = torch.rand(1000, 1000)
    row, column = through_a_worker(lambda: (data[3], data[4:, 3]))
    assert_same((row, column), (data[3], data[4:, 3].contiguous()))
    assert (row.untyped_storage().nbytes(), column.untyped_storage().nbytes()) == (4000, 3984)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_batch_behaves_as_an_ordinary_tensor(dtype):
    (batch,) = stoker.DataLoader(Calls(lambda i: big(i).to(dtype), 3), 3, num_workers=1)
    assert batch.untyped_storage().nbytes() == batch.nbytes
    assert batch.data_ptr() % 64 == 0
    assert not batch.is_shared()
    saved = io.BytesIO()
    torch.save(batch, saved)
    assert saved.tell() < batch.nbytes + 4096
    batch.detach_().mul_(2).requires_grad_().sum().backward()
    assert batch[2, 0, 0] == 4
