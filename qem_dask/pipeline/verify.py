"""Checking a whole file: alone, or count by count against a source."""

import hashlib
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import get_backend
from qem_dask.backends.frames import Findings, differences
from qem_dask.cluster.crew import Crew
from qem_dask.cluster.run import Run, chunks_per_span, cut_spans, joined, label
from qem_dask.cluster.window import Call
from qem_dask.cluster.worker import run_jobs
from qem_dask.codecs.tables import BLOCK_FRAMES
from qem_dask.errors import EmbeddedMismatchError, MismatchError, ReadersDisagreeError, UsageError, damaged
from qem_dask.format.document import Description
from qem_dask.format.embedded import PARTS
from qem_dask.format.header import Header, Origin
from qem_dask.pipeline.partial import FromStorage, not_from_storage
from qem_dask.reports import ValidationReport, VerificationReport
from qem_dask.sources.qem import open_header, qem_source
from qem_dask.sources.reader import Reader, Witness, frames_at
from qem_dask.sources.replaced import as_stored_in
from qem_dask.sources.source import Source
from qem_dask.support.memory import HostArray, Indices
from qem_dask.support.remote import Url, reported
from qem_dask.support.text import counted, shape_text
from qem_dask.support.timeline import stage

_RANDOM_FRAMES = 3  # of each shard, besides its first and last


class _Sample(NamedTuple):
    positions: Indices
    frames: HostArray


class _Span(NamedTuple):
    copy: Reader
    original: Reader | None
    witness: Callable[[Indices], HostArray] | None
    units: Sequence[range]
    sampled: Indices | None  # the frames that get a second opinion; with None, all
    storage: FromStorage | None
    name: str  # of the original
    shape: tuple[int, ...]


def validate_file(run: Run, path: Path | Url, header: Header) -> ValidationReport:
    started = time.perf_counter()
    copy = qem_source(path, header)
    findings, backend = compare_counts(run, Comparison(copy))
    if recorded := header.encoding.codec.counts_digest(header.document):
        _check_counts_digest(copy, recorded)
    return validation_report(path, header, findings.compared, backend, started)


def validation_report(
    path: Path | Url, header: Header, decoded: int, backend: str, started: float
) -> ValidationReport:
    """It checks the embedded files as it lists them."""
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
    path: Path,
    source: Source,
    *,
    via_hdf5: bool = False,
    name: Path | None = None,
    from_cache: bool = False,
    found_earlier: Callable[[Header], tuple[Findings, str] | None] | None = None,
) -> VerificationReport:
    """`found_earlier` gives what comparing the counts has found already, if that holds for a header."""

    def verdict_on(source: Source) -> VerificationReport:
        storage = None if from_cache else FromStorage([path], lambda warning: None)  # its tasks will say
        verification = Verification(path, source, name, storage, via_hdf5)
        findings, backend = compare_counts(replace(run, scratch=path.parent), verification.comparison)
        if findings.from_cache:
            run.warn(not_from_storage(name or path))
        return verification.verdict(findings._replace(from_cache=from_cache or findings.from_cache), backend)

    early = Verification(path, source, name, None, via_hdf5) if found_earlier else None
    found = found_earlier(early.header) if found_earlier and early and early.source is source else None
    verdict = early.verdict(*found) if early and found else verdict_on(source)
    return verdict_on(source.reopened()) if source.was_touched() else verdict


class Comparison(NamedTuple):
    """With no `original`, the counts are only decoded."""

    copy: Source
    original: Source | None = None
    storage: FromStorage | None = None
    all_twice: bool = False  # every frame of the original gets a second opinion, not just a sample


