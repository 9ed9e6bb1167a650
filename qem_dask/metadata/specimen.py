"""Turning the specimen of a dataset.yaml into a header's `sample`, and the CIFs that go with it."""

import os
import re
from pathlib import Path
from typing import Any

from qem_dask.format.scientific import RENAMED_METHODS, check_sample, json_document
from qem_dask.metadata.yaml_loader import (
    NotUnderstoodError,
    mapping,
    misspelt,
    positive,
    positives,
    truth,
    words,
)
from qem_dask.util.fields import Json
from qem_dask.util.memory import MIB
from qem_dask.util.text import listed, reason

_TEXTS = ("id", "name", "geometry", "description", "orientation_relationship")
_COMPONENT_KEYS = ("role", "chemical_formula", "zone_axis", "cif")
_THICKNESS_KEYS = (
    "method",
    "value_nm",
    "uncertainty_nm",
    "range_nm",
    "region",
    "reference",
    "date",
    "preferred",
)
_CHOICES = {
    "geometry": ("cross-section", "plan-view"),
    "role": ("film", "substrate", "support", "particle"),
    "method": (
        *("diffraction_ridge", "pacbed_fit", "direct_depth"),
        *("ptychography_multislice", "cross_section", "nominal"),
    ),
}
_MOST_CIFS, _MOST_CIF_BYTES = 8, 2 * MIB


def read_specimen(
    path: Path, given: Any, entry: Json, evidence: str, problems: list[str]
) -> tuple[Json, list[Json]]:
    """Return the `sample` and its CIF documents. `entry` is the scan's own, under `files`.

    Raises NotUnderstoodError or FormatError. What is merely ignored is added to `problems`.
    """
    specimen = mapping(given, "specimen")
    cifs: dict[Path, Json] = {}
    problems += misspelt(specimen, "specimen.", (*_TEXTS, "growth_direction", "components"))
    problems += misspelt(entry, "", ("components_in_view", "thickness"))
    sample = {"provenance": path.name, "evidence": evidence} | _texts(specimen, "specimen.", _TEXTS)
    sample |= _direction(specimen, "specimen.", "growth_direction")
    components: dict[str, Json] = {}
    thickness = mapping(entry.get("thickness"), "thickness")
    for label, item in mapping(specimen.get("components"), "specimen.components").items():
        where = f"specimen.components.{label}."
        component = mapping(item, where[:-1])
        problems += misspelt(component, where, _COMPONENT_KEYS)
        filled = {key: value for key, value in component.items() if value != ""}
        components[label] = _texts(filled, where, ("role", "chemical_formula"))
        components[label] |= _direction(filled, where, "zone_axis")
        if filled.get("cif") is not None:
            document = _cif(path.parent, words(filled["cif"], f"{where}cif"), f"{where}cif", cifs)
            components[label]["cif"] = {"document": document["filename"], "sha256": document["sha256"]}
        if estimates := _list(thickness.get(label), f"thickness.{label}"):
            components[label]["thickness_estimates"] = [
                _estimate(each, f"thickness.{label}.", problems) for each in estimates
            ]
    problems += [
        f"thickness.{label} is not used: no component has that label"
        for label in thickness
        if label not in components
    ]
    in_view = [
        words(label, "components_in_view")
        for label in _list(entry.get("components_in_view"), "components_in_view")
    ]
    if set(in_view) - set(components):
        raise NotUnderstoodError(
            "components_in_view", in_view, f"among the components ({listed(components)})"
        )
    if components:
        sample["components"] = components
    if in_view:
        sample["components_in_view"] = in_view
    check_sample(sample, {document["filename"]: document for document in cifs.values()})
    return sample, list(cifs.values())


def _list(value: Any, key: str) -> list[Any]:
    if value is not None and not isinstance(value, list):
        raise NotUnderstoodError(key, value, "a list, in square brackets")
    return value or []


def _texts(section: Json, where: str, keys: tuple[str, ...]) -> Json:
    texts = {key: words(section[key], where + key) for key in keys if section.get(key) is not None}
    if texts.get("method") in RENAMED_METHODS:
        texts["method"] = RENAMED_METHODS[texts["method"]]
    for key in texts.keys() & _CHOICES:
        if texts[key] not in _CHOICES[key]:
            raise NotUnderstoodError(where + key, texts[key], f"one of {listed(_CHOICES[key])}")
    return texts


def _direction(section: Json, where: str, key: str) -> Json:
    """Read a crystal direction. Without quotes, YAML takes [11-20] and [1 1 0] for lists of one item."""
    if (given := section.get(key)) is None:
        return {}
    spelling = ",".join(words(item, where + key) for item in (given if isinstance(given, list) else [given]))
    bare = spelling.replace("\u2212", "-").strip().strip("[]() ")
    parts = re.split(r"[,\s]+", bare) if re.search(r"[,\s]", bare) else re.findall(r"-?.", bare)
    are_whole = all(re.fullmatch("-?[0-9]{1,9}", part) for part in parts)
    if len(parts) not in (3, 4) or not are_whole or not any(map(int, parts)):
        raise NotUnderstoodError(where + key, given, 'a direction of 3 or 4 whole numbers, such as "[11-20]"')
    return {key: list(map(int, parts))}


def _estimate(item: Any, where: str, problems: list[str]) -> Json:
    """Read one estimate of a thickness, and convert it from nanometres to angstrom."""
    given = mapping(item, where[:-1])
    problems += misspelt(given, where, _THICKNESS_KEYS)
    estimate = _texts({"method": ""} | given, where, ("method", "reference", "date")) | {"unit": "angstrom"}
    for name in ("value", "uncertainty"):
        if name == "value" or given.get(f"{name}_nm") is not None:
            estimate[name] = 10 * positive(given.get(f"{name}_nm"), f"{where}{name}_nm")
    if given.get("range_nm") is not None:
        estimate["range"] = [
            10 * end for end in positives(given["range_nm"], f"{where}range_nm", [2], "[low, high]")
        ]
    if (region := given.get("region")) is not None:
        estimate["region"] = region if isinstance(region, dict) else words(region, f"{where}region")
    if (preferred := given.get("preferred")) is not None:
        estimate["preferred"] = truth(preferred, f"{where}preferred")
    return estimate


def _cif(folder: Path, name: str, key: str, attached: dict[Path, Json]) -> Json:
    """Return the document of a CIF in or below `folder`, adding it to `attached` if it is new."""
    try:
        named = Path(name.replace("\\", "/"))
        path = Path(os.path.realpath(folder / named))
        if not (path.is_relative_to(os.path.realpath(folder)) and path.is_file()):
            raise NotUnderstoodError(key, name, f"a file in {folder}, or below it")
        if path not in attached:
            with path.open("rb") as file:
                content = {"cif": file.read(_MOST_CIF_BYTES + 1).decode(errors="replace")}
            is_taken = any(each["filename"] == f"{named.stem}.cif.json" for each in attached.values())
            stem = f"{named.stem}_{len(attached)}" if is_taken else named.stem
            attached[path] = json_document(f"{stem}.cif.json", content)
    except (OSError, ValueError) as error:
        raise NotUnderstoodError(key, name, f"a file that can be read ({reason(error)})") from None
    if (
        len(attached) > _MOST_CIFS
        or sum(len(each["content"]) for each in attached.values()) > _MOST_CIF_BYTES
    ):
        raise NotUnderstoodError(key, name, f"within the limit of {_MOST_CIFS} CIFs and 2 MiB in all")
    return attached[path]
