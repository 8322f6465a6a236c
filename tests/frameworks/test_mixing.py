"""torchvision's MixUp and CutMix, in a collate function whose batch is still lazy."""

import pytest
import torch
from deferring import always_deferring, compare, reading, write_photos
from support import assert_parity
from torch.utils.data import default_collate
from torchvision.transforms import v2

from stoker.compiler.lowerings import mixing


@pytest.fixture(scope="module")
def make(tmp_path_factory):
    def dataset(label="i % 3", dtype=torch.float32):
        steps = v2.Compose([v2.Resize((20, 26)), v2.ToTensor(), v2.ToDtype(dtype, scale=True)])
        return reading(paths, f"self.steps(Image.open(path).convert('RGB')), {label}", steps=steps)

    paths = write_photos(tmp_path_factory.mktemp("photos"))
    return dataset


@pytest.fixture
def mixed(monkeypatch):
    """Lists the batches that are mixed in place."""
    made, mix = [], mixing._mixed
    monkeypatch.setattr(mixing, "_mixed", lambda *given: made.append(1) or mix(*given))
    return made


def either():
    return v2.RandomChoice([v2.MixUp(alpha=0.7, num_classes=3), v2.CutMix(num_classes=3)])


@pytest.mark.parametrize("size", [1, 2, 5])
@pytest.mark.parametrize("label", ["i % 3", "torch.eye(3)[i % 3]"])
def test_a_lazy_batch_is_mixed_in_place(make, size, label, mixed):
    def keeps_both(samples):
        batch = default_collate(samples)
        return mix(batch), batch

    mix = either()
    for collate in keeps_both, lambda samples: mix(*default_collate(samples)):
        mixed.clear()
        compare(make(label), size, collate_fn=collate)
        assert len(mixed) == -(-8 // size)


def test_in_a_worker(make):
    options = {"collate_fn": lambda x: mix(*default_collate(x)), "num_workers": 1}
    mix, dataset = either(), make()
    with always_deferring():
        assert_parity(lambda kind: kind(dataset, 3, **options), 1)


class Twice(v2.MixUp):
    def make_params(self, _inputs):
        return {"lam": 2}

    _get_params = make_params


@pytest.mark.parametrize(
    ("mix", "options"),
    [
        (Twice(num_classes=3), {}),
        (v2.MixUp(), {}),
        (v2.MixUp(num_classes=2), {}),
        (v2.MixUp(num_classes=2), {"label": "torch.ones(3)"}),
        (v2.MixUp(num_classes=3), {"label": "path"}),
        (v2.MixUp(num_classes=3), {"dtype": torch.uint8}),
        (v2.MixUp(num_classes=3), {"dtype": torch.float64}),
        (v2.MixUp(num_classes=3), {"dtype": torch.bfloat16}),
        (v2.CutMix(num_classes=3, labels_getter=lambda x: x[0]), {}),
    ],
)
def test_unusual_settings_and_errors(make, mix, options):
    compare(make(**options), collate_fn=lambda x: mix(*default_collate(x)), fails=None)


def test_a_patched_method_is_called(make, monkeypatch):
    mix = v2.MixUp(num_classes=3)
    monkeypatch.setattr(v2.MixUp, mixing._APPLY, lambda _self, value, _params: value + 1)
    compare(make(), collate_fn=lambda x: mix(*default_collate(x)))
