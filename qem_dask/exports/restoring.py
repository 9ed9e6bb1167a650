"""Restore the files that a .qem was converted from.

The files are first written without their frames. Opening them as a source then says where each frame belongs,
as it did for the conversion. The result is verified as any source would be.
"""

import math
import os
import posixpath
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

from qem_dask.errors import MismatchError, OutputError, SourceError, SourceUnreadableError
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
from qem_dask.exports.restoring_modes import RestoredPermissions, listed_files
from qem_dask.exports.streaming import Export
from qem_dask.format.envelope import Description
from qem_dask.format.header import Header
from qem_dask.format.source_files import WHOLE_FILES, file_name
from qem_dask.metadata.axes import Labels, arrange
from qem_dask.metadata.selection import Selection, recorded_selection
from qem_dask.reports.restoring import RestoreReport
from qem_dask.reports.verifying import VerificationReport
from qem_dask.sources import open_source
from qem_dask.sources.binary.remainder import write_remainder
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.hdf5.reader import Shard
from qem_dask.sources.parts import part_in, parts_beside
from qem_dask.sources.qem import open_header, qem_source
from qem_dask.sources.raw import RawSource
from qem_dask.sources.source import DERIVATION_KEY
from qem_dask.sources.staging import copy_tile, is_scattered, scratch_tiles
from qem_dask.sources.stored import Arranged, IndexedArray, Stored, write_slots
from qem_dask.sources.zarr_store import files_of_store, open_array
from qem_dask.sources.zarr_zip import ZIPPED_FORMAT, zip_in_place
from qem_dask.storage import system
from qem_dask.storage.files import SourceFile
from qem_dask.storage.output import Output
from qem_dask.storage.readback import FromStorage
from qem_dask.storage.system import PRIVATE_FILE
from qem_dask.storage.urls import Url, reported
from qem_dask.util.fields import naming_damage
from qem_dask.util.memory import as_indices
from qem_dask.util.text import listed, reason
from qem_dask.verification.comparison import verify_file

_paths_in_use: set[str] = set()
_turn_ended = threading.Condition()


class FilesInTheWayError(OutputError):
    """Some files have the names of a scan's, and other contents."""

    paths: Sequence[Path] = ()


def restore_files(
    run: Run, path: Path | Url, header: Header, folder: Path, *, resumes: bool = False
) -> RestoreReport:
    """Write the source files of the .qem at `path` into `folder`, and verify them against it.

    A part stands for its whole series. With `resumes`, files that are there already are verified with the
    others, and stay. Without it they are an error.
    """
    started = time.perf_counter()
    job = _Restoration(run, path, header, folder)
    with _taking_turns(job.paths):
        found = job.found() if resumes else []
        verdicts, is_from_storage = job.complete(found, resumes=resumes)
    *others, master = (folder / place for place in job.places)
    paths = (master, *others)
    exact = job.byte_for_byte()
    # Each part of a series lacks the others, which it says first.
    left_out = [what for each in job.copies for what in each.left_out[1 if part_in(header) else 0 :]]
    return RestoreReport(
        source=reported(path),
        output=master,
        files=paths,
        output_bytes=system.bytes_in(paths),
        seconds=time.perf_counter() - started,
        verified=is_from_storage,
        counts_compared=sum(verdict.counts_compared for verdict in verdicts),
        lacks=(*dict.fromkeys(left_out), *job.files.lacks),
        byte_for_byte=tuple(each for each in paths if each in exact),
        same_contents=tuple(each for each in paths if each not in exact),
        was_there=set(job.places) <= set(found),
    )


@contextmanager
def _taking_turns(paths: Sequence[Path]) -> Iterator[None]:
    """Wait until no other scan is being restored to any of these paths, since scans may share files."""
    names = {str(path).casefold() for path in paths}
    with _turn_ended:
        _turn_ended.wait_for(lambda: _paths_in_use.isdisjoint(names))
        _paths_in_use.update(names)
    try:
        yield
    finally:
        with _turn_ended:
            _paths_in_use.difference_update(names)
            _turn_ended.notify_all()


def holds_source_files(header: Header, name: object) -> bool:
    """Tell whether a .qem was converted from files, and not from an array or derived from another scan."""
    is_derived = header.origin is not None and DERIVATION_KEY in header.origin.selection
    return not is_derived and bool(list(Description.of(header).embedded(name)))


