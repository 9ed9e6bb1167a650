"""The codec that every .qem reader knows.

A chunk has six arrays. Three hold a rANS stream for each pixel and each block of 512 frames: payload,
boundaries and models. Three hold each frame's totals over detector tiles: words, boundaries and widths.
"""

from collections.abc import Sequence
from decimal import Decimal, localcontext
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qem_dask.codecs.base import (
    Arrays,
    Chunk,
    Codec,
    CountStatistics,
    EncodedChunk,
    Encoding,
    Extent,
    exactly,
    tile_grid,
)
from qem_dask.codecs.constants import (
    BLOCK_FRAMES,
    ENTRY_MIDDLE_SHIFT,
    ENTRY_TOP_SHIFT,
    RANS_ROWS,
    RANS_SLOTS,
    RANS_SYMBOLS,
)
from qem_dask.codecs.kernels import Block, DamagedStreamError, DeviceMatrix, Kernels, RaggedArray, blocks_of
from qem_dask.util.fields import FormatError, Json, integer, of_kind, require
from qem_dask.util.memory import Allocator, Bytes, HostArray, Indices

_ELEMENT_BYTES = (1, 4, 1, 4, 8, 1)
# A chunk must stay below 4 GiB. That of a larger detector is one short block.
_MOST_LANES_OF_A_BLOCK, _SHORT_BLOCK_COUNTS = 4_000_000, 2**29


