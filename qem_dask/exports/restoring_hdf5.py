"""Write the HDF5 files that a header holds, without their frames, and find where the frames belong."""

import io
import os
import posixpath
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import h5py
import numpy as np

from qem_dask.errors import OutputError, SourceError, UsageError, damaged
from qem_dask.exports import dectris
from qem_dask.exports.shards import ShardWriter, writing_hdf5
from qem_dask.format.source_files import ELSEWHERE
from qem_dask.metadata.axes import arrange
from qem_dask.metadata.selection import Selection
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.hdf5.checked import CheckedDataset
from qem_dask.sources.hdf5.dectris import DATA
from qem_dask.sources.hdf5.discovery import Recording, choose_datasets, discover
from qem_dask.sources.hdf5.inventory import as_text, read_inventory, take_inventory, walk
from qem_dask.sources.hdf5.layout import BITSHUFFLE_LZ4
from qem_dask.sources.hdf5.reader import Shard
from qem_dask.sources.hdf5.skeleton import set_own_values, shard_skeletons
from qem_dask.sources.hdf5.virtual import UnsupportedMappingError, declared_sources
from qem_dask.sources.stored import Arranged, write_slots
from qem_dask.storage.files import SourceFile
from qem_dask.storage.output import Output
from qem_dask.storage.system import PRIVATE_FILE
from qem_dask.util.fields import Json, is_positive, naming_damage
from qem_dask.util.memory import HostArray, split_range
from qem_dask.util.text import listed

MALFORMED = (KeyError, IndexError, ValueError, TypeError, RuntimeError, UnsupportedMappingError)
_MASTER_FOLDER = "master"
_ARRAY_TEXT = re.compile(r"\w+ array of shape (\d+(?:x\d+){2,3})")


