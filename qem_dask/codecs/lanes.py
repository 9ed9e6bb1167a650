"""The typed-lane codecs, which cut any type into 16-bit lanes and code those as standard streams.

A chunk is one block.
"""

from base64 import b64decode
from collections.abc import Sequence
from typing import Any

import numpy as np

from qem_dask.codecs.base import Arrays, Chunk, Codec, Encoding, exactly
from qem_dask.codecs.constants import BLOCK_FRAMES
from qem_dask.codecs.kernels import Block, DeviceMatrix, Kernels, RaggedArray
from qem_dask.util.fields import FormatError, Json, is_digest, of_kind, require
from qem_dask.util.memory import Bytes, HostArray, Indices

FLOAT8_TYPES = tuple(f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu"))
_DARK_SCHEMA = "empad-mean-dark/v1"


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
    has_kernel_streams = True
    smallest_payload = 1
    largest_payload = 32 * 2**20

    def chunk_frames(self, lanes: int) -> int:
        return min(BLOCK_FRAMES, self.largest_payload // (2 * lanes))

    def array_bounds(self, frames: int, lanes: int, fields: int) -> list[range]:
        require(frames <= self.chunk_frames(lanes), f"a chunk of {frames:,} frames is over the size limit")
        return [
            range(self.smallest_payload, self.largest_payload + 1),
            exactly(4 * (lanes + 1)),
            exactly(lanes),
        ]

    def encode(self, kernels: Kernels, encoding: Encoding, values: DeviceMatrix) -> tuple[Arrays, HostArray]:
        (streams,), maxima = kernels.encode_streams(values, None)
        return [[array] for array in streams], maxima

    def blocks(
        self, encoding: Encoding, chunk: Chunk, data: Any, tables: list[Any]
    ) -> tuple[list[Block], list[Block]]:
        return [Block(RaggedArray(*chunk.split(data)), 0, encoding.lanes, chunk.first, chunk.frames)], []

    def decode(
        self, kernels: Kernels, blocks: Sequence[Block], lanes: Indices | None, values: DeviceMatrix
    ) -> None:
        kernels.decode_streams(blocks, lanes, values)

    def check_layout(self, chunk: Chunk, data: Bytes) -> None:
        boundaries = chunk.split(data)[1].view("<u4")
        fits = not boundaries[0] and boundaries[-1] <= chunk.arrays[0].size
        require(fits, "the boundaries do not divide up their array")
        require(np.diff(boundaries).max() <= 2 * chunk.frames, "a stream is longer than its raw values")


class _WideLanes(_TypedLanes):
    """Our variant with larger chunks, for frames that are too large for typed lanes."""

    name = "qem-dask-wide-lanes-v1"
    label = "wide-lanes"
    largest_payload = 2**30


class _Float32Lanes(_TypedLanes):
    """The same chunks under an older header. We read and copy such files, and never encode one."""

    name = "float32-bit-lanes-rans-v1"
    label = "float32-lanes"
    dtypes = ("float32",)
    has_valid = False

    def check_header(self, document: Json) -> None:
        super().check_header(document)
        require(is_digest(document.get("logical_sha256")), "logical_sha256 must be a digest")
        of_kind(document.get("empad"), dict, "empad")

    def dark_frame(self, document: Json, detector: Sequence[int]) -> HostArray | None:
        background = document["empad"].get("background")
        if background is None:
            return None
        schema = of_kind(background, dict, "background").get("schema")
        require(schema == _DARK_SCHEMA, f"a background must be {_DARK_SCHEMA}")
        try:
            stored = b64decode(background["values_float32_le"], validate=True)
            values = np.frombuffer(stored, "<f4").reshape(detector)
        except (KeyError, TypeError, ValueError):
            raise FormatError("the dark frame must be one frame of float32, in base64") from None
        require(np.isfinite(values).all(), "the dark frame must be finite")
        return values.astype(np.float64)

    def counts_digest(self, document: Json) -> str:
        return str(document["logical_sha256"])


TYPED_LANES = _TypedLanes()
WIDE_LANES = _WideLanes()
CODECS = [TYPED_LANES, WIDE_LANES, _Float32Lanes()]
