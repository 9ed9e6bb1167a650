"""The dataset.yaml beside a scan: which of its entries is the scan's, and the calibration that it gives."""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from qem_dask.format import calibration
from qem_dask.format.calibration import Measured
from qem_dask.format.scientific import json_document
from qem_dask.sources import typed
from qem_dask.sources.specimen import read_specimen
from qem_dask.sources.typed import NotUnderstoodError, mapping, misspelt, positive, positives
from qem_dask.support.fields import FormatError, Json
from qem_dask.support.memory import MIB
from qem_dask.support.text import reason

SCHEMA = "quantem.dataset/2"
_NAMES = ("dataset.yaml", "dataset.yml")
_LARGEST = 4 * MIB
_SCAN_STEP, _DETECTOR_STEP = "scan_sampling_A", "detector_sampling_mrad"
_SETTINGS = {"voltage_kV": calibration.VOLTAGE, "semiangle_mrad": calibration.SEMIANGLE}
# The format names the first key. The others are named like our flags.
_ORIENTATION = {
    "scan_detector_rotation_deg": (calibration.ROTATION, typed.number),
    "rotation_deg": (calibration.ROTATION, typed.number),
    "mirrored": (calibration.MIRRORED, typed.truth),
}
_SECTIONS = ("schema", "session", "microscope", "calibrations", "files", "specimen")
_ENTRY_KEYS = ("master", "mag", _SCAN_STEP, _DETECTOR_STEP, *_ORIENTATION, "components_in_view", "thickness")


class Notes(NamedTuple):
    """What a person wrote down about a scan."""

    overrides: Mapping[str, Measured] = {}
    sample: Json | None = None
    documents: Sequence[Json] = ()
    warnings: Sequence[str] = ()
    conflict: str | None = None  # then the scan is not converted

    def displaced_by(self, flags: Mapping[str, Measured]) -> Iterator[str]:
        for path, given in flags.items():
            if (noted := self.overrides.get(path)) and noted.value != given.value:
                flag, file = given.evidence.split()[-1], noted.evidence.split()[0]
                yield f"{flag} {given.value:g} displaces the {noted.value:g} of {file}."


class _Scan(NamedTuple):
    path: Path
    stem: str
    names: Sequence[str]  # of it, and of any file that goes with it


class _Entry(NamedTuple):
    key: str
    values: Json
    match: str


def read_notes(scan: Path, stem: str, other_names: Sequence[str]) -> Notes:
    """A fault in the file costs its calibration or its specimen, with a warning, and never the scan."""
    paths = [scan.with_name(name) for name in _NAMES if os.path.isfile(scan.with_name(name))]
    if len(paths) > 1:
        conflict = f"{scan.parent} has both {' and '.join(_NAMES)}, so neither is used. Keep one of them."
        return Notes(warnings=[conflict], conflict=conflict)
    if not paths:  # Notepad adds an ending, and hides it
        near = [path for name in _NAMES if os.path.isfile(path := scan.with_name(f"{name}.txt"))]
        return Notes(warnings=[f"{path} is not read. Take .txt off its name." for path in near])
    return notes_from(paths[0], scan, stem, other_names)


def notes_from(path: Path, scan: Path, stem: str, other_names: Sequence[str]) -> Notes:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST + 1)
        if len(content) > _LARGEST:
            raise ValueError("it is larger than 4 MiB. Shorten it")
        document = mapping(typed.load(content), "its top level")
        if document.get("schema") != SCHEMA:
            raise NotUnderstoodError("schema", document.get("schema"), SCHEMA)
    except (OSError, ValueError, NotUnderstoodError) as error:
        return Notes(warnings=[f"{path} is not used: {reason(error)}."])
    return _notes_in(
        path, document, hashlib.sha256(content).hexdigest(), _Scan(scan, stem, [scan.name, *other_names])
    )


def _notes_in(path: Path, document: Json, digest: str, scan: _Scan) -> Notes:
    problems, notes = list(misspelt(document, "", _SECTIONS)), Notes()
    try:
        entry = _entry_of(scan, mapping(document.get("files"), "files"), problems)
    except NotUnderstoodError as error:
        return Notes(warnings=[f"{path} is not used: {error}."])
    evidence = f"{path.name} sha256:{digest}" + (f", files[{entry.key}] {entry.match}" if entry else "")
    try:
        notes = _calibration(document, entry, evidence, problems)
    except NotUnderstoodError as error:
        problems.append(f"{error}. None of the file's calibration is used")
    if document.get("specimen") is not None:
        try:
            own = entry.values if entry else {}
            sample, cifs = read_specimen(path, document["specimen"], own, evidence, problems)
            notes = notes._replace(sample=sample, documents=[*notes.documents, *cifs])
        except (NotUnderstoodError, FormatError) as error:
            problems.append(f"{error}. The specimen is left out")
    return notes._replace(warnings=[f"{path}: {problem}." for problem in problems])


