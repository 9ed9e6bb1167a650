"""Every byte of a file that is not a value of its frames. docs/reference/format.md has the layout.

Between frames lie headers or footers that differ in a few places, such as a number and a time. Only those
columns are kept for each frame, one after another, which deflates well.
"""

import io
import json
import math
import os
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from qem_dask.format.source_files import LARGEST_FILE
from qem_dask.sources.raw import Attachment, Omission
from qem_dask.sources.stored import File, StridedArray
from qem_dask.storage.system import write_at
from qem_dask.util.fields import FormatError, Json, integer, serialise
from qem_dask.util.memory import MIB, Bytes, split_range
from qem_dask.util.threads import in_parallel, usable_cores

_SLAB_ROWS = 4096
_WIDEST_GAP = 2**14  # no format has more between its frames
_BYTE = np.dtype(np.uint8)


@dataclass(frozen=True, eq=False)
class Remainder(Attachment):
    """The attachment that holds a binary file's bytes besides the values of `array`."""

    array: StridedArray

    def content(self) -> bytes | None:
        return self._content

    def omissions_in(self, content: bytes | None, fields: Json) -> list[Omission] | None:
        if content is None:
            what = f"the bytes of {self.file.path.name} besides its frames, which the header does not hold"
            return [Omission(what, [self.file.path])]
        return super().omissions_in(content, fields)

    @cached_property
    def _content(self) -> bytes | None:
        array = self.array
        before, gaps, after = _byte_ranges(array, self.file.size)
        room = LARGEST_FILE - MIB - before.shape[1] - after.shape[1]
        if room < 0:
            return None
        about = {
            "bytes": self.file.size,
            "offset": array.offset,
            "shape": array.shape,
            "strides": array.strides,
        }
        parts = [
            serialise(about | {"dtype": array.dtype.str}) + b"\n",
            *(_rows(each, range(1)).tobytes() for each in (before, after)),
        ]
        for some in split_range(range(gaps.shape[0]), _SLAB_ROWS * usable_cores()):
            slabs = in_parallel([partial(_packed, gaps, slab) for slab in split_range(some, _SLAB_ROWS)])
            parts += slabs
            room -= sum(map(len, slabs))
            if room < 0:
                return None
        return b"".join(parts)


def write_remainder(content: bytes, file: File, values: int) -> StridedArray:
    """Write a remainder into an empty file, and return the array that is still to be written.

    The array must have so many `values`.
    """
    stream = io.BytesIO(content)

    def taken(size: int) -> Bytes:
        return np.frombuffer(stream.read(size), np.uint8).reshape(size)

    try:
        about = json.loads(stream.readline())
        shape, strides = (
            tuple(integer(each, key, -(2**62)) for each in about[key]) for key in ("shape", "strides")
        )
        array = StridedArray(
            file, integer(about["offset"], "offset"), shape, strides, np.dtype(about["dtype"])
        )
        before, gaps, after = _byte_ranges(array, integer(about["bytes"], "bytes", array.extent.stop))
        fits = before.shape[1] + after.shape[1] <= len(content) and gaps.shape[1] <= _WIDEST_GAP
        if not fits or math.prod(shape) != values or min(shape) < 1:
            raise ValueError
        with file.opened() as descriptor:
            os.ftruncate(descriptor, about["bytes"])
            for byte_range in (before, after):
                write_at(descriptor, taken(byte_range.shape[1]), byte_range.offset)
        width = gaps.shape[1]
        for slab in split_range(range(gaps.shape[0]), _SLAB_ROWS):
            rows = np.tile(taken(width), (len(slab), 1))
            varies = taken(width).astype(bool)
            rows[:, varies] = taken(len(slab) * int(varies.sum())).reshape(-1, len(slab)).T
            gaps.write((slice(slab.start, slab.stop), slice(0, width)), rows)
    except (ValueError, TypeError, LookupError, RecursionError):
        raise FormatError("its record of the source's other bytes is malformed") from None
    return array


def _byte_ranges(array: StridedArray, size: int) -> tuple[StridedArray, StridedArray, StridedArray]:
    """Return, as rows of bytes, what lies before the values, between their frames, and after them."""
    start, stop = array.extent.start, array.extent.stop
    frame = math.prod(array.shape[1:]) * array.dtype.itemsize
    gap = array.strides[0] - frame if stop - start > array.shape[0] * frame else 0
    between = (array.shape[0] - 1 if gap else 0, gap)
    return (
        StridedArray(array.file, 0, (1, start), (start, 1), _BYTE),
        StridedArray(array.file, start + frame, between, (array.strides[0], 1), _BYTE),
        StridedArray(array.file, stop, (1, size - stop), (size - stop, 1), _BYTE),
    )


def _rows(byte_range: StridedArray, rows: range) -> Bytes:
    values = np.empty((len(rows), byte_range.shape[1]), np.uint8)
    if values.size:
        byte_range.read((slice(rows.start, rows.stop), slice(0, byte_range.shape[1])), values)
    return values


def _packed(gaps: StridedArray, slab: range) -> bytes:
    """Pack the gaps of one slab: the first gap, a flag for each byte that varies, and those bytes."""
    rows = _rows(gaps, slab)
    varies = (rows != rows[0]).any(axis=0)
    return b"".join(part.tobytes() for part in (rows[0], varies, rows[:, varies].T))
