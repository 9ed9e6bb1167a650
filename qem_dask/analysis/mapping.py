"""Applying a user's own function to every frame, a batch at a time."""

import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from qem_dask.analysis.access import Subject
from qem_dask.analysis.engine import Pass, PassingError, Product, compute
from qem_dask.analysis.filling import Filler
from qem_dask.analysis.indexing import gpu_batch_frames
from qem_dask.backends.backend import Backend
from qem_dask.errors import UsageError
from qem_dask.sources.source import UNIT_COUNTS, Reader
from qem_dask.util.memory import GIB, BufferPool, HostArray, Indices, aligned_bytes, new_table
from qem_dask.util.text import shape_text

# A function's temporary arrays may be many times its batch. On the host a small batch stays in the cache.
_HOST_BATCH_COUNTS = 2**21
_GPU_BATCHES_AT_ONCE = 3
_HOST_FRAMES_AT_ONCE = 4096


def mapped(
    subjects: Sequence[Subject], fillers: Sequence[Filler], function: Callable[[Any], Any], device: bool
) -> HostArray:
    """Return `function` of every frame, as scans x rows x columns x whatever it gives for a frame."""
    if not callable(function):
        raise UsageError(f"map takes a function of a batch of frames, not {type(function).__name__}.")
    first = subjects[0].source
    results = _Results(len(subjects) * first.frames)
    passes = [
        Pass(
            subject.scan, range(first.frames), _Map(subject, filler, function, device), results.of_scan(start)
        )
        for subject, filler, start in zip(
            subjects, fillers, range(0, results.frames, first.frames), strict=True
        )
    ]
    compute(passes)
    assert results.array is not None
    for subject, own in zip(subjects, np.split(results.array, len(subjects)), strict=True):
        subject.blank_lost(own)
    return results.array.reshape(len(subjects), *first.shape[:2], *results.array.shape[1:])


class _Map(Product):
    """A part is a list of the function's results, one for each batch."""

    def __init__(
        self, subject: Subject, filler: Filler, function: Callable[[Any], Any], device: bool
    ) -> None:
        self._filler, self._function, self.needs_cupy = filler, function, device
        self._detector, self._dtype = subject.source.shape[2:], subject.source.dtype
        self._frame_bytes = subject.usable.size * self._dtype.itemsize
        self._buffers = BufferPool(aligned_bytes, 2 * GIB)  # fresh memory would cost as much as decoding

    def frames_at_once(self, backend: Backend) -> int:
        if not self.needs_cupy:
            return _HOST_FRAMES_AT_ONCE
        return gpu_batch_frames(backend, self._frame_bytes)

    def scratch_bytes(self, backend: Backend) -> int:
        if self.needs_cupy:
            return backend.scratch_bytes // _GPU_BATCHES_AT_ONCE
        return 2 * UNIT_COUNTS * self._dtype.itemsize

    def part_bytes(self, frames: int) -> int:
        return frames * self._frame_bytes // 4  # unknown, and a function may give whole frames

    def of(self, backend: Backend, reader: Reader, positions: Indices | range) -> list[HostArray]:
        assert isinstance(positions, range)
        most = self.frames_at_once(backend) if self.needs_cupy else UNIT_COUNTS // reader.pixels
        length = max(most // reader.block_frames, 1) * reader.block_frames
        batch = most if self.needs_cupy else max(_HOST_BATCH_COUNTS // reader.pixels, 1)
        results = []
        for stored in reader.read_in_batches(positions, length, backend.host_buffer):
            shape = len(stored.positions), reader.pixels
            if self.needs_cupy:
                frames = backend.user_array(shape, self._dtype)
            else:
                frames = new_table(self._buffers.take, *shape, self._dtype)
            backend.decode(stored, None, frames, range(len(frames)))
            with frames.device if self.needs_cupy else nullcontext():
                frames = self._filler(frames).reshape(-1, *self._detector)
                results += [self._result_of(frames[at : at + batch]) for at in range(0, len(frames), batch)]
            del stored, frames  # so that their memory can take the next
        return results

    def join(self, parts: Sequence[list[HostArray]]) -> list[HostArray]:
        return [result for part in parts for result in part]

    def _result_of(self, frames: Any) -> HostArray:
        """Call the function, and return a copy of its result on the host."""
        try:
            given = self._function(frames)
        except Exception as error:
            raise PassingError(error) from None
        if hasattr(given, "__cuda_array_interface__") and self.needs_cupy:
            on_gpu: Any = np.asarray(given, like=frames)  # CuPy takes any library's array without a copy
            given = on_gpu.get()
        advice = (
            f"The function must return one array, with a row for each of the {len(frames):,} frames it got"
        )
        if isinstance(given, tuple | dict):
            raise UsageError(
                f"{advice}, and not a {type(given).__name__}. Stack the parts along the last axis."
            )
        if given is None:
            raise UsageError(f"{advice}, and not None. Add a return statement.")
        try:
            result = np.array(given)
        except ValueError:
            raise UsageError(
                f"{advice}, and its rows differ in length. Pad them, or put them in an array of dtype object."
            ) from None
        if result.shape[:1] != frames.shape[:1]:
            found = f"an array of {shape_text(result.shape)}" if result.ndim else f"{given!r:.40}"
            raise UsageError(f"{advice}, and not {found}. Reduce along axis=(1, 2), and keep axis 0.")
        return result

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_buffers": BufferPool(aligned_bytes, 2 * GIB)}


class _Results:
    """One array for the results of all frames. The first result decides its shape, and its type may widen."""

    def __init__(self, frames: int) -> None:
        self.frames = frames
        self.array: HostArray | None = None
        self._lock = threading.Lock()

    def of_scan(self, first_row: int) -> "_ScanResults":
        return _ScanResults(self, first_row)

    def put(self, row: int, result: HostArray) -> None:
        with self._lock:
            if self.array is None:
                self.array = np.zeros((self.frames, *result.shape[1:]), result.dtype)
            if result.shape[1:] != self.array.shape[1:]:
                raise UsageError(
                    f"The function gave the shape {self.array.shape[1:]} for one frame, and "
                    f"{result.shape[1:]} for another. Pad its results to one shape, or put them in an "
                    "array of dtype object."
                )
            if result.dtype != self.array.dtype:
                self.array = self.array.astype(np.result_type(self.array, result), copy=False)
            self.array[row : row + len(result)] = result


class _ScanResults:
    def __init__(self, results: _Results, first_row: int) -> None:
        self._results, self._first_row = results, first_row

    def restart(self) -> None:
        """Do nothing, since the rows are simply written again."""

    def take(self, rows: range, part: Sequence[HostArray]) -> None:
        row = self._first_row + rows.start
        for result in part:
            self._results.put(row, result)
            row += len(result)
