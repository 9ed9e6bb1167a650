"""Every thread pool of the package, and what keeps threads within bounds and safe across a fork."""

import contextvars
import itertools
import os
import threading
from bisect import insort
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, TypeVar

from qem_dask.util.memory import MIB, available_memory

Result = TypeVar("Result")
# Enough to keep a GPU fed. More readers would only trade the GIL.
_MOST_READERS, _MOST_READ_AHEAD = 16, 1280 * MIB
POLL_SECONDS = 0.1
_nesting = threading.local()
_tickets = itertools.count()
_ticket = contextvars.ContextVar[int]("ticket")
_PlaceInLine = tuple[int, int]


def usable_cores() -> int:
    from dask.system import CPU_COUNT  # it knows about affinity and container quotas

    return int(CPU_COUNT)


def per_process(make: Callable[..., Result]) -> Callable[..., Result]:
    """Decorate a function to compute each value once in a process.

    A forked child makes its own, since it inherits no threads and no GPU.
    """
    locks: dict[int, threading.RLock] = {}
    made: dict[tuple[object, ...], Result] = {}

    @wraps(make)
    def get(*arguments: object) -> Result:
        key = (os.getpid(), *arguments)
        if key not in made:
            with locks.setdefault(os.getpid(), threading.RLock()):
                if key not in made:
                    made[key] = make(*arguments)
        return made[key]

    return get


def serially(jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    return [job() for job in jobs]


def in_parallel(
    jobs: Sequence[Callable[[], Result]], interrupt: Callable[[], None] | None = None
) -> list[Result]:
    """Run jobs on the process's cores. None is still running when this returns or raises.

    After Ctrl-C, `interrupt` is called to make the running jobs end sooner.
    """
    if len(jobs) < 2:
        return serially(jobs)
    return _run_on(_shared_pool(getattr(_nesting, "depth", 0)), jobs, interrupt)


def within_memory(jobs: Sequence[Callable[[], Result]], size: int, *, small: int = 0) -> list[Result]:
    """Run jobs that each read `size` bytes in parallel.

    The jobs of all callers share one budget of memory. The first `small` jobs need next to none.
    """
    pool, budget = _reading_pool()

    def within_budget(job: Callable[[], Result]) -> Result:
        with budget.holding(size):
            return job()

    return _run_on(pool, [*jobs[:small], *(partial(within_budget, job) for job in jobs[small:])])


@contextmanager
def taking_a_ticket() -> Iterator[None]:
    """Let the jobs of this context overtake those of later ones, where they wait for memory or to read.

    Tasks that start together get to those lines in any order, but their results are needed in order.
    """
    token = _ticket.set(next(_tickets))
    try:
        yield
    finally:
        _ticket.reset(token)


def _place_in_line() -> _PlaceInLine:
    """Order by the context's ticket, if it has one, and then by arrival."""
    arrival = next(_tickets)
    return _ticket.get(arrival), arrival


class _OldestFirstPool(ThreadPoolExecutor):
    """A pool that starts its jobs by their place in line."""

    def __init__(self, threads: int, name: str) -> None:
        super().__init__(threads, name)
        self._lock = threading.Lock()  # Ctrl-C can leave a PriorityQueue's lock held, but not this one
        self._waiting: list[tuple[_PlaceInLine, Callable[[], Any], Future[Any]]] = []

    def submit(self, function: Callable[..., Result], /, *arguments: Any, **options: Any) -> Future[Result]:
        job: Callable[[], Any] = partial(function, *arguments, **options)
        future: Future[Any] = Future()
        try:
            with self._lock:
                insort(self._waiting, (_place_in_line(), job, future))
            super().submit(self._run_waiting)
        except BaseException:
            future.cancel()
            raise
        return future

    def _run_waiting(self) -> None:
        """Run jobs until none waits. One would not do, since Ctrl-C can leave a job without its own call."""
        while True:
            with self._lock:
                if not self._waiting:
                    return
                _, job, future = self._waiting.pop(0)
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)
            del job, future  # an error's traceback holds this frame


def _run_on(
    pool: ThreadPoolExecutor,
    jobs: Sequence[Callable[[], Result]],
    interrupt: Callable[[], None] | None = None,
) -> list[Result]:
    futures: list[Future[Result]] = []
    try:
        futures.extend(pool.submit(contextvars.copy_context().run, job) for job in jobs)
        # A wait without an end can miss Ctrl-C, and on Windows always does.
        while wait(futures, POLL_SECONDS, "FIRST_EXCEPTION").not_done:
            if any(future.done() and future.exception() for future in futures):
                break
        return [future.result() for future in futures]
    except KeyboardInterrupt:
        if interrupt:
            interrupt()
        raise
    finally:
        wait([future for future in futures if not future.cancel()])
        futures.clear()  # a traceback would keep the results


@per_process
def _shared_pool(depth: int) -> ThreadPoolExecutor:
    """Return the pool for one depth of nesting, so that a job never waits for a thread of its own pool."""
    return ThreadPoolExecutor(usable_cores(), "qem", setattr, (_nesting, "depth", depth + 1))


@per_process
def _reading_pool() -> tuple[ThreadPoolExecutor, "Budget"]:
    budget = Budget(lambda: min(available_memory() // 4, _MOST_READ_AHEAD))
    return _OldestFirstPool(min(usable_cores(), _MOST_READERS), "qem-read"), budget


class Background:
    """A private thread pool. With a single thread, jobs run in the order given."""

    def __init__(self, name: str, threads: int = 1, *, overtakes: bool = False) -> None:
        """Start the pool.

        With `overtakes`, its jobs' calls of `in_parallel` use the pool for nested jobs, which is idle while
        other callers' long work fills the first.
        """
        self._pool = ThreadPoolExecutor(threads, f"qem-{name}", setattr, (_nesting, "depth", int(overtakes)))

    def start(self, job: Callable[[], Result]) -> Future[Result]:
        return self._pool.submit(contextvars.copy_context().run, job)

    def stop(self, *, wait: bool = True) -> None:
        """Drop the jobs that have not begun."""
        self._pool.shutdown(wait, cancel_futures=True)

    def close(self) -> None:
        """Stop without waiting for a job that is running."""
        self.stop(wait=False)


class Budget:
    """A semaphore counted in bytes, which serves requests by their place in line.

    A request for more than the whole budget waits until it is alone.
    """

    def __init__(self, total: Callable[[], int]) -> None:
        """Make a budget. `total` gives its size, and is asked again whenever nothing is reserved."""
        self._measure = total
        self._total = self._reserved = 0
        self._lock = threading.Lock()
        self._waiting: list[tuple[_PlaceInLine, int, threading.Event]] = []

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        granted = threading.Event()
        request = (_place_in_line(), size, granted)
        try:
            with self._lock:
                insort(self._waiting, request)
                self._grant()
            granted.wait()
            yield
        finally:
            with self._lock:
                if granted.is_set():
                    self._reserved -= size
                elif request in self._waiting:  # the wait was interrupted
                    self._waiting.remove(request)
                self._grant()

    def _grant(self) -> None:
        """Wake the first waiting requests, as far as they fit. Any other thread sleeps on."""
        while self._waiting:
            _, size, granted = self._waiting[0]
            if not self._reserved:
                self._total = self._measure()
            elif self._reserved + size > self._total:
                return
            del self._waiting[0]
            self._reserved += size
            granted.set()
