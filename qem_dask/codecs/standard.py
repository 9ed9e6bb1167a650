"""The codec that every .qem reader knows.

A chunk has six arrays. Three hold a rANS stream for each pixel and each block of 512 frames: payload,
boundaries and models. Three hold each frame's totals over detector tiles: words, boundaries and widths.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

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
from qem_dask.codecs.kernels import Block, DamagedRunError, DeviceMatrix, Kernels, RaggedArray, blocks_of
from qem_dask.codecs.tables import BLOCK_FRAMES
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
        streams, runs = blocks * lanes, blocks * fields
        room = streams * (2 * min(frames, BLOCK_FRAMES) + 4)
        require(room < 2**32, f"a chunk of {frames:,} frames is over the size limit")
        return [
            *(range(2**32), exactly(4 * (streams + 1)), exactly(streams)),
            *(range(4 * frames * fields + 1), exactly(8 * (runs + 1)), exactly(runs)),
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
        (streams, sums), peaks = kernels.encode_streams(values, encoding.valid)
        return [[array] for array in (*streams, *sums)], peaks

    def join(self, parts: Sequence[EncodedChunk], allocate: Allocator) -> EncodedChunk:
        if len(parts) == 1:
            return parts[0]
        arrays = [
            list(pieces)
            for pieces in zip(*(self.place(part).split(part.data) for part in parts), strict=True)
        ]
        arrays[1], arrays[4] = continued(arrays[1], "<u4"), continued(arrays[4], "<u8")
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
        first, stop = stored[0].first_run, stored[-1].first_run + stored[-1].runs
        start, end = (int(on_host[4].view("<u8")[run]) for run in (first, stop))
        words, boundaries, widths = stored[0].held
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
                raise DamagedRunError(
                    f"spatial sum {tile[0]} of frames {frames[0]}-{frames[-1]} is not the sum of the counts",
                    frames[0],
                )


def continued(boundaries: Sequence[Bytes], kind: str) -> list[Bytes]:
    """Each piece's boundaries start at 0. Joined, they go on from the piece before."""
    pieces = [boundaries[0].view(kind)]
    for piece in boundaries[1:]:
        pieces.append(piece.view(kind)[1:] + pieces[-1][-1])
    return [piece.view(np.uint8) for piece in pieces]


STANDARD = Standard()
CODECS = [STANDARD]
