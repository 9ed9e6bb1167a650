"""The lines in which threads wait: for memory, and for a thread that reads."""

import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from qem_dask.util import threads
from qem_dask.util.threads import Budget, taking_a_ticket, within_memory


def ticketed_contexts(count):
    contexts = []
    for _ in range(count):
        with taking_a_ticket():
            contexts.append(contextvars.copy_context())
    return contexts


def started_in_reverse(work, waiting):
    """Call `work(n)` under the n-th ticket, the last first, each once the one before is in line."""
    started = []
    for number, context in reversed(list(enumerate(ticketed_contexts(3)))):
        started.append(threading.Thread(target=context.run, args=(work, number)))
        started[-1].start()
        while waiting() < len(started):
            time.sleep(0.001)
    return started


def test_memory_goes_to_the_oldest_task():
    budget, served = Budget(lambda: 10), []

    def work(number):
        with budget.holding(10):
            served.append(number)

    with budget.holding(10):
        started = started_in_reverse(work, lambda: len(budget._waiting))
    for thread in started:
        thread.join()
    assert served == [0, 1, 2]


def test_the_oldest_task_reads_first(monkeypatch):
    pool, served, is_free = threads._OldestFirstPool(1, "test"), [], threading.Event()
    monkeypatch.setattr(threads, "_reading_pool", lambda: (pool, Budget(lambda: 10)))
    pool.submit(is_free.wait)
    while pool._waiting:
        time.sleep(0.001)
    started = started_in_reverse(
        lambda number: within_memory([partial(served.append, number)], 1), lambda: len(pool._waiting)
    )
    is_free.set()
    for thread in started:
        thread.join()
    assert served == [0, 1, 2]


def test_small_jobs_do_not_wait_for_memory(monkeypatch):
    pool, budget = threads._OldestFirstPool(1, "test"), Budget(lambda: 10)
    monkeypatch.setattr(threads, "_reading_pool", lambda: (pool, budget))
    with budget.holding(10):
        assert within_memory([int], 10, small=1) == [0]


def test_an_interrupted_request_leaves_the_line(monkeypatch):
    budget = Budget(lambda: 10)

    def interrupt(event):
        raise KeyboardInterrupt

    with budget.holding(6):
        with monkeypatch.context() as patch:
            patch.setattr(threading.Event, "wait", interrupt)
            with pytest.raises(KeyboardInterrupt), budget.holding(6):
                pytest.fail("it does not fit")
        with budget.holding(4):
            assert budget._reserved == 10
    assert budget._reserved == 0


def test_a_job_that_was_interrupted_on_its_way_in_is_dropped_and_holds_up_no_other(monkeypatch):
    pool, served = threads._OldestFirstPool(1, "test"), []

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(ThreadPoolExecutor, "submit", interrupt)
        with pytest.raises(KeyboardInterrupt):
            pool.submit(served.append, "interrupted")
    pool.submit(served.append, "next").result(5)
    assert served == ["next"]
