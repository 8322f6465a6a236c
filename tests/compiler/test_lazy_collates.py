"""Collate functions of the user's, on samples whose image tensors are still lazy."""

import collections
import copy
import pickle

import pytest
import torch
from compiling import described
from deferring import always_deferring, compare, reading, write_photos
from support import FORK, assert_parity, seed_all
from torch.utils.data import default_collate

import stoker
from stoker.compiler.lazy import collating
from stoker.compiler.lowerings.tensors import LazyTensor

TENSOR = "torch.from_numpy(np.array(Image.open(path).convert('RGB'){})).permute(2, 0, 1)"
RAGGED = TENSOR.format("") + ".contiguous().float()"
SQUARE = TENSOR.format(".resize((24, 20))") + ".contiguous().float()"
Named = collections.namedtuple("Named", "image label")


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return write_photos(tmp_path_factory.mktemp("photos"))


@pytest.fixture
def computed(monkeypatch):
    """Lists the lazy tensors that get memory of their own."""
    made, compute = [], LazyTensor.compute
    monkeypatch.setattr(LazyTensor, "compute", lambda x: made.append(1) or compute(x))
    return made


def stacks(samples):
    return torch.stack([image for image, _ in samples]), [label for _, label in samples]


def around_default(samples):
    images, labels = default_collate([x for x in samples if x is not None])
    return images + torch.rand(1), labels


def copies(samples):
    images, labels = zip(*samples, strict=True)
    height, width = max(x.shape[1] for x in images), max(x.shape[2] for x in images)
    batch = torch.zeros(len(images), 3, height, width)
    for row, image in zip(batch, images, strict=True):
        row[:, : image.shape[1], : image.shape[2]].copy_(image)
    return batch, labels


def assigns(samples):
    batch = torch.full((len(samples), 3, 99, 99), -1.0)
    for at, (image, _) in enumerate(samples):
        _, height, width = image.shape
        batch[at, ..., -height:, 2 : 2 + width] = image
    return batch.resize_(2 * batch.numel())[: batch.numel() // 2].clone()


@pytest.mark.parametrize(
    ("image", "collate"),
    [(SQUARE, stacks), (SQUARE, around_default), (RAGGED, copies), (RAGGED, assigns)],
)
def test_images_are_rendered_straight_into_the_batch(paths, image, collate, computed):
    dataset = reading(paths, f"{image}, i")
    compare(dataset, collate_fn=collate)
    assert not computed
    assert "collate function is" in str(stoker.DataLoader(dataset, 4, collate_fn=collate).explain())
    with always_deferring():
        assert_parity(lambda kind: kind(dataset, 3, True, collate_fn=collate, num_workers=1), 1)


def only_default(samples):
    return default_collate(samples)


@pytest.mark.parametrize(
    "sample",
    [
        "x",
        "{'image': x, 'name': path, 'more': [x, (path, i / 2)]}",
        "x, path, {'a': x} if i else {'a': x, 'b': 1}",
        "x, {'a': x, 'b': 1} if i != 5 else {'a': x}",
        "(x, i) if i != 5 else (x,)",
        "(x, i) if i != 5 else [x, i]",
        "(x, i) if i != 4 else self.named(x, i)",
        "x if i != 5 else torch.sort(x).values",
        "x if i != 4 else x.double()",
        "x if i != 5 else x[:2]",
        "x if i != 5 else None",
        "x if i != 5 else x.numpy()",
        "x.permute(1, 2, 0)",
        TENSOR.format(".resize((24, 20))"),
    ],
)
def test_the_default_collate_inside_a_function(paths, sample):
    dataset = reading(paths, f"x = {SQUARE}\nreturn {sample}", named=Named)
    compare(dataset, collate_fn=only_default, fails=None)


def changes_samples_afterwards(samples):
    batch = default_collate(samples)
    for image, _ in samples:
        image.mul_(2)
    return batch, samples[0][0]


def changes_the_batch(samples):
    images = default_collate(samples)[0]
    images[0] += 1
    return images, images, samples[0][0]


def changes_the_copy(samples):
    batch = torch.zeros(3, 20, 24)
    batch.copy_(samples[0][0]).add_(1)
    samples[0][0].add_(5)
    return batch, samples[0][0]


def hands_samples_on(samples):
    return repr(samples), copy.copy(samples), list(map(type, samples[0]))


def sorts(samples):
    samples.sort(key=lambda sample: float(sample[0].sum()))
    return default_collate(samples)


def leaves_inference_mode(samples):
    with torch.inference_mode():
        images = default_collate(samples)[0]
    return images.is_inference()


def raises(samples):
    return samples[9]


@pytest.mark.parametrize(
    "collate",
    [
        changes_samples_afterwards,
        changes_the_batch,
        changes_the_copy,
        hands_samples_on,
        sorts,
        leaves_inference_mode,
        raises,
        list,
        lambda samples: samples,
        lambda samples: tuple(zip(*samples, strict=True)),
    ],
)
def test_the_function_cannot_tell(paths, collate):
    compare(reading(paths, f"{SQUARE}, i"), collate_fn=collate, fails=collate is raises)


@pytest.mark.parametrize(
    "collate",
    [
        lambda samples: zip(*samples, strict=True),
        lambda samples: map(default_collate, zip(*samples, strict=True)),
        lambda samples: zip(*[dict(enumerate(x)).values() for x in samples], strict=True),
        lambda samples: zip(rest := iter(samples), rest, [next(rest)], strict=False),
    ],
)
def test_an_iterator_is_returned_as_one_that_a_worker_can_send(paths, collate):
    def epoch(kind):
        loader = kind(reading(paths, f"{SQUARE}, i"), 4, collate_fn=collate)
        return [(type(x), described([*pickle.loads(pickle.dumps(x))])) for x in loader]

    with always_deferring():
        assert epoch(stoker.DataLoader) == epoch(torch.utils.data.DataLoader)


def in_inference_mode():
    with torch.inference_mode():
        return torch.zeros(3, 20, 24)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.zeros(3, 20, 24, dtype=torch.uint8),
        lambda: torch.zeros(2, 3, 20, 24),
        lambda: torch.zeros(3, 20, 25),
        lambda: torch.zeros(20, 24, 3).permute(2, 0, 1),
        lambda: torch.zeros(3, 40, 30)[:, ::2, 3:27],
        lambda: torch.zeros(20, 24).expand(3, 20, 24),
        lambda: torch.zeros(3, 20, 24, requires_grad=True),
        lambda: torch.nn.Parameter(torch.zeros(3, 20, 24), requires_grad=False),
        lambda: torch.zeros(3, 20, 24).numpy(),
        in_inference_mode,
    ],
)
@pytest.mark.parametrize("key", [None, Ellipsis, [2, 1, 0], 7, slice(None, None, -1)])
def test_unusual_targets(paths, make, key):
    def collate(samples):
        target = make()
        if key is None:
            target.copy_(samples[0])
        else:
            target[key] = samples[0]
        return target

    compare(reading(paths[:2], SQUARE), 2, collate_fn=collate, fails=None)


