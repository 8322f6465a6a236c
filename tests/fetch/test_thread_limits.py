"""BLAS and OpenMP keep to one thread under the dynamic schedule, and only there."""

import numpy as np
import psutil
import pytest
import threadpoolctl
import torch
from support import FORK, SPAWN, Calls, assert_same, run_script

import stoker


def counts(_index=None):
    return {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}


def long_sum(index):
    values = np.random.default_rng(index).random(400_000, np.float32).astype(np.float64)
    return values @ np.sqrt(values)


@pytest.fixture(autouse=True)
def several_threads():
    with threadpoolctl.threadpool_limits(2):
        yield


@pytest.mark.parametrize(("workers", "context"), [(0, None), (2, FORK), (2, SPAWN), ("auto", None)])
def test_dynamic_loading_has_one_thread_and_the_trainer_keeps_its_own(workers, context):
    before = counts()
    options = {"schedule": "dynamic", "multiprocessing_context": context}
    for seen in stoker.DataLoader(Calls(counts, 3), None, num_workers=workers, **options):
        assert set(seen.values()) == {1}
        assert counts() == before


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "multiprocessing_context": FORK}])
def test_the_static_schedule_leaves_them_as_torch_does(options):
    kinds = stoker.DataLoader, torch.utils.data.DataLoader
    assert_same(*(list(kind(Calls(counts, 1), None, **options)) for kind in kinds))


def test_float_sums_are_the_same_at_every_count():
    inline, *others = (
        list(stoker.DataLoader(Calls(long_sum), 4, num_workers=workers, schedule="dynamic"))
        for workers in (0, 1, 3)
    )
    assert_same(others, [inline, inline])


def test_worker_init_fn_has_the_last_word():
    loader = stoker.DataLoader(
        Calls(counts, 1),
        None,
        num_workers=1,
        schedule="dynamic",
        worker_init_fn=lambda _: threadpoolctl.threadpool_limits(2, "blas"),
    )
    assert 2 in next(iter(loader)).values()


def test_limiting_starts_no_thread():
    dataset = Calls(lambda _: psutil.Process().num_threads(), 1)
    static, dynamic = (
        list(stoker.DataLoader(dataset, None, num_workers=1, schedule=schedule))
        for schedule in ("static", "dynamic")
    )
    assert dynamic == static


def test_a_library_that_a_worker_imports_later_is_told_too(tmp_path):
    source = """
        import os, stoker
        from support import Calls

        dataset = Calls(lambda _: os.environ["OMP_NUM_THREADS"], 1)
        print(*stoker.DataLoader(dataset, None, num_workers=1, schedule="dynamic"))
        print(os.environ["OMP_NUM_THREADS"])
    """
    assert run_script(tmp_path, source, OMP_NUM_THREADS="2").split() == ["1", "2"]
