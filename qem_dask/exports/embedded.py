"""Write out the files that a header embeds: as the master and companions of an export, or in a zip."""

import io
import json
import math
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath
from typing import Any

import h5py
import numpy as np

from qem_dask._version import VERSION
from qem_dask.analysis.derived_metadata import changes_of
from qem_dask.codecs.base import Shape
from qem_dask.errors import UsageError
from qem_dask.exports import dectris
from qem_dask.exports.shards import writing_hdf5
from qem_dask.format.calibration import ORIENTATION, Calibration, read_calibration
from qem_dask.format.envelope import Description
from qem_dask.format.source_files import PARTS
from qem_dask.sources.hdf5.acquisition import EXPORT_MARK
from qem_dask.sources.hdf5.dectris import (
    DETECTOR,
    NXEM_ENDING,
    NXEM_GROUP,
    NXEM_LINK,
    NXEM_SIZES,
    STEM_SIZES,
    read_companion,
)
from qem_dask.sources.hdf5.inventory import as_text, walk
from qem_dask.sources.hdf5.opening import HDF5_ERRORS
from qem_dask.sources.hdf5.skeleton import shards_with_more_than_frames
from qem_dask.util.fields import naming_damage, whole_number
from qem_dask.util.memory import Mask
from qem_dask.util.text import escaped

_FRAME_NAME = re.compile(r"data(_\d{6,})?")
ARCHIVE_ENDING = "_embedded.zip"


