"""Give restored files their permissions and dates. Until then the files and their new folders are private."""

import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from qem_dask.exports import dectris
from qem_dask.exports.restoring_hdf5 import name_inside
from qem_dask.metadata.provenance import FileAttributes, folder_access, read_listing
from qem_dask.sources.encoded import EncodedSource
from qem_dask.storage.access import Access
from qem_dask.storage.output import Output
from qem_dask.util.fields import Json, naming_damage


class RestoredPermissions:
    """The permissions and dates that a header records for its source's files.

    Where the header says nothing, a restored file is no more open than the .qem.
    """

    def __init__(self, copy: EncodedSource, folder: Path, names: dict[str, str]) -> None:
        """Read the header. `names` maps each place within `folder` to that file's name in the header."""
        self._folder, self._places = folder, list(names)
        self._default_access = Access.of(copy.originals, folder / self._places[-1])
        self._stamps: dict[str, FileAttributes | None] = {}  # by place
        self._listed_stores: list[str] = []
        self._listed_folders: list[str] = []
        by_name = listed_files(copy.description.metadata)
        with naming_damage(copy.name):
            self._source_folder = folder_access(copy.description.metadata)
            for place, name in names.items():
                self._stamps[place] = FileAttributes.parse(by_name.get(name, {}))
                if listing := read_listing(by_name.get(name, {})):
                    self._listed_stores.append(place)
                for inner, stamp in listing.items():
                    path = f"{place}/{name_inside(copy.name, inner)}"
                    self._stamps[path] = stamp
                    if inner.endswith("/"):
                        self._listed_folders.append(path)
        self._withheld = self._kept_out_by_source_folder()

    @contextmanager
    def making_folders(self, output: Output) -> Iterator[None]:
        """Make the folder to restore into. At the end, open each new folder as far as the source's was."""
        new = {
            each for place in self._places for each in dectris.missing_folders((self._folder / place).parent)
        }
        with output.writing():
            dectris.make_private_folders(self._folder)
        try:
            yield
        finally:
            for each in filter(Path.is_dir, new):
                (self._source_folder or self._default_access).grant(each)

    def match_listing(self, staging: Path) -> None:
        """Give a Zarr store its empty folders back, and remove the blank chunks that it did not have."""
        for store in self._listed_stores:
            for path in _contents(staging / store):
                if path.relative_to(staging).as_posix() in self._stamps:
                    continue
                if path.is_dir():
                    shutil.rmtree(path)
                else:
                    path.unlink()
        for place in self._listed_folders:
            dectris.make_private_folders(staging / place)

    def is_unfinished(self, place: str) -> bool:
        """Tell whether a run was killed after it had published a file, which is still private and undated."""
        status, stamp = (self._folder / place).stat(), self._stamps[place]
        is_private = not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
        return is_private and stamp is not None and status.st_mtime_ns != stamp.modified_ns

    def apply(self, places: Iterable[str]) -> None:
        """Set the permissions and dates of some of the files.

        Call this after publishing: what is read-only could be neither synced, moved nor cleared away.
        """
        for top in (self._folder / place for place in places):
            for path in (*_contents(top), top):
                if stamp := self._stamps.get(path.relative_to(self._folder).as_posix()):
                    stamp.apply(path, self._default_access, self._withheld)
                else:
                    self._default_access.grant(path)

    def _kept_out_by_source_folder(self) -> int:
        """Find the permissions that the source's folder made void, and that the new one would not."""
        if self._source_folder is None or not self._folder.is_dir():
            return 0
        here, then = Access.of([self._folder], Path(self._folder.anchor)), self._source_folder
        # A file's group may be any, so only a folder that lets nobody in is as good as one that did not.
        if not (here.members | here.everyone) & stat.S_IXOTH:
            return 0
        others = stat.S_IRWXO if here.everyone & stat.S_IXOTH and not then.everyone else 0
        return others | (0 if then.members else stat.S_IRWXG)


def listed_files(metadata: Json) -> dict[str, Json]:
    """Return what a header says of each of its source's files, by name."""
    listed = metadata.get("source_files")
    entries = [each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else []
    return {str(entry.get("name")): entry for entry in entries}


def _contents(folder: Path) -> list[Path]:
    """List all that a folder holds, each folder after its own contents."""
    return sorted(folder.rglob("*"), reverse=True)
