"""A Zarr store in a folder or a zip: a bare array, xarray's, abTEM's, HyperSpy's or an export of ours."""

import hashlib
import io
import json
import math
import os
import posixpath
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.format.envelope import BLANK_DIGEST
from qem_dask.format.source_files import LARGEST_FILE, EmbeddedFile
from qem_dask.metadata.axes import Arrangement, Labels, arrange, order_of, says_it_is_a_scan
from qem_dask.metadata.conventions import Tree, labels_of, main_array
from qem_dask.metadata.provenance import Attachment, FileAttributes, Omission, listing_entries
from qem_dask.metadata.selection import Selection, check_frames, check_type
from qem_dask.sources import Family, Found
from qem_dask.sources.arrays import array_source
from qem_dask.sources.raw import RawSource
from qem_dask.sources.stored import IndexedArray, Stored
from qem_dask.sources.zarr_chunks import ChunkFiles, MissingFrames, StoreChunks, chunk_counts, stored_array
from qem_dask.sources.zarr_zip import (
    ZIPPED_FORMAT,
    StoreFile,
    is_zip,
    members_of,
    omissions_of,
    opened,
    release_file,
)
from qem_dask.storage.files import SourceFile, changed, reading
from qem_dask.util.extras import extra_line
from qem_dask.util.fields import FormatError, Json, plain_json
from qem_dask.util.memory import MIB, HostArray, runs_in
from qem_dask.util.text import listed, ranges_text, reason, shape_text, size_text

_ENDINGS = (".zarr", ".zspy", ".zip")
_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
_LARGEST_METADATA = 32 * MIB
_MOST_LABEL_BYTES, _MOST_LABEL_CHUNKS = 64 * MIB, 4096  # of coordinates, or a mask
_ABORTED_OR_SPARSE = (
    "If the run was aborted, --allow-incomplete keeps its whole scan rows. If those frames are blank, "
    "and others follow them, it keeps every frame."
)


def claims(path: Path) -> bool:
    """Tell whether a path is a Zarr store, by its suffix and its metadata files, or a zip that may be one."""
    if path.suffix.lower() not in _ENDINGS:
        return False
    return is_zip(path) or any(os.path.isfile(path / name) for name in _METADATA[:3])


def _contents(store: Path) -> tuple[list[str], list[str]]:
    """List a store's files and its folders, by sorted paths within it. The store itself is ""."""
    files, folders = [], [""]
    linked = {os.path.realpath(store)}
    with reading(store):
        for folder in folders:  # which grows meanwhile
            with os.scandir(os.path.join(store, folder)) as entries:
                for entry in entries:
                    name = f"{folder}/{entry.name}" if folder else entry.name
                    if entry.is_file():
                        files.append(name)
                    else:
                        _check_folder(entry, linked)
                        folders.append(name)
    return sorted(files), sorted(folders)


def _check_folder(entry: os.DirEntry[str], linked: set[str]) -> None:
    """Refuse what could not be read to its end. `linked` collects the folders that links lead to."""
    if not entry.is_dir():
        raise SourceError(
            f"{entry.path} is a broken link, a pipe or a device. Put the store's own file there, "
            "or move it out of the store."
        )
    if entry.is_symlink():
        if (target := os.path.realpath(entry)) in linked:
            raise SourceError(f"{entry.path} leads to a folder that its store has already. Remove the link.")
        linked.add(target)


@dataclass(frozen=True, eq=False, kw_only=True)
class StoreSource(RawSource):
    """A scan in a Zarr store.

    `files` are all that the store holds. A header lists them as one, since there may be millions.
    """

    def check_unchanged(self) -> None:
        if self._has_other_files():
            raise changed(self.path)
        super().check_unchanged()

    def was_touched(self) -> bool:
        return self._has_other_files() or super().was_touched()

    def listed_digests(self, digests: Sequence[str]) -> list[str]:
        """Hash the lines that sha256sum prints for its files, in the order of their names."""
        lines = (
            f"{digest}  {self._inner_name(file)}\n" for file, digest in zip(self.files, digests, strict=True)
        )
        return [hashlib.sha256(os.fsencode("".join(lines))).hexdigest()]

    def _file_entries(self, embedded: dict[SourceFile, EmbeddedFile], hashed: bool) -> list[Json]:
        return [self._entry | {"sha256": BLANK_DIGEST} if hashed else self._entry]

    @cached_property
    def _entry(self) -> Json:
        entry = {
            "name": self._store.name,
            "bytes": self.all_files.size if self.all_files else sum(file.size for file in self.files),
        } | FileAttributes.with_access_list(self.folders[0]).to_json()
        if self.all_files:  # only restore needs the listing, and takes the first part's
            return entry
        contents = {self._inner_name(file): file for file in self.files}
        contents |= {f"{self._inner_name(folder)}/": folder for folder in self.folders[1:]}
        return entry | listing_entries(self._store, contents)

    def _inner_name(self, file: SourceFile) -> str:
        return "/".join(file.path.parts[len(self._store.parts) :])

    @property
    def _store(self) -> Path:
        return self.folders[0].path

    def _has_other_files(self) -> bool:
        return not self.all_files and _contents(self._store)[0] != list(map(self._inner_name, self.files))


