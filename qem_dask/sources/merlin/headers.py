"""The header that Merlin writes before each frame: the frames' format, and each frame's number and timing.

RosettaSciIO reads neither raw mode nor frame numbers, and takes microseconds a frame for the timing. So the
headers are read here, a column of many at a time, and RosettaSciIO is the reference that verifying asks.
"""

import re
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.errors import SourceError
from qem_dask.sources.binary.layout import check_size, rosetta_plugin
from qem_dask.sources.binary.merlin_raw import RawMode
from qem_dask.sources.stored import Stored
from qem_dask.storage.files import SourceFile, reading, starts_with
from qem_dask.util.memory import Bytes, HostArray, split_range
from qem_dask.util.threads import in_parallel

NUMBER_PERIOD = 10**6  # a frame's number has six digits
_MARK = b"MQ1,"
_SINGLE_HEADER, _QUAD_HEADER = 384, 768
_RAW = "R64"
_TYPES = {"U08": ">u1", "U16": ">u2", "U32": ">u4", _RAW: ">u8"}
_SLAB_FRAMES = 4096
# Early software writes no MQ1A part, and so only the local time and the exposure to a microsecond.
_HEADER = re.compile(
    rb"MQ1,(?P<number>\d{1,12}),"
    rb"(?P<format>(?P<size>\d+),(?P<chips>\d+),(?P<columns>\d+),(?P<rows>\d+),(?P<kind>\w+),"
    rb"(?P<assembly>[^,]*)),[^,]*,(?P<local>[^,]+),(?P<seconds>\d+\.\d+),(?P<counter>\d?)"
    rb"(?:[^\0]*?MQ1A,(?P<utc>[^,]+)Z,(?P<ns>\d{1,18})ns,(?P<depth>\d+),)?"
)


class FrameFormat(NamedTuple):
    """How each frame of an acquisition is stored."""

    header_bytes: int
    shape: tuple[int, int]  # of the stored values, which are 64-bit words in raw mode
    dtype: np.dtype[Any]
    raw_mode: RawMode | None

    @property
    def record_bytes(self) -> int:
        """The bytes of a frame with its header."""
        return self.header_bytes + self.shape[0] * self.shape[1] * self.dtype.itemsize


class Timing(NamedTuple):
    """What the headers say of each frame. A header that cannot be read gives -1 for its number."""

    numbers: HostArray
    starts: HostArray  # in nanoseconds, and 0 where the time is in no known form
    exposures: HostArray  # in nanoseconds
    counters: HostArray  # a character that tells which of each pixel's counters was read

    def after(self, skipped: int) -> "Timing":
        return Timing(*(values[skipped:] for values in self))


def first_header(path: Path) -> re.Match[bytes] | None:
    """Return the fields of the header with which a file starts, if it starts with one."""
    with reading(path), path.open("rb", buffering=0) as file:
        return _HEADER.match(file.read(_QUAD_HEADER))


def read_format(path: Path) -> FrameFormat:
    """Read the format of a file's frames from its first header."""
    file = SourceFile.at(path)
    if not (header := first_header(path)):
        if starts_with(path, _MARK[: file.size]):
            check_size(file, _SINGLE_HEADER)
        raise SourceError(f"{path} does not start with a Merlin frame's header. Pass a Merlin's own .mib.")
    size, chips, columns, rows = (int(header[name]) for name in ("size", "chips", "columns", "rows"))
    kind, assembly = header["kind"].decode(), header["assembly"].decode(errors="replace").strip()
    if size not in (_SINGLE_HEADER, _QUAD_HEADER) or kind not in _TYPES or not rows * columns:
        raise _unknown_format(path, f"{rows}x{columns} frames of type {kind} with headers of {size} bytes")
    check_size(file, size)
    if kind != _RAW:
        rosetta_plugin("quantumdetector", path)  # verifying needs it, which is better said now
    mode = RawMode(int(header["depth"] or 0), chips) if kind == _RAW else None
    shape = mode.words_of(rows, columns) if mode else (rows, columns)
    if mode and not (shape and (chips == 1 or "2x2" in assembly)):
        depth = f"{mode.depth} bits" if mode.depth else "no stated depth"
        raise _unknown_format(path, f"raw mode frames of {rows}x{columns} and {depth} from {assembly} chips")
    assert shape
    frame_format = FrameFormat(size, shape, np.dtype(_TYPES[kind]), mode)
    check_size(file, frame_format.record_bytes)
    return frame_format


def _unknown_format(path: Path, what: str) -> SourceError:
    return SourceError(
        f"{path} has {what}, and qem_dask does not know their layout. "
        "Keep the file. If another program reads it, convert that array from Python."
    )


def read_timing(headers: Stored, first: re.Match[bytes]) -> Timing:
    """Read every header of an array of frames x bytes. Each must have the format of the `first`."""
    slabs = split_range(range(headers.shape[0]), _SLAB_FRAMES)
    parts = in_parallel([partial(_read_slab, headers, slab, first["format"]) for slab in slabs])
    return Timing(*np.concatenate(parts, axis=1))


def _read_slab(headers: Stored, slab: range, frame_format: bytes) -> HostArray:
    """Return the rows of `Timing` for some frames."""
    text = np.empty((len(slab), headers.shape[1]), np.uint8)
    headers.read((slice(slab.start, slab.stop), slice(0, text.shape[1])), text)
    found = np.full((len(Timing._fields), len(slab)), -1, np.int64)
    left = np.arange(len(slab))
    # Fields differ in length. Each pass takes the headers whose fields lie where the next one's do.
    while left.size:
        header = _HEADER.match(text[left[0]].tobytes())
        if not header or header["format"] != frame_format:
            break
        start, exposure = ("utc", "ns") if header["utc"] else ("local", "seconds")
        edges = [
            at for name in (start, exposure, "seconds") for at in (header.start(name) - 1, header.end(name))
        ]
        fixed = text[:, [*range(len(_MARK)), *range(header.end("number"), header.end("format")), *edges]]
        is_alike = (fixed[left] == fixed[left[0]]).all(axis=1)
        rows, left = left[is_alike], left[~is_alike]
        numbers, starts, exposures = (
            text[rows, slice(*header.span(name))] for name in ("number", start, exposure)
        )
        found[3, rows] = text[rows, header.start("counter")]
        found[0, rows] = _whole_numbers(numbers)
        found[1, rows] = _nanoseconds(starts)
        found[2, rows] = _whole_numbers(exposures) if header["utc"] else _from_seconds(exposures)
    return found


def _whole_numbers(text: Bytes) -> HostArray:
    """Read a number from each row of digits, or -1 if the row has anything else."""
    digits = text - ord("0")
    return np.where((digits > 9).any(axis=1), -1, digits @ 10 ** np.arange(text.shape[1])[::-1])


def _from_seconds(text: Bytes) -> HostArray:
    """Read nanoseconds from rows of decimal seconds."""
    point = text[0].tobytes().index(b".")
    digits = np.delete(text[:, : point + 10], point, axis=1)
    return np.asarray(_whole_numbers(digits) * 10 ** (point + 9 - digits.shape[1]))


def _nanoseconds(text: Bytes) -> HostArray | int:
    """Read a time from each row of text, in ISO 8601."""
    with suppress(ValueError):
        return np.ascontiguousarray(text).view(f"S{text.shape[1]}")[:, 0].astype("M8[ns]").astype(np.int64)
    return 0
