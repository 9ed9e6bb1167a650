"""How a header records the files of its source: by name, and the small ones with their contents.

Headers travel to people who have no business knowing where the source lay, so a header names no folder. It
names the files as seen from the master, and a digest stands for their location.
"""

import base64
import hashlib
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path, PureWindowsPath
from typing import Literal, NamedTuple, get_args

from qem_dask.util.fields import FormatError, Json, of_kind, require, serialise

# A skeleton is a file that held the frames itself, copied without them. "shards" has those of all the shards.
# A remainder is every byte of an uncompressed file but its frames, and a sidecar a file that goes with it.
# A store is a Zarr store without its frames, as a zip.
Role = Literal["master", "skeleton", "companion", "shards", "remainder", "sidecar", "store"]
WHOLE_FILES, PARTS = ("master", "companion", "sidecar"), ("shards", "remainder")
_ENCODING = "zlib+base64"
_KEYS: dict[Role, str] = {
    "master": "source_master_file",
    "skeleton": "source_skeleton_file",
    "companion": "source_companion_files",
}
LARGEST_FILE = 128 * 2**20
MOST_UNPACKED_BYTES = 3 * LARGEST_FILE  # of all the files of one header, which could otherwise claim 12 GB
# The format allows no more under its own key for the master, as a file or as encoded text.
_LARGEST_KEYED_MASTER = 8 * 2**20

ELSEWHERE = "..."  # stands for the way to a file that lay outside the master's folder
_REAL_PATH_KEY = "source_real_path"  # up to version 0.2.0, where `source_path` led through a link
_PATH_KEYS = ("source_path", "original_source_path", "derived_from")
_LEADING_FOLDERS = re.compile(r"\A(?:[A-Za-z]:)?[/\\].*[/\\]", re.DOTALL)


# Embedded files, which stand in `metadata` or else in our extension


def role_text(role: Role, name: str = "") -> str:
    """Name a role in users' words, with the file's name if there is one."""
    if role in WHOLE_FILES:
        return f"{role} {name}".rstrip()
    return f"metadata of {name}" if name else "metadata"


class EmbeddedFile(NamedTuple):
    """A source's file, or its part besides the frames, as a header's record holds it."""

    role: Role
    record: Json

    @classmethod
    def pack(cls, role: Role, name: str, content: bytes) -> "EmbeddedFile":
        """Compress a file's contents into a record. The record names its role if no key does."""
        # The digits of frame headers take zlib's usual level five times as long, for little gain.
        data = base64.b64encode(zlib.compress(content, 1 if role == "remainder" else -1)).decode()
        digest = hashlib.sha256(content).hexdigest()
        record = {"name": name, "encoding": _ENCODING, "data": data, "sha256": digest}
        has_key = role in _KEYS and (
            role != "master" or max(len(content), len(data)) <= _LARGEST_KEYED_MASTER
        )
        return cls(role, record if has_key else record | {"role": role})

    @property
    def name(self) -> str:
        return str(self.record.get("name"))

    def content(self, room: int = LARGEST_FILE) -> bytes:
        """Unpack the contents. Raises FormatError as soon as they prove larger than `room`."""
        label = f"the embedded file {self.name!r:.80}"
        require(self.record.get("encoding") == _ENCODING, f"{label} has an unknown encoding")
        inflater = zlib.decompressobj()
        try:
            packed = base64.b64decode(of_kind(self.record.get("data"), str, label), validate=True)
            content = inflater.decompress(packed, min(room, LARGEST_FILE) + 1)
        except (ValueError, zlib.error) as error:
            raise FormatError(f"{label} cannot be unpacked ({error})") from None
        require(inflater.eof and len(content) <= room, f"{label} is cut short or too large")
        digest = hashlib.sha256(content).hexdigest()
        require(self.record.get("sha256", digest) == digest, f"{label} has the wrong SHA-256")
        return content


def embedded_files(metadata: Json, extended: Sequence[Json]) -> Iterator[EmbeddedFile]:
    """Yield the files in `metadata`, and those among the extension's records, `extended`.

    A record with a role that only a later version knows is passed over.
    """
    yield from (
        EmbeddedFile(record["role"], record) for record in extended if record.get("role") in get_args(Role)
    )
    for role, key in _KEYS.items():
        if metadata.get(key) is not None:
            records = of_kind(metadata[key], list, key) if role == "companion" else [metadata[key]]
            yield from (EmbeddedFile(role, of_kind(record, dict, key)) for record in records)


