"""Following long work from outside, and giving it up. Threads of our pools inherit the follower."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from qem_dask.util.threads import Result

ProgressCallback = Callable[[float], None]
_follower: ContextVar[ProgressCallback] = ContextVar("follower", default=lambda share: None)


@contextmanager
def reporting_to(follower: ProgressCallback) -> Iterator[None]:
    """`follower` is told what share of each pass over a scan is done. It may raise, which ends the work."""
    token = _follower.set(follower)
    try:
        yield
    finally:
        _follower.reset(token)


def report_share(share: float) -> None:
    _follower.get()(share)


def with_progress(jobs: Sequence[Callable[[], Result]]) -> list[Callable[[], Result]]:
    """The same jobs, as one pass."""
    finished: list[object] = []

    def run(job: Callable[[], Result]) -> Result:
        report_share(len(finished) / len(jobs))  # so that none begins once the work is given up
        result = job()
        finished.append(job)
        report_share(len(finished) / len(jobs))
        return result

    return [partial(run, job) for job in jobs]