class ExportMetadata:
    """The master and companions of an exported acquisition, made from the files that a header embeds.

    Names inside the .qem are never used as paths: every file is named after the new master.
    """

    def __init__(self, description: Description, name: str, master: Path) -> None:
        self._scientific, self._master_name = description.scientific, master.name
        self._calibration = read_calibration(self._scientific)
        self._nxem_name, self._stem_name = dectris.companion_names(master)
        self._master = b""
        self._companions: dict[str, bytes] = {}
        self.unused: list[str] = []  # embedded files that have no place in an acquisition
        for file, content in description.unpacked(name):
            if file.role == "companion":
                self._add_companion(file.name, content)
            elif file.role == "shards":
                with naming_damage(name):
                    self.unused += shards_with_more_than_frames(content)
            elif file.role in ("master", "skeleton") and self._scientific.get("source_format") != "hdf5":
                self._master = content
            else:
                self.unused.append(file.name)

    @property
    def companion_names(self) -> list[str]:
        """The names of the embedded companions. `write` and `record_calibration` may add others."""
        return list(self._companions)

    def write(
        self, folder: Path, shards: Sequence[str], shape: Shape, dtype: np.dtype[Any], valid: Mask
    ) -> None:
        """Write the master, linked to `shards`, and the companions into `folder`."""
        buffer, dwell_time_us = self._emptied_master(), self._calibration.dwell_time_us
        with h5py.File(buffer, "r+" if buffer.getvalue() else "w") as file:
            dectris.describe_detector(file, shape, dtype, valid)
            dectris.link_shards(file, shards)
            file.attrs.update({"scan_shape": shape[:2], EXPORT_MARK: VERSION})
            if changes := changes_of(self._scientific):
                file.attrs["processing"] = json.dumps(changes)
            for name in ORIENTATION:  # no companion has a place for these
                file.attrs.pop(name, None)
                if (value := getattr(self._calibration, name)) is not None:
                    file.attrs[name] = value
            if dwell_time_us and f"{DETECTOR}/count_time" not in file:
                file[f"{DETECTOR}/count_time"] = dwell_time_us / 1e6
        (folder / self._master_name).write_bytes(buffer.getvalue())

        for name, content in self._companions.items():
            (folder / name).write_bytes(self._resized(content, shape))
        if self._stem_name not in self._companions:  # other programs' ARINA readers know only this one
            dectris.write_stem_companion(folder / self._stem_name, shape[:2], self._calibration)
        self._link_companion(folder)

    def record_calibration(self, folder: Path, shape: Shape) -> None:
        """Put the calibration in force into both companions, for when the embedded files say otherwise."""
        try:
            dectris.write_nxem_companion(folder / self._nxem_name, shape[:2], self._calibration)
            dectris.write_stem_companion(folder / self._stem_name, shape[:2], self._calibration)
        except HDF5_ERRORS as error:  # of a damaged companion, `lost_calibration` will tell
            if getattr(error, "errno", None):  # the disk is at fault
                raise
        self._link_companion(folder)

    def _link_companion(self, folder: Path) -> None:
        if (folder / self._nxem_name).exists():
            with writing_hdf5(folder / self._master_name, "r+") as file:
                if not file.get(NXEM_LINK, getlink=True):
                    file[NXEM_LINK] = h5py.ExternalLink(self._nxem_name, f"/{NXEM_GROUP}")

    def is_serpentine(self, folder: Path, shape: Shape) -> bool:
        """Tell whether a reader of the files in `folder` will reverse every other row."""
        first = self._nxem_name if self._nxem_name in self._companions else self._stem_name
        return read_companion(folder / first).reverses_rows_of(shape[:2])

    def lost_calibration(self, found: Calibration) -> list[str]:
        """Name the quantities that a reader of the finished acquisition misses, or finds changed."""
        return [
            name
            for name, value in self._calibration.known().items()
            if not np.allclose(found.known().get(name, math.nan), value, rtol=1e-9, atol=0)
        ]

    def _add_companion(self, old_name: str, content: bytes) -> None:
        is_nxem = old_name.endswith(NXEM_ENDING) or _holds_nxem(content)
        name = self._nxem_name if is_nxem else self._stem_name
        if name in self._companions:
            name = f"{name.removesuffix('.h5')}_{len(self._companions)}.h5"
        self._companions[name] = content

    def _emptied_master(self) -> io.BytesIO:
        """Give the embedded master without its frames and its links to the old files, or an empty buffer."""
        buffer = io.BytesIO(self._master)
        try:
            with h5py.File(buffer, "r+") as file:
                for entry in list(walk(file)):
                    if isinstance(entry.target, tuple):  # an external link
                        file.id.unlink(entry.path)
                group = file.get("entry/data", {})
                for name in list(group):
                    is_hard = isinstance(group.get(name, getlink=True), h5py.HardLink)
                    if _FRAME_NAME.fullmatch(as_text(name)) or (is_hard and _is_emptied(group[name])):
                        del group[name]
        except HDF5_ERRORS:
            return io.BytesIO()
        return buffer

    def _resized(self, companion: bytes, shape: Shape) -> bytes:
        """Correct the scan size in a companion if it is not `shape`, as after an aborted run."""
        fields = self._scientific.get("source_metadata", {})
        stale = {
            key: shape[axis]
            for sizes in (STEM_SIZES, NXEM_SIZES)
            for axis, key in enumerate(sizes)
            if whole_number(fields, key) not in (None, shape[axis])
        }
        buffer = io.BytesIO(companion)
        try:
            with h5py.File(buffer, "r+") as file:
                own = {key: size for key, size in stale.items() if key.partition("@")[0] in file}
                for key, size in own.items():
                    path, _, attribute = key.partition("@")
                    holder, name = (file[path].attrs, attribute) if attribute else (file, path)
                    holder[name] = np.full(np.shape(holder.pop(name)), size)
        except HDF5_ERRORS:  # it was embedded unread
            return companion
        return buffer.getvalue() if own else companion


def _is_emptied(item: object) -> bool:
    """Tell whether an object is an array whose values a skeleton has left out."""
    return isinstance(item, h5py.Dataset) and (
        item.shape is None or (item.ndim > 2 and not item.id.get_storage_size())
    )


def _holds_nxem(content: bytes) -> bool:
    try:
        with h5py.File(io.BytesIO(content), "r") as file:
            return NXEM_GROUP in file
    except HDF5_ERRORS:
        return False


def embedded_archive(description: Description, path: str) -> bytes:
    """Pack the files that a header embeds into a zip, and return its bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for file, content in description.unpacked(path):
            if file.role in PARTS:  # restore gives those back
                continue
            # A name from a header must not lead out of the folder that the archive is unpacked in.
            name = PureWindowsPath(escaped(file.name)).name.lstrip(".")[-200:] or file.role
            if file.role == "skeleton":
                name = f"without_frames_{name}"
            elif file.role == "store":
                name = f"without_frames_{name}.zip"
            taken = archive.namelist()
            archive.writestr(f"{len(taken)}_{name}" if name in taken else name, content)
        if not archive.namelist():
            raise UsageError(
                f"{path} embeds no source files. Export its counts as .zarr, .npy or _master.h5."
            )
    return buffer.getvalue()
