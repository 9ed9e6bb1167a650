"""The small tests that a GPU must pass before it is used."""

import struct
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

import numpy as np

from qem_dask.backends.backend import Backend
from qem_dask.backends.frames import CodedFrames, RawFrames, StoredChunk
from qem_dask.codecs.base import Encoding, codec_for
from qem_dask.codecs.compact import COMPACT
from qem_dask.codecs.constants import BLOCK_FRAMES
from qem_dask.codecs.kernels import DoesNotFitError, PackedFrames
from qem_dask.codecs.lanes import TYPED_LANES
from qem_dask.codecs.reductions import LARGEST_WEIGHT, Weights
from qem_dask.codecs.standard import STANDARD
from qem_dask.errors import WorkerError
from qem_dask.util.memory import HostArray

_LZ4_BLOCK_COUNTS = 64
_UINT16 = np.dtype(np.uint16)


def check_round_trip(backend: Backend) -> None:
    """Encode and decode a few counts, which shows that a driver and its compiler work at all."""
    counts = (np.arange(40 * 6).reshape(40, 6) % np.array([1, 2, 5, 31, 47, 240])).astype(np.uint16)
    encoding = Encoding(STANDARD, (1, 40, 1, 6), counts.dtype, counts.dtype, np.ones((1, 6), bool))
    if not np.array_equal(_decoded(backend, _encoded(backend, encoding, _dense(counts))), counts):
        raise WorkerError("it failed a self-test")


def compare_with_cpu(
    backend: Backend, cpu: Backend, frames: int = BLOCK_FRAMES + 9, detector: tuple[int, int] = (9, 11)
) -> None:
    """Run every step on every kind of stream, and raise unless each result equals the CPU's."""
    counts = every_kind_of_stream(frames, detector[0] * detector[1])
    both = zip(_results(backend, counts, detector), _results(cpu, counts, detector), strict=True)
    for (step, found), (_, expected) in both:
        if not np.array_equal(found, expected):
            raise WorkerError(f"{backend.name} failed a self-test of {step}")


def every_kind_of_stream(frames: int, lanes: int) -> HostArray:
    """Make lanes that are sparse, dim, bright, far from zero, random, zero and constant."""
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.resize([0.004, 0.05, 0.6, 4, 25, 3000, 0, 0, 0], lanes), (frames, lanes))
    counts[:, 6::9] = rng.integers(0, 2**16, counts[:, 6::9].shape)
    counts[:, 8::9] = 2**16 - 1
    return counts.astype(np.uint16)


