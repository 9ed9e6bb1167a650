"""Letting workers write. Bytes stay where they were encoded, until the sink has said where they go."""

import hashlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from qem_dask.backends.backend import Backend
from qem_dask.cluster.window import Call, Window
from qem_dask.codecs.base import Chunk, EncodedChunk, checksum
from qem_dask.errors import OutputError, WorkerError
from qem_dask.format import envelope
from qem_dask.pipeline.partial import Target
from qem_dask.pipeline.plan import EncodedSpan
from qem_dask.pipeline.sink import Sink, check_intact
from qem_dask.support.timeline import stage


def written(window: Window, sink: Sink, encodes: Iterable[Call]) -> Iterator[EncodedSpan]:
    """Each span, without its bytes, once they are in storage."""
    calls, placed = list(encodes), deque[EncodedSpan]()

    def writes() -> Iterator[Call]:
        measured = window.in_order(call._replace(brief=EncodedSpan.without_bytes) for call in calls)
        for call, (span, handle) in zip(calls, measured, strict=True):
            placed.append(span)
            places = [(sink.place(chunk), chunk.checksum) for chunk in span.chunks]
            yield Call("write", call.label, _write_span, (call, sink.target, places), needs=handle)

    return (placed.popleft() for _ in window.in_order(writes()))


def digests(window: Window, sink: Sink) -> list[str]:
    """Hash the body as storage holds it, without blessing a write that was lost."""
    size = sink.chunks[-1].stop
    beginning_in: list[list[tuple[Chunk, str]]] = [[] for _ in range(envelope.segment_count(size))]
    for chunk, expected in zip(sink.chunks, sink.checksums, strict=True):
        beginning_in[chunk.offset // envelope.SEGMENT_BYTES].append((chunk, expected))
    calls = (
        Call(
            "hash",
            f"segment {segment}",
            _checked_digest,
            (sink.target, envelope.segment_range(segment, size), chunks),
        )
        for segment, chunks in enumerate(beginning_in)
    )
    return list(window.in_order(calls))


def write_chunks(target: Target, chunks: Sequence[EncodedChunk], places: Sequence[Chunk]) -> None:
    """Only bytes with the checksum that the header will hold are written, so a late write changes nothing."""
    with stage("write"), target.opened() as file:
        for encoded, chunk in zip(chunks, places, strict=True):
            check_intact(encoded, chunk)
            file.append(encoded.data, target.body_offset + chunk.offset)
        file.sync()
        file.drop_cached()  # or a later check on this host would find its own copy intact


def _write_span(
    backend: Backend,
    encode: Call,
    target: Target,
    places: list[tuple[Chunk, str]],
    span: EncodedSpan | None = None,
) -> None:
    chunks = (span or encode.function(backend, *encode.arguments)).chunks
    if [chunk.checksum for chunk in chunks] != [expected for _, expected in places]:
        raise WorkerError(
            f"Two encodings of {encode.label} differ. Check the workers' memory, then run again."
        )
    write_chunks(target, chunks, [place for place, _ in places])


def _checked_digest(backend: Backend, target: Target, segment: range, chunks: list[tuple[Chunk, str]]) -> str:
    with stage("hash"), target.opened() as file:
        for chunk, expected in chunks:
            data = np.empty(chunk.size, np.uint8)
            if file.read(data, target.body_offset + chunk.offset) < data.size or checksum(data) != expected:
                raise OutputError(
                    f"Cannot write {target.output.path}: the bytes of {chunk} did not read back as written. "
                    "Its file system may lose writes from several hosts. Convert again with one writer."
                )
        data = np.empty(len(segment), np.uint8)
        return hashlib.sha256(data[: file.read(data, target.body_offset + segment.start)].data).hexdigest()