def embedding_entries(files: Sequence[EmbeddedFile]) -> tuple[Json, list[Json]]:
    """Sort files into the entries for `metadata` and the records for our extension."""
    entries: Json = {}
    for role, record in files:
        if role == "companion":
            entries.setdefault(_KEYS[role], []).append(record)
        elif "role" not in record:
            entries[_KEYS[role]] = record
    return entries, [record for _, record in files if "role" in record]


# Names without folders


def location_of(path: Path) -> str:
    """Compute the SHA-256 that stands for a file's real path."""
    return _digest(os.path.realpath(path))


def recorded_location(metadata: Json) -> str:
    """Compute `location_of` from the path in an older header. Returns "" for a bare name."""
    path = metadata.get(_REAL_PATH_KEY) or metadata.get("source_path")
    return _digest(path) if isinstance(path, str) and path != file_name(path) else ""


def _digest(real_path: str) -> str:
    """Hash a path as JSON, so that stray bytes are spelled as they are in an older header."""
    return hashlib.sha256(serialise(real_path)).hexdigest()


def file_name(path: str) -> str:
    """Return the last part of a path or URL that any system wrote."""
    is_windows = PureWindowsPath(path).is_absolute() or path.startswith("\\")
    return PureWindowsPath(path).name if is_windows else path.rpartition("/")[2]


def private_names(paths: Iterable[str]) -> dict[str, str]:
    """Map paths, as seen from a master, to their names in a header.

    A file outside the master's folder keeps only as many of its folders as tell it from the others.
    """
    names = {path: path for path in paths}
    outside = {path: PureWindowsPath(path).parts for path in names if _is_outside(path)}
    for kept in range(1, max(map(len, outside.values()), default=0) + 1):
        uses = Counter(parts[-kept:] for parts in outside.values())
        for path, parts in list(outside.items()):
            if uses[parts[-kept:]] == 1:
                names[path] = "/".join([ELSEWHERE, *(part for part in parts[-kept:] if part != "..")])
                del outside[path]
    return names


def _is_outside(path: str) -> bool:
    return path.startswith(("../", "/")) or PureWindowsPath(path).is_absolute()


def metadata_without_folders(metadata: Json) -> Json:
    """Copy a header's `metadata`, with names in place of paths."""
    cleaned = {
        key: file_name(value) if key in _PATH_KEYS and isinstance(value, str) else value
        for key, value in metadata.items()
        if key != _REAL_PATH_KEY
    }
    files = metadata.get("source_files")
    if isinstance(files, list) and all(isinstance(file, dict) and "name" in file for file in files):
        names = private_names(str(file["name"]) for file in files)
        cleaned["source_files"] = [file | {"name": names[str(file["name"])]} for file in files]
    return cleaned


def scientific_without_folders(scientific: Json) -> Json:
    """Copy a header's `scientific_metadata`, with names in place of the paths that readers put there."""
    fields = scientific["source_metadata"]
    # A shard's small values are keyed `file:path`.
    shards = private_names(key.partition(":")[0] for key in fields if key.startswith("../"))
    cleaned = {}
    for key, value in fields.items():
        file, colon, inner = key.partition(":")
        cleaned[shards.get(file, file) + colon + inner] = _link_without_folders(value)
    records = [_record_without_folders(record) for record in scientific["processing"]]
    return scientific | {"source_metadata": cleaned, "processing": records}


def _link_without_folders(value: object) -> object:
    """Take the folders out of an HDF5 link, which a field lists as `link to PATH in FILE`."""
    if isinstance(value, str) and value.startswith("link to "):
        target, separator, file = value.partition(" in ")
        return target + separator + private_names([file])[file]
    return value


def _record_without_folders(record: Json) -> Json:
    if not isinstance(record.get("gaps"), list):
        return record
    return record | {"gaps": [_LEADING_FOLDERS.sub("", str(gap)) for gap in record["gaps"]]}
