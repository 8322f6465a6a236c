"""Reading the states of generators, and how often a dataset is searched for them."""

import random
from unittest import mock

import numpy as np
import torch
from support import Calls

import stoker
from stoker.introspect import generators, global_states


def test_the_global_states_are_the_libraries_own_after_any_step():
    rng, before = random.Random(0), np.random.get_bit_generator()
    steps = [
        np.random.rand,
        np.random.randn,  # every other call only uses up a stored deviate
        int,
        random.random,
        lambda: random.gauss(0, 1),
        lambda: random.seed(1),
        lambda: np.random.seed(1),
        lambda: np.random.get_bit_generator().random_raw(),
        lambda: np.random.set_bit_generator(rng.choice([np.random.MT19937, np.random.PCG64])(0)),
    ]
    try:
        for _ in range(200):
            rng.choice(steps)()
            state = generators.state_of(generators.GLOBALS["numpy"])
            np.testing.assert_equal(state, np.random.get_state(legacy=False))
            assert generators.state_of(generators.GLOBALS["random"]) == random.getstate()
            state["state"].get("key", np.zeros(1))[0] = 7
        assert global_states._memory_shows_changes()
    finally:
        np.random.set_bit_generator(before)


def test_an_epoch_searches_once_and_finds_a_new_generator():
    dataset = Calls(lambda _: dataset.rng.random(), 16)
    loader = stoker.DataLoader(dataset, 8, schedule="dynamic")
    epochs = []
    for _ in range(3):
        dataset.rng = np.random.default_rng(0)
        with mock.patch.object(generators, "find_used", wraps=generators.find_used) as search:
            epochs.append(torch.cat(list(loader)).tolist())
    assert len({x for epoch in epochs for x in epoch}) == 48
    assert search.call_count == 1
