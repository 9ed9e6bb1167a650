"""Checking a whole file: alone, or count by count against a source."""

import hashlib
import platform
import time
from collections.abc import Callable, Iterator, Sequence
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
from qem_dask.errors import UsageError, damaged
from qem_dask.format.embedded import unpacked_files
from qem_dask.format.header import Header
from qem_dask.reports import ValidationReport, VerificationReport
from qem_dask.sources.qem import open_header, qem_source
from qem_dask.sources.reader import Reader, frames_at
from qem_dask.sources.source import Source
from qem_dask.support.memory import HostArray, Indices, as_slice
from qem_dask.support.text import counted
from qem_dask.support.timeline import stage

_RANDOM_FRAMES = 3  # of each shard, besides its first and last


class _Sample(NamedTuple):
    positions: Indices
    frames: HostArray


def validate_file(run: Run, path: Path, header: Header) -> ValidationReport:
    started = time.perf_counter()
    embedded = [file.name for file, _ in unpacked_files(header.metadata, path)]
    copy = qem_source(path, header)
    findings, backend = compare_counts(run, copy, None)
    if recorded := header.encoding.codec.counts_digest(header.document):
        _check_counts_digest(copy, recorded)
    return ValidationReport(
        path=path,
        shape=copy.shape,
        dtype=copy.dtype.name,
        codec=header.encoding.codec.label,
        counts_decoded=findings.compared,
        embedded_files=tuple(embedded),
        backend=backend,
        seconds=time.perf_counter() - started,
    )


def verify_file(
    run: Run, path: Path, source: Source, *, via_hdf5: bool = False, name: Path | None = None
) -> VerificationReport:
    verification = Verification(path, source, name)
    return verification.verdict(*compare_counts(run, verification.copy, source, via_hdf5=via_hdf5))


class Verification:
    """The header is compared at once. The counts are compared by tasks, and judged by `verdict`."""

    def __init__(self, path: Path, source: Source, name: Path | None = None) -> None:
        """`name` is the file's final name, if it has a temporary one now."""
        self._started, self._name, self.source, self._host = (
            time.time(),
            name or path,
            source,
            platform.node(),
        )
        header = open_header(path, self._name)
        if source.path and source.path.exists() and source.path.samefile(path):
            raise UsageError(f"{path} and {source.path} are the same file. Pass its source, or use validate.")
        self._origin = source.compare_header(header, self._name)
        self.copy = qem_source(path, header, self._name)

    def verdict(self, findings: Findings, backend: str) -> VerificationReport:
        source = self.source
        if text := differences_text(source, findings, "source", "file"):
            raise source.mismatch(self._name, text)
        source.check_unchanged(same_host=platform.node() == self._host)  # a static graph's host may differ
        return VerificationReport(
            output=self._name,
            source=source.path,
            verified=True,
            counts_compared=findings.compared,
            frames_via_hdf5=findings.frames_read_twice if source.reader.via_hdf5 else 0,
            complete=self._origin.complete,
            left_out=self._origin.left_out,
            must_keep=source.paths_of(self._origin.must_keep),
            backend=backend,
            seconds=time.time() - self._started,
        )


def compare_counts(
    run: Run, copy: Source, original: Source | None, *, via_hdf5: bool = False
) -> tuple[Findings, str]:
    """Also returns the backends used. With no `original`, the counts are only decoded."""
    parts, verb = [], "Verifying" if original else "Validating"
    with (
        run.window([copy, original] if original else [copy], or_here=True) as window,
        run.progress.task(verb, Path(copy.reader.name or copy.name).name, copy) as advance,
    ):
        for findings in window.in_order(check_calls(copy, original, window.crew, via_hdf5=via_hdf5)):
            parts.append(findings)
            advance(findings.compared // copy.valid.size)
    return Findings.of(parts), window.backend


def differences_text(source: Source, findings: Findings, original: str, copy: str) -> str | None:
    """None if every count was compared, and all are equal."""
    if findings.compared != source.frames * source.valid.size:
        raise AssertionError(f"compared {findings.compared} counts of {source.shape}")
    if not findings.differing:
        return None
    lines = [f"{findings.differing:,} of {counted(findings.compared, 'count')} differ. The first:"]
    for frame, pixel, found, expected in findings.first:
        position = (*divmod(frame, source.shape[1]), *divmod(pixel, source.shape[3]))
        lines.append(f"  at {position}: {expected} in the {original}, {found} in the {copy}")
    return "\n".join(lines)


def check_calls(
    copy: Source, original: Source | None, crew: Crew | None, *, via_hdf5: bool
) -> Iterator[Call]:
    """Between them they cover every frame once."""
    everything = range(copy.frames)
    units = [everything[share] for share in copy.reader.cut(everything)]
    longest = chunks_per_span(
        crew, len(units), len(units[0]) * copy.valid.size * max(copy.dtype.itemsize // 2, 1)
    )
    sample = _sample_positions(original) if original and not via_hdf5 else None
    block = max(copy.reader.block_frames, min(len(units[0]), BLOCK_FRAMES))
    scratch_bytes = 4 * block * copy.valid.size * max(copy.dtype.itemsize, 2) + copy.reader.stored_bytes(
        block
    )
    for span in cut_spans(units, longest, original.reader.boundaries() if original else ()):
        frames = joined(span)
        sampled = None if sample is None else sample[(sample >= frames.start) & (sample < frames.stop)]
        arguments = (copy.reader.part(frames), original and original.reader.part(frames), span, sampled)
        yield Call(
            "verify" if original else "validate", label(frames), check_span, arguments, 0, scratch_bytes
        )


def _sample_positions(source: Source) -> Indices:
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


def check_span(
    backend: Backend, copy: Reader, original: Reader | None, units: Sequence[range], sampled: Indices | None
) -> Findings:
    """The frames at `sampled`, or with None all of them, are also read by the original's second route."""
    length = backend.batch_frames(copy.pixels, copy.block_frames, original.block_frames if original else 1)
    jobs: list[Callable[[], Any]] = [*copy.further_checks(backend.host_buffer)]
    if original and sampled is not None and sampled.size:
        jobs.append(partial(_read_again, original, sampled))
    leading, frames = len(jobs), min(length, len(units[0]))
    jobs += [partial(_check_unit, backend, copy, original, unit, length, sampled) for unit in units]
    results = run_jobs(
        backend, jobs, copy.stored_bytes(frames) + (original.stored_bytes(frames) if original else 0)
    )
    findings = [found for part, _ in results[leading:] for found in part]
    findings += [
        _second_opinion(results[leading - 1], sample) for _, part in results[leading:] for sample in part
    ]
    if original:
        original.check_unchanged()
    return Findings.of(findings)


def _check_unit(
    backend: Backend, copy: Reader, original: Reader | None, unit: range, length: int, sampled: Indices | None
) -> tuple[list[Findings], list[_Sample]]:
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
                findings.append(_second_opinion(_read_again(original, wanted), _Sample(wanted, rows)))
            else:
                samples.append(_Sample(wanted, rows.copy()))
        del frames, rows
    return findings, samples


def _read_again(original: Reader, positions: Indices) -> _Sample:
    """So that our own decoder cannot vouch for itself."""
    with stage("h5py" if original.via_hdf5 else "read"):
        return _Sample(positions, original.read_independently(positions))


def _second_opinion(witness: _Sample, sample: _Sample) -> Findings:
    rows = as_slice(np.searchsorted(witness.positions, sample.positions))
    found = differences(sample.positions, sample.frames, witness.frames[rows])
    return found._replace(compared=0, frames_read_twice=sample.positions.size)
