"""Reading the dataset.yaml beside a scan: which entry is the scan's, and the calibration that it gives."""

import hashlib
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from qem_dask.errors import SourceError
from qem_dask.format import calibration
from qem_dask.format.calibration import Measured
from qem_dask.format.scientific import json_document
from qem_dask.format.source_files import file_name
from qem_dask.metadata import yaml_loader
from qem_dask.metadata.selection import SidecarMetadata
from qem_dask.metadata.specimen import read_specimen
from qem_dask.metadata.yaml_loader import NotUnderstoodError, mapping, misspelt, positive, positives
from qem_dask.storage.files import names_in
from qem_dask.util.fields import FormatError, Json
from qem_dask.util.text import reason

SCHEMA = "quantem.dataset/2"
SIDECAR_NAMES = ("dataset.yaml", "dataset.yml")
MISNAMED_SIDECARS = ("dataset.yaml.txt", "dataset.yml.txt")  # Notepad adds an ending, and hides it
_MOST_FAULTS_SHOWN = 5
_SCAN_STEP, _DETECTOR_STEP = "scan_sampling_A", "detector_sampling_mrad"
_SETTINGS = {"voltage_kV": calibration.VOLTAGE, "semiangle_mrad": calibration.SEMIANGLE}
# The format names the first key. The others are named like our flags.
_ORIENTATION = {
    "scan_detector_rotation_deg": (calibration.ROTATION, yaml_loader.number),
    "rotation_deg": (calibration.ROTATION, yaml_loader.number),
    "mirrored": (calibration.MIRRORED, yaml_loader.truth),
}
_SECTIONS = ("schema", "session", "microscope", "calibrations", "files", "specimen")
_ENTRY_KEYS = ("master", "mag", _SCAN_STEP, _DETECTOR_STEP, *_ORIENTATION)
_SECTION_OF = dict.fromkeys((*_SETTINGS, _DETECTOR_STEP, *_ORIENTATION), "microscope")
_SECTION_OF |= {_SCAN_STEP: "calibrations.default"}


class _ScanNames(NamedTuple):
    """The names by which a dataset.yaml may refer to a scan."""

    path: Path
    stem: str
    names: Sequence[str]  # of it, and of any file that goes with it


class _FilesEntry(NamedTuple):
    """The entry under `files` that is a scan's, and how it was matched."""

    key: str
    values: Json
    match: str


class _UnreadCalibrationError(Exception):
    """The file holds calibration that would be ignored. The arguments say why."""


def find_sidecar(scan: Path, stem: str, other_names: Sequence[str], *, strictly: bool) -> SidecarMetadata:
    """Read the dataset.yaml beside a scan, if there is one.

    Calibration that cannot be read raises SourceError, or is only a warning unless `strictly`.
    """
    paths = [scan.with_name(name) for name in SIDECAR_NAMES if os.path.lexists(scan.with_name(name))]
    renamed = list(filter(os.path.isfile, map(scan.with_name, MISNAMED_SIDECARS)))
    try:
        if len(paths) > 1:
            raise SourceError(f"{scan.parent} has both {' and '.join(SIDECAR_NAMES)}. Keep one of them.")
        if renamed and not paths:
            raise SourceError(f"{renamed[0]} is not read under that name. Take .txt off it.")
        return read_sidecar(paths[0], scan, stem, other_names) if paths else SidecarMetadata()
    except SourceError as error:
        if strictly:
            raise
        return SidecarMetadata(warnings=[str(error)])


def read_sidecar(path: Path, scan: Path, stem: str, other_names: Sequence[str]) -> SidecarMetadata:
    """Read what the file at `path` says of a scan.

    A fault in the calibration raises SourceError. Any other fault becomes a warning.
    """
    try:
        if not os.path.isfile(path):  # a pipe would block
            raise ValueError("there is no such file")
        with path.open("rb") as file:
            content = file.read(yaml_loader.LARGEST + 1)
        document = mapping(yaml_loader.load(content), "its top level")
        if not document.keys() & {*_SECTIONS, *_SECTION_OF}:  # other programs use the name too
            return SidecarMetadata(
                warnings=[f"{path} is not used, since it does not begin with schema: {SCHEMA}."]
            )
        if document.get("schema") != SCHEMA:
            raise NotUnderstoodError("schema", document.get("schema"), SCHEMA)
        digest = hashlib.sha256(content).hexdigest()
        return _parse_sidecar(path, document, digest, _ScanNames(scan, stem, [scan.name, *other_names]))
    except (OSError, ValueError, NotUnderstoodError, _UnreadCalibrationError) as error:
        raise SourceError(
            f"The calibration in {path} cannot be read: {reason(error)}. "
            f"Correct that file, or rename it to do without it."
        ) from None