def _entry_of(scan: _Scan, files: Json, problems: list[str]) -> _Entry | None:
    stem, entries = (
        scan.stem,
        {key: mapping(each, key) for key, each in files.items() if isinstance(each, dict)},
    )
    number = _final_number(stem)
    for key, values in entries.items():
        if values.get("master") in (*scan.names, f"{stem}_master.h5"):
            return _Entry(key, values, "by name")
    numbered = [key for key in files if number is not None and _final_number(key) == number]
    if key := next((key for key in numbered if key in entries and "master" not in entries[key]), ""):
        if not (
            rivals := sorted(
                set(_stems_numbered(scan.path, number)) - {stem, *(Path(name).stem for name in scan.names)}
            )
        ):
            return _Entry(key, entries[key], "by scan number")
        problems.append(
            f"files.{key} is not used, since it could mean {stem} or {rivals[0]}. Give it a master"
        )
    for key in numbered:
        if key not in entries and files[key] is not None:
            problems.append(
                str(NotUnderstoodError(f"files.{key}", files[key], "a mapping of keys to values"))
            )
    for key, values in entries.items():
        master = values.get("master")
        if isinstance(master, str) and re.split(r"[/\\]", master.strip().lower())[-1] in (
            *map(str.lower, scan.names),
            stem.lower(),
        ):
            problems.append(f"files.{key} is not used, since its master is {master}. Write {scan.path.name}")
    return None


def _final_number(name: str) -> int | None:
    digits = re.search(r"[0-9]{1,30}\Z", name)
    return int(digits[0]) if digits else None


def _stems_numbered(scan: Path, number: int | None) -> Iterator[str]:
    endings = "|".join(
        map(re.escape, ("_master.h5", f"{scan.suffix}.qem", ".qem", *{scan.suffix} - {".h5", ""}))
    )
    with suppress(OSError):
        for name in os.listdir(scan.parent):
            found = re.fullmatch(rf"([^.].*?)({endings})", name)
            if found and _final_number(found[1]) == number:
                yield found[1]


def _calibration(document: Json, entry: _Entry | None, evidence: str, problems: list[str]) -> Notes:
    session, microscope, rows = (mapping(document.get(key), key) for key in _SECTIONS[1:4])
    own, where = (entry.values, f"files.{entry.key}.") if entry else ({}, "")
    problems += misspelt(microscope, "microscope.", (*_SETTINGS, _DETECTOR_STEP, *_ORIENTATION))
    problems += misspelt(own, where, _ENTRY_KEYS)
    problems += misspelt(rows, "calibrations.", ["default"])
    for key, (home, strange) in {
        **dict.fromkeys(_SETTINGS, ("microscope", (document, session, rows, own))),
        **dict.fromkeys(
            (_DETECTOR_STEP, *_ORIENTATION), ("microscope", (document, session, rows, *rows.values()))
        ),
        _SCAN_STEP: ("calibrations.default", (document, session, rows, microscope)),
    }.items():
        if any(isinstance(section, dict) and key in section for section in strange):
            problems.append(f"{key} is not read where it stands. Put it under {home}")
    values: dict[str, float] = {}
    for key, path in _SETTINGS.items():
        try:
            if microscope.get(key) is not None:
                values[path] = positive(microscope[key], f"microscope.{key}")
        except NotUnderstoodError as error:
            problems.append(f"{error}. It is left out")
    for place, holder in (("microscope.", microscope), (where, own)):
        for key, (path, read) in _ORIENTATION.items():
            if holder.get(key) is not None:
                values[path] = read(holder[key], place + key)
    scan_step = _scan_step(own, where, rows, problems)
    holder, where = (own, where) if _DETECTOR_STEP in own else (microscope, "microscope.")
    detector_step = _detector_step(holder.get(_DETECTOR_STEP), where + _DETECTOR_STEP)
    for paths, steps in ((calibration.SCAN_STEP, scan_step), (calibration.DETECTOR_STEP, detector_step)):
        values |= zip(paths, steps or (), strict=False)
    used = {
        "session": _text_or_none(session.get("name")) or "None",
        "microscope": {key: microscope[key] if path in values else None for key, path in _SETTINGS.items()},
        "file": entry
        and {"key": entry.key} | {key: _text_or_none(own.get(key)) for key in ("master", "mag")},
        "calibration": {_SCAN_STEP: scan_step, _DETECTOR_STEP: detector_step},
    }
    overrides = {path: Measured(value, evidence) for path, value in values.items()}
    return Notes(overrides, documents=[json_document("dataset.json", used)] if overrides else [])


def _scan_step(own: Json, where: str, rows: Json, problems: list[str]) -> list[float] | None:
    holders = [(where, own)]
    if (mag := own.get("mag")) is not None and typed.words(mag, f"{where}mag") not in rows:
        problems.append(
            f"{where}mag is {mag}, which is not under calibrations. The default there is used, if any"
        )
    for name in filter(rows.__contains__, (str(mag), "default") if mag is not None else ["default"]):
        holders.append((f"calibrations.{name}.", mapping(rows[name], f"calibrations.{name}")))
        problems += misspelt(holders[-1][1], holders[-1][0], [_SCAN_STEP])
    for place, holder in holders:
        if (given := holder.get(_SCAN_STEP)) is not None:
            steps = positives(given, place + _SCAN_STEP, [2], "two numbers, such as [0.5, 0.5]")
            lowest, highest = calibration.SCAN_STEP_OVERRIDE_RANGE
            if not lowest <= min(steps) <= max(steps) <= highest:
                raise NotUnderstoodError(
                    place + _SCAN_STEP, given, f"from {lowest:g} to {highest:g} angstrom"
                )
            return steps
    return None


def _detector_step(given: Any, key: str) -> list[float] | None:
    if given is None:
        return None
    steps = (
        positives(given, key, [1, 2], "one number or two")
        if isinstance(given, list)
        else [positive(given, key)]
    )
    return [steps[0], steps[-1]]


def _text_or_none(value: object) -> str | None:
    return None if value is None or isinstance(value, list | dict) else str(value)
