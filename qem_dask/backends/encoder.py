"""From a source's frames to the bytes of a chunk, on any backend."""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import xxhash

from qem_dask.backends.base import Array, Backend
from qem_dask.format import laws
from qem_dask.format.codecs import COMPACT
from qem_dask.format.encoding import Encoding, split_range
from qem_dask.memory import Bytes, HostArray
from qem_dask.sources.stored import DenseFrames, FrameReader, StoredFrames, as_slice
from qem_dask.timeline import Timeline

Arrays = list[list[Array]]  # the arrays of a chunk, each as byte arrays to be joined


class Survey(NamedTuple):
    """What the encoder saw of the counts."""

    highest_lane: int = 0
    saturated: int = 0  # all-ones values on unflagged pixels

    @classmethod
    def of(cls, parts: Sequence["Survey"]) -> "Survey":
        return cls(max(part.highest_lane for part in parts), sum(part.saturated for part in parts))


class EncodedChunk(NamedTuple):
    first: int
    frames: int
    data: Array  # from the first array to the last, gaps included
    sizes: tuple[int, ...]  # of the arrays
    survey: Survey
    checksum: str = ""  # known once the data is in host memory


def checksum(data: Bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data.data)


def batch_frames(backend: Backend, encoding: Encoding) -> int:
    """How many frames of a chunk the backend takes at a time: whole blocks."""
    block = encoding.codec.block_frames(encoding.chunk_frames)
    return min(max(backend.batch_counts // (block * encoding.lanes), 1) * block, encoding.chunk_frames)


def scratch_bytes(backend: Backend, encoding: Encoding) -> int:
    """The most that one batch takes: the frames, their values, and room for the streams."""
    frames = min(batch_frames(backend, encoding), encoding.frames)
    converted = encoding.dtype.itemsize == 1 or encoding.dtype.itemsize > 2 * encoding.lanes_per_pixel
    lane_bytes = 2 * frames * converted + encoding.codec.stream_bound(frames)
    return frames * encoding.pixels * encoding.dtype.itemsize + encoding.lanes * lane_bytes


def read_batches(
    backend: Backend, reader: FrameReader, batches: Sequence[range], timeline: Timeline
) -> Iterator[list[StoredFrames]]:
    """The first is read at once, so that no GPU stream is held while waiting for it."""

    def read(batch: range) -> list[StoredFrames]:
        with timeline.stage("read"):
            return reader.read(batch, backend.host_buffer)

    return chain([read(batches[0])], map(read, batches[1:]))


def dense_frames(backend: Backend, reader: FrameReader, stored: list[StoredFrames]) -> Array:
    """Frames x pixels in the source's type, in the backend's memory."""
    count = sum(part.rows.size for part in stored)
    if isinstance(stored[0], DenseFrames) and np.array_equal(stored[0].rows, np.arange(count)):
        return backend.upload(stored[0].values)
    frames = backend.empty((count, reader.detector[0] * reader.detector[1]), reader.dtype)
    for part in stored:
        if isinstance(part, DenseFrames):
            rows = as_slice(part.rows)
            frames[rows if isinstance(rows, slice) else backend.upload(rows)] = backend.upload(part.values)
        else:
            backend.unpack(part, frames)
    return frames


def encode_chunk(
    backend: Backend,
    encoding: Encoding,
    reader: FrameReader,
    frames: range,
    timeline: Timeline,
    lasting: Callable[[int], Array] | None = None,
) -> EncodedChunk:
    """Read, decode and encode one chunk. Its bytes go to the host, or to `lasting` memory."""
    batches = read_batches(backend, reader, split_range(frames, batch_frames(backend, encoding)), timeline)
    with backend.working(scratch_bytes(backend, encoding)):
        parts, surveys = [], []
        for stored in batches:
            with timeline.stage("decode"):
                dense = dense_frames(backend, reader, stored)
            with timeline.stage("encode"):
                arrays, survey = _encode_batch(backend, encoding, dense)
            parts.append(arrays)
            surveys.append(survey)
            del dense, stored
        with timeline.stage("encode"):
            arrays = parts[0] if len(parts) == 1 else _joined(parts)
            data, sizes = _assemble(backend, encoding, arrays, lasting or backend.host_buffer)
    chunk = EncodedChunk(frames.start, len(frames), data, sizes, Survey.of(surveys))
    return chunk if lasting else chunk._replace(checksum=checksum(data))


def _values_of(backend: Backend, encoding: Encoding, frames: Array) -> Array:
    """The uint16 lanes that stand for the frames."""
    if frames.itemsize == 2 * encoding.lanes_per_pixel:
        return frames.view(np.uint16)
    if frames.itemsize == 1:
        values = backend.empty(frames.shape, np.uint16)
        values[...] = frames.view(np.uint8)
        return values
    markers = np.zeros(encoding.pixels, np.uint32)
    markers[encoding.marker_pixels] = 0xFFFFFFFF
    return backend.narrow(frames, markers)


def _encode_batch(backend: Backend, encoding: Encoding, frames: Array) -> tuple[Arrays, Survey]:
    values = _values_of(backend, encoding, frames)
    if encoding.codec is COMPACT:
        arrays, peaks = compact_arrays(backend, values)
    else:
        runs, peaks = backend.encode(values, encoding.valid if encoding.codec.has_sums else None)
        arrays = [[array] for each in runs for array in each]
    return arrays, _survey(backend, encoding, frames, peaks)


def compact_arrays(backend: Backend, values: Array) -> tuple[Arrays, HostArray]:
    """The arrays of a compact chunk, and its lanes' peaks."""
    survey = backend.survey_lanes(values)
    frequencies = laws.fit_frequencies(survey.histograms)
    payload, lengths = backend.encode_compact(values, survey, laws.law_ranges(frequencies))
    return [
        [payload],
        laws.pack_lengths(lengths),
        [survey.laws],
        [laws.pack_laws(frequencies)],
    ], survey.peaks[None]


def _survey(backend: Backend, encoding: Encoding, frames: Array, peaks: Array) -> Survey:
    highest, saturated = int(peaks.max()), 0
    full_lane = 0xFF if frames.itemsize == 1 else 0xFFFF
    if frames.dtype.kind == "u" and highest == full_lane:
        # Only a pixel whose lanes have all been full can have held the all-ones value.
        full = (peaks.max(axis=0).reshape(encoding.pixels, -1) == full_lane).all(axis=1)
        suspects = np.flatnonzero(full & encoding.valid.ravel())
        if suspects.size:
            counts = frames[:, backend.upload(suspects)]
            saturated = int((counts == frames.dtype.type(np.iinfo(frames.dtype).max)).sum())
    return Survey(highest, saturated)


def _assemble(
    backend: Backend, encoding: Encoding, arrays: Arrays, allocate: Callable[[int], Array]
) -> tuple[Array, tuple[int, ...]]:
    sizes = [sum(piece.size for piece in pieces) for pieces in arrays]
    sizes[0] = max(sizes[0], encoding.codec.smallest_payload)

    extents = encoding.codec.place(0, sizes)
    data = allocate(extents[-1].stop)
    copies = []
    for pieces, extent, following in zip(arrays, extents, [*extents[1:], None], strict=True):
        at = extent.offset
        for piece in pieces:
            copies.append((data[at : at + piece.size], piece))
            at += piece.size
        if following and at < following.offset:
            copies.append((data[at : following.offset], np.zeros(following.offset - at, np.uint8)))
    backend.copy(copies)
    return data, tuple(sizes)


def _joined(batches: Sequence[Arrays]) -> Arrays:
    """Each batch's boundaries start at 0; in a chunk they go on from the batch before."""
    arrays = [[piece for pieces in array for piece in pieces] for array in zip(*batches, strict=True)]
    for pieces, boundary in zip(arrays[1::3], ("<u4", "<u8"), strict=False):
        for index in range(1, len(pieces)):
            pieces[index] = (pieces[index].view(boundary)[1:] + pieces[index - 1].view(boundary)[-1]).view(
                np.uint8
            )
    return arrays