def _parse_sidecar(path: Path, document: Json, digest: str, scan: _ScanNames) -> SidecarMetadata:
    problems = list(misspelt(document, "", ("session", "specimen")))
    entry = _entry_of(scan, mapping(document.get("files"), "files"), problems)
    evidence = f"{path.name} sha256:{digest}"
    if entry:
        evidence += f", files[{file_name(entry.key)}] {entry.match}"
    sidecar = _calibration(document, entry, evidence, problems)
    if document.get("specimen") is not None:
        try:
            own = entry.values if entry else {}
            sample, cifs = read_specimen(path, document["specimen"], own, evidence, problems)
            sidecar = sidecar._replace(sample=sample, documents=[*sidecar.documents, *cifs])
        except (NotUnderstoodError, FormatError) as error:
            problems.append(f"{error}. The specimen is left out")
    return sidecar._replace(warnings=[f"{path}: {problem}." for problem in problems])


def _entry_of(scan: _ScanNames, files: Json, problems: list[str]) -> _FilesEntry | None:
    """Find a scan's entry under `files`: by its master's name, or else by its final number."""
    stem, number = scan.stem, _final_number(scan.stem)
    entries = {key: mapping(each, key) for key, each in files.items() if isinstance(each, dict)}
    for key, values in entries.items():
        if values.get("master") in (*scan.names, f"{stem}_master.h5"):
            return _FilesEntry(key, values, "by name")
    numbered = [key for key in files if number is not None and _final_number(key) == number]
    key = next((key for key in numbered if key in entries and "master" not in entries[key]), "")
    if key:
        own_stems = {stem, *(Path(name).stem for name in scan.names)}
        rivals = sorted(set(_stems_numbered(scan.path, number)) - own_stems)
        if not rivals:
            return _FilesEntry(key, entries[key], "by scan number")
        problems.append(
            f"files.{key} is not used, since it could mean {stem} or {rivals[0]}. Give it a master"
        )
    for key in numbered:
        if key not in entries and files[key] is not None:
            raise NotUnderstoodError(f"files.{key}", files[key], "a mapping of keys to values")
    near_names = {stem.lower(), *map(str.lower, scan.names)}
    for key, values in entries.items():
        master = values.get("master")
        if isinstance(master, str) and re.split(r"[/\\]", master.strip().lower())[-1] in near_names:
            raise NotUnderstoodError(f"files.{key}.master", master, f"the bare name, {scan.path.name}")
    return None


def _final_number(name: str) -> int | None:
    digits = re.search(r"[0-9]{1,30}\Z", name)
    return int(digits[0]) if digits else None


def _stems_numbered(scan: Path, number: int | None) -> Iterator[str]:
    """Yield the stems of the scans and .qem files beside `scan` whose names end in `number`."""
    endings = "|".join(
        map(re.escape, ("_master.h5", f"{scan.suffix}.qem", ".qem", *{scan.suffix} - {".h5", ""}))
    )
    pattern, digits = re.compile(rf"([^.].*?)({endings})"), str(number)
    with suppress(OSError):
        for name in (name for name in names_in(scan.parent) if digits in name):
            found = pattern.fullmatch(name)
            if found and _final_number(found[1]) == number:
                yield found[1]


def _check_keys(document: Json, microscope: Json, rows: Json, own: Json, where: str) -> None:
    """Refuse calibration under a key that is misspelt, or stands where it is not read."""
    sections = {key: value for key, value in document.items() if isinstance(value, dict) or key in _SECTIONS}
    faults = [
        *misspelt(sections, "", ("microscope", "calibrations", "files")),
        *misspelt(microscope, "microscope.", (*_SETTINGS, _DETECTOR_STEP, *_ORIENTATION)),
        *misspelt(own, where, _ENTRY_KEYS),
    ]
    faults += misspelt(
        {key: rows[key] for key in rows if key != own.get("mag")}, "calibrations.", ["default"]
    )
    for section in (document, document.get("session"), microscope, rows, *rows.values(), own):
        for key in _SECTION_OF.keys() & section if isinstance(section, dict) else ():
            if section is own:
                is_read = key in _ENTRY_KEYS
            elif _SECTION_OF[key] == "microscope":
                is_read = section is microscope
            else:
                is_read = any(section is row for row in rows.values())
            if not is_read:
                faults.append(f"{key} is not read where it stands. Put it under {_SECTION_OF[key]}")
    if faults:
        raise _UnreadCalibrationError(". ".join(sorted(set(faults))[:_MOST_FAULTS_SHOWN]))