class Hdf5Files:
    """The source's files as a header holds them, by their names as seen from the master's folder."""

    def __init__(self, copy: EncodedSource) -> None:
        self._copy = copy
        self.lacks: list[str] = []  # what the header did not record, and is made up
        self._contents: dict[str, bytes | None] = {}  # None for a shard that has no skeleton
        self._own: dict[str, Json] = {}
        listed_files = copy.description.metadata.get("source_files")
        entries = listed_files if isinstance(listed_files, list) else []
        self._sizes = {str(each.get("name")): each.get("bytes") for each in entries if isinstance(each, dict)}
        self._master = None
        for file, content in copy.description.unpacked(copy.name):
            if file.role == "shards":
                with naming_damage(copy.name):
                    for name, skeleton, own in shard_skeletons(content):
                        self._contents[name], self._own[name] = skeleton, own
            elif file.role == "companion":
                namesakes = (name for name in reversed(self._sizes) if posixpath.basename(name) == file.name)
                self._contents[next(namesakes, file.name)] = content
            elif file.role in ("master", "skeleton"):
                self._master = file.name, content
                self._is_skeleton = file.role == "skeleton"
        if self._master is None:
            origin, cause = copy.description.origin, ""
            if origin and origin.left_out and origin.must_keep:
                cause = f"It lacks {listed(origin.left_out, 3)}, so keep {listed(origin.must_keep, 3)}. "
            raise UsageError(
                f"{copy.name} does not hold a source's files, so they cannot be restored. {cause}"
                "Export its counts instead, as .hspy, .emd, _master.h5, .zarr or .npy."
            )
        try:
            with h5py.File(io.BytesIO(self._master[1]), "r") as file:
                self._inventory = take_inventory(file)
                self._made_up = dict(self._shards_to_make(file))
        except (OSError, SourceError, *MALFORMED):
            raise damaged(copy.name, "its embedded master cannot be read") from None
        self._contents |= dict.fromkeys(self._made_up)
        self._contents[self._master[0]] = self._contents.pop(self._master[0], None) or self._master[1]

    @property
    def names(self) -> list[str]:
        """The names under which the header lists the files, in the order of `places`."""
        return list(self._contents)

    def places(self) -> list[str]:
        """List where each file goes, the master last.

        No name leads out of the folder: if the master links upwards, it goes into a subfolder.
        """
        linked = [link.filename for link in self._inventory.linked_files.values()]
        sought = {}  # the folder in which the master looks for each file
        for name in (*linked, *self._inventory.value_files):
            is_absolute = name.startswith("/") or PureWindowsPath(name).is_absolute()
            if is_absolute and os.path.exists(name) and self._listed(name) in self._contents:
                raise OutputError(
                    f"Cannot restore {self._copy.name}: its master names {name} by its full path, so it "
                    "would lead to that file and not to the restored one. Move that file away first."
                )
            # HDF5 looks beside the master for a file whose absolute name leads nowhere.
            if self._listed(name) in self._contents:
                sought[self._listed(name)] = "" if is_absolute else posixpath.dirname(name)
        neighbours = {posixpath.dirname(name): folder for name, folder in sought.items()}
        neighbours = {ELSEWHERE: ""} | neighbours | {"": ""}
        names = []
        for name in self._contents:
            folder, bare = posixpath.split(name)
            names.append(posixpath.join(sought.get(name, neighbours.get(folder, folder)), bare))
        # No header knows what the master's own folders were called.
        depth = max(posixpath.normpath(name).split("/").count("..") for name in names)
        home = "/".join([_MASTER_FOLDER] * depth)
        paths = [posixpath.normpath(posixpath.join("/", home, name.lstrip("/"))) for name in names]
        root = posixpath.commonpath([posixpath.dirname(path) for path in paths])
        places = [as_file_name(posixpath.relpath(path, root)) for path in paths]
        if len(set(places)) < len(places) or "." in places:
            raise damaged(self._copy.name, "the names of its source's files clash")
        return places

    def write(self, staging: Path, places: list[str], selection: Selection) -> None:
        """Write the files without their frames."""
        self._staging, self._new_master = staging, staging / places[-1]
        self._recording: Recording | None = None
        for (name, content), path in zip(
            self._contents.items(), (staging / place for place in places), strict=True
        ):
            dectris.make_private_folders(path.parent)
            path.touch(PRIVATE_FILE)
            if content is None:
                with writing_hdf5(path) as file:
                    dectris.new_shard(file, *self._made_up[name])
                    self._add_small_values(file, name)
                continue
            path.write_bytes(content)
            if name in self._own:
                with writing_hdf5(path, "r+") as file:
                    set_own_values(file, self._own[name])
        if self._is_skeleton and not self._inventory.arrays:
            with writing_hdf5(staging / places[-1], "r+") as file:
                self._give_shape(file, selection)

    def destination(self, selection: Selection) -> Arranged | list[Shard]:
        """Return where the frames of the selected channel belong, once the files are written."""
        recording = self._recording
        if not (recording and recording.assembly):  # the scans of one data set share its files
            recording = self._recording = _recording_of(self._new_master, selection, self._staging)
            return recording.assembly.array if recording.assembly else recording.shards
        first = recording.arrangement
        scan = arrange(first.name, first.stored_shape, recording.labels, selection)
        return recording.assembly.of_scan(scan).array

    # What follows makes up for what 0.1.0 and other programs did not record.

    def _shards_to_make(
        self, master: h5py.File
    ) -> Iterator[tuple[str, tuple[range, tuple[int, ...], np.dtype[Any], str]]]:
        """Yield the name of each shard that has no skeleton, with the arguments that `new_shard` needs."""
        copy = self._copy
        frames = None if DATA in self._inventory.linked_files else master.get(DATA)
        if isinstance(frames, h5py.Dataset) and frames.is_virtual:
            found = list(declared_sources(frames, self._channel()))
        else:
            links = sorted(
                (name, link) for name, link in self._inventory.linked_files.items() if name.startswith(DATA)
            )
            links = [
                each for each in links if not self._sizes or self._listed(each[1].filename) in self._sizes
            ]
            sizes = [self._sizes.get(self._listed(link.filename)) for _, link in links]
            parts = split_range(range(copy.frames), _likely_length(copy.frames, sizes)) if links else []
            found = [
                (link.filename, link.path, part, copy.shape[2:])
                for (_, link), part in zip(links, parts, strict=False)
            ]
        found = [each for each in found if not self._sizes or self._listed(each[0]) in self._sizes]
        missing = [each for each in found if each[0] != "." and self._listed(each[0]) not in self._contents]
        if missing:
            self.lacks.append(
                "the shards' own storage, frame ranges and metadata, which were not recorded and are made up"
            )
        for name, path, part, shape in missing:
            yield self._listed(name), (part, (len(part), *shape), copy.dtype, path.strip("/"))

    def _channel(self) -> int:
        """Give the index of the channel that was converted."""
        records = (
            each for each in self._copy.scientific["processing"] if each["operation"] == "channel_selection"
        )
        return next((int(each["channels"].index(each["channel"])) for each in records), 0)

    def _listed(self, linked: str) -> str:
        """Give the name under which the header lists the file that a link names."""
        known, link = [*self._contents, *self._sizes], PureWindowsPath(linked)
        if posixpath.normpath(linked) in known:
            return posixpath.normpath(linked)
        tails = ("/".join([ELSEWHERE, *link.parts[start:]]) for start in range(len(link.parts)))
        namesakes = (name for name in known if posixpath.basename(name) == link.name)
        return next((tail for tail in tails if tail in known), None) or next(namesakes, link.name)

    def _add_small_values(self, file: h5py.File, name: str) -> None:
        """Write the header's fields that came from the shard `name` into its made-up file."""
        for key, value in sorted(self._copy.scientific["source_metadata"].items()):
            if key.startswith(f"{name}:"):
                path, _, attribute = key.removeprefix(f"{name}:").partition("@")
                with suppress(OSError, *MALFORMED):
                    if not attribute:
                        file[path] = value
                    elif path and path not in file:
                        file.create_group(path).attrs[attribute] = value
                    else:
                        file[path or "/"].attrs[attribute] = value

    def _give_shape(self, file: h5py.File, selection: Selection) -> None:
        """Recreate the frames' data set, which a skeleton from 0.1.0 left without a shape."""
        fields = self._copy.scientific["source_metadata"]
        for path, handle, _ in list(walk(file)):
            name = as_text(path)
            is_empty = isinstance(handle, h5py.h5d.DatasetID) and handle.shape is None
            found = _ARRAY_TEXT.fullmatch(str(fields.get(name)))
            if is_empty and found and name == (selection.dataset or name).strip("/"):
                empty = h5py.Dataset(handle)
                attributes = {key: (empty.attrs[key], empty.attrs.get_id(key).dtype) for key in empty.attrs}
                del file[name]
                made = dectris.new_frames(file, tuple(map(int, found[1].split("x"))), empty.dtype, name)
                for key, (value, kind) in attributes.items():
                    made.attrs.create(key, value, dtype=kind)
                self.lacks.append(f"the storage of /{name}, which was not recorded and is made up")


