"""Applying a user's own function to every frame, a batch at a time."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from qem_dask.analysis.access import Subject
from qem_dask.analysis.engine import Pass, PassingError, Product, compute
from qem_dask.analysis.filling import Filler
from qem_dask.analysis.indexing import gpu_batch_frames
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import get_backend
from qem_dask.errors import UsageError
from qem_dask.sources.source import UNIT_COUNTS, Reader
from qem_dask.util.memory import HostArray, Indices, new_table, split_range
from qem_dask.util.text import reason, shape_text

# A function's temporary arrays may be many times its batch. On the host a small batch stays in the cache.
_HOST_BATCH_COUNTS = 2**21
_GPU_BATCHES_AT_ONCE = 3
_HOST_FRAMES_AT_ONCE = 4096


class _Result(NamedTuple):
    """What the function gave for a batch."""

    positions: Indices | slice
    values: HostArray


def mapped(
    subjects: Sequence[Subject], fillers: Sequence[Filler], function: Callable[[Any], Any], device: bool
) -> HostArray:
    """Return `function` of every frame, as scans x rows x columns x whatever it gives for a frame."""
    _check_function(function, subjects)
    first = subjects[0].source
    results = _Results(len(subjects), first.frames)
    passes = [
        Pass(
            subject.scan,
            range(first.frames),
            _Map(subject, filler, function, device),
            _OfScan(results, index),
        )
        for index, (subject, filler) in enumerate(zip(subjects, fillers, strict=True))
    ]
    compute(passes)
    if results.array is None:
        raise UsageError(
            f"Every position of {first.name} is lost, so there is no frame to map. Crop it elsewhere."
        )
    for subject, own in zip(subjects, results.array, strict=True):
        subject.blank_lost(own)
    return results.array.reshape(len(subjects), *first.shape[:2], *results.array.shape[2:])


def _check_function(function: object, subjects: Sequence[Subject]) -> None:
    if not callable(function):
        raise UsageError(f"map takes a function of a batch of frames, not {type(function).__name__}.")
    if all(subject.scan.resident for subject in subjects):
        return
    import cloudpickle

    from qem_dask.execution.run import active_client

    try:
        if active_client():
            cloudpickle.dumps(function)
    except Exception as error:  # pickling runs any code of the objects that the function refers to
        raise UsageError(
            f"The function cannot be sent to the cluster's workers: {reason(error)}. Make what it needs "
            "inside it, or use qem_dask.load, whose scans are worked on here."
        ) from None


class _Map(Product):
    """A part is a list of results, one for each batch."""

    def __init__(
        self, subject: Subject, filler: Filler, function: Callable[[Any], Any], device: bool
    ) -> None:
        self._filler, self._function, self.needs_cupy = filler, function, device
        self._detector, self._dtype = subject.source.shape[2:], subject.source.dtype
        self._frame_bytes = subject.usable.size * self._dtype.itemsize
        self._lost = subject.lost

    def frames_at_once(self, backend: Backend) -> int:
        return gpu_batch_frames(backend, self._frame_bytes) if self.needs_cupy else _HOST_FRAMES_AT_ONCE

    def scratch_bytes(self, backend: Backend, reader: Reader) -> int:
        if self.needs_cupy:
            return backend.scratch_bytes // _GPU_BATCHES_AT_ONCE
        return 2 * self._decoded_at_once(backend, reader) * self._frame_bytes

    def part_bytes(self, frames: int) -> int:
        return frames * self._frame_bytes // 4 + 1  # unknown, and a function may give whole frames

    def of(self, backend: Backend, reader: Reader, positions: Indices | range) -> list[_Result]:
        assert isinstance(positions, range)
        results: list[_Result] = []
        for stored in reader.read_in_batches(
            positions, self._decoded_at_once(backend, reader), backend.host_buffer
        ):
            shape = len(stored.positions), reader.pixels
            if self.needs_cupy:
                frames = backend.user_array(shape, self._dtype)
            else:  # pooled, since fresh memory would cost as much as decoding
                frames = new_table(get_backend("cpu").host_buffer, *shape, self._dtype)
            backend.decode(stored, None, frames, range(len(frames)))
            batch = (
                self.frames_at_once(backend) if self.needs_cupy else _HOST_BATCH_COUNTS // reader.pixels + 1
            )
            with frames.device if self.needs_cupy else nullcontext():
                results += self._results(self._filler(frames), int(stored.positions[0]), batch)
            del stored, frames  # so that their memory can take the next
        return results

    def join(self, parts: Sequence[list[_Result]]) -> list[_Result]:
        return [result for part in parts for result in part]

    def _decoded_at_once(self, backend: Backend, reader: Reader) -> int:
        most = self.frames_at_once(backend) if self.needs_cupy else UNIT_COUNTS // reader.pixels
        return max(most // reader.block_frames, 1) * reader.block_frames

    def _results(self, frames: Any, first: int, length: int) -> Iterator[_Result]:
        """Yield the function's result for each batch of consecutive frames, without those that are lost."""
        for rows in split_range(range(len(frames)), length):
            batch = frames[rows.start : rows.stop].reshape(-1, *self._detector)
            positions: Indices | slice = slice(first + rows.start, first + rows.stop)
            if self._lost is not None:
                kept = np.flatnonzero(~self._lost.ravel()[positions])
                batch, positions = batch[kept], kept + first + rows.start
            self.watch.advance()
            try:
                values = _as_result(self._function(batch), batch) if len(batch) else None
            except Exception as error:
                self.watch.give_up(passing := PassingError(error))
                raise passing from None
            if values is not None:
                yield _Result(positions, values)
            self.watch.advance(batch=len(rows))


def _as_result(given: Any, frames: Any) -> HostArray:
    """Check what the function gave for some frames, and return a copy of it on the host."""
    if hasattr(given, "__cuda_array_interface__") and not isinstance(frames, np.ndarray):
        on_gpu: Any = np.asarray(given, like=frames)  # CuPy takes any library's array without a copy
        given = on_gpu.get()
    advice = f"The function must return one array, with a row for each of the {len(frames):,} frames it got"
    if isinstance(given, tuple | dict):
        raise UsageError(f"{advice}, and not a {type(given).__name__}. Stack the parts along the last axis.")
    if given is None:
        raise UsageError(f"{advice}, and not None. Add a return statement.")
    if isinstance(given, np.ma.MaskedArray):
        raise UsageError(f"{advice}, and not a masked array. Return its .filled(value).")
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


class _Results:
    """Scans x frames of results. The first result decides the other axes, and the type may widen."""

    def __init__(self, scans: int, frames: int) -> None:
        self._shape = scans, frames
        self._lock = threading.Lock()
        self.array: HostArray | None = None

    def put(self, scan: int, result: _Result) -> None:
        positions, values = result
        with self._lock:
            if self.array is None:
                self.array = np.zeros((*self._shape, *values.shape[1:]), values.dtype)
            if values.shape[1:] != self.array.shape[2:]:
                raise UsageError(
                    f"The function gave the shape {self.array.shape[2:]} for one frame, and "
                    f"{values.shape[1:]} for another. Pad its results to one shape, or put them in an "
                    "array of dtype object."
                )
            if values.dtype != self.array.dtype:
                self.array = self.array.astype(np.result_type(self.array, values), copy=False)
            self.array[scan, positions] = values


class _OfScan(NamedTuple):
    """The collector of one scan's results."""

    results: _Results
    scan: int

    def restart(self) -> None:
        """Do nothing, since the results are simply written again."""

    def take(self, rows: range, part: Sequence[_Result]) -> None:
        for result in part:
            self.results.put(self.scan, result)
