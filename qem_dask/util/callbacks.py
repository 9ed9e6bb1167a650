"""A progress callback for long work, which may also cancel it.

The threads of our pools inherit the callback.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial

from qem_dask.util.threads import Result

ProgressCallback = Callable[[float], None]
_callback: ContextVar[ProgressCallback] = ContextVar("callback", default=lambda share: None)


@contextmanager
def reporting_to(callback: ProgressCallback) -> Iterator[None]:
    """Tell `callback` what share of each pass over a scan is done. It may raise, which ends the work."""
    token = _callback.set(callback)
    try:
        yield
    finally:
        _callback.reset(token)


def report_share(share: float) -> None:
    _callback.get()(share)


def with_progress(jobs: Sequence[Callable[[], Result]]) -> list[Callable[[], Result]]:
    """Wrap jobs so that they report their progress as one pass."""
    finished: list[object] = []

    def run(job: Callable[[], Result]) -> Result:
        report_share(len(finished) / len(jobs))  # so that none begins once the work is given up
        result = job()
        finished.append(job)
        report_share(len(finished) / len(jobs))
        return result

    return [partial(run, job) for job in jobs]