def _likely_length(frames: int, sizes: list[Any]) -> int:
    """Guess the frames in a full shard: the roundest number that gives shards of about these `sizes`."""
    full_shards = len(sizes) - 1
    if not full_shards:
        return frames
    shortest, longest = -(-frames // len(sizes)), (frames - 1) // full_shards
    likely = frames * sum(sizes[:-1]) / sum(sizes) / full_shards if all(map(is_positive, sizes)) else shortest
    choices = (int(round(likely, -digits)) for digits in range(6, -1, -1))
    return next(
        (each for each in choices if shortest <= each <= longest and abs(each - likely) <= likely / 5),
        shortest,
    )


def as_file_name(name: str) -> str:
    """Turn a name from a header, which spells out bytes that are not UTF-8, into a file name."""
    if sys.platform == "win32":
        return re.sub(r'[\\:*?"<>|\x00-\x1f]', "_", name)
    return re.sub(
        r"\\x([89a-f][0-9a-f])", lambda found: chr(0xDC00 + int(found[1], 16)), name.replace("\0", "_")
    )


def name_inside(copy: str, name: str) -> str:
    """Make a name from the header of `copy` a relative path that cannot lead out of its folder."""
    parts = [as_file_name(part) for part in name.split("/") if part not in ("", ".")]
    if not parts or ".." in parts:
        raise damaged(copy, "a name of its source's files leads out of their folder")
    return "/".join(parts)


def _recording_of(master: Path, selection: Selection, staging: Path) -> Recording:
    """Find where a restored master takes its frames from, and refuse files outside `staging`."""
    inventory = read_inventory(master)
    layout = choose_datasets(master, inventory, selection.dataset)
    recording = discover(SourceFile.at(master), inventory, layout, selection)
    paths = (array.file.path for array in recording.arrays)
    if outside := [path for path in paths if not path.resolve().is_relative_to(staging.resolve())]:
        raise OutputError(
            f"Cannot restore {master.name}: it links to {outside[0]}, which still exists. "
            "Move that away first."
        )
    return recording


def shards_within(shards: list[Shard], frames: range) -> list[Shard]:
    """Cut shards down to a run of frames, and count those from the first."""
    cut = []
    for shard in shards:
        if own := range(max(shard.first, frames.start), min(shard.stop, frames.stop)):
            slot = shard.slot + (own.start - shard.first) * shard.stride
            cut.append(shard._replace(first=own.start - frames.start, frames=len(own), slot=slot))
    return cut


def shard_writers(output: Output, shards: list[Shard], copy: EncodedSource) -> list[ShardWriter] | None:
    """Return a writer for each shard, or None unless each is a file of its own, stored as a detector does."""
    if len({shard.array.file.path for shard in shards}) < len(shards):
        return None
    writers = []
    for shard in shards:
        path, name = shard.array.file.path, shard.array.name
        with h5py.File(path, "r", locking=False) as file:
            if not _takes_packed_frames(file[name], copy.dtype):
                return None
        slots = range(shard.slot, shard.slot + shard.frames * shard.stride, shard.stride)
        writers.append(ShardWriter(output, path, name, range(shard.first, shard.stop), slots))
    return writers


def _takes_packed_frames(dataset: h5py.Dataset, dtype: np.dtype[Any]) -> bool:
    """Tell whether a data set stores each frame's very bytes as one bitshuffle+LZ4 chunk."""
    return (
        dataset.chunks == (*[1] * (dataset.ndim - 2), *dataset.shape[-2:])
        and dataset.id.get_type().equal(h5py.h5t.py_create(dtype))
        and [each.name for each in CheckedDataset(dataset).filters] == [BITSHUFFLE_LZ4]
    )


def write_to_shards(shards: list[Shard], frames: range, values: HostArray) -> None:
    """Write consecutive frames into the shards that hold them, through HDF5 and its filters."""
    for shard in shards:
        if (first := max(shard.first, frames.start)) < (stop := min(shard.stop, frames.stop)):
            slots = shard.slot + shard.stride * np.arange(first - shard.first, stop - shard.first)
            with writing_hdf5(shard.array.file.path, "r+") as file:
                write_slots(
                    CheckedDataset(file[shard.array.name]),
                    slots,
                    values[first - frames.start : stop - frames.start],
                )
