"""Checking a whole file: alone, or count by count against a source."""

import hashlib
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.backends.backend import Backend
from qem_dask.backends.bands import LARGE_DETECTOR, allocator_for_blocks, compare_in_bands, is_banded
from qem_dask.backends.choice import get_backend
from qem_dask.backends.frames import ComparisonResult, differences
from qem_dask.codecs.base import Encoding
from qem_dask.codecs.constants import BLOCK_FRAMES
from qem_dask.errors import EmbeddedMismatchError, MismatchError, ReadersDisagreeError, UsageError, damaged
from qem_dask.execution.graph import Graph, Key, Outcome, Place, Step
from qem_dask.execution.run import Run
from qem_dask.execution.workers import (
    Worker,
    chunks_per_span,
    joined,
    run_jobs,
    split_evenly,
    spread_jobs,
    tasks_at_once,
)
from qem_dask.format.envelope import Description, Origin
from qem_dask.format.header import Header
from qem_dask.format.source_files import PARTS
from qem_dask.reports.verifying import ValidationReport, VerificationReport
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.qem import BodyReader, open_header, qem_source
from qem_dask.sources.source import Disagreement, Reader, ReferenceReader, Source, TileCheck, frames_at
from qem_dask.storage.readback import FromStorage, not_from_storage
from qem_dask.storage.urls import Url, reported
from qem_dask.util.memory import Allocator, HostArray, Indices
from qem_dask.util.progress import stage
from qem_dask.util.text import counted, shape_text
from qem_dask.verification.as_stored import as_stored_in

_RANDOM_FRAMES = 3  # of each shard, besides its first and last


class _SampledFrames(NamedTuple):
    positions: Indices
    frames: HostArray


class CheckedSpan(NamedTuple):
    """The work of one `verify` task."""

    copy: Reader
    original: Reader | None
    reference: Callable[[Indices], HostArray] | None
    units: Sequence[range]
    sampled: Indices | None  # the frames that the reference reader reads too; with None, all
    tile_checks: Sequence[TileCheck] | None  # its share, if all frames are read again tile by tile
    storage: FromStorage | None
    name: str  # of the original
    shape: tuple[int, ...]


def validate_file(run: Run, path: Path | Url, header: Header) -> ValidationReport:
    """Decode every count of a file, checking all its checksums."""
    started = time.perf_counter()
    copy = qem_source(path, header)
    result, backend = compare_counts(run, Comparison(copy))
    if recorded := header.encoding.codec.counts_digest(header.document):
        _check_counts_digest(copy, recorded)
    return validation_report(path, header, result.compared, backend, started)


def validation_report(
    path: Path | Url, header: Header, decoded: int, backend: str, started: float
) -> ValidationReport:
    """Make the report on a validation, checking the embedded files as they are listed."""
    embedded = [file.name for file, _ in Description.of(header).unpacked(path) if file.role not in PARTS]
    return ValidationReport(
        path=reported(path),
        shape=header.encoding.shape,
        dtype=header.encoding.dtype.name,
        codec=header.encoding.codec.label,
        counts_decoded=decoded,
        embedded_files=tuple(embedded),
        backend=backend,
        seconds=time.perf_counter() - started,
    )


def verify_file(
    run: Run,
    path: Path | Url,
    source: Source,
    *,
    via_hdf5: bool = False,
    name: Path | None = None,
    from_cache: bool = False,
) -> VerificationReport:
    """Compare a file with its source. `name` is the file's final name, if it has a temporary one now."""
    if isinstance(path, Path):
        run = replace(run, scratch=path.parent)

    def verdict_on(source: Source) -> VerificationReport:
        verification = Verification(path, source, name, via_hdf5=via_hdf5, from_cache=from_cache)
        result, backend = compare_counts(run, verification.comparison)
        return verification.verdict(result, backend, run.warn)

    verdict = verdict_on(source)
    return verdict_on(source.reopened()) if source.was_touched() else verdict


class Comparison(NamedTuple):
    """A copy and its original. With no `original`, the copy's counts are only decoded."""

    copy: Source
    original: Source | None = None
    storage: FromStorage | None = None
    all_twice: bool = False  # the reference reader reads every frame of the original, not just a sample


