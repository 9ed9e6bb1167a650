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
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

from qem_dask.errors import SourceError
from qem_dask.execution.run import Run
from qem_dask.exports import dectris
from qem_dask.exports.restoring_hdf5 import (
    MALFORMED,
    Hdf5Files,
    name_inside,
    shard_writers,
    shards_within,
    write_to_shards,
)
from qem_dask.exports.restoring_modes import RestoredPermissions
from qem_dask.exports.streaming import Export
from qem_dask.format.header import Header
from qem_dask.format.source_files import file_name
from qem_dask.metadata.axes import Labels, arrange
from qem_dask.metadata.selection import Selection, recorded_selection
from qem_dask.reports import ExportReport, VerificationReport
from qem_dask.sources import open_source
from qem_dask.sources.binary.remainder import write_remainder
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.hdf5.reader import Shard
from qem_dask.sources.parts import part_in, parts_beside
from qem_dask.sources.qem import open_header, qem_source
from qem_dask.sources.raw import RawSource
from qem_dask.sources.source import Source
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
    """Write the source files of the .qem at `path` into `folder`, and verify them against it.

    A part stands for its whole series.
    """
    part = part_in(header)
    copies = [
        _Copy.at(each, header if each == path else open_header(each))
        for each in (parts_beside(path, part).every_file() if part else [path])
    ]
    copy, selection = copies[0].source, copies[0].selection
    if not part and selection.repeat is not None:
        raise SourceError(
            f"{path} is one scan of a series, and was converted or derived without the others. "
            "Export its counts as _master.h5, .zarr or .npy instead."
        )
    is_hdf5 = not any(file.role in ("remainder", "store") for file in copy.description.embedded(path))
    files = Hdf5Files(copy) if is_hdf5 else _OtherFiles(copy, sum(each.values for each in copies))
    *others, master = places = files.places()
    output = Output(folder / posixpath.basename(master))
    permissions = RestoredPermissions(copy, folder, dict(zip(places, files.names, strict=True)))
    with (
        permissions.making_folders(output),
        dectris.publishing(output, others, master, None if is_hdf5 else []) as staging,
    ):
        with _explaining(path):
            files.write(staging, places, selection)
        for _, of_one_channel in groupby(copies, lambda each: each.selection.channel):
            repeats = list(of_one_channel)
            with _explaining(path):
                destination = files.destination(repeats[0].selection)
            _write_frames(run, [each.source for each in repeats], output, destination)
        permissions.match_listing(staging)
        if copy.scientific.get("source_format") == ZIPPED_FORMAT:
            zip_in_place(staging / master)
        with _explaining(path):
            restored = open_source(staging / master, selection)
            scans = [restored]
            if series := restored.series:
                pairs = zip(series.parts(), copies, strict=True)
                scans = [series.as_recorded(scan, each.header, each.selection) for scan, each in pairs]
        storage = FromStorage(list(filter(Path.is_file, staging.rglob("*"))), run.warn)
        verdicts = [_verify(run, each.path, scan) for each, scan in zip(copies, scans, strict=True)]
    with output.writing():
        permissions.apply()
    # Each part of a series lacks the others, which it says first.
    left_out = [what for each in copies for what in each.left_out[1 if part else 0 :]]
    paths = tuple(folder / name for name in (master, *others))
    return ExportReport(
        source=path,
        output=paths[0],
        format="source-files",
        files=paths,
        output_bytes=system.bytes_in(paths),
        seconds=0,
        verified=storage.is_sure and all(verdict.verified for verdict in verdicts),
        counts_compared=sum(verdict.counts_compared for verdict in verdicts),
        lacks=(*dict.fromkeys(left_out), *files.lacks),
    )


class _Copy(NamedTuple):
    """A .qem whose frames are to be restored."""

    path: Path
    header: Header
    source: EncodedSource
    selection: Selection  # which opens the restored files as they were opened for it

    @classmethod
    def at(cls, path: Path, header: Header) -> "_Copy":
        return cls(path, header, qem_source(path, header), recorded_selection(header, path, with_order=True))

    @property
    def values(self) -> int:
        return math.prod(self.source.shape)

    @property
    def left_out(self) -> tuple[str, ...]:
        return self.header.origin.left_out if self.header.origin else ()


def _verify(run: Run, path: Path, restored: Source) -> VerificationReport:
    if isinstance(restored, RawSource):
        # The copy's shape may be an older version's guess, and the files are right all the same.
        restored = replace(restored, own_raster=None)
    return verify_file(run, path, restored)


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


def _write_frames(
    run: Run, repeats: list[EncodedSource], output: Output, destination: Arranged | list[Shard]
) -> None:
    """Decode the frames of some copies, which follow each other, and write each where it was recorded."""
    copy = repeats[0]
    was_serpentine = any(
        each["operation"] == "serpentine_to_raster" for each in copy.scientific["processing"]
    )
    columns = copy.shape[1] if was_serpentine else None
    tiles = None
    if isinstance(destination, Arranged) and is_scattered(destination):
        tiles = scratch_tiles(destination, output.path.parent, run.warn)
    for each, first in zip(repeats, accumulate((each.frames for each in repeats), initial=0), strict=False):
        export, own = Export(run, each, output, verify=True), range(first, first + each.frames)
        shards = shards_within(destination, own) if isinstance(destination, list) else []
        if writers := shard_writers(output, shards, each):
            export.to_shards(writers, columns)
            continue
        with export.frames(columns) as batches:
            for part, values in batches:
                if isinstance(destination, list):
                    write_to_shards(shards, part, values)
                else:
                    write_slots(tiles or destination, as_indices(part) + first, values)
    if tiles and isinstance(destination, Arranged):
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

    _array: Stored

    def __init__(self, copy: EncodedSource, values: int) -> None:
        """Take the files from a copy's header. Their array has so many `values`."""
        self._name, first = copy.name, file_name(str(copy.description.metadata.get("source_path")))
        self._values = values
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

    def write(self, staging: Path, places: list[str], selection: Selection) -> None:
        """Write the files without their frames."""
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
        (self._array,) = arrays

    def destination(self, selection: Selection) -> Arranged:
        """Return the array that takes the frames of the selected channel, once the files are written."""
        return Arranged(self._array, arrange(self._name, self._array.shape, Labels(), selection))


def _write_private(path: Path, content: bytes) -> None:
    dectris.make_private_folders(path.parent)
    path.touch(PRIVATE_FILE)
    path.write_bytes(content)
