"""The backend protocol as launches of the kernels in kernels/cuda."""

from collections.abc import Sequence

import cupy
import numpy as np

from qem_dask.backends.base import Array, Block, Runs
from qem_dask.backends.cpu import CpuBackend
from qem_dask.backends.cuda.device import CudaDevice
from qem_dask.backends.tables import rans_tables
from qem_dask.format.encoding import Mask
from qem_dask.format.rans import BLOCK_FRAMES
from qem_dask.format.tiles import LARGE_TILE, field_count, tile_grid
from qem_dask.memory import KIB, HostArray
from qem_dask.sources.stored import PackedFrames

_WARP = 32
_SHARED_BYTES = 48 * KIB  # what every GPU gives a thread block without being asked
_UNPACK_WARPS = 4
_SCAN_THREADS = 1024
_FRAMES_PER_THREAD = 64
_SLOT_SLACK = 64  # try_rans may run this far past the raw length


class CudaBackend(CudaDevice):
    name = "cuda"
    batch_counts = 2048 * 192 * 192

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self._tables = self.lasting_buffer(rans_tables().size)
        with self.working(0):
            self.copy([(self._tables, rans_tables())])

    def unpack(self, packed: PackedFrames, frames: Array) -> None:
        count, frame_bytes = packed.rows.size, frames.shape[1] * frames.itemsize
        plane_room = -(-min(packed.block_bytes, frame_bytes) // 16) * 16
        if plane_room > _SHARED_BYTES:
            self._unpack_on_host(packed, frames)
            return
        blocks = -(-(frame_bytes - frame_bytes % (8 * frames.itemsize)) // packed.block_bytes)
        table = self.upload(np.stack([packed.starts, packed.sizes, packed.rows], axis=1))
        starts, fault = cupy.empty(count * blocks, np.uint32), self.new_fault()
        job = (
            self.upload(packed.data),
            table,
            count,
            frame_bytes,
            packed.block_bytes,
            frames.itemsize,
            starts,
        )
        self.launch("locate_blocks", count, *job, frames, fault, block=_WARP)
        warps = min(_UNPACK_WARPS, _SHARED_BYTES // plane_room)
        self.launch(
            "unpack_blocks", count * blocks * _WARP, *job, plane_room, frames, fault,
            block=warps * _WARP, shared=warps * plane_room,
        )  # fmt: skip
        if (damaged := self.reported(fault)) is not None:
            raise packed.damage(damaged)

    def narrow(self, frames: Array, markers: HostArray) -> Array | None:
        count, pixels = frames.shape
        values, fault = cupy.empty(frames.shape, np.uint16), self.new_fault()
        job = (frames, self.upload(markers), count, pixels, values, fault)
        self.launch("narrow_counts", pixels, *job, y=-(-count // _FRAMES_PER_THREAD))
        return values if self.reported(fault) is None else None

    def encode_streams(self, values: Array) -> tuple[Runs, Array]:
        frames, lanes = values.shape
        blocks = -(-frames // BLOCK_FRAMES)
        streams, slot_bytes = blocks * lanes, 2 * min(frames, BLOCK_FRAMES) + _SLOT_SLACK
        slots = cupy.empty(streams * slot_bytes, np.uint8)
        lengths, models = cupy.empty(streams, np.uint32), cupy.empty(streams, np.uint8)
        peaks = cupy.empty((blocks, lanes), np.uint16)
        job = (self._tables, values, frames, lanes, slots, slot_bytes, lengths, models, peaks)
        self.launch("encode_streams", lanes, *job, y=blocks, block=128)
        boundaries = self._accumulate(lengths, np.uint32)
        payload = cupy.empty(self.last_item(boundaries), np.uint8)
        self.launch("gather_streams", streams * _WARP, slots, slot_bytes, boundaries, streams, payload)
        return Runs(payload, boundaries.view(np.uint8), models), peaks

    def encode_sums(self, values: Array, valid: Mask) -> Runs:
        frames, fields = len(values), field_count(valid.shape)
        runs = -(-frames // BLOCK_FRAMES) * fields
        down, across = tile_grid(valid.shape, LARGE_TILE)
        sums = cupy.empty(runs * BLOCK_FRAMES, np.uint32)
        usable = self.upload(valid * np.uint16(0xFFFF))
        self.launch("sum_tiles", frames * down * across * _WARP, values, usable, frames, *valid.shape, sums)
        widths, lengths = cupy.empty(runs, np.uint8), cupy.empty(runs, np.uint32)
        self.launch("measure_runs", runs * _WARP, sums, frames, fields, runs, widths, lengths)
        boundaries = self._accumulate(lengths, np.uint64)
        words = cupy.empty(4 * self.last_item(boundaries), np.uint8)
        self.launch("pack_runs", runs * _WARP, sums, frames, fields, runs, widths, boundaries, words)
        return Runs(words, boundaries.view(np.uint8), widths)

    def decode_streams(self, blocks: Sequence[Block], lanes: HostArray | None = None) -> Array:
        count = blocks[0].runs if lanes is None else lanes.size
        wanted = None if lanes is None else self.upload(lanes.astype(np.uint32))
        table, frames = self._place(blocks, boundary_bytes=4, data_unit=1)
        values, fault = cupy.empty((frames, count), np.uint16), self.new_fault()
        job = (self._tables, table, wanted, count, values, fault)
        self.launch("decode_streams", count, *job, y=len(blocks), block=128)
        self._raise_damage(fault, blocks, "stream")
        return values

    def total_fields(self, blocks: Sequence[Block], fields: HostArray) -> Array:
        table, frames = self._place(blocks, boundary_bytes=8, data_unit=4)
        totals, fault = cupy.empty(frames, np.int64), self.new_fault()
        job = (table, self.upload(fields.astype(np.uint32)), fields.size, totals, fault)
        self.launch("total_fields", BLOCK_FRAMES, *job, y=len(blocks))
        self._raise_damage(fault, blocks, "spatial sum")
        return totals

    def weigh_frames(self, values: Array, weights: HostArray) -> Array:
        (frames, lanes), sets = values.shape, len(weights)
        totals = cupy.empty((frames, sets), np.int64)
        job = (values, self.upload(weights.astype(np.int16)), frames, lanes, sets, totals)
        self.launch("weigh_frames", frames * _WARP, *job)
        return totals

    def total_lanes(self, values: Array) -> Array:
        frames, lanes = values.shape
        totals = cupy.zeros(lanes, np.int64)
        self.launch("total_lanes", lanes, values, frames, lanes, totals, y=-(-frames // _FRAMES_PER_THREAD))
        return totals

    def same_bytes(self, left: Array, right: Array) -> bool:
        if left.nbytes != right.nbytes:
            return False
        left, right = (array.copy() if array.data.ptr % 16 else array for array in (left, right))
        fault = self.new_fault()
        self.launch("compare_bytes", -(-left.nbytes // 16), left, right, np.uint64(left.nbytes), fault)
        return self.reported(fault) is None

    def _accumulate(self, lengths: Array, boundary: type[np.uint32 | np.uint64]) -> Array:
        boundaries = cupy.empty(lengths.size + 1, boundary)
        kernel = f"accumulate_{boundaries.dtype}"
        self.launch(kernel, _SCAN_THREADS, lengths, lengths.size, boundaries, block=_SCAN_THREADS)
        return boundaries

    def _place(self, blocks: Sequence[Block], boundary_bytes: int, data_unit: int) -> tuple[Array, int]:
        """A `PlacedStreams` or `PlacedSums` for each block, and the frames in all."""
        words, row = [], 0
        for (data, boundaries, tags), index, runs, _, frames in blocks:
            words += [
                data.data.ptr,
                boundaries.data.ptr + index * runs * boundary_bytes,
                tags.data.ptr + index * runs,
                data.size // data_unit | frames << 32,
                row,
            ]
            row += frames
        return self.upload(np.array(words, np.uint64)), row

    def _raise_damage(self, fault: Array, blocks: Sequence[Block], kind: str) -> None:
        if (item := self.reported(fault)) is not None:
            block, run = divmod(item, 2**32)
            raise blocks[block].damage(kind, run)

    def _unpack_on_host(self, packed: PackedFrames, frames: Array) -> None:
        """For blocks too large for shared memory, which no detector writes."""
        shape = (packed.rows.size, frames.shape[1])
        dense = self.host_buffer(shape[0] * shape[1] * frames.itemsize).view(frames.dtype).reshape(shape)
        CpuBackend().unpack(packed._replace(rows=np.arange(shape[0])), dense)
        frames[self.upload(packed.rows)] = self.upload(dense)
