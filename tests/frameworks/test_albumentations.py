"""albumentations' pipelines own their generators, and keep scratch state between calls."""

import albumentations
import numpy as np
import pytest
import torch
from support import assert_parity, seed_all

import stoker

IMAGE = np.arange(768, dtype="float32").reshape(16, 16, 3)


class Crops:
    def __init__(self, *seeds):
        steps = albumentations.RandomCrop, albumentations.CenterCrop
        self.pipelines = [
            albumentations.Compose([steps[0](8, 8), steps[1](4, 4)], seed=seed) for seed in seeds
        ]

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return [pipeline(image=IMAGE)["image"].copy() for pipeline in self.pipelines]


def epoch(*seeds, workers="auto"):
    seed_all(0)
    loader = stoker.DataLoader(Crops(*seeds), 8, num_workers=workers, schedule="dynamic")
    return [torch.cat(column) for column in zip(*loader, strict=True)]


@pytest.mark.filterwarnings("error::stoker.StokerWarning")
def test_seeds_count_under_auto_and_nothing_warns():
    one, same, other = epoch(1, 1, 2)
    assert torch.equal(one, same)
    assert not torch.equal(one, other)
    assert not torch.equal(one, epoch(3)[0])
    assert len(one.unique(dim=0)) > 16
    assert torch.equal(one, epoch(1, 1, 2, workers=3)[0])


@pytest.mark.filterwarnings("ignore::stoker.StokerWarning")
def test_an_integer_gives_torchs_batches():
    assert_parity(lambda kind: kind(Crops(1, 2), 8, num_workers=2))
