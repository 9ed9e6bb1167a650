"""A Zarr store in a folder: a bare array, xarray's, HyperSpy's .zspy or an export of ours."""

import hashlib
import io
import json
import math
import operator
import os
import posixpath
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from qem_dask.errors import SourceError
from qem_dask.format.document import BLANK_DIGEST
from qem_dask.format.embedded import LARGEST_FILE, EmbeddedFile
from qem_dask.sources import Family, Found
from qem_dask.sources.arrays import array_source
from qem_dask.sources.axes import Labels, order_of, says_it_is_a_scan
from qem_dask.sources.dialects import Tree, labels_of, main_array
from qem_dask.sources.options import Selection, check_type
from qem_dask.sources.raw import Attachment, Leftover, RawSource
from qem_dask.sources.source import SourceFile, changed, reading
from qem_dask.sources.stored import IndexedArray
from qem_dask.support.extras import extra_line
from qem_dask.support.fields import FormatError, Json, plain_json
from qem_dask.support.memory import HostArray
from qem_dask.support.text import listed, reason, shape_text

_ENDINGS = (".zarr", ".zspy")
_METADATA = ("zarr.json", ".zarray", ".zgroup", ".zattrs")
_CHUNK = re.compile(r"(c[/.])?[0-9]+([/.][0-9]+)*")
_LONGEST_COORDINATES = 2**26


def claims(path: Path) -> bool:
    return path.suffix.lower() in _ENDINGS and any(os.path.isfile(path / name) for name in _METADATA[:3])


class _Listing(NamedTuple):
    """All that a store holds, by rising paths within it. The store itself is the folder with no name."""

    files: dict[str, SourceFile]
    folders: dict[str, SourceFile]

    @classmethod
    def of(cls, store: Path) -> "_Listing":
        files, folders, waiting, seen = {}, {}, [""], set[str]()
        while waiting:
            folder = store / (name := waiting.pop())
            if (real := os.path.realpath(folder)) in seen:
                raise SourceError(
                    f"{folder} is a link to a folder that its store has already. Remove the link."
                )
            seen.add(real)
            folders[name] = SourceFile.at(folder)
            with reading(folder), os.scandir(folder) as entries:
                for entry in entries:
                    inner = posixpath.join(name, entry.name)
                    if entry.is_dir():
                        waiting.append(inner)
                    elif entry.is_file():
                        files[inner] = SourceFile.at(folder / entry.name)
                    else:
                        raise SourceError(
                            f"{entry.path} is a broken link, a pipe or a device. Put the store's own file "
                            "there, or move it out of the store."
                        )
        return cls(dict(sorted(files.items())), dict(sorted(folders.items())))


@dataclass(frozen=True, eq=False, kw_only=True)
class StoreSource(RawSource):
    """Its `files` are all that the store holds. A header lists them as one, since there may be millions."""

    def check_unchanged(self) -> None:
        if [file[:3] for file in self._files_now()] != [file[:3] for file in self.files]:
            raise changed(self.path)

    def was_touched(self) -> bool:
        return self._files_now() != self.files

    def facts(self) -> Json:
        return super().facts() | {"files": [self._store.name]}

    def listed_digests(self, digests: Sequence[str]) -> list[str]:
        """Hash the lines that sha256sum prints for its files, in the order of their names."""
        lines = (
            f"{digest}  {file.path.relative_to(self._store).as_posix()}\n"
            for file, digest in zip(self.files, digests, strict=True)
        )
        return [hashlib.sha256(os.fsencode("".join(lines))).hexdigest()]

    def _file_entries(self, embedded: dict[SourceFile, EmbeddedFile], hashed: bool) -> list[Json]:
        entry = {"name": self._store.name, "bytes": self.size}
        return [entry | {"sha256": BLANK_DIGEST} if hashed else entry]

    @property
    def _store(self) -> Path:
        return self.folders[0].path

    def _files_now(self) -> list[SourceFile]:
        return list(_Listing.of(self._store).files.values())