def test_a_patched_method_is_called(paths, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "copy_", lambda target, _: target.fill_(7), raising=False)
    compare(reading(paths, f"{RAGGED}, i"), collate_fn=copies)


def test_a_batch_holds_a_bounded_amount(paths, computed, monkeypatch):
    monkeypatch.setattr(collating, "_MAX_HELD", 20_000)
    compare(reading(paths, f"{SQUARE}, i"), 8, collate_fn=stacks)
    assert 0 < len(computed) < 8


def test_skipped_samples_and_the_dynamic_schedule(paths):
    def epoch(**more):
        seed_all(0)
        return list(stoker.DataLoader(dataset, 4, collate_fn=around_default, **options, **more))

    dataset = reading(paths, f"x = {SQUARE}\nreturn x, 1 / (i - 5)")
    options = {"on_error": "skip", "drop_last": True, "schedule": "dynamic"}
    with always_deferring(), pytest.warns(stoker.StokerWarning):
        assert described(epoch(compile=True)) == described(epoch(compile=False))


def lists(samples):
    images, labels = zip(*samples, strict=True)
    return {"images": images, "first": images[0], "labels": labels}


def lists_and_grows(samples):
    return [image.resize_(2 * image.numel()).zero_() if i % 2 else image for image, i in samples]


@pytest.mark.parametrize("image", [RAGGED, TENSOR.format("") + ".float()"])
def test_listed_images_are_rendered_into_a_workers_buffers(paths, image, monkeypatch):
    monkeypatch.setattr(collating, "_MIN_PLACED", 0)
    monkeypatch.setattr("stoker.transport.buffers.SMALL_BYTES", 1024)
    dataset = reading(paths, f"{image}, i")
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    with always_deferring():
        assert_parity(lambda kind: kind(dataset, 3, collate_fn=lists_and_grows, **options), 1)
        copied, compute = FORK.Value("i"), LazyTensor.compute

        def counting(tensor):
            copied.value += 1
            return compute(tensor)

        monkeypatch.setattr(LazyTensor, "compute", counting)
        assert_parity(lambda kind: kind(dataset, 2, collate_fn=lists, **options), 1)
    assert copied.value <= 4 < len(dataset)  # the first batches are read in pieces, and weighed