class Verification:
    """The header is compared at once. The counts are compared by tasks, and judged by `verdict`."""

    def __init__(
        self, path: Path, source: Source, name: Path | None, storage: FromStorage | None, via_hdf5: bool
    ) -> None:
        """`name` is the file's final name, if it has a temporary one now."""
        self._started, self._name = time.time(), name or path
        header, self.host = open_header(path, self._name), platform.node()
        self.header, self.source = header, (source := as_stored_in(header, source))
        if source.path and source.path.exists() and source.path.samefile(path):
            raise UsageError(f"{path} and {source.path} are the same file. Pass its source, or use validate.")
        try:
            self._origin: Origin | tuple[str, ...] = source.compare_header(header, self._name)
        except EmbeddedMismatchError as error:
            self._origin = error.args
        if source.witness and (problem := _disagreement(source.witness, header, self._origin)):
            raise source.mismatch(self._name, f"{source.witness.library} finds {problem}.")
        self.comparison = Comparison(qem_source(path, header, self._name), source, storage, via_hdf5)

    def verdict(self, findings: Findings, backend: str) -> VerificationReport:
        source, origin = self.source, self._origin
        if lines := difference_lines(source, findings, "source", "file"):
            raise source.mismatch(self._name, *lines)
        source.check_unchanged()
        if isinstance(origin, tuple):
            raise MismatchError(f"{origin[0]} All {findings.compared:,} counts are equal.", *origin[1:])
        return VerificationReport(
            output=self._name,
            source=source.path,
            verified=not findings.from_cache,
            counts_compared=findings.compared,
            frames_via_hdf5=findings.frames_read_twice
            if source.witness and source.witness.library == "h5py"
            else 0,
            complete=origin.complete,
            left_out=origin.left_out,
            must_keep=source.paths_of(origin.must_keep),
            backend=backend,
            seconds=time.time() - self._started,
        )


def _disagreement(witness: Witness, header: Header, origin: Origin | tuple[str, ...]) -> str | None:
    encoding, raster = header.encoding, witness.raster
    if (witness.detector, witness.dtype) != (encoding.shape[2:], encoding.dtype):
        return f"frames of {shape_text(witness.detector)} {witness.dtype} there"
    is_cut_short = isinstance(origin, tuple) or origin.selection.get("allow_incomplete")
    if witness.frames < encoding.frames or (witness.frames > encoding.frames and not is_cut_short):
        return f"{counted(witness.frames, 'frame')} there, not {encoding.frames:,}"
    was_chosen = header.origin and header.origin.scan_shape_from == "user"
    if (
        raster
        and not was_chosen
        and raster[0] * raster[1] >= encoding.frames
        and raster[1] != encoding.shape[1]
    ):
        return f"a scan of {shape_text(raster)} there, not {shape_text(encoding.shape[:2])}"
    return None


