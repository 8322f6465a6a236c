"""The checks that `gpu.py` runs, each in a process of its own. A check raises if it fails.

Each takes the device and the dataset of JPEG files. None needs pytest.
"""

import dataclasses
import io
import itertools
import multiprocessing
import random

import torch
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, Subset
from workloads import Numbered

import stoker

ANY_DEVICE, CUDA_ONLY = [], []


def on_any_device(check):
    ANY_DEVICE.append(check)
    return check


def on_cuda(check):
    CUDA_ONLY.append(check)
    return check


class Filled(Numbered):
    """Sample i is a megabyte of the number i, made on `device`."""

    def __init__(self, size, device="cpu"):
        super().__init__(size)
        self.device = device

    def __getitem__(self, index):
        return torch.full((1 << 18,), float(index), device=self.device)


def assert_same(got, expected, device):
    """Compare two loaders whose batches are tensors, or lists of them."""
    for ours, theirs in zip(got, expected, strict=True):
        pairs = zip(ours, theirs, strict=True) if isinstance(ours, list) else [(ours, theirs)]
        for mine, other in pairs:
            assert mine.device.type == device.type, f"a tensor is on {mine.device}"
            torch.testing.assert_close(mine.cpu(), other.cpu(), rtol=0, atol=0)


@on_any_device
def jpeg_batches_equal_torchs(device, files):
    def epoch(kind, **options):
        torch.manual_seed(0)
        random.seed(0)
        return list(kind(Subset(files, range(min(64, len(files)))), 8, shuffle=True, **options))

    for workers in 0, 2:
        got = epoch(stoker.DataLoader, num_workers=workers, device=device)
        assert_same(got, epoch(DataLoader, num_workers=workers), device)


@on_any_device
def kept_batches_are_never_overwritten(device, _files):
    for workers in 2, "auto":
        got = list(stoker.DataLoader(Filled(64), 2, num_workers=workers, device=device))
        assert_same(got, DataLoader(Filled(64), 2), device)


class Tagged(torch.Tensor):
    pass


@dataclasses.dataclass
class Box:
    content: object

    def __deepcopy__(self, memo):
        return self


def unusual_tensors(_samples):
    grid = torch.arange(12.0).reshape(3, 4)
    tensors = {
        "expanded": grid[:1].expand(5, 4),
        "transposed": grid.T,
        "empty": grid[:0],
        "subclass": grid.clone().as_subclass(Tagged),
        "leaf": grid.clone().requires_grad_(),
        "sparse": grid.to_sparse(),
        "nested": torch.nested.nested_tensor([grid, grid[:1]]),
        "quantized": torch.quantize_per_tensor(grid, 0.5, 0, torch.qint8),
    }
    return Box(tensors), pack_sequence([grid, grid[:1]])


def values_of(tensor):
    if tensor.is_nested:
        return [part.tolist() for part in tensor.unbind()]
    return (tensor.dequantize() if tensor.is_quantized else tensor.to_dense()).tolist()


@on_any_device
def unusual_tensors_and_containers_arrive(device, _files):
    expected = unusual_tensors(None)[0].content
    for workers in 0, 1:
        options = {"collate_fn": unusual_tensors, "num_workers": workers, "device": device}
        ((box, packed),) = stoker.DataLoader([0], **options)
        assert packed.data.device.type == device.type and packed.batch_sizes.is_cpu
        for name, tensor in box.content.items():
            assert tensor.device.type == device.type, name
            assert type(tensor) is type(expected[name]), name
            assert values_of(tensor) == values_of(expected[name]), name


@on_any_device
def resident_batches_equal_torchs(device, _files):
    order = [-1, *range(0, 40, 3)]
    got = stoker.DataLoader(stoker.resident(Filled(40), device, num_workers=2), 4, sampler=order)
    assert_same(got, DataLoader(Filled(40), 4, sampler=[index % 40 for index in order]), device)


def shuffled(kind, device, seed=0, **options):
    generator = torch.Generator(device).manual_seed(seed)
    return kind(range(40), 4, shuffle=True, generator=generator, **options)


@on_any_device
def shuffling_works_under_a_default_device(device, _files):
    with device:
        assert_same(shuffled(stoker.DataLoader, device), shuffled(DataLoader, device), device)
        assert len(stoker.resident(range(8), device)) == 8


@on_any_device
def a_state_holds_the_devices_generator(device, _files):
    with device:
        loader = shuffled(stoker.DataLoader, device)
        batches = iter(loader)
        next(batches)
        torch.save(loader.state_dict(), file := io.BytesIO())
        expected = [*batches, *loader]
        resumed = shuffled(stoker.DataLoader, device, seed=1)
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert_same([*resumed, *resumed], expected, device)


@on_any_device
def the_trainer_keeps_its_threads_and_its_random_stream(device, _files):
    def afterwards(kind, **options):
        torch.manual_seed(0)
        list(kind(Filled(8), 2, shuffle=True, num_workers=2, **options))
        return torch.get_num_threads(), torch.rand(1).item(), torch.rand(1, device=device).item()

    assert afterwards(stoker.DataLoader, device=device) == afterwards(DataLoader)


@on_cuda
def pinned_batches_equal_torchs(_device, _files):
    for workers in 0, 2:
        got = list(stoker.DataLoader(Filled(16), 2, num_workers=workers, pin_memory=True))
        assert all(batch.is_pinned() for batch in got)
        assert_same(got, DataLoader(Filled(16), 2), torch.device("cpu"))


@on_cuda
def a_dropped_batch_outlasts_the_kernels_queued_on_it(device, _files):
    for stream in torch.cuda.default_stream(device), torch.cuda.Stream(device):
        with torch.cuda.stream(stream):
            seen = []
            for batch in stoker.DataLoader(Filled(64), num_workers=2, device=device):
                torch.cuda._sleep(50_000_000)  # the next line runs long after the batch is dropped
                seen.append(batch.max())
                del batch
            assert torch.stack(seen).tolist() == list(range(64))


def made_in_workers(dataset, **options):
    context = multiprocessing.get_context("spawn")
    return stoker.DataLoader(dataset, None, multiprocessing_context=context, **options)


@on_any_device
def tensors_made_on_the_device_by_workers_last_through_their_step(device, _files):
    for workers in 2, "auto":
        loader = made_in_workers(Filled(12, device), num_workers=workers)
        assert [batch.max().item() for batch in loader] == list(range(12))


class Weighing(Filled):
    """Each sample also says how much device memory its worker holds."""

    def __getitem__(self, index):
        torch.cuda.ipc_collect()
        return super().__getitem__(index), torch.cuda.memory_allocated(self.device)


@on_cuda
def abandoned_epochs_leak_no_device_memory_in_workers(device, _files):
    options = {"num_workers": 1, "persistent_workers": True, "prefetch_factor": 4}
    loader, held = made_in_workers(Weighing(64, device), **options), []
    for _ in range(30):
        for _, size in itertools.islice(loader, 2):
            held.append(size)
            torch.cuda._sleep(50_000_000)  # a step, during which the worker loads ahead
            torch.cuda.synchronize()
    assert held[-1] < 20 << 20, f"the worker holds {held[-1] >> 20} batches"
