"""Passing over scans: each partition of the frames is decoded, and a product is computed where it lies.

Every image, pattern and user's function is a `Product`. A loaded scan is worked on in this process, and an
opened one as Dask tasks, on the active cluster if there is one.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from qem_dask.analysis.access import Access
from qem_dask.analysis.indexing import cut_between_blocks
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import on_backend
from qem_dask.backends.frames import Frames
from qem_dask.errors import DamagedFileError
from qem_dask.sources.source import Reader
from qem_dask.util.callbacks import report_share
from qem_dask.util.memory import Indices
from qem_dask.util.progress import Progress
from qem_dask.util.text import warn_user
from qem_dask.util.threads import Budget, in_parallel

# A product decodes a part of each frame, or does little with it, so its tasks can be longer than encoding's.
_SPAN_FACTOR = 4
_SECONDS_BEFORE_A_BAR = 0.5


class Piece(NamedTuple):
    """Some frames of a scan, which are not read yet."""

    reader: Reader
    positions: Indices | range


def read(backend: Backend, pieces: Sequence[Piece]) -> list[Frames]:
    return [reader.read(positions, backend.host_buffer) for reader, positions in pieces]


class Product(ABC):
    """A function of frames, which is computed for each partition of a scan."""

    needs_cupy = False
    joins_scans = False  # `of` takes pieces of several scans at once, if they are stored alike

    @abstractmethod
    def of(self, backend: Backend, pieces: Sequence[Piece]) -> list[Any]:
        """Compute the part of each piece."""

    def frames_at_once(self, backend: Backend) -> int | None:
        """Return the most frames of a loaded scan that a GPU should get in one call of `of`."""
        return None

    def scratch_bytes(self, backend: Backend) -> int:
        """Estimate the memory that a call of `of` takes, besides what it reads and the backend's own."""
        return 0

    @abstractmethod
    def part_bytes(self, frames: int) -> int:
        """Estimate the size of the part for so many frames."""

    @abstractmethod
    def join(self, parts: Sequence[Any]) -> Any:
        """Join the parts of consecutive partitions."""


class Collector(Protocol):
    def take(self, rows: range, part: Any, /) -> None:
        """Accept the part for some of a pass's positions. Parts come from any thread and in any order.

        If a GPU runs out of memory, the CPU starts again, with other partitions. `restart` is called first.
        """

    def restart(self) -> None: ...


class Pass(NamedTuple):
    """One product of some positions of one scan."""

    scan: Access
    positions: Indices | range
    product: Product
    collector: Collector