def compare_counts(run: Run, comparison: Comparison) -> tuple[Findings, str]:
    """Also returns the backends used."""
    (copy, original, *_), parts = comparison, []
    is_check = original is not None or run.checks_here
    with (
        run.window([copy, original] if original else [copy], or_here=True, is_check=is_check) as window,
        run.progress.task(
            "Verifying" if original else "Validating", Path(copy.reader.name or copy.name).name, copy
        ) as advance,
    ):
        for findings in window.in_order(check_calls(comparison, window.crew)):
            parts.append(findings)
            advance(findings.compared // copy.valid.size)
    return Findings.of(parts), window.backend


def difference_lines(source: Source, findings: Findings, original: str, copy: str) -> list[str]:
    """Empty if every count was compared, and all are equal."""
    if findings.compared != source.frames * source.valid.size:
        raise AssertionError(f"compared {findings.compared} counts of {source.shape}")
    if not findings.differing:
        return []
    lines = [f"{findings.differing:,} of {counted(findings.compared, 'count')} differ. The first:"]
    for frame, pixel, found, expected in findings.first:
        position = (*divmod(frame, source.shape[1]), *divmod(pixel, source.shape[3]))
        lines.append(f"  at {position}: {expected} in the {original}, {found} in the {copy}")
    return lines


def check_calls(comparison: Comparison, crew: Crew | None, frames: range | None = None) -> Iterator[Call]:
    """Between them they cover every frame once, or these whole chunks."""
    copy, original, storage, all_twice = comparison
    everything = frames or range(copy.frames)
    units = [everything[share] for share in copy.reader.cut(everything)]
    longest = chunks_per_span(
        crew, len(units), len(units[0]) * copy.valid.size * max(copy.dtype.itemsize // 2, 1)
    )
    sample = _sample_positions(original) if original and not all_twice else None
    block = max(copy.reader.block_frames, min(len(units[0]), BLOCK_FRAMES))
    scratch_bytes = 4 * block * copy.valid.size * max(copy.dtype.itemsize, 2) + copy.reader.stored_bytes(
        block
    )
    for span in cut_spans(units, longest, original.reader.boundaries() if original else ()):
        frames = joined(span)
        sampled = None if sample is None else sample[(sample >= frames.start) & (sample < frames.stop)]
        reader = original.reader.part(frames) if original else None
        witness = original.witness.read if original and original.witness else None
        about = (original or copy).name, copy.shape
        arguments = (_Span(copy.reader.part(frames), reader, witness, span, sampled, storage, *about),)
        yield Call(
            "verify" if original else "validate", label(frames), check_span, arguments, 0, scratch_bytes
        )


def _sample_positions(source: Source) -> Indices:
    if source.reader.is_scattered:  # a second reader passes over the whole source for each run of frames
        row = np.random.default_rng().integers(source.shape[0])
        return np.arange(min(_RANDOM_FRAMES, source.shape[1])) + row * source.shape[1]
    firsts = np.array(source.reader.boundaries(), np.int64)
    stops = np.append(firsts[1:], source.frames)
    chosen = np.random.default_rng().integers(firsts, stops, (_RANDOM_FRAMES, firsts.size))
    return np.unique(source.reader.recorded_order(np.concatenate([firsts, stops - 1, chosen.ravel()])))


def _check_counts_digest(copy: Source, recorded: str) -> None:
    """One SHA-256 over all the values, which no cluster can share out."""
    hasher, everything = hashlib.sha256(), np.arange(copy.frames)
    for share in copy.reader.cut(everything):
        hasher.update(frames_at(copy.reader, get_backend("cpu"), everything[share]).data)
    if (found := hasher.hexdigest()) != recorded:
        raise damaged(copy.name, f"its values have SHA-256 {found}, not the recorded {recorded}")


# The task


def check_span(backend: Backend, span: _Span) -> Findings:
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
    results = run_jobs(backend, jobs, size)[len(checks) :]
    findings = [found for part, _ in results for found in part]
    if samples := [sample for _, part in results for sample in part]:
        findings.append(_second_opinion(span, _Sample(*map(np.concatenate, zip(*samples, strict=True)))))
    if original:
        original.check_unchanged()
    return Findings.of(findings)._replace(from_cache=from_cache)


def _check_unit(
    backend: Backend, span: _Span, unit: range, length: int
) -> tuple[list[Findings], list[_Sample]]:
    copy, original, sampled = span.copy, span.original, span.sampled
    findings, samples = [], []
    originals = original and original.read_in_batches(unit, length, backend.host_buffer)
    for frames in copy.read_strictly(unit, length, backend.host_buffer):
        first, stop = int(frames.positions[0]), int(frames.positions[-1]) + 1
        if sampled is None:
            wanted = np.arange(first, stop if original else first)
        else:
            wanted = np.array(
                [position for position in sampled.tolist() if first <= position < stop], np.int64
            )
        found, rows = backend.compare(frames, next(originals) if originals else None, wanted - first)
        findings.append(found)
        if original and wanted.size and not found.differing:
            if sampled is None:
                findings.append(_second_opinion(span, _Sample(wanted, rows)))
            else:
                samples.append(_Sample(wanted, rows.copy()))
        del frames, rows
    return findings, samples


def _second_opinion(span: _Span, sample: _Sample) -> Findings:
    """So that neither our planning nor our decoders vouch for themselves.

    It comes last: HDF5's filters cannot be trusted with frames that our own reader would have refused.
    """
    assert span.original
    with stage("h5py" if span.witness else "read"):
        positions = sample.positions
        again = (
            span.witness(positions)
            if span.witness
            else frames_at(span.original, get_backend("portable"), positions)
        )
    for frame, pixel, ours, theirs in differences(positions, sample.frames, again).first:
        position = (*divmod(frame, span.shape[1]), *divmod(pixel, span.shape[3]))
        raise ReadersDisagreeError(
            f"Two readers disagree about {span.name}: at {position} one finds {ours}, the other {theirs}. "
            "Keep the source. It may be damaged: copy it again from where it was recorded."
        )
    return Findings(frames_read_twice=positions.size)
