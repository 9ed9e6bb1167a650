"""The layout of a binary file, which each format's module reads from its header."""

import math
from collections.abc import Callable, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.errors import IncompleteSourceError, QemError, SourceError
from qem_dask.metadata.axes import Labels
from qem_dask.sources.stored import StridedArray
from qem_dask.storage.files import SourceFile, reading
from qem_dask.util.extras import extra_line
from qem_dask.util.fields import Json
from qem_dask.util.text import reason

FRAME_ORDER = "frame,ky,kx"
# RosettaSciIO describes the values as a Dask array, whose graph would grow with what a header claims.
HEADER_ONLY = {"lazy": True, "chunks": -1}


class NoScanError(SourceError):
    """The file has a format's ending, and is something else."""


class FileLayout(NamedTuple):
    """Where a file's values lie, and what its header says about them."""

    format: str
    file: SourceFile
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    labels: Labels
    fields: Json
    sidecars: Sequence[Path] = ()
    planned: int | None = None  # frames
    # Where frames follow each other to the end of the file: where the first one's record starts.
    records_from: int | None = None

    @property
    def can_be_cut(self) -> bool:
        """Whether the frames follow each other, so that a truncated file still has whole ones."""
        return self.labels.order == FRAME_ORDER

    def whole_frames(self) -> tuple[StridedArray, str | None]:
        """Return the array of whole frames, and a message if the file ends too early.

        A boolean is taken as the byte that it is.
        """
        dtype = np.dtype(np.uint8) if self.dtype.kind == "b" else self.dtype
        array = StridedArray(self.file, self.offset, self.shape, self.strides, dtype)
        needed = array.extent.stop
        if self.records_from is not None:
            frames = -(-(self.file.size - self.records_from) // self.strides[0])
            array = array._replace(shape=(frames, *self.shape[1:]))
            needed = self.records_from + frames * self.strides[0]
        if self.file.size >= needed:
            return array, None
        present = array.shape[0] - -(-(needed - self.file.size) // self.strides[0])
        return array._replace(shape=(max(present, 0), *self.shape[1:])), truncation(self.file, needed)


def truncation(file: SourceFile, needed: int) -> str:
    """Say that a file is shorter than it must be."""
    return f"{file.path} is truncated: it has {file.size:,} bytes, and needs {needed:,} at least."


def check_size(file: SourceFile, needed: int) -> None:
    """Refuse a file that is shorter than its header says, before a parser fails on it in its own way."""
    if file.size < needed:
        raise IncompleteSourceError(f"{truncation(file, needed)} Copy it again from where it was recorded.")


def read_layout(reader: Callable[[Path], FileLayout], path: Path) -> FileLayout:
    """Call a format's reader, and turn whatever its parser raises into an error that names the file."""
    with reading(path), path.open("rb"):
        pass
    try:
        layout = reader(path)
    except QemError:
        raise
    except Exception as error:  # another library's parser may raise anything
        raise _unknown_kind(path, reason(error)) from None
    if min(layout.shape, default=0) < 0 or layout.offset < 0:
        raise _unknown_kind(path, "its header gives a negative size or offset")
    if not math.prod(layout.shape):
        raise IncompleteSourceError(f"{path} holds no whole frame. Check that the acquisition ran.")
    return layout


def _unknown_kind(path: Path, cause: str) -> SourceError:
    return SourceError(
        f"{path} is not a kind of {path.suffix} file that qem_dask knows ({cause}). "
        "If the program that wrote it can open it, read it in Python and convert the array."
    )


def rosetta_plugin(plugin: str, path: Path) -> Any:
    """Import one of RosettaSciIO's readers, or say how to install it in order to read `path`."""
    try:
        return import_module(f"rsciio.{plugin}")
    except ImportError as error:
        raise SourceError(
            f"Reading {path} needs RosettaSciIO ({error}). Install it with: {extra_line('formats')}"
        ) from None
