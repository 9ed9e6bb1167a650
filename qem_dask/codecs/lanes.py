"""Typed lanes: any type, cut into 16-bit lanes that are coded as standard streams. A chunk is one block."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qem_dask.codecs.base import Arrays, Chunk, Codec, Encoding, exactly
from qem_dask.codecs.kernels import Block, Grid, Kernels, Runs
from qem_dask.codecs.tables import BLOCK_FRAMES
from qem_dask.support.fields import Json, is_digest, of_kind, require
from qem_dask.support.memory import Bytes, HostArray, Indices

FLOAT8_TYPES = tuple(f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"))
_LARGEST_PAYLOAD = 32 * 2**20


class _TypedLanes(Codec):
    name = "typed-bit-lanes-rans-v1"
    label = "typed-lanes"
    choice = "standard"
    dtypes: tuple[str, ...] = (
        *(f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)),
        *("float16", "float32", "float64", *FLOAT8_TYPES),
    )
    array_roles = ("streams", "stream tables", "stream tables")
    array_names = ("payload", "offset", "model")
    smallest_payload = 1

    def chunk_frames(self, lanes: int) -> int:
        return min(BLOCK_FRAMES, _LARGEST_PAYLOAD // (2 * lanes))

    def array_bounds(self, frames: int, lanes: int, fields: int) -> list[range]:
        require(frames <= self.chunk_frames(lanes), f"a chunk of {frames:,} frames is over the size limit")
        return [range(self.smallest_payload, _LARGEST_PAYLOAD + 1), exactly(4 * (lanes + 1)), exactly(lanes)]

    def encode(self, kernels: Kernels, encoding: Encoding, values: Grid) -> tuple[Arrays, HostArray]:
        (streams,), peaks = kernels.encode_streams(values, None)
        return [[array] for array in streams], peaks

    def blocks(
        self, encoding: Encoding, chunk: Chunk, data: Any, tables: list[Any]
    ) -> tuple[list[Block], list[Block]]:
        return [Block(Runs(*chunk.split(data)), 0, encoding.lanes, chunk.first, chunk.frames)], []

    def decode(self, kernels: Kernels, blocks: Sequence[Block], lanes: Indices | None, values: Grid) -> None:
        kernels.decode_streams(blocks, lanes, values)

    def check_layout(self, chunk: Chunk, data: Bytes) -> None:
        boundaries = chunk.split(data)[1].view("<u4")
        fits = not boundaries[0] and boundaries[-1] <= chunk.arrays[0].size
        require(fits, "the boundaries do not divide up their array")
        require(np.diff(boundaries).max() <= 2 * chunk.frames, "a stream is longer than its raw values")


class _Float32Lanes(_TypedLanes):
    """The same chunks under an older header. We read and copy it, and never write it afresh."""

    name = "float32-bit-lanes-rans-v1"
    label = "float32-lanes"
    dtypes = ("float32",)
    has_valid = False

    def check_header(self, document: Json) -> None:
        super().check_header(document)
        require(is_digest(document.get("logical_sha256")), "logical_sha256 must be a digest")
        of_kind(document.get("empad"), dict, "empad")

    def counts_digest(self, document: Json) -> str:
        return str(document["logical_sha256"])


TYPED_LANES = _TypedLanes()
CODECS = [TYPED_LANES, _Float32Lanes()]