def _results(backend: Backend, counts: HostArray, detector: tuple[int, int]) -> Iterator[tuple[str, Any]]:
    """Run every step, and yield its name with its result."""
    frames, pixels = counts.shape
    shape = (1, frames, *detector)
    valid = (np.arange(pixels) % 13 > 0).reshape(detector)
    yield "unpacking", _decoded(backend, _packed(counts[:4]))
    yield "unpacking", _decoded(backend, _packed(counts[:4].astype(np.uint8)))

    for codec in (COMPACT, STANDARD):
        coded = _encoded(backend, Encoding(codec, shape, _UINT16, _UINT16, valid), _dense(counts))
        yield f"{codec.label} encoding", coded.chunks[0].data
        yield f"{codec.label} decoding", _decoded(backend, coded)
    some = np.arange(pixels)[::-2].copy()
    rows = np.stack([np.full(some.size, LARGEST_WEIGHT), np.full(some.size, -LARGEST_WEIGHT), some])
    weights = Weights(rows.astype(np.int16))
    with closing(backend.arena(1)) as arena:
        loaded = coded._replace(chunks=[backend.load(coded.encoding, coded, arena)])
    yield "weighted sums", backend.reduce(loaded, some, lambda sums, each: sums.sum_weighted(each, weights))
    fields = np.arange(5000).clip(max=coded.encoding.fields - 1)  # the last, until the total passes 32 bits
    yield "spatial sums", backend.sum_tiles(loaded, fields, some, Weights(weights.rows[2:]))
    for totalled in (loaded, _dense(np.full((2**17, 2), 2**16 - 1, np.uint16))):
        yield "totalling", backend.reduce(totalled, None, lambda sums, each: sums.sum_frames(each, False))

    changed = counts.copy()
    changed[-1, -1] ^= 1
    for original in (counts, changed):
        result, _ = backend.compare(loaded, _dense(original), np.arange(0))
        yield "comparing", result.differing

    wide = counts[:40].astype(np.uint32)
    narrowing = Encoding(STANDARD, shape, wide.dtype, _UINT16, valid)
    yield "narrowing", _decoded(backend, _encoded(backend, narrowing, _packed(wide)))
    wide[-1, -1] = 2**16
    narrowed = None
    with suppress(DoesNotFitError):
        narrowed = backend.encode(narrowing, _dense(wide))
    yield "narrowing", narrowed is None
    lanes = _encoded(backend, Encoding(TYPED_LANES, shape, wide.dtype, wide.dtype, valid), _dense(wide))
    yield "encoding 32-bit counts", lanes.chunks[0].data

    for dtype in map(np.dtype, ("float32", "float64")):
        floats = counts[:40] * np.resize(np.array([1, -1, 3, 0.1, 1e-41], dtype), pixels)
        stepped = Encoding(codec_for(COMPACT.choice, dtype, pixels), shape, dtype, dtype, valid)
        coded = _encoded(backend, stepped, _dense(floats))
        yield "encoding floats", coded.chunks[0].data
        yield "decoding floats", _decoded(backend, coded).view(np.uint32)


def _dense(counts: HostArray) -> RawFrames:
    return RawFrames(range(len(counts)), counts.shape[1], counts.dtype, counts)


def _packed(counts: HostArray) -> RawFrames:
    chunks = [_bitshuffled(frame) for frame in counts]
    block_bytes = _LZ4_BLOCK_COUNTS * counts.itemsize
    data = np.frombuffer(b"".join(chunks), np.uint8)
    sizes = np.array([len(chunk) for chunk in chunks])
    rows = np.arange(len(counts))
    packed = PackedFrames(data, np.cumsum(sizes) - sizes, sizes, rows, block_bytes, _false_alarm)
    return _dense(counts)._replace(dense=None, packed=[packed])


def _bitshuffled(frame: HostArray) -> bytes:
    """Compress a frame with bitshuffle+LZ4, as kernels/bitshuffle.h describes."""
    import cramjam

    shuffled, remainder = np.split(frame, [frame.size - frame.size % 8])
    parts = [struct.pack(">QI", frame.nbytes, _LZ4_BLOCK_COUNTS * frame.itemsize)]
    for first in range(0, shuffled.size, _LZ4_BLOCK_COUNTS):
        block = shuffled[first : first + _LZ4_BLOCK_COUNTS]
        bits = np.unpackbits(block.view(np.uint8), bitorder="little").reshape(block.size, -1)
        planes = np.packbits(bits.T, bitorder="little").tobytes()
        stored = bytes(cramjam.lz4.compress_block(planes, store_size=False))
        parts += [struct.pack(">I", len(stored)), stored]
    return b"".join([*parts, remainder.tobytes()])


def _encoded(backend: Backend, encoding: Encoding, frames: RawFrames) -> CodedFrames:
    encoded = backend.encode(encoding, frames)
    chunk = encoding.codec.place(encoded)
    stored = StoredChunk(chunk, encoded.data, encoding.codec.tables(encoding, chunk, encoded.data))
    return CodedFrames(frames.positions, encoding, [stored], _false_alarm)


def _decoded(backend: Backend, frames: RawFrames | CodedFrames) -> HostArray:
    decoded = np.zeros((len(frames.positions), frames.pixels), frames.dtype)
    backend.decode(frames, None, decoded, np.arange(len(decoded)))
    return decoded


def _false_alarm(place: object) -> WorkerError:
    return WorkerError("it failed a self-test, by finding damage where there is none")