class Verification:
    """One verification.

    The header is compared at once. Tasks compare the counts, and `verdict` judges them.
    """

    def __init__(
        self, path: Path | Url, source: Source, name: Path | None, *, via_hdf5: bool, from_cache: bool = False
    ) -> None:
        self._started, self._name = time.time(), name or path
        on_disk = [path] if isinstance(path, Path) else []  # no byte of a URL is cached here
        storage = None if from_cache else FromStorage(on_disk, lambda warning: None)  # the verdict will say
        self.path, header = path, open_header(path, self._name)
        source = as_stored_in(header, source)
        self.header, self.source = header, source
        if _are_one_file(path, _place_of(source)):
            raise UsageError(f"{path} and {source.name} are the same file. Pass its source, or use validate.")
        try:
            self._origin: Origin | tuple[str, ...] = source.compare_header(header, self._name)
        except EmbeddedMismatchError as error:
            self._origin = error.args
        if source.reference and (problem := _disagreement(source.reference, header, self._origin)):
            raise source.mismatch(self._name, f"{source.reference.library} finds {problem}.")
        self.comparison = Comparison(qem_source(path, header, self._name), source, storage, via_hdf5)

    def verdict(
        self, result: ComparisonResult, backend: str, warn: Callable[[str], None]
    ) -> VerificationReport:
        source, origin = self.source, self._origin
        if lines := difference_lines(source, result, "source", "file"):
            raise source.mismatch(self._name, *lines)
        source.check_unchanged()
        if isinstance(origin, tuple):
            raise MismatchError(f"{origin[0]} All {result.compared:,} counts are equal.", *origin[1:])
        if result.from_cache:
            warn(not_from_storage(self._name))
        place = _place_of(source)
        return VerificationReport(
            output=reported(self._name),
            source=reported(place) if place else None,
            verified=self.comparison.storage is not None and not result.from_cache,
            counts_compared=result.compared,
            frames_via_hdf5=result.frames_read_twice
            if source.reference and source.reference.library == "h5py"
            else 0,
            complete=origin.complete,
            left_out=origin.left_out,
            must_keep=source.paths_of(origin.must_keep),
            backend=backend,
            seconds=time.time() - self._started,
        )


def _place_of(source: Source) -> Path | Url | None:
    return source.reader.path if isinstance(source.reader, BodyReader) else source.path


def _are_one_file(copy: Path | Url, original: Path | Url | None) -> bool:
    if isinstance(copy, Path) and isinstance(original, Path):
        return original.exists() and original.samefile(copy)
    return str(copy) == str(original)


def _disagreement(reference: ReferenceReader, header: Header, origin: Origin | tuple[str, ...]) -> str | None:
    """Say what the reference reader finds that contradicts the header, if anything."""
    encoding, raster = header.encoding, reference.raster
    if (reference.detector, reference.dtype) != (encoding.shape[2:], encoding.dtype):
        return f"frames of {shape_text(reference.detector)} {reference.dtype} there"
    is_cut_short = isinstance(origin, tuple) or origin.selection.get("allow_incomplete")
    if reference.frames < encoding.frames or (reference.frames > encoding.frames and not is_cut_short):
        return f"{counted(reference.frames, 'frame')} there, not {encoding.frames:,}"
    was_chosen = header.origin and header.origin.scan_shape_from == "user"
    if (
        raster
        and not was_chosen
        and raster[0] * raster[1] >= encoding.frames
        and raster[1] != encoding.shape[1]
    ):
        return f"a scan of {shape_text(raster)} there, not {shape_text(encoding.shape[:2])}"
    return None


