"""device=, device_transform= and resident()."""

import collections
import dataclasses
import functools
import threading
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from support import PATIENCE, Calls, Shards, assert_same, big, first, noisy, run_script
from torch.nn.utils.rnn import pack_sequence
from torch.overrides import TorchFunctionMode

import stoker
from stoker import torch_internals
from stoker.engine import device as stages
from stoker.engine.containers import map_tensors
from stoker.engine.sampling import shuffles

gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["meta", pytest.param("cuda", marks=gpu)]
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Box:
    content: object


def nested(index):
    inner = collections.OrderedDict(boxed=Box([big(index)]), text="kept", lock=threading.Lock)
    return Pair(inner, (pack_sequence([torch.ones(2)]), [torch.ones(1) for _ in range(70)]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("workers", [0, 2, "auto"])
def test_batches_of_any_nesting_arrive_on_the_device(device, workers):
    loader = stoker.DataLoader(
        Calls(nested, 3), num_workers=workers, collate_fn=first, device=device
    )
    batches = list(loader)
    assert len(batches) == 3
    for inner, (packed, many) in batches:
        assert (type(inner), inner["text"]) == (collections.OrderedDict, "kept")
        assert {x.device.type for x in (inner["boxed"].content[0], packed.data, *many)} == {device}
        assert packed.batch_sizes.is_cpu


class CopiesItself(Box):
    def __deepcopy__(self, memo):
        return self

    def __copy__(self):
        return self


class PicklesAsNumbers(Box):
    def __getstate__(self):
        return self.content.tolist()

    def __setstate__(self, state):
        self.content = torch.tensor(state)


class RefusesPickling(Box):
    def __reduce_ex__(self, protocol):
        raise TypeError


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    content: object


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class ClonedDict(dict):
    def __deepcopy__(self, memo):
        return ClonedDict({key: x.clone() for key, x in self.items()})


def object_array(tensor):
    array = np.empty((2, 2), object)
    array[1, 0] = tensor
    return array


def local_class(tensor):
    class Local:
        def read(self):
            return self.content

    made = Local()
    made.content, made.lock, made.function = tensor, threading.Lock(), lambda: 0
    return made


def with_parent(tensor):
    parent = Box(tensor)
    parent.child = Box(weakref.ref(parent))
    return parent


def cycle(tensor):
    outer = ([],)
    outer[0].extend([outer, tensor])
    return outer


def content(box):
    return box.content


HOLDERS = {
    "own deepcopy": (CopiesItself, content),
    "own state": (PicklesAsNumbers, content),
    "no pickling": (RefusesPickling, content),
    "frozen slots": (Frozen, content),
    "attribute dict": (lambda x: AttributeDict(content=x), content),
    "dict with deepcopy": (lambda x: ClonedDict(x=x), lambda x: x["x"]),
    "namespace": (lambda x: types.SimpleNamespace(content=x), content),
    "default dict": (lambda x: collections.defaultdict(lambda: 0, x=x), lambda x: x["x"]),
    "user dict": (lambda x: collections.UserDict(x=x), lambda x: x["x"]),
    "read-only dict": (lambda x: types.MappingProxyType({"x": x}), lambda x: x["x"]),
    "dict view": (lambda x: collections.OrderedDict(x=x).values(), lambda x: next(iter(x))),
    "deque": (lambda x: collections.deque([x], 3), lambda x: x[x.maxlen - 3]),
    "frozenset": (lambda x: frozenset([x]), lambda x: next(iter(x))),
    "return type": (lambda x: x.max(0), lambda x: x.values),
    "object array": (object_array, lambda x: x[1, 0]),
    "partial": (lambda x: functools.partial(content, Box(x)), lambda x: x()),
    "method of a local class": (lambda x: local_class(x).read, lambda x: x()),
    "weak parent": (with_parent, lambda x: x.child.content().content),
    "cycle": (cycle, lambda x: x[0][0][0][1]),
}


@pytest.mark.parametrize("name", HOLDERS)
def test_no_container_hides_a_tensor_or_is_changed(name):
    make, read = HOLDERS[name]
    sample = make(torch.ones(2))
    (batch,) = stoker.DataLoader([sample], collate_fn=first, device="meta")
    assert type(batch) is type(sample)
    assert (read(batch).is_meta, read(sample).is_cpu) == (True, True)


@pytest.mark.parametrize("rest", [[], [Box(np.ones(2)), Box(threading.Lock()), ["text"]]])
def test_a_repeated_tensor_stays_one_and_the_rest_is_not_copied(rest):
    tensor = torch.ones(2)
    one, same, *others = map_tensors([tensor, tensor, *rest], torch.clone)
    assert one is same is not tensor
    assert list(map(id, others)) == list(map(id, rest))


@pytest.mark.filterwarnings("ignore:.*(parse|nested tensors|quantize):UserWarning")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8),
        torch.Tensor.to_sparse,
        torch.Tensor.requires_grad_,
        lambda x: torch.nested.nested_tensor([x, x[:1]]),
    ],
)
def test_the_side_stream_leaves_what_it_cannot_guard_to_the_trainers(monkeypatch, make):
    monkeypatch.setattr(stages, "_side_stream", lambda _device: None)
    copier, tensor = stages.CudaCopier(torch.device("cuda:0")), make(torch.ones(2))
    assert copier.copy(tensor) is tensor
    copier.device = tensor.device
    assert copier.claim(tensor) is tensor  # `record_stream` would raise


