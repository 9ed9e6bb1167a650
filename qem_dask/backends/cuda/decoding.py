"""Telling CUDA kernels where blocks of streams lie, and launching the kernels of kernels/cuda/decode.cu."""

import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from qem_dask.backends.cuda.device import CudaDevice
from qem_dask.backends.cuda.work_queue import DeviceBytes, Uint64
from qem_dask.codecs.constants import DECODE_THREADS, WARP
from qem_dask.codecs.kernels import Block, DoesNotFitError
from qem_dask.codecs.standard import word_tables
from qem_dask.util.memory import Indices

_BLOCK_RECORD = struct.Struct("<QQQII")  # StreamBlock and SumBlock
_KERNELS = ("decode_streams", "total_streams", "spread_of_streams", "sum_weighted_streams")
_BLOCKS_WORTH_REMEMBERING = 64


class PlacedBlocks(NamedTuple):
    """Blocks as a kernel takes them."""

    blocks: Sequence[Block]
    records: DeviceBytes
    first_rows: DeviceBytes  # a uint64 for each block: where its frames go in the result
    rows: int


class _Run(NamedTuple):
    """The records of some blocks, and where each block starts and the last one stops, counted in rows."""

    last: Block
    records: bytes
    edges: Indices


class CudaDecoder(CudaDevice):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._word_tables = self.constant(word_tables())
        # Where the tables do not fit shared memory, the kernels read them through the cache.
        self._shared_table_bytes = self.allow_shared_bytes(_KERNELS, self._word_tables.size)

    def place(self, blocks: Sequence[Block], *, of_sums: bool = False) -> PlacedBlocks:
        """Upload the records of blocks whose frames follow one another in the result."""
        return self.place_runs([(blocks, 0)], of_sums=of_sums)

    def place_runs(
        self, runs: Sequence[tuple[Sequence[Block], int]], *, of_sums: bool = False
    ) -> PlacedBlocks:
        """Upload the records of several lists of blocks, each given with its first row in the result."""
        every_block: list[Block] = []
        records, first_rows, rows = [], [], 0
        for blocks, first_row in runs:
            run = _described(blocks, of_sums)
            every_block += blocks
            records.append(run.records)
            first_rows.append((run.edges[:-1] + first_row if first_row else run.edges[:-1]).tobytes())
            rows += int(run.edges[-1])
        table = self.upload(np.frombuffer(b"".join(records + first_rows), np.uint8))
        middle = len(every_block) * _BLOCK_RECORD.size
        return PlacedBlocks(every_block, table[:middle], table[middle:], rows)

    def block_fault(self, blocks: Sequence[Block], kind: str = "stream") -> Uint64:
        """Return a `fault` word whose item is a block (upper half) and a stream (lower)."""
        return self.fault(lambda item: blocks[item >> 32].damage(kind, item % 2**32))

    def launch_on_streams(
        self,
        kernel: str,
        placed: PlacedBlocks,
        lanes: Indices | None,
        *arguments: object,
        of_bytes: bool = False,
    ) -> None:
        """Queue a kernel that takes a DecodeJob and `arguments`. With `of_bytes`, no value may pass 255."""
        lane_count = placed.blocks[0].stream_count if lanes is None else lanes.size
        if not lane_count:
            return
        wanted = self.upload_optional(None if lanes is None else lanes.astype(np.uint32))
        damaged = self.block_fault(placed.blocks)
        too_large = self.queue.word(_refuse) if of_bytes else Uint64(0)
        shared = self._shared_table_bytes
        job = (self._word_tables, placed.records, placed.first_rows, wanted, damaged, too_large)
        sizes = (len(placed.blocks), lane_count, int(bool(shared)), 0)
        # Little work is spread over all multiprocessors, in smaller thread blocks.
        warps = len(placed.blocks) * -(-lane_count // WARP)
        thread_blocks = min(warps, self.multiprocessors)
        block = min(max(-(-warps // thread_blocks), 4) * WARP, DECODE_THREADS)
        self.launch(kernel, thread_blocks * block, *job, *sizes, *arguments, block=block, shared=shared)


def _refuse(block: int) -> None:
    raise DoesNotFitError


def _described(blocks: Sequence[Block], of_sums: bool) -> _Run:
    """Describe blocks. A loaded scan is used whole again and again, so long runs are remembered."""
    first, last = blocks[0], blocks[-1]
    known: _Run | None = first.run_record
    if known and known.last is last and known.edges.size == len(blocks) + 1:
        return known
    boundary_bytes, data_unit = (8, 4) if of_sums else (4, 1)
    for block in blocks:
        if not block.record:
            data, boundaries, tags = block.arrays
            places = (boundaries.ptr + block.first_stream * boundary_bytes, tags.ptr + block.first_stream)
            block.record = _BLOCK_RECORD.pack(data.ptr, *places, data.size // data_unit, block.frames)
    edges = list(accumulate([block.frames for block in blocks], initial=0))
    run = _Run(last, b"".join([block.record for block in blocks]), np.array(edges, np.int64))
    if len(blocks) >= _BLOCKS_WORTH_REMEMBERING and edges[-1] == last.stop - first.first:
        first.run_record = run
    return run
