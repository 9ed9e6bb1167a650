"""Checking a whole file: alone, or count by count against its source."""

import hashlib
import platform
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from qem_dask.backends.choice import get_backend
from qem_dask.backends.encoder import scratch_bytes
from qem_dask.errors import damaged
from qem_dask.format.codecs import FLOAT32_LANES
from qem_dask.format.encoding import Encoding
from qem_dask.format.envelope import hash_block_count
from qem_dask.format.header import Header
from qem_dask.graphs import tasks
from qem_dask.graphs.crew import Crew
from qem_dask.graphs.driver import Call, run_in_order
from qem_dask.graphs.run import Run
from qem_dask.graphs.spans import chunks_per_span, cut_spans
from qem_dask.memory import plain_bytes
from qem_dask.reading.checks import checked_frames
from qem_dask.reading.comparison import Findings
from qem_dask.reading.file import BodyReader, open_header
from qem_dask.reading.provenance import compare_header, mismatch, unpacked_files
from qem_dask.reports import ValidationReport, VerificationReport
from qem_dask.sources.source import Source
from qem_dask.sources.stored import Indices
from qem_dask.text import counted

_RANDOM_FRAMES = 3  # of each shard, besides its first and last


def validate_file(run: Run, path: Path, header: Header) -> ValidationReport:
    started = time.perf_counter()
    embedded = [file.name for file, _ in unpacked_files(header.metadata, path)]
    body = BodyReader.of(path, header)
    findings, backend = _check(run, body, None, via_hdf5=False)
    if header.encoding.codec is FLOAT32_LANES:
        _check_logical_digest(body, header)
    return ValidationReport(
        path=path,
        shape=header.encoding.shape,
        dtype=header.encoding.dtype.name,
        codec=header.encoding.codec.label,
        counts_decoded=findings.compared,
        embedded_files=tuple(embedded),
        backend=backend,
        seconds=time.perf_counter() - started,
    )


class Verification:
    """The header is compared at once. The counts are compared by tasks, and judged by `verdict`."""

    def __init__(self, path: Path, source: Source, name: Path | None = None) -> None:
        """`name` is the file's final name, if it has a temporary one now."""
        self._started, self._name, self._source = time.time(), name or path, source
        self._host = platform.node()
        header = open_header(path, self._name)
        self._not_embedded = compare_header(header, self._name, source)
        self.body = BodyReader.of(path, header, self._name)

    def verdict(self, findings: Findings, backend: str) -> VerificationReport:
        source, encoding = self._source, self.body.encoding
        if findings.differing:
            raise mismatch(self._name, source, _differences_text(encoding, findings))
        if findings.compared != source.frames * encoding.pixels:
            raise AssertionError(f"compared {findings.compared} counts of {source.shape}")
        for file in source.files:  # a static graph runs this on a worker
            file.check_unchanged(same_host=platform.node() == self._host)
        # Completeness is judged against the source as it is now: a companion may have appeared since.
        origin = source.origin(self._not_embedded)
        return VerificationReport(
            output=self._name,
            source=source.path,
            verified=True,
            counts_compared=findings.compared,
            frames_via_hdf5=findings.frames_via_hdf5 if source.path else 0,
            complete=origin.complete,
            left_out=origin.left_out,
            must_keep=source.paths_of(origin.must_keep),
            backend=backend,
            seconds=time.time() - self._started,
        )


def verify_file(
    run: Run, path: Path, source: Source, *, via_hdf5: bool = False, name: Path | None = None
) -> VerificationReport:
    verification = Verification(path, source, name)
    return verification.verdict(*_check(run, verification.body, source, via_hdf5=via_hdf5))


def check_calls(
    body: BodyReader, source: Source | None, crew: Crew | None, *, via_hdf5: bool
) -> Iterator[tuple[int, Call]]:
    """Each task, with its number of frames. Between them they cover every chunk and block once."""
    chunks, encoding = body.chunks, body.encoding
    longest = chunks_per_span(crew, len(chunks), chunks[0].frames * encoding.lanes)
    starts = [body.chunk_holding(frame - 1) + 1 for frame in source.reader.boundaries()] if source else []
    sample = _sample_positions(source) if source and not via_hdf5 else None
    task_bytes = 2 * scratch_bytes(get_backend("cpu"), encoding) + max(chunk.size for chunk in chunks)
    for span in cut_spans(range(len(chunks)), longest, starts):
        last = chunks[span.stop - 1]
        frames = range(chunks[span.start].first, last.first + last.frames)
        blocks = range(
            hash_block_count(chunks[span.start - 1].stop) if span.start else 0, hash_block_count(last.stop)
        )
        reader = source.reader.part(frames) if source else None
        sampled = None if sample is None else sample[(sample >= frames.start) & (sample < frames.stop)]
        arguments = (body.part(span), blocks, reader, sampled)
        yield (
            len(frames),
            Call(
                "verify" if source else "validate",
                tasks.label(frames),
                tasks.check_span,
                arguments,
                0,
                task_bytes,
            ),
        )


def _check(run: Run, body: BodyReader, source: Source | None, *, via_hdf5: bool) -> tuple[Findings, str]:
    encoding, parts = body.encoding, []
    with ExitStack() as stack:
        whole_file = (str(body.path), body.body_offset + body.body_bytes, None)
        crew = stack.enter_context(run.crew_that_reaches([whole_file], source.files if source else []))
        sizes, calls = zip(*check_calls(body, source, crew, via_hdf5=via_hdf5), strict=True)
        verb = "Verifying" if source else "Validating"
        advance = stack.enter_context(run.progress.task(verb, Path(body.name).name, encoding))
        results = stack.enter_context(closing(run_in_order(crew, calls, run.timeline)))
        for frames, (findings, _) in zip(sizes, results, strict=True):
            parts.append(findings)
            advance(frames)
    return Findings.of(parts), "+".join(sorted(crew.backends_used))


def _sample_positions(source: Source) -> Indices:
    firsts = np.array(source.reader.boundaries(), np.int64)
    stops = np.append(firsts[1:], source.frames)
    chosen = np.random.default_rng().integers(firsts, stops, (_RANDOM_FRAMES, firsts.size))
    return np.unique(source.reader.recorded_order(np.concatenate([firsts, stops - 1, chosen.ravel()])))


def _differences_text(encoding: Encoding, findings: Findings) -> str:
    lines = [f"{findings.differing:,} of {counted(findings.compared, 'count')} differ. The first:"]
    for frame, pixel, in_source, in_file in findings.first:
        position = (*divmod(frame, encoding.shape[1]), *divmod(pixel, encoding.shape[3]))
        lines.append(f"  at {position}: {in_source} in the source, {in_file} in the file")
    return "\n".join(lines)


def _check_logical_digest(body: BodyReader, header: Header) -> None:
    """One SHA-256 over all the values, which no cluster can share out."""
    hasher, backend = hashlib.sha256(), get_backend("cpu")
    for index, chunk in enumerate(body.chunks):
        for frames in checked_frames(backend, body.encoding, chunk, body.read_chunk(index, plain_bytes)):
            hasher.update(frames.data)
    if (found := hasher.hexdigest()) != header.document["logical_sha256"]:
        raise damaged(
            body.name,
            f"its values have SHA-256 {found}, not the recorded {header.document['logical_sha256']}",
        )
