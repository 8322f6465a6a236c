"""Comparing a stream, or a dataset with `__getitems__`, with the same one under torch's loader."""

import itertools
import re
import warnings
from unittest import mock

import torch
from compiling import described
from deferring import lazy_runs, plain
from support import seed_all, trainer_draws

import stoker
from stoker.compiler.strategies import records

_MAX_BATCHES = 40


def outcomes(loader, epochs):
    """Return each batch's value or error, with the trainer's next draws."""
    seen = []
    for epoch in range(epochs):
        seed_all(epoch)
        batches = iter(loader)
        for _ in itertools.repeat(None, _MAX_BATCHES):
            try:
                result = described(plain(next(batches)))
            except StopIteration:
                break
            except stoker.StokerWarning:
                raise
            except Exception as error:
                text = str(error)
                if loader.num_workers:  # the rest is a traceback, and advice
                    text = re.findall(r"\n[\w.]+Error: .*", text)[-1]
                result = type(error), re.sub("0x[0-9a-f]+", "", text)
            seen.append((result, trainer_draws()))
    return seen


def compare(make, batch_size=4, *, epochs=1, fails=False, ours=None, **options):
    """Assert that both loaders give the same, and return stoker's, and its lazy runs here.

    Small images are deferred too.
    """
    theirs, dataset = make(), make()
    loader = stoker.DataLoader(dataset, batch_size, **(options | (ours or {})))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)
        expected = outcomes(torch.utils.data.DataLoader(theirs, batch_size, **options), epochs)
        with lazy_runs() as runs, mock.patch.object(records, "_VALUES_A_STEP", 0):
            got = outcomes(loader, epochs)
    assert expected and len(got) == len(expected)
    for at, (left, right) in enumerate(zip(got, expected, strict=True)):
        if left != right:  # pytest would take minutes over the difference
            raise AssertionError(f"batch {at}:\n{str(left)[:600]}\n{str(right)[:600]}")
    errors = [x for x, _ in expected if issubclass(x[0], Exception)]
    assert bool(errors) == fails, errors
    assert plain(getattr(dataset, "seen", None)) == plain(getattr(theirs, "seen", None))
    return loader, runs


def assert_fused(loader, runs):
    """Assert that steps were deferred, and that no line needed an image's pixels."""
    assert sum(run.deferred_steps for run in runs)
    explanation = loader.explain()
    assert explanation.deferred and not explanation.obstacles, explanation