def compare_counts(
    run: Run, comparison: Comparison, *, until_difference: bool = False
) -> tuple[ComparisonResult, str]:
    """Compare or decode every count. Also returns the backends used."""
    copy, original = comparison.copy, comparison.original
    outcomes: list[Outcome] = []
    verb, name = ("Verifying", "verify") if original else ("Validating", "validate")
    is_check = original is not None or run.checks_here

    def take(key: Key, outcome: Outcome) -> None:
        outcomes.append(outcome)
        advance(outcome.value.compared // copy.valid.size)
        if until_difference and outcome.value.differing:
            raise _DifferenceFoundError

    with (
        run.workers([copy, original] if original else [copy], or_here=True, is_check=is_check) as workers,
        run.progress.task(verb, Path(copy.reader.name or copy.name).name, copy) as advance,
        suppress(_DifferenceFoundError),
    ):
        graph, checks = Graph(), Checks.for_comparison(comparison, workers.members)
        spans = graph.add("plan", Step(list, (checks.spans(comparison),), place=Place.HOME))
        checks.add_to(graph, name, spans, workers.backend)
        workers.compute(graph, take)
    return joined_results(outcomes)


class _DifferenceFoundError(Exception):
    pass


def joined_results(outcomes: Sequence[Outcome]) -> tuple[ComparisonResult, str]:
    """Add up what the tasks of a comparison found, and name their backends."""
    backends = "+".join(sorted({outcome.backend for outcome in outcomes}))
    return ComparisonResult.of([outcome.value for outcome in outcomes]), backends


class Checks(NamedTuple):
    """How a comparison is cut into tasks. That can be settled before the copy exists."""

    tasks: int
    scratch_bytes: int
    is_wide: bool = False

    @classmethod
    def for_comparison(cls, comparison: Comparison, workers: Sequence[Worker]) -> "Checks":
        copy, units = comparison.copy, _units(comparison.copy)
        block = max(copy.reader.block_frames, min(len(units[0]), BLOCK_FRAMES))
        checks = cls._of(workers, units, copy, block, copy.reader.stored_bytes(block))
        return checks._replace(is_wide=isinstance(copy, EncodedSource) and is_banded(copy.encoding))

    @classmethod
    def for_conversion(
        cls, source: Source, encoding: Encoding, chunk_bytes: int, workers: Sequence[Worker]
    ) -> "Checks":
        chunks = source.chunk_ranges(encoding)
        checks = cls._of(workers, chunks, source, encoding.codec.block_frames(len(chunks[0])), chunk_bytes)
        return checks._replace(is_wide=is_banded(encoding))

    @classmethod
    def _of(
        cls, workers: Sequence[Worker], units: Sequence[range], scan: Source, block: int, stored_bytes: int
    ) -> "Checks":
        dense_frame = scan.valid.size * max(scan.dtype.itemsize, 2)
        longest = chunks_per_span(workers, len(units), len(units[0]) * dense_frame // 2)
        # All these tasks are ready at once, so Dask deals them out beforehand: each thread gets as many.
        at_once = tasks_at_once(workers)
        tasks = min(math.ceil(len(units) / longest / at_once) * at_once, len(units))
        return cls(tasks, 4 * block * dense_frame + stored_bytes)

    def add_to(self, graph: Graph, name: str, spans: Key, backend: str) -> list[Key]:
        """Add the tasks that compare. The value of the task `spans` must be what `self.spans` gives."""
        step = Step(_check_share, (), [spans], Place.SEES_OUTPUT, backend, self.scratch_bytes, is_wanted=True)
        step = step._replace(is_wide=self.is_wide)
        return [graph.add(name, step._replace(arguments=(index,))) for index in range(self.tasks)]

    def spans(self, comparison: Comparison) -> list[CheckedSpan]:
        """Cut a comparison into spans that cover every frame once: at most one for each task."""
        copy, original, storage, all_twice = comparison
        tiles = original.reader.tile_checks() if original and all_twice else []
        sample = _sample_positions(original) if original and (tiles or not all_twice) else None
        if tiles and sample is not None:  # tiles do not show where frames belong, and rows may alternate
            sample = np.union1d(sample, (sample + copy.shape[1]) % copy.frames)
        reference = original.reference.read if original and original.reference else None
        name, shares = (original or copy).name, split_evenly(_units(copy), self.tasks)
        spans = []
        for index, units in enumerate(shares):
            frames = joined(units)
            sampled = None if sample is None else sample[(sample >= frames.start) & (sample < frames.stop)]
            readers = copy.reader.part(frames), original.reader.part(frames) if original else None
            own = tiles[index :: len(shares)] if tiles else None
            spans.append(CheckedSpan(*readers, reference, units, sampled, own, storage, name, copy.shape))
        return spans


def _units(copy: Source) -> list[range]:
    everything = range(copy.frames)
    return [everything[share] for share in copy.reader.cut(everything)]


def difference_lines(source: Source, result: ComparisonResult, original: str, copy: str) -> list[str]:
    """Describe the counts that differ. The list is empty if every count was compared and all are equal."""
    if result.compared != source.frames * source.valid.size:
        raise AssertionError(f"compared {result.compared} counts of {source.shape}")
    if not result.differing:
        return []
    lines = [f"{result.differing:,} of {counted(result.compared, 'count')} differ. The first:"]
    for frame, pixel, found, expected in result.first:
        position = (*divmod(frame, source.shape[1]), *divmod(pixel, source.shape[3]))
        lines.append(f"  at {position}: {expected} in the {original}, {found} in the {copy}")
    return lines


def _sample_positions(source: Source) -> Indices:
    """Choose the frames for the reference reader: each shard's first and last, and a few at random."""
    if source.reader.is_scattered:  # a second reader passes over the whole source for each run of frames
        row = np.random.default_rng().integers(source.shape[0])
        return np.arange(min(_RANDOM_FRAMES, source.shape[1])) + row * source.shape[1]
    firsts = np.array(source.reader.boundaries(), np.int64)
    stops = np.append(firsts[1:], source.frames)
    chosen = np.random.default_rng().integers(firsts, stops, (_RANDOM_FRAMES, firsts.size))
    if source.reader.frames_per_chunk > 1:  # neighbours cost a second reader no more than one of them
        chosen = np.minimum(chosen[0] + np.arange(_RANDOM_FRAMES)[:, None], stops - 1)
    return np.unique(source.reader.recorded_order(np.concatenate([firsts, stops - 1, chosen.ravel()])))


def _check_counts_digest(copy: Source, recorded: str) -> None:
    """Check a SHA-256 over all the values, which cannot be shared out among workers."""
    hasher, everything = hashlib.sha256(), np.arange(copy.frames)
    for share in copy.reader.cut(everything):
        hasher.update(frames_at(copy.reader, get_backend("cpu"), everything[share]).data)
    if (found := hasher.hexdigest()) != recorded:
        raise damaged(copy.name, f"its values have SHA-256 {found}, not the recorded {recorded}")


# The task


def _check_share(backend: Backend, index: int, planned: Outcome) -> ComparisonResult:
    spans = planned.value
    return check_span(backend, spans[index]) if index < len(spans) else ComparisonResult.of([])


def check_span(backend: Backend, span: CheckedSpan) -> ComparisonResult:
    """Compare every count of a span with the original, or only decode it if there is none."""
    copy, original = span.copy, span.original
    from_cache = span.storage is not None and not (span.storage.ensure() and span.storage.is_sure)
    length = backend.batch_frames(copy.pixels, copy.block_frames, original.block_frames if original else 1)
    length = (original or copy).batch_frames(length, copy.block_frames)
    checks: list[Callable[[], Any]] = [*copy.further_checks(backend.host_buffer)]
    jobs: list[Callable[[], Any]] = [
        *checks,
        *(partial(_check_unit, backend, span, unit, length) for unit in span.units),
    ]
    size = sum(reader.stored_bytes(min(length, len(span.units[0]))) for reader in (copy, original) if reader)
    units = run_jobs(backend, jobs, size, small=len(checks))[len(checks) :]
    results = [found for part, _ in units for found in part]
    if samples := [sample for _, part in units for sample in part]:
        results.append(
            _check_with_reference(span, _SampledFrames(*map(np.concatenate, zip(*samples, strict=True))))
        )
    result = ComparisonResult.of(results)._replace(from_cache=from_cache)
    if span.tile_checks is not None:
        for check in span.tile_checks:
            with stage("h5py"):
                if disagreement := check():
                    raise _readers_disagree(span.name, disagreement)
        result = result._replace(frames_read_twice=len(joined(span.units)))
    if original:
        original.check_unchanged()
    return result


def _check_unit(
    backend: Backend, span: CheckedSpan, unit: range, length: int
) -> tuple[list[ComparisonResult], list[_SampledFrames]]:
    copy, original, sampled = span.copy, span.original, span.sampled
    results, samples = [], []
    compare = backend.compare
    allocate: Allocator = backend.host_buffer
    if copy.pixels > LARGE_DETECTOR:
        compare, allocate = partial(compare_in_bands, backend, spread_jobs), allocator_for_blocks(backend)
    originals = original and original.read_in_batches(unit, length, allocate)
    for frames in copy.read_strictly(unit, length, allocate):
        first, stop = int(frames.positions[0]), int(frames.positions[-1]) + 1
        if sampled is None:
            wanted = np.arange(first, stop if original else first)
        else:
            wanted = np.array(
                [position for position in sampled.tolist() if first <= position < stop], np.int64
            )
        found, rows = compare(frames, next(originals) if originals else None, wanted - first)
        results.append(found)
        if original and wanted.size and not found.differing:
            if sampled is None:
                results.append(_check_with_reference(span, _SampledFrames(wanted, rows)))
            else:
                samples.append(_SampledFrames(wanted, rows.copy()))
        del frames, rows
    return results, samples


def _check_with_reference(span: CheckedSpan, sample: _SampledFrames) -> ComparisonResult:
    """Read frames again with the reference reader, so that our own planning and decoders do not vouch for
    themselves.

    This check comes last: HDF5's filters cannot be trusted with frames that our own reader would have
    refused.
    """
    assert span.original
    with stage("h5py" if span.reference else "read"):
        positions = sample.positions
        again = (
            span.reference(positions)
            if span.reference
            else frames_at(span.original, get_backend("portable"), positions)
        )
    for frame, pixel, ours, theirs in differences(positions, sample.frames, again).first:
        position = (*divmod(frame, span.shape[1]), *divmod(pixel, span.shape[3]))
        raise _readers_disagree(span.name, Disagreement(position, ours, theirs))
    return ComparisonResult(frames_read_twice=positions.size)


def _readers_disagree(name: str, found: Disagreement) -> ReadersDisagreeError:
    return ReadersDisagreeError(
        f"Two readers disagree about {name}: at {found.position} one finds {found.ours}, the other "
        f"{found.theirs}. Keep the source. It may be damaged: copy it again from where it was recorded."
    )
