"""The runner of every command that takes folders: several files at a time, going on after a failure.

A command lists its items, and gives `run_batch` the work for one. To resume is the work's own job: it skips
what it finds done, or what a `Checkpoint` holds.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

from qem_dask.errors import DamagedFileError, QemError, StillBeingWrittenError
from qem_dask.execution.run import Run
from qem_dask.reports.base import Failure, Report
from qem_dask.reports.batch import BatchReport
from qem_dask.storage.files import reusing_listings
from qem_dask.storage.urls import Url, reported
from qem_dask.util.text import with_notes
from qem_dask.util.threads import Background, Result

# While one file plans, syncs or publishes, the other keeps the workers busy. A cluster gets one
# for each worker, so that each has a sink, and one more.
_FILES_AT_ONCE = 2
_on_failure: ContextVar[Callable[[Failure], None]] = ContextVar("on failure", default=lambda failure: None)


class BatchItem(Protocol):
    """What the runner needs to know of one file's work."""

    @property
    def source(self) -> Path | Url: ...

    @property
    def output(self) -> Path | None: ...


AnyItem = TypeVar("AnyItem", bound=BatchItem)
AnyReport = TypeVar("AnyReport", bound=Report)


def run_batch(
    run: Run,
    items: Sequence[AnyItem],
    work: Callable[[Run, AnyItem], AnyReport | None],
    *,
    goes_last: Callable[[AnyItem], bool] = lambda item: False,
) -> BatchReport[AnyReport]:
    """Do `work` on each item, and report in the items' order. An error is recorded, and the others go on.

    `work` returns None for an item that an interrupted run has checked. An item for which `goes_last` is true
    begins only when the others have ended.
    """
    started = time.perf_counter()
    outcomes: dict[int, AnyReport | Failure | None] = {}

    def attempt(index: int) -> None:
        item = items[index]
        try:
            outcomes[index] = work(replace(run, warnings=[]), item)
        except Exception as error:  # a fault of ours with one file must not cost the night's other scans
            outcomes[index] = failure = failure_of(item, error)
            _on_failure.get()(failure)
        advance(1)

    with run.progress.counting("Files", len(items)) as advance, reusing_listings(time.monotonic()):
        for is_last in (False, True):
            turn = (index for index, item in enumerate(items) if goes_last(item) == is_last)
            several_at_once(run, [partial(attempt, index) for index in turn])
    in_order = [outcomes[index] for index in range(len(items))]
    return BatchReport(
        reports=tuple(each for each in in_order if each is not None and not isinstance(each, Failure)),
        failures=tuple(each for each in in_order if isinstance(each, Failure)),
        checked_earlier=tuple(
            reported(item.source) for index, item in enumerate(items) if outcomes[index] is None
        ),
        seconds=time.perf_counter() - started,
    )


def several_at_once(run: Run, jobs: Sequence[Callable[[], Result]]) -> list[Result]:
    """Run jobs that each write or check one file, enough of them at a time to keep the workers busy."""
    if not jobs:
        return []
    at_once = _FILES_AT_ONCE
    if run.cluster:
        # Checking the workers here makes a faulty cluster one error, and not one for each file.
        with run.workers([]) as workers:
            at_once = len(workers.members) + 1
    threads = Background("file", at_once)
    try:
        return [started.result() for started in list(map(threads.start, jobs))]
    except KeyboardInterrupt as interrupt:
        run.stopping.set()
        interrupt.add_note("Run the same command again to resume.")
        raise
    finally:
        threads.stop()


def failure_of(item: BatchItem, error: Exception) -> Failure:
    is_expected = isinstance(error, QemError)
    return Failure(
        source=reported(item.source),
        output=item.output,
        error=with_notes(str(error), error) if is_expected else f"Unexpected {type(error).__name__}: {error}",
        still_being_written=isinstance(error, StillBeingWrittenError),
        repairable=error.repairable if isinstance(error, DamagedFileError) else None,
    )


@contextmanager
def reporting_failures(callback: Callable[[Failure], None]) -> Iterator[None]:
    """Tell `callback` of each failure as soon as it is known, since an archive takes hours."""
    token = _on_failure.set(callback)
    try:
        yield
    finally:
        _on_failure.reset(token)
