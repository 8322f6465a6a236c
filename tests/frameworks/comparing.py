"""Comparing a cached loader with torch's, while the dataset's objects change."""

import logging
import random
import warnings
from collections.abc import Mapping

import numpy as np
import torch
from support import seed_all

import stoker


def described(value):
    """Return all that can be seen of a value, in a form that `==` compares."""
    if isinstance(value, torch.Tensor):
        data = value.as_subclass(torch.Tensor)
        return type(value), data.stride(), described(data.numpy().copy()), described(vars(value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides, value.tobytes()
    if isinstance(value, Mapping):
        items = [(type(key), key, described(x)) for key, x in value.items()]
        return type(value), items, type(value) is dict or described(vars(value))
    if isinstance(value, (list, tuple)):
        return type(value), [*map(described, value)]
    if type(value).__name__ == "Encoding":
        ranges = value.sequence_ids, value.n_sequences, described(value.overflowing)
        return value.ids, value.tokens, value.offsets, value.word_ids, value.type_ids, ranges
    return type(value), repr(value)


class Log(logging.Handler):
    def __init__(self):
        super().__init__()
        self.messages = []

    def emit(self, record):
        self.messages.append(record.getMessage())


def history(make, kind, changes, observe, epochs, **options):
    """Return the loader, and all that happens in its epochs. `changes` maps batches to edits."""
    seed_all(0)
    dataset, events, number, log = make(), [], 0, Log()
    loader = kind(dataset, 4, True, **options)
    logging.getLogger("transformers").addHandler(log)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        for _ in range(epochs):
            for batch in loader:
                seen = described(batch), described(observe(dataset)), [*log.messages]
                events.append((*seen, [str(x.message) for x in warned]))
                number += 1
                if number in changes:
                    changes[number](dataset)
            events.append((random.random(), np.random.rand(), torch.rand(1).item()))
    logging.getLogger("transformers").removeHandler(log)
    return loader, events


def hits_with_torchs_results(make, changes=(), observe=lambda _: None, epochs=3, **options):
    """Assert that the cache changes nothing that can be seen, and return its number of hits."""
    shared = {"num_workers": 0, "collate_fn": list}
    shared |= {name: options.pop(name) for name in shared if name in options}
    _, expected = history(make, torch.utils.data.DataLoader, changes, observe, epochs, **shared)
    options |= shared | {"cache_bytes": "64MB"}
    loader, got = history(make, stoker.DataLoader, changes, observe, epochs, **options)
    for at, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        assert ours == theirs, f"at event {at}"
    return loader.stats().cache_hits