class Standard(Codec):
    name = "runtime-column-rans-spatial-v2"
    label = choice = "standard"
    dtypes: tuple[str, ...] = ("uint8", "uint16")
    array_roles: tuple[str, ...] = ("streams", *["stream tables"] * 2, *["spatial sums"] * 3)
    alignment = 8
    has_sums = True

    def chunk_frames(self, lanes: int) -> int:
        return (
            super().chunk_frames(lanes) if lanes <= _MOST_LANES_OF_A_BLOCK else _SHORT_BLOCK_COUNTS // lanes
        )

    def block_frames(self, chunk_frames: int) -> int:
        return min(BLOCK_FRAMES, chunk_frames)

    def array_bounds(self, frames: int, lanes: int, fields: int) -> list[range]:
        blocks = -(-frames // BLOCK_FRAMES)
        streams = blocks * lanes
        sum_streams = blocks * fields
        room = streams * (2 * min(frames, BLOCK_FRAMES) + 4)
        require(room < 2**32, f"a chunk of {frames:,} frames is over the size limit")
        return [
            *(range(2**32), exactly(4 * (streams + 1)), exactly(streams)),
            *(range(4 * frames * fields + 1), exactly(8 * (sum_streams + 1)), exactly(sum_streams)),
        ]

    def header_keys(self) -> Json:
        return {"interval": BLOCK_FRAMES}

    def check_header(self, document: Json) -> None:
        super().check_header(document)
        integer(document.get("interval"), "interval", BLOCK_FRAMES, BLOCK_FRAMES)
        of_kind(document.get("metadata"), dict, "metadata")

    def entry(self, chunk: Chunk) -> Json:
        arrays = [
            {"offset": array.offset, "count": array.size // element}
            for array, element in zip(chunk.arrays, _ELEMENT_BYTES, strict=False)
        ]
        return {"first": chunk.first, "scans": chunk.frames, "arrays": arrays}

    def read_arrays(self, entry: Json) -> tuple[Extent, ...]:
        arrays, extents = of_kind(entry.get("arrays"), list, "arrays"), []
        if len(arrays) != len(self.array_roles):
            raise FormatError(f"a chunk must have {len(self.array_roles)} arrays")
        for array, element in zip(arrays, _ELEMENT_BYTES, strict=False):
            offset, count = of_kind(array, dict, "an array").get("offset"), array.get("count")
            extents.append(Extent(integer(offset, "offset"), integer(count, "count") * element))
        return tuple(extents)

    def encode(self, kernels: Kernels, encoding: Encoding, values: DeviceMatrix) -> tuple[Arrays, HostArray]:
        (streams, sums), maxima = kernels.encode_streams(values, encoding.valid)
        return [[array] for array in (*streams, *sums)], maxima

    def join(self, parts: Sequence[EncodedChunk], allocate: Allocator) -> EncodedChunk:
        if len(parts) == 1:
            return parts[0]
        arrays = [
            list(pieces)
            for pieces in zip(*(self.place(part).split(part.data) for part in parts), strict=True)
        ]
        arrays[1], arrays[4] = join_boundaries(arrays[1], "<u4"), join_boundaries(arrays[4], "<u8")
        whole, copies = self.lay_out(
            range(parts[0].first, parts[-1].first + parts[-1].frames), arrays, allocate
        )
        for target, piece in copies:
            target[:] = piece
        return whole._replace(statistics=CountStatistics.of([part.statistics for part in parts]))

    def blocks(
        self, encoding: Encoding, chunk: Chunk, data: Any, tables: list[Any]
    ) -> tuple[list[Block], list[Block]]:
        arrays = chunk.split(data)
        return (
            blocks_of(RaggedArray(*arrays[:3]), encoding.lanes, chunk.frame_range, BLOCK_FRAMES),
            blocks_of(RaggedArray(*arrays[3:]), encoding.fields, chunk.frame_range, BLOCK_FRAMES),
        )

    def decode(
        self, kernels: Kernels, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix
    ) -> None:
        kernels.decode_streams(blocks, lanes, values)

    def check_layout(self, chunk: Chunk, data: Bytes) -> None:
        super().check_layout(chunk, data)
        arrays = chunk.split(data)
        # Some writers give an empty array one item. The decoders check the other boundaries.
        for at, kind in ((0, "<u4"), (3, "<u8"))[: len(arrays) // 3]:
            boundaries, items = arrays[at + 1].view(kind), arrays[at].size // _ELEMENT_BYTES[at]
            fits = boundaries[-1] == items or (not boundaries[-1] and (items == 1 or not at))
            require(fits and not boundaries[0], "the boundaries do not divide up their array")

    def check_sums(
        self,
        kernels: Kernels,
        encoding: Encoding,
        stored: Sequence[Block],
        on_host: list[Bytes],
        values: DeviceMatrix,
    ) -> None:
        actual = kernels.encode_sums(values, encoding.valid)
        first, stop = stored[0].first_stream, stored[-1].first_stream + stored[-1].stream_count
        start, end = (int(on_host[4].view("<u8")[stream]) for stream in (first, stop))
        words, boundaries, widths = stored[0].arrays
        rebased = actual.boundaries
        if start:
            rebased = kernels.upload(kernels.download(rebased).view("<u8") + np.uint64(start))
        found = (words[4 * start : 4 * end], boundaries[8 * first : 8 * (stop + 1)], widths[first:stop])
        if kernels.same_bytes(list(zip(found, (actual.data, rebased, actual.tags), strict=True))):
            return
        # A writer may use more bits than it needs, so other bytes can still be the same sums.
        frames = range(stored[0].first, stored[-1].stop)
        expected = blocks_of(actual, encoding.fields, frames, BLOCK_FRAMES)
        for tile in np.arange(encoding.fields)[:, None]:
            if not kernels.same_bytes(
                [(kernels.total_fields(stored, tile), kernels.total_fields(expected, tile))]
            ):
                raise DamagedStreamError(
                    f"spatial sum {tile[0]} of frames {frames[0]}-{frames[-1]} is not the sum of the counts",
                    frames[0],
                )


def join_boundaries(boundaries: Sequence[Bytes], kind: str) -> list[Bytes]:
    """Each piece's boundaries start at 0. Joined, they go on from the piece before."""
    pieces = [boundaries[0].view(kind)]
    for piece in boundaries[1:]:
        pieces.append(piece.view(kind)[1:] + pieces[-1][-1])
    return [piece.view(np.uint8) for piece in pieces]


STANDARD = Standard()
CODECS = [STANDARD]


# The frequency tables and the tiles, which the format fixes


@cache
def frequencies() -> NDArray[np.int64]:
    table = files(__package__).joinpath("rans_frequencies.txt").read_text()
    return np.loadtxt(table.splitlines(), np.int64)


@cache
def starts() -> NDArray[np.int64]:
    return np.cumsum(frequencies(), axis=1) - frequencies()


@cache
def slot_symbols() -> NDArray[np.int64]:
    return np.stack([np.repeat(np.arange(RANS_SYMBOLS), row) for row in frequencies()])


@cache
def lowest_means() -> NDArray[np.int64]:
    """The mean from which each row applies, times 2^32.

    The format's rule is row = round(63 ln(mean / 0.002) / ln 16000). Decimal arithmetic gives the
    same thresholds on every machine, which a floating-point logarithm does not promise.
    """
    with localcontext(prec=40):
        step = Decimal(16000).ln() / (RANS_ROWS - 1)
        means = (Decimal("0.002") * (step * (row - Decimal("0.5"))).exp() for row in range(1, RANS_ROWS))
        return np.array([0, *(int(mean * 2**32) for mean in means)], np.int64)


@cache
def rans_tables() -> Bytes:
    """As the kernels read them: `RansTables` in kernels/streams.h."""
    widths, firsts, symbols = frequencies(), starts(), slot_symbols()
    logarithms = np.searchsorted(1 << np.arange(12), widths)  # ceil(log2(frequency))
    ranges = widths | firsts << ENTRY_MIDDLE_SHIFT | logarithms << ENTRY_TOP_SHIFT
    reciprocals = -(-(1 << 31 + logarithms) // widths)
    offsets = np.arange(RANS_SLOTS) - np.take_along_axis(firsts, symbols, axis=1)
    steps = (
        np.take_along_axis(widths, symbols, axis=1)
        | offsets << ENTRY_MIDDLE_SHIFT
        | symbols << ENTRY_TOP_SHIFT
    )
    members = (
        lowest_means().astype("<u8"),
        np.stack([ranges, reciprocals], axis=-1).astype("<u4"),
        symbols.astype("u1"),
        steps.astype("<u4"),
    )
    return np.concatenate([member.ravel().view(np.uint8) for member in members])


def tile_totals(images: NDArray[np.generic], tile: int) -> NDArray[np.int64]:
    """Totals over square tiles of the last two axes; tiles at the edges are cut off."""
    rows, columns = tile_grid(images.shape[-2:], tile)
    padded = np.zeros((*images.shape[:-2], rows * tile, columns * tile), images.dtype)
    padded[..., : images.shape[-2], : images.shape[-1]] = images
    bands = padded.reshape(*images.shape[:-2], rows, tile, columns * tile).sum(axis=-2, dtype=np.int64)
    totals: NDArray[np.int64] = bands.reshape(*images.shape[:-2], rows, columns, tile).sum(axis=-1)
    return totals
