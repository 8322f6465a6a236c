"""OpenCV's threads under each schedule."""

import cv2
import numpy as np
import pytest
from support import Calls

import stoker


def blur(_index):
    cv2.GaussianBlur(np.zeros((1024, 1024, 3), np.uint8), (9, 9), 2)
    return cv2.getNumThreads()


@pytest.mark.parametrize(("workers", "context"), [(0, None), (2, "fork"), (2, "forkserver")])
def test_one_thread_under_the_dynamic_schedule(workers, context):
    cv2.setNumThreads(3)
    blur(0)  # so that the trainer has a pool, whose threads a fork lacks
    options = {"num_workers": workers, "multiprocessing_context": context}
    assert list(stoker.DataLoader(Calls(blur, 4), None, schedule="dynamic", **options)) == [1] * 4
    assert blur(0) == 3


def test_the_static_schedule_leaves_it_alone():
    cv2.setNumThreads(3)
    dataset = Calls(lambda _: cv2.getNumThreads(), 1)
    assert list(
        stoker.DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")
    ) == [3]