class _Store(NamedTuple):
    path: Path
    files: dict[str, SourceFile]
    folders: dict[str, SourceFile]
    fields: Json  # attributes as path@name
    arrays: dict[str, Json]  # the metadata of each

    @classmethod
    def at(cls, path: Path) -> "_Store":
        """Its metadata is plain JSON. The zarr package would stop at any array of Python objects."""
        store = cls(path, *_Listing.of(path), {}, {})
        for name, file in store.files.items():
            node, kind = posixpath.split(name)
            try:
                with reading(file.path):
                    about = plain_json(json.loads(file.path.read_bytes())) if kind in _METADATA else {}
                attributes = about if kind == ".zattrs" else about.get("attributes", {})
                store.fields.update({f"{node}@{key}": value for key, value in attributes.items()})
                if "shape" in about and kind != ".zattrs":
                    store.arrays[node] = about | {"shape": tuple(map(int, about["shape"]))}
                    store.fields[node] = f"array of shape {shape_text(about['shape'])}"
            except (ValueError, TypeError, AttributeError, RecursionError) as error:
                raise SourceError(
                    f"{file.path} is damaged ({error}). Copy it again from where it was written."
                ) from None
        return store

    def choose(self, dataset: str | None) -> str:
        shapes = {name: about["shape"] for name, about in self.arrays.items() if len(about["shape"]) > 2}
        name = dataset.strip("/") if dataset is not None else main_array(shapes, self.is_scan)
        if name is not None and name in shapes:
            return name
        choices = listed(f"/{name} ({shape_text(shape)})" for name, shape in shapes.items())
        if not shapes:
            raise SourceError(f"{self.path} holds no 3D or 4D array. Pass a store with a scan.")
        problem = "holds several arrays" if dataset is None else f"has no array /{name}"
        raise SourceError(f"{self.path} {problem}. Choose one with --dataset: {choices}.")

    def labels(self, name: str) -> Labels:
        about = self.arrays[name]
        given = about.get("dimension_names") or self.fields.get(f"{name}@_ARRAY_DIMENSIONS")
        names = given if isinstance(given, list) and len(given) == len(about["shape"]) else []
        dimensions = [posixpath.join(posixpath.dirname(name), str(each)) if each else "" for each in names]
        return labels_of(Tree(name, about["shape"], self.fields, self._numbers, dimensions))

    def is_scan(self, name: str) -> bool:
        labels = self.labels(name)
        return says_it_is_a_scan(order_of(str(self.path), self.arrays[name]["shape"], labels), labels)

    def chunks_of(self, name: str, grid: list[int]) -> set[str]:
        """Any other file, though it be named 2026.03, has to be kept."""

        def is_chunk(key: str) -> bool:
            place = list(map(int, re.findall("[0-9]+", key))) if _CHUNK.fullmatch(key) else []
            return len(place) == len(grid) and all(map(operator.lt, place, grid))

        prefix = f"{name}/".lstrip("/")
        return {each for each in self.files if each.startswith(prefix) and is_chunk(each[len(prefix) :])}

    def _numbers(self, name: str) -> HostArray | None:
        shape = self.arrays.get(name, {}).get("shape", ())
        with suppress(SourceError):
            if len(shape) == 1 and 0 < shape[0] <= _LONGEST_COORDINATES:
                array = IndexedArray(open_array(self.path, name))
                array.read((slice(0, shape[0]),), values := np.empty(shape, array.dtype))
                return values if values.dtype.kind in "uif" else None
        return None


def open_array(store: Path, name: str, mode: str = "r") -> Any:
    try:
        import zarr
    except ImportError:
        raise SourceError(
            f"Reading {store} needs the zarr package. Install it with: {extra_line('formats')}"
        ) from None
    try:
        return zarr.open_array(str(store / name), mode=mode)
    except Exception as error:  # its codecs may raise anything
        raise SourceError(
            f"zarr {zarr.__version__} cannot open {store / name}: {reason(error)}. Check it, or upgrade zarr."
        ) from None


