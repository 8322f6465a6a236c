import threading
import weakref

import pytest
from support import PATIENCE

from stoker.threads import ThreadPool


def test_calls_run_together_on_no_more_threads_than_allowed():
    barrier = threading.Barrier(3, timeout=PATIENCE)

    def meet(_):
        barrier.wait()
        return threading.current_thread()

    with ThreadPool(3, "test") as pool:
        threads = set(pool.map(meet, range(9)))
    assert len(threads) == 3
    assert not any(thread.is_alive() for thread in threads)


def test_an_error_reaches_the_caller_and_the_thread_goes_on():
    with ThreadPool(1, "test") as pool:
        with pytest.raises(ZeroDivisionError):
            pool.submit(divmod, 1, 0).result()
        assert pool.submit(int, "11", base=2).result() == 3


def test_shutdown_cancels_what_has_not_begun_and_refuses_more():
    pool, begun, go = ThreadPool(1, "test"), threading.Event(), threading.Event()
    running = pool.submit(lambda: begun.set() or go.wait(PATIENCE))
    waiting = pool.submit(int)
    assert begun.wait(PATIENCE)
    pool.shutdown(wait=False, cancel_futures=True)
    go.set()
    assert running.result() and waiting.cancelled()
    with pytest.raises(RuntimeError, match="shut down"):
        pool.submit(int)


def test_an_idle_thread_holds_no_argument_and_ends_with_its_pool():
    pool, argument, freed = ThreadPool(1, "test"), set(), threading.Event()
    weakref.finalize(argument, freed.set)
    thread = pool.submit(lambda _: threading.current_thread(), argument).result()
    del argument
    assert freed.wait(PATIENCE)
    del pool
    thread.join(PATIENCE)
    assert not thread.is_alive()
