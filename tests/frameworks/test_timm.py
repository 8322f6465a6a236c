"""timm's own dataset, transforms and loader."""

import pytest
import timm.data
import torch
from deferring import picture
from support import assert_same, seed_all

import stoker


@pytest.fixture
def folder(tmp_path):
    for at in range(24):
        (tmp_path / str(at % 2)).mkdir(exist_ok=True)
        picture(at, (120, 90)).convert("RGB").save(tmp_path / str(at % 2) / f"{at}.jpg")
    return tmp_path


@pytest.mark.parametrize("prefetches", [False, True])
@pytest.mark.parametrize("options", [{}, {"is_training": True, "auto_augment": "rand-m9"}])
def test_patch_gives_timms_batches(folder, prefetches, options):
    def epochs():
        seed_all(0)
        dataset = timm.data.create_dataset("", str(folder))
        given = {"use_prefetcher": prefetches, "num_workers": 2, "device": torch.device("cpu")}
        loader = timm.data.create_loader(dataset, (3, 64, 64), 8, **given | options)
        return [list(loader) for _ in range(2)]

    expected = epochs()
    with stoker.patch(cache_bytes="10MB"):
        assert_same(epochs(), expected)
    name, stats = list(stoker.report().items())[-1]
    assert "over ImageDataset, first read at test_timm.py" in name
    assert (stats.batches, stats.cache_hits) == (6, 24)