class _Restoration:
    """The files of one scan or series, and the steps that give them back."""

    def __init__(self, run: Run, path: Path | Url, header: Header, folder: Path) -> None:
        self._run, self._path, self._folder = run, path, folder
        part = part_in(header)
        self.copies = [
            _Copy.at(each, header if each == path else open_header(each))
            for each in (parts_beside(path, part).every_file() if part else [path])  # type: ignore[type-var]
        ]
        copy = self._first = self.copies[0].source
        self._selection = self.copies[0].selection
        if not part and self._selection.repeat is not None:
            raise SourceError(
                f"{path} is one scan of a series, and was converted or derived without the others. "
                "Export its counts as _master.h5, .zarr or .npy instead."
            )
        is_hdf5 = not any(file.role in ("remainder", "store") for file in copy.description.embedded(path))
        values = sum(each.values for each in self.copies)
        self.files = Hdf5Files(copy) if is_hdf5 else _OtherFiles(copy, values)
        self.places = self.files.places()  # within the folder; the master is last
        self._master = self.places[-1]
        # A reader takes any file with a companion's name for this scan's.
        companions = dectris.companion_names(Path(self._master)) if is_hdf5 else ()
        self._companions = [posixpath.join(posixpath.dirname(self._master), name) for name in companions]
        self._names = dict(zip(self.places, self.files.names, strict=True))
        self.paths = [folder / place for place in (*self.places, *self._companions)]  # that it may look at

    def found(self) -> list[str]:
        """List the places that are taken."""
        places = dict.fromkeys([*self.places, *self._companions])
        return [place for place in places if os.path.lexists(self._folder / place)]

    def complete(self, found: list[str], *, resumes: bool) -> tuple[list[VerificationReport], bool]:
        """Add the files that were not `found`, and verify all. Also tells if that was from storage."""
        permissions = RestoredPermissions(self._first, self._folder, self._names)
        new = [place for place in self.places if place not in found]
        output = Output(self._folder / posixpath.basename(new[-1] if new else self._master))
        if not new:
            with self._blaming(found):
                outcome = self._verify(self._folder, found)
        else:
            with (
                permissions.making_folders(output),
                dectris.publishing(output, new[:-1], new[-1], [] if resumes else self._companions) as staging,
            ):
                self._write(staging, output, permissions)
                for place in found:
                    shutil.copyfile(self._folder / place, staging / place)
                with self._blaming(found):
                    outcome = self._verify(staging, found)
        with output.writing():
            unfinished = filter(permissions.is_unfinished, self._names.keys() & found)
            permissions.apply([*new, *unfinished])
        return outcome

    def byte_for_byte(self) -> set[Path]:
        """Find the restored files that are their originals to the last byte.

        A recorded SHA-256 decides. An uncompressed file needs none, since all its bytes were compared.
        """
        description = self._first.description
        entries = listed_files(description.metadata)
        embedded = list(description.embedded(self._path))
        whole = {file.name: file.record for file in embedded if file.role in WHOLE_FILES}
        is_uncompressed = any(file.role == "remainder" for file in embedded)
        exact = set()
        for place, name in self._names.items():
            file, entry = SourceFile.at(self._folder / place), whole.get(name, {}) | entries.get(name, {})
            if file.path.is_dir() or entry.get("bytes", file.size) != file.size:
                continue
            if file.sha256() == entry["sha256"] if "sha256" in entry else is_uncompressed:
                exact.add(file.path)
        return exact

    def _write(self, staging: Path, output: Output, permissions: RestoredPermissions) -> None:
        with _explaining(self._path):
            self.files.write(staging, self.places, self._selection)
        for _, of_one_channel in groupby(self.copies, lambda each: each.selection.channel):
            repeats = list(of_one_channel)
            with _explaining(self._path):
                destination = self.files.destination(repeats[0].selection)
            _write_frames(self._run, [each.source for each in repeats], output, destination)
        permissions.match_listing(staging)
        if self._first.scientific.get("source_format") == ZIPPED_FORMAT:
            zip_in_place(staging / self._master)

    def _verify(self, folder: Path, found: list[str]) -> tuple[list[VerificationReport], bool]:
        """Compare the files in `folder` with the copies."""
        with _explaining(self._path):
            restored = open_source(folder / self._master, self._selection)
            scans = [restored]
            if series := restored.series:
                pairs = zip(series.parts(), self.copies, strict=True)
                scans = [series.as_recorded(scan, each.header, each.selection) for scan, each in pairs]
        tops = [folder / place for place in self.places]
        files = [path for top in tops for path in (top, *top.rglob("*")) if path.is_file()]
        storage = FromStorage(files, self._run.warn)
        verdicts = []
        for copy, scan in zip(self.copies, scans, strict=True):
            if isinstance(scan, RawSource):
                # The copy's shape may be an older version's guess, and the files are right all the same.
                scan = replace(scan, own_raster=None)
            # Here the new files are what must come from storage.
            verdicts.append(verify_file(self._run, copy.path, scan, from_cache=True))
            if found and not self.files.lacks and len(verdicts[-1].left_out) > len(copy.left_out):
                raise self._in_the_way(found)
        return verdicts, storage.is_sure

    @contextmanager
    def _blaming(self, found: list[str]) -> Iterator[None]:
        """Lay a failed verification at the door of the files that were there already, if there are any."""
        try:
            yield
        except (MismatchError, SourceError) as error:
            if not found or isinstance(error, SourceUnreadableError):
                raise
            raise self._in_the_way(found) from None

    def _in_the_way(self, found: list[str]) -> FilesInTheWayError:
        paths = [self._folder / place for place in found]
        error = FilesInTheWayError(
            f"Cannot restore {self._path}: it does not match what is there already, as {listed(paths, 5)}. "
            "Move that away, or restore this file alone into another folder."
        )
        error.paths = paths
        return error


class _Copy(NamedTuple):
    """A .qem whose frames are to be restored."""

    path: Path | Url
    header: Header
    source: EncodedSource
    selection: Selection  # which opens the restored files as they were opened for it

    @classmethod
    def at(cls, path: Path | Url, header: Header) -> "_Copy":
        return cls(path, header, qem_source(path, header), recorded_selection(header, path, with_order=True))

    @property
    def values(self) -> int:
        return math.prod(self.source.shape)

    @property
    def left_out(self) -> tuple[str, ...]:
        return self.header.origin.left_out if self.header.origin else ()


@contextmanager
def _explaining(path: Path | Url) -> Iterator[None]:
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