def open_store(path: Path, selection: Selection) -> RawSource:
    store = _Store.at(path)
    name = store.choose(selection.dataset)
    array = open_array(path, name)
    chunks = store.chunks_of(name, _grid_of(array))
    stored = IndexedArray(array, name=str(path))
    source = array_source(path, stored, store.labels(name), selection, partial(nullcontext, array))
    source.warnings.extend(_absent_chunks(store, name, array, chunks))
    valid = source.valid.copy()
    with suppress(ValueError, TypeError, IndexError):  # of an export of ours
        valid[tuple(np.array(store.fields.get(f"{name}@flagged_pixels", []), np.int64).reshape(-1, 2).T)] = (
            False
        )
    others = {each: file for each, file in store.files.items() if each not in chunks}
    return replace(
        StoreSource(**{field.name: getattr(source, field.name) for field in fields(source)}),
        valid=valid,
        format="zarr",
        storage="Zarr, decoded on the CPU",
        files=list(store.files.values()),
        folders=list(store.folders.values()),
        fields={"sourceFormat": "zarr"} | store.fields,
        selection=source.selection | {"dataset": f"/{name}"},
        attachments=[_WithoutFrames("store", store.folders[""], others)],
    )


def _grid_of(array: Any) -> list[int]:
    lengths = getattr(array, "shards", None) or array.chunks
    return [-(-size // length) for size, length in zip(array.shape, lengths, strict=True)]


def _absent_chunks(store: _Store, name: str, array: Any, chunks: set[str]) -> Iterator[str]:
    """Zarr does not write a chunk that holds only the fill value, so a lost one looks the same."""
    needed = math.prod(_grid_of(array))
    separator = store.arrays[name].get("dimension_separator") or "."
    if "chunk_grid" not in store.arrays[name]:  # version 2 once nested its chunks without saying so
        chunks = {each for each in chunks if each.removeprefix(f"{name}/").count(separator) == array.ndim - 1}
    if not chunks:
        raise SourceError(
            f"{store.path / name} has no chunks where its metadata says, so it holds no counts. "
            "Copy it again from where it was written, or save it again with today's zarr."
        )
    if len(chunks) < needed:
        yield (
            f"{store.path / name} lacks {needed - len(chunks):,} of its {needed:,} chunks, which read as "
            f"{array.fill_value}. Zarr leaves out empty chunks, but check that the store was copied whole."
        )


@dataclass(frozen=True, eq=False)
class _WithoutFrames(Attachment):
    files: dict[str, SourceFile]

    def content(self) -> bytes | None:
        if sum(file.size + 256 for file in self.files.values()) > LARGEST_FILE // 2:
            return None
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive, reading(self.file.path):
            for name, file in self.files.items():
                archive.writestr(zipfile.ZipInfo(name), file.path.read_bytes())
        return buffer.getvalue()

    def lacking_in(self, content: bytes | None, fields: Json) -> list[Leftover] | None:
        if content is None:
            what = f"the other contents of {self.file.path.name}, which the header does not hold"
            return [Leftover(what, [self.file.path])]
        own = self.content()
        return [] if own and files_of_store(content) == files_of_store(own) else None


def files_of_store(content: bytes) -> dict[str, bytes]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            if any(each.compress_type for each in archive.infolist()):
                raise ValueError
            return {name: archive.read(name) for name in archive.namelist()}
    except (zipfile.BadZipFile, ValueError, RuntimeError, EOFError):
        raise FormatError("its record of the source's store is malformed") from None


def find_scans(paths: list[Path]) -> Iterator[Found]:
    for path in filter(claims, paths):
        try:
            store = _Store.at(path)
            if any(len(about["shape"]) > 2 for about in store.arrays.values()):
                check_type(path, open_array(path, name := store.choose(None)).dtype)
                problem = (
                    None
                    if store.is_scan(name)
                    else "It does not say that it is one scan. Convert it by name."
                )
                yield Found(path, problem, is_scan=not problem, gives_way=True)
        except SourceError as error:
            yield Found(path, str(error), is_scan=False)


FAMILY = Family(20, claims, open_store, find_scans, has_folders=True)
