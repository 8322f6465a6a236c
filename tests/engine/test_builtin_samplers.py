"""The shortcuts for torch's own samplers find what the general searches find."""

import random

import pytest
import torch
from torch.utils import data

import stoker
from stoker.engine.sampling import sampler_tree
from stoker.engine.sampling.sampler import LoaderSampler
from stoker.introspect import generators

DATASET = list(range(12))


def generator():
    return torch.Generator().manual_seed(1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"batch_size": None, "shuffle": True},
        {"shuffle": True, "generator": generator()},
        {"shuffle": True, "generator": torch.default_generator},
        {"sampler": data.RandomSampler(DATASET, generator=generator()), "generator": generator()},
        {"sampler": data.WeightedRandomSampler([1.0] * 12, 12, generator=generator())},
        {"sampler": data.DistributedSampler(DATASET, 2, 0)},
    ],
)
def test_the_same_samplers_and_generators_are_found(options):
    loader = stoker.DataLoader(DATASET, **{"batch_size": 4} | options)
    sampling = LoaderSampler(loader)
    roots = {"generator": loader.generator, "sampler": sampling.sampler}
    assert sampling.tree.is_flat
    assert sampling.owned == generators.find(roots, skip=[DATASET])
    assert sampling.tree.samplers == sampler_tree._search(sampling.sampler, DATASET)


@pytest.mark.parametrize(
    "change",
    [
        lambda loader: None,
        lambda loader: setattr(loader.sampler, "generator", generator()),
        lambda loader: setattr(loader.sampler, "_num_samples", 8),
        lambda loader: setattr(loader.batch_sampler, "sampler", data.SequentialSampler(DATASET)),
        lambda loader: setattr(loader, "generator", generator()),
    ],
)
def test_a_change_between_epochs_is_followed_and_resumed(change):
    def second_epoch(kind):
        torch.manual_seed(0)
        loader = kind(DATASET, 4, shuffle=True)
        list(loader)
        change(loader)
        return loader, iter(loader)

    expected = [batch.tolist() for batch in second_epoch(data.DataLoader)[1]]
    saver, batches = second_epoch(stoker.DataLoader)
    first, loader = next(batches).tolist(), stoker.DataLoader(DATASET, 4, shuffle=True)
    change(loader)
    loader.load_state_dict(saver.state_dict())
    assert [first, *(batch.tolist() for batch in loader)] == expected


def test_a_patched_sampler_class_is_run_and_resumed(monkeypatch):
    list(stoker.DataLoader(DATASET, 4, shuffle=True))
    monkeypatch.setattr(data.RandomSampler, "__iter__", lambda _: iter(random.sample(DATASET, 12)))
    random.seed(0)
    expected = [batch.tolist() for batch in data.DataLoader(DATASET, 4, shuffle=True)]
    random.seed(0)
    saver, loader = (stoker.DataLoader(DATASET, 4, shuffle=True) for _ in range(2))
    first = next(iter(saver)).tolist()
    loader.load_state_dict(saver.state_dict())
    assert [first, *(batch.tolist() for batch in loader)] == expected


def test_a_list_dataset_that_changes_between_epochs_resumes():
    dataset = list(range(12))
    saver = stoker.DataLoader(dataset, 4, shuffle=True)
    list(saver)
    dataset[0] = 100
    batches = iter(saver)
    next(batches)
    loader = stoker.DataLoader(dataset.copy(), 4, shuffle=True)
    loader.load_state_dict(saver.state_dict())
    assert [x.tolist() for x in loader] == [x.tolist() for x in batches]
