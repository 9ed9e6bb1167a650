"""Which data sets of an HDF5 file are the frames."""

import re
from pathlib import Path
from typing import NamedTuple

from qem_dask.errors import SourceError
from qem_dask.sources import names
from qem_dask.sources.inventory import Inventory, text
from qem_dask.text import listed, shape_text

DATA = "entry/data/data"
DETECTOR = "entry/instrument/detector"
SPECIFIC = f"{DETECTOR}/detectorSpecific"
_MEMBER = re.compile(r"entry/data/data_(\d{6,})")


class Layout(NamedTuple):
    datasets: list[str]  # joined in this order
    is_dectris: bool  # then the second of four axes is a channel, never a scan axis


def find_layout(path: Path, inventory: Inventory, dataset: str | None) -> Layout:
    members = sorted((int(match[1]), match[0]) for match in map(_MEMBER.fullmatch, inventory.fields) if match)
    if dataset is not None:
        name = dataset.strip("/")
        return Layout([name], name.startswith(("entry/data/", DETECTOR)) and _is_dectris(path, inventory))
    if members and inventory.own_name(DATA) not in inventory.arrays:
        # A number that is skipped is listed all the same, to be reported as missing.
        numbers = range(1, min(members[-1][0], 10 * len(members)) + 1)
        named = {number: f"entry/data/data_{number:06}" for number in numbers} | dict(members)
        return Layout([named[number] for number in sorted(named)], True)
    if DATA in inventory.fields and _is_dectris(path, inventory):
        return Layout([DATA], True)
    candidates = list(inventory.arrays) or [name for name in inventory.linked_files if name == DATA]
    if len(candidates) == 1:
        return Layout(candidates, False)
    if not candidates:
        raise SourceError(f"{path} holds no 3D or 4D array. Pass the scan's {names.MASTER_ENDING} file.")
    raise SourceError(
        f"{path} holds several arrays. Choose one with --dataset: {candidates_text(inventory)}."
    )


def candidates_text(inventory: Inventory) -> str:
    return (
        listed(f"/{name} ({shape_text(shape)})" for name, shape in inventory.arrays.items())
        or "there are none"
    )


def _is_dectris(path: Path, inventory: Inventory) -> bool:
    fields = inventory.fields
    return bool(
        path.name.endswith(names.MASTER_ENDING)
        or names.shard_stem(path)
        or {"entry/data/channel", "entry/data/image_id", f"{DATA}@image_nr_low"} & set(fields)
        or text(fields, "entry/definition") == "NXmx"
        or re.search("dectris|arina|eiger", text(fields, f"{DETECTOR}/description"), re.IGNORECASE)
        or any(key.startswith(SPECIFIC) for key in fields)
    )


def channel_names(inventory: Inventory, count: int) -> list[str]:
    given = inventory.fields.get("entry/data/channel")
    given = given if isinstance(given, list) else [given]
    usable = len(given) == count and all(isinstance(name, str) for name in given)
    return given if usable else [str(index) for index in range(count)]


def choose_channel(path: Path, channels: list[str], wanted: str | int | None) -> int:
    """By name, or by position counted from 0."""
    if wanted is None and len(channels) == 1:
        return 0
    for choices in (channels, [str(index) for index in range(len(channels))]):
        if str(wanted) in choices:
            return choices.index(str(wanted))
    problem = f"has {len(channels)} channels" if wanted is None else f"has no channel {wanted!r}"
    raise SourceError(f"{path} {problem}. Choose one with --channel: {listed(channels)}.")
