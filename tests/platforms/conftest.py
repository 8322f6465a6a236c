"""For Windows and macOS, and for Linux under `like_macos/`, where nothing is forked."""

import gc

import pytest

from stoker.pools.process.session import finish_stopped
from stoker.system import host
from stoker.system.memory import SharedMemory


@pytest.fixture(autouse=True)
def nothing_left_behind():
    assert not host.FORKS_SAFELY, "On Linux, run `make test-like-macos`."
    yield
    gc.collect()
    finish_stopped(wait=lambda session: session.stopped)
    assert not SharedMemory.addresses
