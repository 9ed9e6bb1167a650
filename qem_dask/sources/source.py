"""A source that has been inspected and found fit to convert."""

import hashlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from qem_dask.errors import SourceError, UsageError
from qem_dask.format.calibration import Quantities
from qem_dask.format.encoding import Mask, Shape, pack_mask
from qem_dask.format.extension import Origin
from qem_dask.format.fields import Json, serialise
from qem_dask.sources.array_reader import ArrayReader, refuse_masked
from qem_dask.sources.attachments import Attachment
from qem_dask.sources.files import SourceFile
from qem_dask.sources.instrument import read_added_flags
from qem_dask.sources.leftovers import Leftover
from qem_dask.sources.limits import check_frames
from qem_dask.sources.options import Selection
from qem_dask.sources.scan_shape import GUESSED, Declared, settle_scan_shape
from qem_dask.sources.stored import FrameReader
from qem_dask.text import shape_text


@dataclass(frozen=True, eq=False)
class Source:
    path: Path | None  # None for an array
    reader: FrameReader
    shape: Shape
    valid: Mask
    scan_shape_from: str
    own_raster: tuple[int, int] | None = None  # the scan shape that it records, whatever was chosen
    format: str = "unknown"
    storage: str = "array"
    files: list[SourceFile] = field(default_factory=list)  # the master, shards, then companions
    fields: Json = field(default_factory=dict)
    shard_fields: dict[Path, Json] = field(default_factory=dict)  # those that no embedded file holds
    recorded: Quantities = field(default_factory=dict)
    processing: list[Json] = field(default_factory=list)
    selection: Json = field(default_factory=dict)  # what verification needs to open it alike
    attachments: list[Attachment] = field(default_factory=list)
    leftovers: list[Leftover] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return str(self.path) if self.path else "the array"

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.reader.dtype

    @property
    def frames(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def size(self) -> int:
        """Bytes on disk, or of the dense array."""
        return sum(file.size for file in self.files) or self.frames * self.valid.size * self.dtype.itemsize

    @property
    def fingerprint(self) -> str:
        stamps = [(self.relative_name(file.path), file.size, file.modified_ns) for file in self.files]
        return hashlib.sha256(serialise(stamps)).hexdigest()

    def relative_name(self, path: Path) -> str:
        if self.path and path.parts[:-1] == self.path.parts[:-1]:  # the usual case, and much cheaper
            return path.name
        return Path(os.path.relpath(path, self.path.parent if self.path else None)).as_posix()

    def paths_of(self, relative_names: Sequence[str]) -> tuple[Path, ...]:
        return tuple(Path(os.path.normpath(self.path.parent / name)) for name in relative_names if self.path)

    def origin(self, not_embedded: Sequence[Attachment]) -> Origin:
        """How a copy that lacks these attachments relates to this source."""
        leftovers = list(self.leftovers)
        for role, file, _ in not_embedded:
            what = (
                f"the metadata of {file.path.name}" if role == "skeleton" else f"the {role} {file.path.name}"
            )
            leftovers.append(Leftover(f"{what}, which the header does not hold", [file.path]))
        keep = {path for leftover in leftovers for path in leftover.files}
        # Shards are of little use without the master that joins them.
        if self.path and keep - {attachment.file.path for attachment in self.attachments}:
            keep.add(self.path)
        left_out = tuple(leftover.what for leftover in leftovers)
        must_keep = tuple(sorted(map(self.relative_name, keep)))
        return Origin(self.selection, self.scan_shape_from, self.fingerprint, left_out, must_keep)

    def check_unchanged(self) -> None:
        for file in self.files:
            file.check_unchanged(same_host=True)

    def with_added_flags(self, mask: object) -> "Source":
        if mask is None:
            return self
        flags = read_added_flags(mask, self.shape[2:])
        return replace(
            self, valid=self.valid & ~flags, selection=self.selection | {"flags": pack_mask(flags)}
        )


def guess_warnings(name: str, declared: Declared) -> list[str]:
    if declared.origin != GUESSED:
        return []
    return [
        f"{name} records no scan shape, so {shape_text(declared.raster)} is a guess. "
        "--scan-shape sets another."
    ]


def open_array(array: Any, selection: Selection, compute: Callable[[Any], Any]) -> Source:
    if not all(hasattr(array, name) for name in ("shape", "dtype", "__getitem__")):
        raise UsageError(f"A source is a path or a 3D or 4D array, not {type(array).__name__}.")
    if selection.dataset is not None or selection.channel is not None:
        raise UsageError("An array has no data sets or channels to choose from. Index it instead.")
    refuse_masked(array)
    shape = tuple(array.shape)
    if len(shape) not in (3, 4) or not all(size >= 1 for size in shape):  # NaN, from Dask, fails too
        raise SourceError(
            f"The array has shape {shape}. Pass one with 3 or 4 axes, the last two the detector's."
        )
    reader, frames = ArrayReader(array, compute), int(np.prod(shape[:-2], dtype=object))
    check_frames("The array", frames, reader.detector, reader.dtype)
    own = (int(shape[0]), int(shape[1])) if len(shape) == 4 else None
    declared = Declared(own, "array", "its shape") if own else None
    if selection.scan_shape:
        declared = Declared(selection.scan_shape, "user", "--scan-shape")
    declared, raster = settle_scan_shape(
        "The array", frames, declared, None, aborted=False, allow_incomplete=None
    )
    valid, warnings = np.ones(reader.detector, bool), guess_warnings("The array", declared)
    source = Source(None, reader, (*raster, *reader.detector), valid, declared.origin, own, warnings=warnings)
    return source.with_added_flags(selection.mask)
