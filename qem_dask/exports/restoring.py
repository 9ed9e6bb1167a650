"""Restore the files that a .qem was converted from.

The files are first written without their frames. Opening them as a source then says where each frame belongs,
as it did for the conversion. The result is verified as any source would be.
"""

import math
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from qem_dask.errors import SourceError
from qem_dask.execution.run import Run
from qem_dask.exports import dectris
from qem_dask.exports.restoring_hdf5 import MALFORMED, Hdf5Files, name_inside, shard_writers, write_to_shards
from qem_dask.exports.restoring_modes import RestoredPermissions
from qem_dask.exports.streaming import Export
from qem_dask.format.header import Header
from qem_dask.format.source_files import file_name
from qem_dask.metadata.axes import Labels, arrange
from qem_dask.metadata.selection import Selection, recorded_selection
from qem_dask.reports import ExportReport
from qem_dask.sources import open_source
from qem_dask.sources.binary.remainder import write_remainder
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.hdf5.reader import Shard
from qem_dask.sources.qem import qem_source
from qem_dask.sources.raw import RawSource
from qem_dask.sources.staging import copy_tile, is_scattered, scratch_tiles
from qem_dask.sources.stored import Arranged, IndexedArray, Stored, write_slots
from qem_dask.sources.zarr_store import files_of_store, open_array
from qem_dask.sources.zarr_zip import ZIPPED_FORMAT, zip_in_place
from qem_dask.storage import system
from qem_dask.storage.output import Output
from qem_dask.storage.readback import FromStorage
from qem_dask.storage.system import PRIVATE_FILE
from qem_dask.util.fields import naming_damage
from qem_dask.util.memory import as_indices
from qem_dask.util.text import reason
from qem_dask.verification.comparison import verify_file


def restore_files(run: Run, path: Path, header: Header, folder: Path) -> ExportReport:
    """Write the source files of the .qem at `path` into `folder`, and verify them against it."""
    copy, selection = qem_source(path, header), recorded_selection(header, path, with_order=True)
    is_hdf5 = not any(file.role in ("remainder", "store") for file in copy.description.embedded(path))
    files = Hdf5Files(copy) if is_hdf5 else _OtherFiles(copy)
    *others, master = places = files.places()
    output = Output(folder / posixpath.basename(master))
    permissions = RestoredPermissions(copy, folder, dict(zip(places, files.names, strict=True)))
    with (
        permissions.making_folders(output),
        dectris.publishing(output, others, master, None if is_hdf5 else []) as staging,
    ):
        with _explaining(path):
            destination = files.write(staging, places, selection)
        _write_frames(run, copy, output, destination)
        permissions.match_listing(staging)
        if copy.scientific.get("source_format") == ZIPPED_FORMAT:
            zip_in_place(staging / master)
        with _explaining(path):
            restored = open_source(staging / master, selection)
        if isinstance(restored, RawSource):
            # The copy's shape may be an older version's guess, and the files are right all the same.
            restored = replace(restored, own_raster=None)
        storage = FromStorage(list(filter(Path.is_file, staging.rglob("*"))), run.warn)
        verdict = verify_file(run, path, restored)
    with output.writing():
        permissions.apply()
    paths = tuple(folder / name for name in (master, *others))
    return ExportReport(
        source=path,
        output=paths[0],
        format="source-files",
        files=paths,
        output_bytes=system.bytes_in(paths),
        seconds=0,
        verified=storage.is_sure and verdict.verified,
        counts_compared=verdict.counts_compared,
        lacks=(*(header.origin.left_out if header.origin else ()), *files.lacks),
    )


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    """Turn errors about incomplete or malformed records into one that names the .qem and a way out."""
    try:
        yield
    except (SourceError, *MALFORMED) as error:
        raise SourceError(
            f"{path} does not say enough about its source's files to restore them. "
            f"Export its counts as _master.h5, .zarr or .npy instead. The cause: {reason(error)}"
        ) from None


def _write_frames(run: Run, copy: EncodedSource, output: Output, destination: Arranged | list[Shard]) -> None:
    """Decode the copy's frames, and write each where it was recorded."""
    was_serpentine = any(
        each["operation"] == "serpentine_to_raster" for each in copy.scientific["processing"]
    )
    export, columns = Export(run, copy, output, verify=True), copy.shape[1] if was_serpentine else None
    if isinstance(destination, list):
        if writers := shard_writers(output, destination, copy):
            export.to_shards(writers, columns)
            return
        with export.frames(columns) as batches:
            for part, values in batches:
                write_to_shards(destination, part, values)
        return
    tiles = scratch_tiles(destination, output.path.parent, run.warn) if is_scattered(destination) else None
    with export.frames(columns) as batches:
        for part, values in batches:
            write_slots(tiles or destination, as_indices(part), values)
    if tiles:
        with run.progress.task("Rearranging", output.path.name, copy) as advance:
            for tile in tiles.pieces:
                advance(copy_tile(tiles, destination, tile) // copy.valid.size)


class _NewFile(NamedTuple):
    """A file that is created when it is first opened."""

    path: Path

    @contextmanager
    def opened(self) -> Iterator[int]:
        descriptor = system.open_file(self.path, os.O_RDWR | os.O_CREAT)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


class _OtherFiles:
    """The files of a source that is not HDF5: an uncompressed file with its sidecars, or a Zarr store."""

    lacks = ()

    def __init__(self, copy: EncodedSource) -> None:
        self._name, first = copy.name, file_name(str(copy.description.metadata.get("source_path")))
        self._values = math.prod(copy.shape)
        self._files = sorted(
            copy.description.unpacked(copy.name),
            key=lambda each: (each[0].name == first, each[0].role != "sidecar"),
        )
        # A recording in numbered files has one remainder, under the name of the first.
        embedded = {file.name for file, _ in self._files}
        endings = tuple(Path(file.name).suffix.lower() for file, _ in self._files if file.role == "remainder")
        with _explaining(Path(copy.name)):
            listed = [str(entry["name"]) for entry in copy.description.metadata.get("source_files", ())]
        self._later = [name for name in listed if name.lower().endswith(endings) and name not in embedded]

    @property
    def names(self) -> list[str]:
        """The names under which the header lists the files, in the order of `places`."""
        return [*self._later, *(file.name for file, _ in self._files)]

    def places(self) -> list[str]:
        """List where each file goes. The file that was named for converting comes last."""
        return [name_inside(self._name, posixpath.basename(name)) for name in self.names]

    def write(self, staging: Path, places: list[str], selection: Selection) -> Arranged:
        """Write the files without their frames. Returns the array that takes the frames."""
        arrays: list[Stored] = []
        paths = [staging / place for place in places]
        later = list(map(_NewFile, paths[: len(self._later)]))
        for (file, content), path in zip(self._files, paths[len(later) :], strict=True):
            with naming_damage(self._name):
                if file.role == "remainder":
                    arrays.append(write_remainder(content, _NewFile(path), self._values, later))
                elif file.role == "store":
                    for name, stored in files_of_store(content).items():
                        _write_private(path / name_inside(self._name, name), stored)
                    name = name_inside(self._name, f"{path.name}/{selection.dataset}")
                    arrays.append(IndexedArray(open_array(staging, name, "r+"), name=str(path)))
                else:
                    _write_private(path, content)
        (array,) = arrays
        return Arranged(array, arrange(self._name, array.shape, Labels(), selection))


def _write_private(path: Path, content: bytes) -> None:
    dectris.make_private_folders(path.parent)
    path.touch(PRIVATE_FILE)
    path.write_bytes(content)