class _Store(NamedTuple):
    """The files, folders and metadata of a store."""

    path: Path
    whole: SourceFile  # the folder or the zip
    files: Mapping[str, StoreFile]
    folders: dict[str, SourceFile]  # a zip has none
    fields: Json  # attributes as path@name
    arrays: dict[str, Json]  # the metadata of each

    @classmethod
    def at(cls, path: Path) -> "_Store":
        """Read a store's metadata as plain JSON, since zarr would stop at an array of Python objects."""
        whole = SourceFile.at(path)
        if path.is_dir():
            files, folders = (
                {name: SourceFile.at(path / name) for name in names} for names in _contents(path)
            )
            store = cls(path, whole, files, folders, {}, {})
        else:
            store = cls(path, whole, members_of(whole), {}, {}, {})
        for name, file in store.files.items():
            node, kind = posixpath.split(name)
            if kind not in _METADATA:
                continue
            if file.size > _LARGEST_METADATA:
                raise SourceError(
                    f"{file.path} has {size_text(file.size)} of metadata, and the limit is "
                    f"{size_text(_LARGEST_METADATA)}. Open it with zarr in Python, and convert that array."
                )
            try:
                about = plain_json(json.loads(_read(file)))
                attributes = about if kind == ".zattrs" else about.get("attributes") or {}
                store.fields.update({f"{node}@{key}": value for key, value in attributes.items()})
                if "shape" in about and kind != ".zattrs":
                    store.arrays[node] = about | {"shape": tuple(map(int, about["shape"]))}
                    store.fields[node] = f"array of shape {shape_text(about['shape'])}"
            except (ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
                raise SourceError(
                    f"{file.path} is not Zarr metadata of a kind that qem_dask knows ({error}). "
                    "If zarr opens the store in Python, convert that array."
                ) from None
        return store

    def choose(self, dataset: str | None) -> str:
        """Return the name of the array of frames: `dataset`, or else the store's main array."""
        shapes = {name: about["shape"] for name, about in self.arrays.items() if len(about["shape"]) > 2}
        name = dataset.strip("/") if dataset is not None else main_array(shapes, self.is_scan)
        if name is not None and name in shapes:
            return name
        choices = listed(f"/{name} ({shape_text(shape)})" for name, shape in shapes.items())
        if not shapes:
            raise SourceError(
                f"{self.path} holds no Zarr array of 3 or 4 axes. Pass a store with a scan, or unpack a zip."
            )
        problem = "holds several arrays" if dataset is None else f"has no array /{name}"
        raise SourceError(f"{self.path} {problem}. Choose one with --dataset: {choices}.")

    def labels(self, name: str) -> Labels:
        about = self.arrays[name]
        given = about.get("dimension_names") or self.fields.get(f"{name}@_ARRAY_DIMENSIONS")
        names = given if isinstance(given, list) and len(given) == len(about["shape"]) else []
        dimensions = [posixpath.join(posixpath.dirname(name), str(each)) if each else "" for each in names]
        image, fill = partial(self._numbers, axes=2), about.get("fill_value")
        return labels_of(Tree(name, about["shape"], self.fields, self._numbers, dimensions, image, fill))

    def is_scan(self, name: str) -> bool:
        labels = self.labels(name)
        return says_it_is_a_scan(order_of(str(self.path), self.arrays[name]["shape"], labels), labels)

    def _numbers(self, name: str, axes: int = 1) -> HostArray | None:
        shape = self.arrays.get(name, {}).get("shape", ())
        with suppress(SourceError):
            if len(shape) == axes and min(shape) > 0:
                array = IndexedArray(open_array(self.path, name))
                if array.dtype.kind in "buif" and _is_quick_to_read(array):
                    values = np.empty(shape, array.dtype)
                    array.read(tuple(slice(0, size) for size in shape), values)
                    return values
        return None


def _read(file: StoreFile) -> bytes:
    with opened(file) as stream:
        return stream.read()


def _is_quick_to_read(array: IndexedArray) -> bool:
    if not array.chunks or min(array.chunks) < 1:
        return False
    is_small = math.prod(array.shape) * array.dtype.itemsize <= _MOST_LABEL_BYTES
    return is_small and math.prod(chunk_counts(array.shape, array.chunks)) <= _MOST_LABEL_CHUNKS


def open_array(store: Path, name: str, mode: str = "r") -> Any:
    """Open one array of a store with the zarr package."""
    try:
        import zarr
    except ImportError:
        raise SourceError(
            f"Reading {store} needs the zarr package. Install it with: {extra_line('formats')}"
        ) from None
    try:
        # Zarr 3 would not write a chunk of fill values, and the store would then look aborted.
        is_new = hasattr(zarr, "create_array") and mode != "r"
        with zarr.config.set({"array.write_empty_chunks": True}) if is_new else nullcontext():
            if not store.is_file():
                return zarr.open_array(str(store / name), mode=mode)
            zipped = zarr.storage.ZipStore(store, mode="r")
            try:
                return zarr.open_array(zipped, path=name, mode="r")
            finally:
                for each in vars(zipped).values():  # each version of zarr has another name for it
                    if isinstance(each, zipfile.ZipFile):
                        release_file(each)
    except Exception as error:  # its codecs may raise anything
        raise SourceError(
            f"zarr {zarr.__version__} cannot open {store / name}: {reason(error)}. Check it, or upgrade zarr."
        ) from None


def open_store(path: Path, selection: Selection) -> RawSource:
    """Open the scan in a store. Absent frames are refused, unless the selection allows them."""
    return _StoreArray(_Store.at(path), selection).open_channel(selection)


class _StoreArray:
    """The array of frames in a store, with all that its channels share."""

    def __init__(self, store: _Store, selection: Selection) -> None:
        path, name = store.path, store.choose(selection.dataset)
        self._store, self._name = store, name
        self._array = array = open_array(path, name)
        self._labels = store.labels(name)
        check_type(path, array.dtype)
        self._first_arrangement = arrangement = arrange(str(path), array.shape, self._labels, selection)
        check_frames(path, arrangement.frames, arrangement.detector)
        self._chunks = StoreChunks.of(path, name, store.arrays[name], array, store.files)
        self._files = {each: file for each, file in store.files.items() if isinstance(file, SourceFile)}
        self._file_list, self._folders = list(self._files.values()), list(store.folders.values())
        self._others = {each: file for each, file in store.files.items() if each not in self._chunks.files}
        self._zip_omissions = [] if store.folders else omissions_of(store.whole, list(store.files))

    def open_channel(self, selection: Selection) -> RawSource:
        """Open one channel. The selection may differ from the first in nothing else."""
        store, path, name, chunks = self._store, self._store.path, self._name, self._chunks
        arrangement = arrange(str(path), self._array.shape, self._labels, selection)
        missing = chunks.missing_frames(arrangement)
        # A copy that version 0.2.0 made of such a store has every frame, and can still be verified.
        if missing.mask.any() and not (selection.allow_incomplete or selection.is_recorded):
            raise IncompleteSourceError(
                f"{_gap_text(chunks, missing, arrangement)} Copy it again from where it was written.",
                advice=_ABORTED_OR_SPARSE,
            )
        source = array_source(path, self._stored, self._labels, selection, partial(nullcontext, self._array))
        source = _with_absent_chunks(source, chunks, missing, arrangement, selection)
        chunks.check_proportion(source.frames / arrangement.frames)
        valid = source.valid.copy()
        with suppress(ValueError, TypeError, IndexError):  # of an export of ours
            flagged = np.array(store.fields.get(f"{name}@flagged_pixels", []), np.int64).reshape(-1, 2)
            valid[tuple(flagged.T)] = False
        if store.folders:
            source = replace(
                StoreSource(**{field.name: getattr(source, field.name) for field in fields(source)}),
                format="zarr",
                files=self._file_list,
                folders=self._folders,
                files_for=partial(self._files_for, arrangement) if source.part or source.repeats else None,
            )
        else:
            omissions = [*source.omissions, *self._zip_omissions]
            source = replace(source, format=ZIPPED_FORMAT, files=[store.whole], omissions=omissions)
        return replace(
            source,
            valid=valid,
            shares_decoder=not isinstance(self._stored, IndexedArray),
            storage="Zarr, decoded on the CPU",
            fields={"sourceFormat": "zarr"} | store.fields,
            selection=source.selection | {"dataset": f"/{name}"},
            attachments=[_StoreAttachment("store", store.whole, self._others)],
            open_channel=self.open_channel if source.part else None,
        )

    @cached_property
    def _stored(self) -> Stored:
        return stored_array(self._store.path, self._name, self._store.arrays[self._name], self._array)

    def _files_for(self, arrangement: Arrangement, frames: range) -> list[SourceFile]:
        """List the files that hold these frames, and those that are no array's chunks, such as metadata."""
        names = [*self._unnumbered, *self._chunk_files.holding(arrangement, frames)]
        return [self._files[name] for name in names]

    @cached_property
    def _unnumbered(self) -> list[str]:
        return [name for name in self._others if not posixpath.basename(name).replace(".", "").isdigit()]

    @cached_property
    def _chunk_files(self) -> ChunkFiles:
        return ChunkFiles(self._chunks, self._first_arrangement)


def _gap_text(chunks: StoreChunks, missing: MissingFrames, arrangement: Arrangement) -> str:
    return f"{chunks.shortfall_text}, and with them {_frames_text(missing, arrangement)}."


def _frames_text(missing: MissingFrames, arrangement: Arrangement) -> str:
    scan = f"scan {arrangement.channel}" if arrangement.other_channels else "the scan"
    return f"frames {ranges_text(runs_in(missing.mask))} of {scan}"


def _with_absent_chunks(
    source: RawSource,
    chunks: StoreChunks,
    missing: MissingFrames,
    arrangement: Arrangement,
    selection: Selection,
) -> RawSource:
    """Cut an aborted run short. A store with frames after its gaps may be sparse, and keeps them all."""
    assert source.path
    if not missing.mask[: source.frames].any():
        if len(chunks.cells) < math.prod(chunks.grid):
            source.warnings.append(
                f"{chunks.shortfall_text}. No frame lacks all of its own, so they are taken to be blank."
            )
        return source
    planned = (source.repeats.rows if source.repeats else source.shape[0], source.shape[1])
    rows = int(missing.mask.argmax()) // source.shape[1]
    if selection.allow_incomplete and missing.is_aborted and rows:
        repeats = source.repeats if rows > planned[0] else None
        cut = replace(source, shape=(rows, *source.shape[1:]), repeats=repeats)
        return cut.as_aborted(
            source.selection.get("planned_scan_shape", planned), [_gap_text(chunks, missing, arrangement)]
        )
    if not chunks.has_fill_value:
        raise IncompleteSourceError(
            f"{_gap_text(chunks, missing, arrangement)} Copy it again from where it was written."
        )
    what = f"{_frames_text(missing, arrangement)}, whose chunks are absent and read as the store's fill value"
    return replace(
        source,
        selection=source.selection | {"allow_incomplete": True},
        omissions=[Omission(what, [source.path]), *source.omissions],
    )


@dataclass(frozen=True, eq=False)
class _StoreAttachment(Attachment):
    """Every file of a store but the frames' chunks, as a zip."""

    files: dict[str, StoreFile]

    def content(self) -> bytes | None:
        if sum(file.size + 256 for file in self.files.values()) > LARGEST_FILE // 2:
            return None
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, file in self.files.items():
                archive.writestr(zipfile.ZipInfo(_spelled(name)), _read(file))
        return buffer.getvalue()

    def omissions_in(self, content: bytes | None, fields: Json) -> list[Omission] | None:
        if content is None:
            what = f"the other contents of {self.file.path.name}, which the header does not hold"
            return [Omission(what, [self.file.path])]
        own = self.content()
        return [] if own and files_of_store(content) == files_of_store(own) else None


def _spelled(name: str) -> str:
    """Spell out the bytes of a name that are not UTF-8, as a header does."""
    return os.fsencode(name).decode(errors="backslashreplace")


def files_of_store(content: bytes) -> dict[str, bytes]:
    """Unpack the zip in which a header embeds a store's files."""
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            entries = archive.infolist()
            # Entries that overlap, like compressed ones, could claim far more than the zip holds.
            is_compressed = any(each.compress_type for each in entries)
            if is_compressed or sum(each.file_size for each in entries) > len(content):
                raise ValueError
            return {name: archive.read(name) for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, RuntimeError, EOFError):
        raise FormatError("its record of the source's store is malformed") from None


def find_scans(paths: list[Path]) -> Iterator[Found]:
    """Yield the stores among `paths` that hold a scan, or may."""
    for path in filter(claims, paths):
        try:
            store = _Store.at(path)
            if any(len(about["shape"]) > 2 for about in store.arrays.values()):
                name = store.choose(None)
                check_type(path, open_array(path, name).dtype)
                problem = None
                if not store.is_scan(name):
                    problem = "It does not say that it is one scan. Convert it by name."
                yield Found(path, problem, is_scan=not problem, gives_way=True)
        except SourceError as error:
            yield Found(path, str(error), is_scan=False)


FAMILY = Family(20, claims, open_store, find_scans, has_folders=True, suffixes=_ENDINGS)