def test_the_datasets_own_sample_is_left_on_the_cpu():
    sample = Box(torch.ones(2))
    (batch,) = stoker.DataLoader([sample], collate_fn=first, device="meta")
    assert (batch.content.is_meta, sample.content.is_cpu) == (True, True)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_transform_runs_in_the_trainer_after_the_copy(workers):
    def transform(batch):
        return batch.device.type, threading.current_thread().name

    options = {"num_workers": workers, "device": "meta", "device_transform": transform}
    assert set(stoker.DataLoader(Calls(big), **options)) == {("meta", "MainThread")}


@pytest.mark.parametrize("make", [stoker.DataLoader, stoker.resident])
@pytest.mark.parametrize(
    ("device", "text"), [("cuda:99", "does not exist"), ("gpu", "a name such as")]
)
def test_a_missing_device_is_an_error_at_construction(make, device, text):
    with pytest.raises(ValueError, match=text):
        make(Calls(int), device=device)


class SlowCopier:
    """A stream whose copies happen only when it is waited for, as late as a GPU's could."""

    def __init__(self, device):
        self.device = device
        self.queued, self.log, self.copied = [], [], threading.Semaphore(0)

    def copy(self, tensor):
        target = torch.full_like(tensor, -1)
        self.queued.append((weakref.ref(tensor), target))
        return target

    def wait(self):
        while self.queued:
            source, target = self.queued.pop()
            assert source() is not None, "the buffer was given back before its copy was done"
            target.copy_(source())
            self.log.append(("copied", int(target.max()), threading.current_thread().name))
        self.copied.release()

    def claim(self, tensor):
        self.log.append(("claimed", int(tensor.max()), threading.current_thread().name))
        return tensor


def test_the_next_batch_is_copied_during_the_step_and_its_buffer_held_until_then(monkeypatch):
    copier = SlowCopier(None)
    monkeypatch.setattr("stoker.engine.device.copier_for", lambda _device: copier)
    batches = iter(
        stoker.DataLoader(Calls(big, 40), num_workers=1, prefetch_factor=8, device="cpu")
    )
    scheduler = batches._executor._scheduler
    while any(task.result is None for task in scheduler.tasks.values()):
        batches._executor._absorb(PATIENCE)
    seen = [next(batches)]
    assert copier.copied.acquire(timeout=PATIENCE) and copier.copied.acquire(timeout=PATIENCE)
    assert sorted(copier.log) == [
        ("claimed", 0, "MainThread"),
        ("copied", 0, "stoker-copy_0"),
        ("copied", 1, "stoker-copy_0"),  # and no further, though eight are loaded
    ]
    assert [batch.unique().item() for batch in (*seen, *batches)] == list(range(40))


class CountingCopier(SlowCopier):
    def copy(self, tensor):
        return torch.tensor(torch.get_num_threads())


def test_only_the_copying_thread_is_limited_to_one_core(monkeypatch):
    monkeypatch.setattr(stages, "copier_for", CountingCopier)
    before, seen = torch.get_num_threads(), []
    torch.set_num_threads(2)
    try:
        assert list(stoker.DataLoader(Calls(big, 2), num_workers=1, device="cpu")) == [1, 1]
        later = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
        later.start()
        later.join()
        assert (torch.get_num_threads(), seen) == (2, [2])
    finally:
        torch.set_num_threads(before)


OUTLIVING = """
import threading, torch, stoker
from stoker.engine import device
from test_device import SlowCopier

def train():
    threading.main_thread().join()
    device.copier_for = SlowCopier
    torch.accelerator.current_device_index = lambda: 0
    torch.accelerator.set_device_index = lambda _: None
    print(device.Pinner().submit("pinned")())  # and its idle thread does not hold up the exit
    for options in [{"device": "cpu", "num_workers": 1}, {"threads": 2}]:
        print(torch.cat(list(stoker.DataLoader(range(4), 2, **options))).tolist())

threading.Thread(target=train).start()
"""


def test_a_training_thread_may_outlive_the_main_thread(tmp_path):
    source = f"import sys; sys.path.append({str(Path(__file__).parent)!r})\n{OUTLIVING}"
    assert run_script(tmp_path, source).splitlines() == ["pinned", *["[0, 1, 2, 3]"] * 2]


class DefaultIsGpu(TorchFunctionMode):
    """Refuses all but one generator for a tensor with no device given, as a default GPU would."""

    def __init__(self, generator):
        self.generator = generator

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.randperm, torch.rand) and kwargs.get("device") is None:
            assert kwargs.get("generator") in (None, self.generator)
        return func(*args, **kwargs)


