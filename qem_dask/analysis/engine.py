"""Passing over scans: each partition of the frames is decoded, and a product is computed where it lies.

Every image, pattern and user's function is a `Product`. A loaded scan is worked on in this process, and an
opened one as Dask tasks, on the active cluster if there is one.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from qem_dask.analysis.access import ScanAccess
from qem_dask.analysis.indexing import cut_between_blocks
from qem_dask.analysis.watch import Watch
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import on_backend
from qem_dask.sources.source import Reader
from qem_dask.util.memory import Indices
from qem_dask.util.text import warn_user
from qem_dask.util.threads import Budget, in_parallel

# A product decodes a part of each frame, or does little with it, so its tasks can be longer than encoding's.
_SPAN_FACTOR = 4


class Product(ABC):
    """A function of frames, which is computed for each partition of a scan."""

    needs_cupy = False
    watch = Watch()  # of the pass that is under way, for a slow product to tell of each batch

    @abstractmethod
    def of(self, backend: Backend, reader: Reader, positions: Indices | range) -> Any:
        """Read one partition, and compute its part of the product."""

    def frames_at_once(self, backend: Backend) -> int | None:
        """Return the most frames of a loaded scan that a GPU should get in one call of `of`."""
        return None

    def scratch_bytes(self, backend: Backend, reader: Reader) -> int:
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

    scan: ScanAccess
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
    if not passes:
        return
    by_backend: dict[Backend | None, list[Pass]] = {}
    source = passes[0].scan.source
    name = Path(source.name).name if len(passes) == 1 else f"{len(passes):,} scans"
    watch = Watch(
        name, sum(len(each.positions) for each in passes), source.valid.size * source.dtype.itemsize
    )
    for each in passes:
        each.product.watch = watch
        backend = each.scan.backend_for(each.product.needs_cupy) if here or each.scan.resident else None
        by_backend.setdefault(backend, []).append(each)
    try:
        with watch:
            for backend, own in by_backend.items():
                if backend is None:
                    _compute_as_tasks(own, watch)
                else:
                    asked = backend.name if own[0].product.needs_cupy else own[0].scan.backend
                    on_backend(backend, asked, partial(_compute_here, own, watch), warn_user)
        return
    except PassingError as passing:
        error = passing.error
    raise error  # outside the handler, so that it is shown alone


def _rows(partition: slice) -> range:
    return range(partition.start, partition.stop)


# In this process


def _compute_here(passes: Sequence[Pass], watch: Watch, backend: Backend) -> None:
    memory = Budget(lambda: backend.scratch_bytes)

    def compute_partition(each: Pass, reader: Reader, partition: slice) -> None:
        positions = each.positions[partition]
        with memory.holding(
            reader.stored_bytes(len(positions)) + each.product.scratch_bytes(backend, reader)
        ):
            watch.advance()  # so that no partition begins once the work is given up
            part = each.product.of(backend, reader, positions)
        each.collector.take(_rows(partition), part)
        watch.advance(partition=len(positions))

    jobs = []
    readers = [each.scan.reader_for(backend) for each in passes]
    for each, reader in zip(passes, readers, strict=True):
        each.collector.restart()
        most = each.product.frames_at_once(backend) if backend.is_gpu else None
        jobs += [
            partial(compute_partition, each, reader, part)
            for part in cut_between_blocks(reader, each.positions, most)
        ]
    in_parallel(jobs, watch.give_up)
    for reader in readers:
        reader.check_unchanged()


# As Dask tasks


def _compute_as_tasks(passes: Sequence[Pass], watch: Watch) -> None:
    from qem_dask.execution.graph import Step
    from qem_dask.execution.run import start_run
    from qem_dask.execution.workers import chunks_per_span, cut_spans, joined

    first, sources = passes[0], [each.scan.source for each in passes]
    cuts = [list(map(_rows, each.scan.source.reader.cut(each.positions))) for each in passes]
    frames = max(*(len(rows) for own in cuts for rows in own), first.scan.source.reader.block_frames)
    counts = frames * sources[0].valid.size
    scratch = counts * (2 + max(source.dtype.itemsize for source in sources))
    backend = "cuda" if first.product.needs_cupy else first.scan.backend

    with start_run(backend=backend, progress=False) as run, run.workers(sources, or_here=True) as workers:
        sizes = max(counts // _SPAN_FACTOR, 1), first.product.part_bytes(frames)
        longest = chunks_per_span(workers.members, sum(map(len, cuts)), *sizes, turns=1)
        spans = [
            (each, span) for each, own in zip(passes, cuts, strict=True) for span in cut_spans(own, longest)
        ]
        steps = [Step(_compute_span, _span_arguments(*span), scratch_bytes=scratch) for span in spans]
        results = workers.in_order("reduce", steps, first.product.part_bytes(frames * longest))
        for (each, span), part in zip(spans, results, strict=True):
            if isinstance(part, PassingError):
                raise part
            each.collector.take(joined(span), part)
            watch.advance(partition=len(joined(span)))


def _span_arguments(each: Pass, span: Sequence[range]) -> tuple[Reader, list[Indices | range], Product]:
    partitions = [each.positions[rows.start : rows.stop] for rows in span]
    frames = range(partitions[0][0], partitions[-1][-1] + 1)
    return each.scan.source.reader.part(frames), partitions, each.product


def _compute_span(
    backend: Backend, reader: Reader, partitions: list[Indices | range], product: Product
) -> Any:
    from qem_dask.execution.workers import run_jobs

    reader = reader.decoded_by(backend, bit_for_bit=False)
    jobs = [partial(product.of, backend, reader, positions) for positions in partitions]
    try:
        parts = run_jobs(
            backend, jobs, reader.stored_bytes(len(partitions[0])) + product.scratch_bytes(backend, reader)
        )
    except PassingError as passing:
        return passing
    reader.check_unchanged()
    return product.join(parts)
