"""Taking values from the fields of a binary file's header, or of the settings file beside it."""

import codecs
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from qem_dask.format.calibration import Quantities, measured, paired
from qem_dask.metadata.selection import Declared, as_raster
from qem_dask.util.fields import Json

LARGEST_SIDECAR = 2**20
_MOST_VALUES, _LONGEST_TEXT = 64, 65536


def number_in(fields: Json, key: str) -> float | None:
    """Return a field as a finite number, or None if it is absent or anything else."""
    with suppress(KeyError, TypeError, ValueError):
        return value if math.isfinite(value := float(fields[key])) else None
    return None


def quantities_in(fields: Json, *places: tuple[str, str, str]) -> Quantities:
    """Read calibration from fields.

    Each place is a quantity, a key and a unit. The last place that has a value counts.
    """
    found = ((path, measured(path, number_in(fields, key), unit, key)) for path, key, unit in places)
    return paired({path: value for path, value in found if value})


def declared_scan(sizes: list[Any], origin: str, where: str) -> Declared | None:
    """Return the scan shape that a file declares, if `sizes` are two positive whole numbers."""
    raster = as_raster(sizes)
    return Declared(raster, origin, where) if raster else None


def read_settings(path: Path, separator: str) -> Json:
    """Read a text file with a key, a separator and a value on each line."""
    with path.open("rb") as file:
        content = file.read(LARGEST_SIDECAR)
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    pairs = [line.partition(separator) for line in content.decode(encoding, "backslashreplace").splitlines()]
    return {key.strip(" \t:"): value.strip() for key, found, value in pairs if found and value.strip()}


def file_beside(path: Path, *endings: str) -> list[Path]:
    """Return a list of the first file that exists with this stem and one of the endings, if any does."""
    return [other for other in map(path.with_suffix, endings) if os.path.isfile(other)][:1]


def flattened(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the small values of nested metadata as JSON, each with its path."""
    for key, item in tree.items():
        value = item.tolist() if isinstance(item, np.ndarray | np.generic) else item
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}/")
        elif isinstance(value, list | tuple) and any(isinstance(each, Mapping) for each in value):
            yield from flattened(dict(enumerate(value)), f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", _as_json(value)


def _as_json(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_as_json, value)) if len(value) <= _MOST_VALUES else f"list of {len(value):,} values"
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return text[:_LONGEST_TEXT]