class PassingError(Exception):
    """Carries an error of a user's own code past Dask, which must not blame it on a worker."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[object, ...]:
        import cloudpickle
        from tblib import Traceback

        try:
            portable = cloudpickle.loads(cloudpickle.dumps(self.error))
        except Exception:  # as for a class whose arguments are not its message
            portable = RuntimeError(f"{type(self.error).__name__}: {self.error}")
        return _with_traceback, (portable, Traceback(self.error.__traceback__))


def _with_traceback(error: BaseException, traceback: Any) -> PassingError:
    return PassingError(error.with_traceback(traceback.as_traceback()))


def compute(passes: Sequence[Pass], *, here: bool = False) -> None:
    """Compute the passes, and hand each part to its collector.

    With `here`, opened scans are worked on in this process too: they are too few frames to start Dask for.
    """
    by_backend: dict[Backend | None, list[Pass]] = {}
    for each in passes:
        is_here = here or each.scan.resident
        by_backend.setdefault(each.scan.backend_for(each.product.needs_cupy) if is_here else None, []).append(
            each
        )
    try:
        with _progress(passes) as advance:
            for backend, own in by_backend.items():
                if backend is None:
                    _compute_as_tasks(own, advance)
                else:
                    asked = backend.name if own[0].product.needs_cupy else own[0].scan.backend
                    on_backend(backend, asked, partial(_compute_here, own, advance), warn_user)
        return
    except PassingError as passing:
        error = passing.error
    raise error  # outside the handler, so that it is shown alone


class _Share(NamedTuple):
    """One partition of a pass."""

    of: Pass
    rows: range  # of the pass's positions
    piece: Piece


def _shares(each: Pass, reader: Reader, partitions: Sequence[slice]) -> list[_Share]:
    return [
        _Share(each, range(part.start, part.stop), Piece(reader, each.positions[part])) for part in partitions
    ]


# In this process


def _compute_here(passes: Sequence[Pass], advance: Callable[[int], None], backend: Backend) -> None:
    jobs: list[list[_Share]] = []
    readers = [each.scan.reader_for(backend) for each in passes]
    for each, reader in zip(passes, readers, strict=True):
        each.collector.restart()
        most = each.product.frames_at_once(backend) if backend.is_gpu else None
        for share in _shares(each, reader, cut_between_blocks(reader, each.positions, most)):
            if most and jobs and _can_join(jobs[-1], share, most):
                jobs[-1].append(share)
            else:
                jobs.append([share])
    memory = Budget(lambda: backend.scratch_bytes)
    in_parallel([partial(_run_job, backend, job, memory, advance) for job in jobs])
    for reader in readers:
        reader.check_unchanged()


def _can_join(job: Sequence[_Share], share: _Share, most: int) -> bool:
    """Tell whether a share may join a job. Python would take longer over a small job than the GPU."""
    first = job[0]
    return (
        first.of.product is share.of.product
        and first.of.product.joins_scans
        and sum(len(each.rows) for each in job) + len(share.rows) <= most
        and first.of.scan.is_stored_like(share.of.scan)
    )


def _run_job(backend: Backend, job: Sequence[_Share], memory: Budget, advance: Callable[[int], None]) -> None:
    product, pieces = job[0].of.product, [share.piece for share in job]
    with memory.holding(pieces[0].reader.stored_bytes(len(job[0].rows)) + product.scratch_bytes(backend)):
        advance(0)  # so that no job begins once the work is given up
        try:
            parts = product.of(backend, pieces)
        except DamagedFileError:
            for piece in pieces if len(pieces) > 1 else ():  # alone, the damaged one names its own file
                product.of(backend, [piece])
            raise
    in_parallel(
        [partial(share.of.collector.take, share.rows, part) for share, part in zip(job, parts, strict=True)]
    )
    advance(sum(len(share.rows) for share in job))


# As Dask tasks


def _compute_as_tasks(passes: Sequence[Pass], advance: Callable[[int], None]) -> None:
    from qem_dask.execution.graph import Step
    from qem_dask.execution.run import start_run
    from qem_dask.execution.workers import chunks_per_span, split_evenly

    sources = [each.scan.source for each in passes]
    shares = [
        _shares(each, each.scan.source.reader, each.scan.source.reader.cut(each.positions)) for each in passes
    ]
    frames = max(max(len(share.rows), share.piece.reader.block_frames) for own in shares for share in own)
    counts = frames * sources[0].valid.size
    scratch = counts * (2 + max(source.dtype.itemsize for source in sources))
    part_bytes = passes[0].product.part_bytes(frames)
    backend = "cuda" if passes[0].product.needs_cupy else passes[0].scan.backend

    with start_run(backend=backend, progress=False) as run, run.workers(sources, or_here=True) as workers:
        total = sum(map(len, shares))
        longest = chunks_per_span(workers.members, total, max(counts // _SPAN_FACTOR, 1), part_bytes, turns=1)
        spans = [
            own[group[0].start : group[-1].stop]
            for own in shares
            for group in split_evenly([range(at, at + 1) for at in range(len(own))], -(-len(own) // longest))
        ]
        steps = [Step(_compute_span, _span_arguments(span), scratch_bytes=scratch) for span in spans]
        results = workers.in_order("reduce", steps, passes[0].product.part_bytes(frames * longest))
        for span, part in zip(spans, results, strict=True):
            if isinstance(part, PassingError):
                raise part
            rows = range(span[0].rows.start, span[-1].rows.stop)
            span[0].of.collector.take(rows, part)
            advance(len(rows))


def _span_arguments(span: Sequence[_Share]) -> tuple[Reader, list[Indices | range], Product]:
    partitions = [share.piece.positions for share in span]
    frames = range(partitions[0][0], partitions[-1][-1] + 1)
    return span[0].piece.reader.part(frames), partitions, span[0].of.product


def _compute_span(
    backend: Backend, reader: Reader, partitions: list[Indices | range], product: Product
) -> Any:
    from qem_dask.execution.workers import run_jobs

    reader = reader.decoded_by(backend, bit_for_bit=False)
    jobs = [partial(product.of, backend, [Piece(reader, positions)]) for positions in partitions]
    try:
        parts = run_jobs(
            backend, jobs, reader.stored_bytes(len(partitions[0])) + product.scratch_bytes(backend)
        )
    except PassingError as passing:
        return passing
    reader.check_unchanged()
    return product.join([part for (part,) in parts])


# Progress


@contextmanager
def _progress(passes: Sequence[Pass]) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with each number of frames done.

    It tells the progress callback and, if a user is kept waiting, draws a bar.
    """
    total = sum(len(each.positions) for each in passes)
    is_user = threading.current_thread() is threading.main_thread()
    show_at = time.monotonic() + _SECONDS_BEFORE_A_BAR if is_user else np.inf
    lock, done, shown = threading.Lock(), 0, 0
    bar: Callable[[int], None] | None = None

    def advance(frames: int) -> None:
        nonlocal bar, done, shown
        with lock:
            done = min(done + frames, total)
            if bar is None and done < total and time.monotonic() > show_at:
                name = Path(passes[0].scan.source.name).name if len(passes) == 1 else f"{len(passes):,} scans"
                bars = stack.enter_context(Progress())
                bar = stack.enter_context(bars.task("Reading", name, _Extent.of(passes[0], total)))
            if bar:
                bar(done - shown)
                shown = done
        report_share(done / total)

    with ExitStack() as stack:
        yield advance


class _Extent(NamedTuple):
    """The frames of some passes, in the form in which a progress bar takes a scan."""

    shape: tuple[int, int, int, int]
    dtype: np.dtype[Any]

    @classmethod
    def of(cls, first: Pass, frames: int) -> "_Extent":
        return cls((1, frames, *first.scan.source.shape[2:]), first.scan.source.dtype)