@pytest.mark.parametrize("workers", [0, 1, "auto"])
def test_shuffling_under_a_default_device_uses_only_the_users_generator(workers):
    shuffles._agrees.cache_clear()
    generator = torch.Generator()
    with DefaultIsGpu(generator):
        got, expected = (
            list(kind(range(8), 4, True, num_workers=count, generator=generator.manual_seed(0)))
            for kind, count in [(stoker.DataLoader, workers), (torch.utils.data.DataLoader, 0)]
        )
    assert_same(got, expected)


@pytest.mark.parametrize("workers", [0, 1])
def test_stokers_own_loaders_work_under_a_default_device(workers):
    samples = [big(index) for index in range(4)]
    with torch.device("meta"):
        table = stoker.resident(samples, "cpu", num_workers=workers)
        cached = stoker.cache(samples)
        cached.preload(progress=False)
        got = [table[3], cached[3]]
    assert_same(got, [samples[3]] * 2)


def test_a_default_tensor_type_on_the_gpu_turns_off_what_assumes_the_cpu(monkeypatch):
    loader = stoker.DataLoader(Calls(big), 4, shuffle=True)
    assert shuffles.applies(loader.batch_sampler)
    *stacks, default_device = torch_internals.MODE_READERS
    assert default_device is torch._C._get_default_device
    monkeypatch.setattr(torch_internals, "MODE_READERS", [*stacks, lambda: "cuda"])
    assert not shuffles.applies(loader.batch_sampler)


@gpu
def test_a_dropped_batch_is_not_overwritten_under_a_queued_kernel():
    sums = []
    for batch in stoker.DataLoader(Calls(big, 64), num_workers=2, device="cuda"):
        torch.cuda._sleep(50_000_000)  # the sum below runs long after the batch is dropped
        sums.append(batch.mean())
        del batch
    assert torch.stack(sums).tolist() == list(range(64))


def record(index):
    return {"x": torch.full((2, 3), index), "pair": Pair(index / 2, [index, True])}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=gpu)])
@pytest.mark.parametrize("sample", [record, big, lambda i: (big(i).numpy(), i)])
@pytest.mark.parametrize("kind", [stoker.DataLoader, torch.utils.data.DataLoader])
def test_a_resident_dataset_gives_its_sources_batches(device, sample, kind):
    order = [-1, 299, *range(0, 300, 7)]
    expected = list(torch.utils.data.DataLoader([sample(i) for i in range(300)], 8, sampler=order))
    got = list(kind(stoker.resident(Calls(sample, 300), device), 8, sampler=order))
    assert_same(map_tensors(got, torch.Tensor.cpu), expected)


@pytest.mark.parametrize("device", ["cpu", *DEVICES])
def test_a_resident_batch_is_one_gather(device, monkeypatch):
    table = stoker.resident(Calls(record), device)
    monkeypatch.setattr(torch, "stack", None)
    (batch,) = stoker.DataLoader(table, 8, num_workers="auto")
    assert (batch["x"].shape, batch["x"].device.type) == ((8, 2, 3), device)


def test_resident_refuses_with_both_sizes(monkeypatch):
    monkeypatch.setattr("stoker.system.limits.free_memory", lambda: 2_000_000)
    with pytest.raises(MemoryError, match=r"takes 6\.6 MB, and cpu has 2\.0 MB free"):
        stoker.resident(Calls(big, 100), "cpu")


def test_resident_warns_that_it_freezes_a_random_transform():
    with pytest.warns(stoker.StokerWarning, match="freezes"):
        stoker.resident(Calls(noisy), "cpu")


@pytest.mark.parametrize(
    ("dataset", "text"),
    [
        (Calls(lambda i: {"name": "x"}), r"sample\['name'\] is text"),
        (Calls(lambda i: torch.ones(1 + i // 256), 300), "at index 256"),
        (Shards([3]), "map-style"),
    ],
)
def test_resident_explains_what_it_cannot_hold(dataset, text):
    with pytest.raises((TypeError, ValueError), match=text):
        stoker.resident(dataset, "cpu")


def quantized(index):
    return torch.quantize_per_tensor(torch.full((3,), float(index)), 0.5, 0, torch.qint8)


@pytest.mark.filterwarnings("ignore:.*(quantize|TypedStorage):UserWarning")
def test_quantized_samples_are_stacked_in_workers_and_refused_by_resident():
    expected = [x.int_repr() for x in torch.utils.data.DataLoader(Calls(quantized), 4)]
    for workers in 1, "auto":
        loader = stoker.DataLoader(Calls(quantized), 4, num_workers=workers, device="cpu")
        assert_same([x.int_repr() for x in loader], expected)
    with pytest.raises(TypeError, match="holds only dense"):
        stoker.resident(Calls(quantized), "cpu")