def _calibration(
    document: Json, entry: _FilesEntry | None, evidence: str, problems: list[str]
) -> SidecarMetadata:
    """Collect a scan's overrides, with a document that records the values that were used."""
    session, microscope, rows = (mapping(document.get(key), key) for key in _SECTIONS[1:4])
    own, where = (entry.values, f"files.{entry.key}.") if entry else ({}, "")
    _check_keys(document, microscope, rows, own, where)
    values: dict[str, float] = {}
    for key, path in _SETTINGS.items():
        if (given := microscope.get(key)) is not None:
            values[path] = positive(given, f"microscope.{key}")
            if allowed := calibration.allowed_instead(path, values[path]):
                raise NotUnderstoodError(f"microscope.{key}", given, allowed)
    for place, section in (("microscope.", microscope), (where, own)):
        for key, (path, read) in _ORIENTATION.items():
            if section.get(key) is not None:
                values[path] = read(section[key], place + key)
    scan_step = _scan_step(own, where, rows, problems)
    section, where = (own, where) if _DETECTOR_STEP in own else (microscope, "microscope.")
    detector_step = _detector_step(section.get(_DETECTOR_STEP), where + _DETECTOR_STEP)
    for paths, steps in ((calibration.SCAN_STEP, scan_step), (calibration.DETECTOR_STEP, detector_step)):
        values |= zip(paths, steps or (), strict=False)
    used_entry = None
    if entry:
        used_entry = {
            "key": file_name(entry.key),
            "master": _text_or_none(own.get("master")),
            "mag": _text_or_none(own.get("mag")),
        }
    used = {
        "session": _text_or_none(session.get("name")) or "None",
        "microscope": {key: microscope[key] if path in values else None for key, path in _SETTINGS.items()},
        "file": used_entry,
        "calibration": {_SCAN_STEP: scan_step, _DETECTOR_STEP: detector_step},
    }
    overrides = {path: Measured(value, evidence) for path, value in values.items()}
    return SidecarMetadata(overrides, documents=[json_document("dataset.json", used)] if overrides else [])


def _scan_step(own: Json, where: str, rows: Json, problems: list[str]) -> list[float] | None:
    """Find the scan step: in the scan's entry, else under its `mag`, else under `default`."""
    sections = [(where, own)]
    mag = own.get("mag")
    if mag is not None and yaml_loader.words(mag, f"{where}mag") not in rows:
        for name in rows:
            if _letters_of(name) == _letters_of(str(mag)):
                raise NotUnderstoodError(f"{where}mag", mag, f"spelt as under calibrations: {name}")
        problems.append(
            f"{where}mag is {mag}, which is not under calibrations. The default there is used, if any"
        )
    for name in ["default"] if mag is None else [str(mag), "default"]:
        if name in rows:
            row = mapping(rows[name], f"calibrations.{name}")
            if fault := next(misspelt(row, f"calibrations.{name}.", [_SCAN_STEP]), None):
                raise _UnreadCalibrationError(fault)
            sections.append((f"calibrations.{name}.", row))
    for place, section in sections:
        if (given := section.get(_SCAN_STEP)) is not None:
            steps = positives(given, place + _SCAN_STEP, [2], "two numbers, such as [0.5, 0.5]")
            for path, step in zip(calibration.SCAN_STEP, steps, strict=True):
                if allowed := calibration.allowed_instead(path, step):
                    raise NotUnderstoodError(place + _SCAN_STEP, given, allowed)
            return steps
    return None


def _letters_of(name: str) -> str:
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name)).casefold()


def _detector_step(given: Any, key: str) -> list[float] | None:
    if given is None:
        return None
    if not isinstance(given, list):
        step = positive(given, key)
        return [step, step]
    steps = positives(given, key, [1, 2], "one number or two")
    return [steps[0], steps[-1]]


def _text_or_none(value: object) -> str | None:
    return None if value is None or isinstance(value, list | dict) else str(value)
