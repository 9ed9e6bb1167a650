"""The codec that every .qem reader knows, with the frequency tables that the format fixes.

A chunk has six arrays. The first three (payload, boundaries, models) store a rANS stream for each pixel and
each block of 512 frames. The other three (words, boundaries, widths) store each frame's sums over detector
tiles.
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
)
from qem_dask.codecs.constants import (
    BLOCK_FRAMES,
    ENTRY_MIDDLE_SHIFT,
    ENTRY_TOP_SHIFT,
    RANS_ROWS,
    RANS_SLOTS,
    RANS_SYMBOLS,
    STEP_COLUMNS,
)
from qem_dask.codecs.kernels import Block, DamagedStreamError, DeviceMatrix, Kernels, RaggedArray, blocks_of
from qem_dask.util.fields import Json, all_of_kind, integer, integers, of_kind, require
from qem_dask.util.memory import Allocator, Bytes, HostArray, Indices

_PAYLOAD, _BOUNDARIES, _MODELS, _WORDS, _SUM_BOUNDARIES, _WIDTHS = range(6)  # the arrays of a chunk
_ELEMENT_BYTES = (1, 4, 1, 4, 8, 1)
# A chunk must stay below 4 GiB. So a detector with more lanes than this gets chunks of one short block.
_MOST_LANES_OF_A_BLOCK = 4_000_000
_SHORT_BLOCK_COUNTS = 2**29


class Standard(Codec):
    name = "runtime-column-rans-spatial-v2"
    label = choice = "standard"
    dtypes: tuple[str, ...] = ("uint8", "uint16")
    array_roles: tuple[str, ...] = (
        "streams",
        "stream tables",
        "stream tables",
        "spatial sums",
        "spatial sums",
        "spatial sums",
    )
    alignment = 8
    has_sums = has_kernel_streams = True

    def chunk_frames(self, lanes: int) -> int:
        if lanes > _MOST_LANES_OF_A_BLOCK:
            return _SHORT_BLOCK_COUNTS // lanes
        return super().chunk_frames(lanes)

    def block_frames(self, chunk_frames: int) -> int:
        return min(BLOCK_FRAMES, chunk_frames)

    def array_bounds(self, frames: int, lanes: int, fields: int) -> list[range]:
        blocks = -(-frames // BLOCK_FRAMES)
        streams = blocks * lanes
        sum_streams = blocks * fields
        room = streams * (2 * min(frames, BLOCK_FRAMES) + 4)
        require(room < 2**32, f"a chunk of {frames:,} frames is over the size limit")
        return [
            range(2**32),
            exactly(4 * (streams + 1)),
            exactly(streams),
            range(4 * frames * fields + 1),
            exactly(8 * (sum_streams + 1)),
            exactly(sum_streams),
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

    def read_arrays(self, entries: list[Json]) -> list[list[Extent]]:
        lists = all_of_kind([entry.get("arrays") for entry in entries], list, "arrays")
        expected = len(self.array_roles)
        require(set(map(len, lists)) <= {expected}, f"a chunk must have {expected} arrays")
        extents = []
        for index, element in enumerate(_ELEMENT_BYTES[:expected]):
            arrays = all_of_kind([each[index] for each in lists], dict, "an array")
            sizes = [count * element for count in integers(arrays, "count")]
            extents.append(Extent.many(integers(arrays, "offset"), sizes))
        return extents

    def encode(self, kernels: Kernels, encoding: Encoding, values: DeviceMatrix) -> tuple[Arrays, HostArray]:
        (streams, sums), maxima = kernels.encode_streams(values, encoding.valid)
        return [[array] for array in (*streams, *sums)], maxima

    def join(self, parts: Sequence[EncodedChunk], allocate: Allocator) -> EncodedChunk:
        if len(parts) == 1:
            return parts[0]
        arrays_of_parts = [self.place(part).split(part.data) for part in parts]
        arrays = [list(pieces) for pieces in zip(*arrays_of_parts, strict=True)]
        arrays[_BOUNDARIES] = join_boundaries(arrays[_BOUNDARIES], "<u4")
        arrays[_SUM_BOUNDARIES] = join_boundaries(arrays[_SUM_BOUNDARIES], "<u8")
        frames = range(parts[0].first, parts[-1].first + parts[-1].frames)
        whole, copies = self.lay_out(frames, arrays, allocate)
        for target, piece in copies:
            target[:] = piece
        return whole._replace(statistics=CountStatistics.of([part.statistics for part in parts]))

    def blocks(
        self, encoding: Encoding, chunk: Chunk, data: Any, tables: list[Any]
    ) -> tuple[list[Block], list[Block]]:
        arrays = chunk.split(data)
        return (
            blocks_of(RaggedArray(*arrays[:_WORDS]), encoding.lanes, chunk.frame_range, BLOCK_FRAMES),
            blocks_of(RaggedArray(*arrays[_WORDS:]), encoding.fields, chunk.frame_range, BLOCK_FRAMES),
        )

    def decode(
        self, kernels: Kernels, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix
    ) -> None:
        kernels.decode_streams(blocks, lanes, values)

    def check_layout(self, chunk: Chunk, data: Bytes) -> None:
        super().check_layout(chunk, data)
        arrays = chunk.split(data)
        # The decoders check the boundaries between the first and the last.
        problem = "the boundaries do not divide up their array"
        boundaries = arrays[_BOUNDARIES].view("<u4")
        require(boundaries[0] == 0 and boundaries[-1] in (0, arrays[_PAYLOAD].size), problem)
        if self.has_sums:
            boundaries = arrays[_SUM_BOUNDARIES].view("<u8")
            words = arrays[_WORDS].size // 4
            is_placeholder = boundaries[-1] == 0 and words == 1  # some writers give an empty array one item
            require(boundaries[0] == 0 and (boundaries[-1] == words or is_placeholder), problem)

    def check_sums(
        self,
        kernels: Kernels,
        encoding: Encoding,
        stored: Sequence[Block],
        on_host: list[Bytes],
        values: DeviceMatrix,
    ) -> None:
        actual = kernels.encode_sums(values, encoding.valid)
        first = stored[0].first_stream
        stop = stored[-1].first_stream + stored[-1].stream_count
        first_word, stop_word = on_host[_SUM_BOUNDARIES].view("<u8")[[first, stop]].tolist()
        actual_boundaries = actual.boundaries
        if first_word:  # the stored boundaries count from the start of the chunk
            shifted = kernels.download(actual.boundaries).view("<u8") + np.uint64(first_word)
            actual_boundaries = kernels.upload(shifted)
        words, boundaries, widths = stored[0].arrays
        pairs = [
            (words[4 * first_word : 4 * stop_word], actual.data),
            (boundaries[8 * first : 8 * (stop + 1)], actual_boundaries),
            (widths[first:stop], actual.tags),
        ]
        if kernels.same_bytes(pairs):
            return
        # A writer may use more bits than it needs, so other bytes can still be the same sums.
        frames = range(stored[0].first, stored[-1].stop)
        expected = blocks_of(actual, encoding.fields, frames, BLOCK_FRAMES)
        for field in range(encoding.fields):
            listed = np.array([field])
            sums = (kernels.total_fields(stored, listed), kernels.total_fields(expected, listed))
            if not kernels.same_bytes([sums]):
                where = f"spatial sum {field} of frames {frames[0]}-{frames[-1]}"
                raise DamagedStreamError(f"{where} is not the sum of the counts", frames[0])


def join_boundaries(boundaries: Sequence[Bytes], kind: str) -> list[Bytes]:
    """Shift the boundaries of consecutive pieces, which each start at 0, so that they follow on."""
    pieces = [boundaries[0].view(kind)]
    for piece in boundaries[1:]:
        pieces.append(piece.view(kind)[1:] + pieces[-1][-1])
    return [piece.view(np.uint8) for piece in pieces]


STANDARD = Standard()
CODECS = [STANDARD]


# The frequency tables and the tiles, which the format fixes


@cache
def frequencies() -> NDArray[np.int64]:
    """Return the frequency of each symbol, as rows x symbols."""
    table = files(__package__).joinpath("rans_frequencies.txt").read_text()
    return np.loadtxt(table.splitlines(), np.int64)


@cache
def starts() -> NDArray[np.int64]:
    """Return the first slot of each symbol, as rows x symbols."""
    return np.cumsum(frequencies(), axis=1) - frequencies()


@cache
def slot_symbols() -> NDArray[np.int64]:
    """Return the symbol that owns each slot, as rows x slots."""
    return np.stack([np.repeat(np.arange(RANS_SYMBOLS), row) for row in frequencies()])


@cache
def lowest_means() -> NDArray[np.int64]:
    """Return the mean from which each row applies, times 2^32.

    The format's rule is row = round(63 ln(mean / 0.002) / ln 16000). Decimal arithmetic gives the same
    thresholds on every machine, which a floating-point logarithm does not promise.
    """
    with localcontext(prec=40):
        step = Decimal(16000).ln() / (RANS_ROWS - 1)
        means = (Decimal("0.002") * (step * (row - Decimal("0.5"))).exp() for row in range(1, RANS_ROWS))
        return np.array([0, *(int(mean * 2**32) for mean in means)], np.int64)


@cache
def rans_tables() -> Bytes:
    """Return the bytes of `RansTables` (kernels/streams.h), which is how the kernels read the tables."""
    widths, firsts, symbols = frequencies(), starts(), slot_symbols()
    logarithms = np.searchsorted(1 << np.arange(12), widths)  # ceil(log2(frequency))
    ranges = widths | firsts << ENTRY_MIDDLE_SHIFT | logarithms << ENTRY_TOP_SHIFT
    reciprocals = -(-(1 << (31 + logarithms)) // widths)  # rounded up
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


def word_tables() -> Bytes:
    """Return the bytes of `WordTables` (kernels/word_reader.h), which is how a CUDA decoder reads them."""
    steps = np.zeros((RANS_ROWS, STEP_COLUMNS, 2), "<i2")
    steps[:, :RANS_SYMBOLS] = np.stack([frequencies() - RANS_SLOTS, -starts()], axis=-1)
    return np.concatenate([slot_symbols().astype(np.uint8).ravel(), steps.ravel().view(np.uint8)])
