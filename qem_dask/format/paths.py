"""Keeping the folders of a source out of headers, which travel to people who have no business knowing them.

A header names the source's files as seen from the master. A digest stands for the place where they lay.
"""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path, PureWindowsPath

from qem_dask.util.fields import Json, serialise

ELSEWHERE = "..."  # stands for the way to a file that lay outside the master's folder
_REAL_PATH_KEY = "source_real_path"  # up to version 0.2.0, where `source_path` led through a link
_PATH_KEYS = ("source_path", "original_source_path", "derived_from")
_LEADING_FOLDERS = re.compile(r"\A(?:[A-Za-z]:)?[/\\].*[/\\]", re.DOTALL)


def location_of(path: Path) -> str:
    """Compute the SHA-256 that stands for a file's real path."""
    return _digest(os.path.realpath(path))


def recorded_location(metadata: Json) -> str:
    """Compute the same digest from the path in an older header. It is empty if there is only a name."""
    path = metadata.get(_REAL_PATH_KEY) or metadata.get("source_path")
    return _digest(path) if isinstance(path, str) and path != file_name(path) else ""


def _digest(real_path: str) -> str:
    """The path is hashed as JSON, so that stray bytes are spelled as they are in an older header."""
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
        for path in [path for path, parts in outside.items() if uses[parts[-kept:]] == 1]:
            names[path] = "/".join([ELSEWHERE, *(part for part in outside.pop(path)[-kept:] if part != "..")])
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
    """An HDF5 link to another file is listed among the fields as `link to PATH in FILE`."""
    if isinstance(value, str) and value.startswith("link to "):
        target, separator, file = value.partition(" in ")
        return target + separator + private_names([file])[file]
    return value


def _record_without_folders(record: Json) -> Json:
    if not isinstance(record.get("gaps"), list):
        return record
    return record | {"gaps": [_LEADING_FOLDERS.sub("", str(gap)) for gap in record["gaps"]]}
