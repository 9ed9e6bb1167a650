"""Telling CUDA kernels where blocks of streams lie, and launching the kernels of kernels/cuda/decode.cu."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from qem_dask.backends.cuda.device import CudaDevice
from qem_dask.backends.cuda.work_queue import DeviceBytes, Uint64
from qem_dask.codecs.constants import BLOCK_FRAMES, DECODE_BLOCKS, DECODE_THREADS, WARP
from qem_dask.codecs.kernels import Block, DoesNotFitError
from qem_dask.codecs.standard import word_tables
from qem_dask.util.memory import Indices

_BLOCK_RECORD = struct.Struct("<QQQII")  # StreamBlock and SumBlock
_KERNELS = (
    "decode_streams",
    "total_streams",
    "spread_of_streams",
    "sum_weighted_streams",
    "sum_segments_of_streams",
)
_FEWEST_WARPS = 8  # in a thread block, which loads the tables together
_NULL = Uint64(0)


class PlacedBlocks(NamedTuple):
    """Blocks as a kernel takes them."""

    blocks: Sequence[Block]
    table: DeviceBytes  # each block's record, and then a uint64 for each: where its frames go in the result
    rows: int

    @property
    def arguments(self) -> tuple[Uint64, Uint64]:
        """The addresses of the records and of the first rows."""
        return Uint64(self.table.ptr), Uint64(self.table.ptr + len(self.blocks) * _BLOCK_RECORD.size)


class CudaDecoder(CudaDevice):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._word_tables = self.constant(word_tables())
        # Where the tables do not fit shared memory, the kernels read them through the cache.
        self._shared_table_bytes = self.allow_shared_bytes(_KERNELS, self._word_tables.size)

    def place(
        self, blocks: Sequence[Block], first_rows: Sequence[int] | None = None, *, of_sums: bool = False
    ) -> PlacedBlocks:
        """Upload the records of blocks. Without `first_rows`, their frames follow one another."""
        boundary_bytes, data_unit = (8, 4) if of_sums else (4, 1)
        for block in blocks:
            if not block.record:
                data, boundaries, tags = block.arrays
                places = (boundaries.ptr + block.first_stream * boundary_bytes, tags.ptr + block.first_stream)
                block.record = _BLOCK_RECORD.pack(data.ptr, *places, data.size // data_unit, block.frames)
        *starts, rows = accumulate([block.frames for block in blocks], initial=0)
        table = b"".join([block.record for block in blocks]) + struct.pack(
            f"<{len(blocks)}Q", *first_rows or starts
        )
        return PlacedBlocks(blocks, self.upload(np.frombuffer(table, np.uint8)), rows)

    def upload_indices(self, indices: Indices) -> DeviceBytes:
        return self.upload(indices.astype(np.uint32))

    def upload_lanes(self, lanes: Indices | None) -> DeviceBytes | None:
        return None if lanes is None else self.upload_indices(lanes)

    def add_fields(self, sums: PlacedBlocks, fields: DeviceBytes, totals: DeviceBytes) -> None:
        """Queue the adding of the listed stored sums to each frame's int64."""
        job = (*sums.arguments, fields, fields.size // 4, totals)
        fault = self.block_fault(sums.blocks, "spatial sum")
        self.launch("total_fields", len(sums.blocks) * BLOCK_FRAMES, *job, fault, block=BLOCK_FRAMES)

    def block_fault(self, blocks: Sequence[Block], kind: str = "stream") -> Uint64:
        """Return a `fault` word whose item is a block (upper half) and a stream (lower)."""
        return self.fault(lambda item: blocks[item >> 32].damage(kind, item % 2**32))

    def launch_on_streams(
        self,
        kernel: str,
        placed: PlacedBlocks,
        lanes: DeviceBytes | None,
        *arguments: object,
        of_bytes: bool = False,
    ) -> None:
        """Queue a kernel that takes a DecodeJob and `arguments`. With `of_bytes`, no value may pass 255."""
        lane_count = placed.blocks[0].stream_count if lanes is None else lanes.size // 4
        if not lane_count:
            return
        damaged = self.block_fault(placed.blocks)
        too_large = self.queue.word(_refuse) if of_bytes else _NULL
        shared = self._shared_table_bytes
        job = (self._word_tables, *placed.arguments, lanes or _NULL, damaged, too_large)
        sizes = (len(placed.blocks), lane_count, int(bool(shared)), 0)
        # Every thread block gets an equal share, and just enough warps to do it in equal rounds.
        items = len(placed.blocks) * -(-lane_count // WARP)
        thread_blocks = min(-(-items // _FEWEST_WARPS), self.multiprocessors)
        if items * WARP > DECODE_THREADS * self.multiprocessors:  # less work leaves room for another launch
            thread_blocks *= DECODE_BLOCKS
        share = -(-items // thread_blocks)
        rounds = -(-share * WARP // DECODE_THREADS)
        block = max(-(-share // rounds), _FEWEST_WARPS) * WARP
        self.launch(kernel, thread_blocks * block, *job, *sizes, *arguments, block=block, shared=shared)


def _refuse(block: int) -> None:
    raise DoesNotFitError
