"""Every kernel that knows a format. Memory is the CPU backend's.

Plain Python is slow, and every backend is held to the same streams, so their results are cached.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np

from qem_dask.backends.cpu.kernels import CpuKernels, as_array, block_streams
from qem_dask.codecs import standard as rans
from qem_dask.codecs.kernels import Block, DoesNotFitError, LaneStatistics, RaggedArray
from qem_dask.util.memory import HostArray

from . import compact
from .reductions import OracleReductions

# Written out from the specifications, so that a wrong number in kernels/constants.h fails the tests.
BLOCK_FRAMES, SMALL_TILE, LARGE_TILE = 512, 8, 32
ROWS, ESCAPE, SLOTS = 64, 32, 1024
COMPACT_TABLES, TOKENS = 256, 64
LOWEST_STATE = 2**23
SPARSE, ZERO, RAW, CONSTANT = 252, 253, 254, 255
SPARSE_LARGEST = 128


class OracleKernels(OracleReductions, CpuKernels):
    def packed_lanes(self, *arguments):
        return None

    def unpack(self, packed, counts):
        frames = as_array(counts)
        for index, (start, size, row) in enumerate(
            zip(packed.starts, packed.sizes, packed.rows, strict=True)
        ):
            chunk = _Cursor(packed.data[start : start + size].tobytes())
            try:
                decoded = _unpack_frame(chunk, frames[row].nbytes, packed.block_bytes, frames.itemsize)
            except ValueError:
                raise packed.damage(index) from None
            frames[row] = np.frombuffer(decoded, frames.dtype)

    def recast(self, matrix, itemsize, markers=None):
        if (matrix.itemsize, itemsize) != (4, 2):
            return super().recast(matrix, itemsize, markers)
        frames, markers = as_array(matrix), 0 if markers is None else markers
        if not np.where(markers, frames == 0xFFFFFFFF, frames <= 0xFFFF).all():
            raise DoesNotFitError
        return matrix._replace(data=self.upload(np.where(markers, 0, frames).astype(np.uint16)), itemsize=2)

    def encode_streams(self, values, valid):
        blocks = _in_blocks(as_array(values))
        ragged = [
            _as_ragged(
                [encode_stream(tuple(stream.tolist())) for block in blocks for stream in block.T],
                np.uint32,
                1,
            )
        ]
        ragged += [] if valid is None else [self.encode_sums(values, valid)]
        return ragged, np.stack([block.max(axis=0) for block in blocks])

    def encode_sums(self, values, valid):
        images = as_array(values).reshape(-1, *valid.shape) * valid
        sums = np.hstack(
            [_tile_totals(images, tile).reshape(len(images), -1) for tile in (SMALL_TILE, LARGE_TILE)]
        )
        return _as_ragged(
            [pack_sums(run.tolist()) for block in _in_blocks(sums) for run in block.T], np.uint64, 4
        )

    def measure_lanes(self, values):
        choices, centres, tokens = zip(*map(compact.statistics, as_array(values).T.tolist()), strict=True)
        histograms = np.zeros((COMPACT_TABLES, TOKENS), np.uint32)
        np.add.at(histograms, (np.array(choices)[:, None], np.array(tokens)), 1)
        centres = np.array(centres, np.uint16).view(np.uint8)
        return LaneStatistics(np.array(choices, np.uint8), centres, histograms, as_array(values).max(axis=0))

    def encode_compact(self, values, statistics, table):
        lanes = zip(
            as_array(values).T.tolist(),
            statistics.choices.tolist(),
            statistics.centres.view(np.uint16).tolist(),
            strict=True,
        )
        streams = [
            compact.encode(lane, choice, centre, _frequencies(table, choice))
            for lane, choice, centre in lanes
        ]
        return np.frombuffer(b"".join(streams), np.uint8), np.array(list(map(len, streams)), np.uint32)

    def decode_streams(self, blocks, lanes, values):
        wanted, row = range(blocks[0].stream_count) if lanes is None else lanes.tolist(), 0
        for block in blocks:
            for column, lane in enumerate(wanted):
                try:
                    as_array(values)[row : row + block.frames, column] = _decode_lane(block, lane)
                except ValueError:
                    raise block.damage("stream", lane) from None
            row += block.frames

    decode_compact = decode_streams

    def find_units(self, values, steps):
        bits = as_array(values.as_items_of(steps.type.item_bytes)) << 1 >> 1
        units = np.zeros(steps.numbers.size, np.uint64)
        with np.errstate(all="ignore"):
            for pixel in np.flatnonzero(steps.numbers >= 3):
                units[pixel] = _unit_of(bits[:, pixel])
        return units

    def total_fields(self, blocks, fields):
        totals = [np.zeros(block.frames, np.int64) for block in blocks]
        for block, total in zip(blocks, totals, strict=True):
            for field in fields.tolist():
                try:
                    total += unpack_sums(*_stored_stream(block, field, np.uint64, 4), block.frames)
                except ValueError:
                    raise block.damage("spatial sum", field) from None
        return self.upload(np.concatenate(totals))


def _in_blocks(rows):
    return np.split(rows, range(BLOCK_FRAMES, len(rows), BLOCK_FRAMES))


def _tile_totals(images, tile):
    """Sum each image over square tiles. Tiles at the edges may be smaller."""
    for axis in (1, 2):
        images = np.add.reduceat(images, range(0, images.shape[axis], tile), axis, np.int64)
    return images


def choose_rows(clipped_sums, frames):
    """The row for streams of `frames` values, from their sums of min(value, ESCAPE)."""
    return np.searchsorted(rans.lowest_means() * frames, clipped_sums << 32, side="right") - 1


@cache
def encode_stream(values: tuple[int, ...]) -> tuple[int, bytes]:
    """The model and the bytes of one stream."""
    if min(values) == max(values):
        return (CONSTANT, _uint16s(values[:1])) if values[0] else (ZERO, b"")
    row = int(choose_rows(np.minimum(values, ESCAPE).sum(keepdims=True), len(values))[0])
    choices = [(RAW, _uint16s(values)), (row, _encode_rans(values, row))]
    if max(values) <= SPARSE_LARGEST:
        entries = [at * SPARSE_LARGEST + value - 1 for at, value in enumerate(values) if value]
        choices.append((SPARSE, _uint16s(entries)))
    return min(choices, key=lambda choice: len(choice[1]))  # the earliest wins a tie


@cache
def decode_stream(model: int, data: bytes, frames: int) -> list[int]:
    if model < ROWS:
        return _decode_rans(_Cursor(data), model, frames)
    words: list[int] = np.frombuffer(data, "<u2").tolist()
    if model == SPARSE:
        found = {word // SPARSE_LARGEST: word % SPARSE_LARGEST + 1 for word in words}
        _expect(len(found) == len(words) and list(found) == sorted(found) and max(found, default=0) < frames)
        return [found.get(at, 0) for at in range(frames)]
    _expect((model, len(words)) in ((ZERO, 0), (CONSTANT, 1), (RAW, frames)))
    return words if model == RAW else (words or [0]) * frames


def pack_sums(sums: list[int]) -> tuple[int, bytes]:
    """The width and the words of one stream of sums."""
    width = max(sums).bit_length()
    bits = sum(value << at * width for at, value in enumerate(sums))
    return width, bits.to_bytes(4 * -(-len(sums) * width // 32), "little")


def unpack_sums(width: int, words: bytes, frames: int) -> list[int]:
    _expect(width <= 32 and len(words) == 4 * -(-frames * width // 32))
    bits = int.from_bytes(words, "little")
    return [bits >> at * width & (1 << width) - 1 for at in range(frames)]


def _expect(condition: bool) -> None:
    if not condition:
        raise ValueError("damaged")


def _unit_of(bits):
    """Find the bits of the unit of a pixel's values, which come as their bits without the sign."""
    dtype = np.dtype(f"f{bits.itemsize}")
    is_tiny = bits >> np.finfo(dtype).nmant < 8 * dtype.itemsize
    sizes = np.where(is_tiny, 0, bits.view(dtype)).astype(np.float64)
    both = (sizes, abs(np.diff(sizes, prepend=0)))
    least, gap = (each[each > 0].min(initial=np.inf) for each in both)
    if least >= 2.0**1023:
        return 0
    unit = np.array([least / np.fmin(np.floor(least / min(gap, least) + 0.5), 65535)]).astype(dtype)
    counts, unit_bits = np.fmin(np.floor(sizes / unit + 0.5), 65535), unit.view(bits.dtype)
    scaled = np.ones(1, dtype).view(bits.dtype) | unit_bits % 2 ** np.finfo(dtype).nmant
    products = (scaled.view(dtype) * counts.astype(dtype)).view(bits.dtype) + unit_bits - scaled
    products[counts == 0], products[counts == 65535] = 0, np.full(1, np.nan, dtype).view(bits.dtype)
    return unit_bits[0] if (bits - products + 4 < 8).all() else 0


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self._data, self.left = data, len(data)

    def take(self, size: int) -> bytes:
        _expect(size <= self.left)
        start = len(self._data) - self.left
        self.left -= size
        return self._data[start : start + size]

    def little(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def big(self, size: int) -> int:
        return int.from_bytes(self.take(size), "big")


def _uint16s(values: Sequence[int]) -> bytes:
    return np.array(values, "<u2").tobytes()


def _as_ragged(
    coded: list[tuple[int, bytes]], boundary: type[np.uint32 | np.uint64], unit: int
) -> RaggedArray:
    tags, parts = zip(*coded, strict=True)
    boundaries = np.cumsum([0, *(len(part) // unit for part in parts)]).astype(boundary).view(np.uint8)
    return RaggedArray(np.frombuffer(b"".join(parts), np.uint8), boundaries, np.array(tags, np.uint8))


def _stored_stream(
    block: Block, index: int, boundary: type[np.uint32 | np.uint64], unit: int
) -> tuple[int, bytes]:
    data, boundaries, tags = block_streams(block, np.dtype(boundary).itemsize)
    start, stop = (unit * int(at) for at in boundaries.view(boundary)[index : index + 2])
    _expect(start <= stop <= data.size)
    return int(tags[index]), data[start:stop].tobytes()


def _decode_lane(block: Block, lane: int) -> list[int]:
    tag, data = _stored_stream(block, lane, np.uint32, 1)
    if block.table is None:
        return decode_stream(tag, data, block.frames)
    return compact.decode(data, tag, _frequencies(block.table, tag), block.frames)


def _frequencies(tables: HostArray, choice: int) -> tuple[int, ...]:
    return tuple((tables.view(np.uint32).reshape(COMPACT_TABLES, TOKENS)[choice] & 0xFFFF).tolist())


def _encode_rans(values: Sequence[int], row: int) -> bytes:
    frequencies, starts = rans.frequencies()[row].tolist(), rans.starts()[row].tolist()
    state, stack = LOWEST_STATE, bytearray()
    for value in reversed(values):
        symbol = min(value, ESCAPE)
        if symbol == ESCAPE:
            stack += value.to_bytes(2, "big")
        while state >= 2**21 * frequencies[symbol]:
            state, byte = divmod(state, 256)
            stack.append(byte)
        quotient, remainder = divmod(state, frequencies[symbol])
        state = SLOTS * quotient + remainder + starts[symbol]
    return state.to_bytes(4, "little") + stack[::-1]


def _decode_rans(stream: _Cursor, row: int, frames: int) -> list[int]:
    frequencies, starts = rans.frequencies()[row].tolist(), rans.starts()[row].tolist()
    symbols = rans.slot_symbols()[row].tolist()
    state, values = stream.little(4), []
    _expect(LOWEST_STATE <= state < 2**31)
    for _ in range(frames):
        quotient, slot = divmod(state, SLOTS)
        symbol = symbols[slot]
        state = frequencies[symbol] * quotient + slot - starts[symbol]
        while state < LOWEST_STATE:
            state = 256 * state + stream.little(1)
        values.append(stream.little(2) if symbol == ESCAPE else symbol)
    _expect(state == LOWEST_STATE and not stream.left)
    return values


def _unpack_frame(chunk: _Cursor, frame_bytes: int, block_bytes: int, element_bytes: int) -> bytes:
    _expect((chunk.big(8), chunk.big(4) or 8192) == (frame_bytes, block_bytes))
    remainder = frame_bytes % (8 * element_bytes)
    frame = b""
    while size := min(block_bytes, frame_bytes - remainder - len(frame)):
        planes = np.frombuffer(_decompress(_Cursor(chunk.take(chunk.big(4))), size), np.uint8)
        bits = np.unpackbits(planes.reshape(8 * element_bytes, -1), axis=1, bitorder="little")
        frame += np.packbits(bits.T, axis=1, bitorder="little").tobytes()
    return frame + chunk.take(remainder)


def _decompress(block: _Cursor, size: int) -> bytes:
    def length(nibble: int) -> int:
        more = 255 if nibble == 15 else 0
        while more == 255:
            more = block.little(1)
            nibble += more
        return nibble

    output = bytearray()
    while True:
        token = block.little(1)
        output += block.take(length(token >> 4))
        if not block.left:
            _expect(len(output) == size)
            return bytes(output)
        distance, match = block.little(2), length(token & 15) + 4
        _expect(0 < distance <= len(output) and len(output) + match <= size)
        output += (output[-distance:] * -(-match // distance))[:match]
