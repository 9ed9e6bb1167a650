"""Following long work from outside, and giving it up. Threads of our pools inherit the watcher."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from qem_dask.support.threads import Result

Watcher = Callable[[float], None]
_watcher: ContextVar[Watcher] = ContextVar("watcher", default=lambda share: None)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """`watcher` is told what share of each pass over a scan is done. It may raise, which ends the work."""
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def report_share(share: float) -> None:
    _watcher.get()(share)


def watched(jobs: Sequence[Callable[[], Result]]) -> list[Callable[[], Result]]:
    """The same jobs, as one pass."""
    finished: list[object] = []

    def run(job: Callable[[], Result]) -> Result:
        report_share(len(finished) / len(jobs))  # so that none begins once the work is given up
        result = job()
        finished.append(job)
        report_share(len(finished) / len(jobs))
        return result

    return [partial(run, job) for job in jobs]
