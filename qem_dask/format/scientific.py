"""Checking `scientific_metadata` against the rules of the format.

The format's lists of descriptive words, such as provenances and methods, change without a new version. So any
word is read there, and only today's are written.
"""

import hashlib
import json
import math
import re
from typing import Any
from xml.parsers import expat

from qem_dask.format import calibration
from qem_dask.format.calibration import AXES, AXIS_STEPS, DETECTOR_STEP, SCAN_STEP, UNITS
from qem_dask.util.fields import FormatError, Json, is_filled, is_positive, of_kind, parse_object, require

SCHEMA = "quantem.scientific-metadata/2"
_RETIRED_PATHS = {re.sub("_[a-z]+$", ending, path) for path in AXIS_STEPS for ending in ("_x", "_y")}
_MOST_DOCUMENTS, _MOST_DOCUMENT_BYTES = 16, 4 * 2**20
RENAMED_METHODS = {"ssb_depth": "direct_depth"}  # of estimating a thickness
CORRECTION_SCHEMA = "quantem.hot-pixel-correction/3"
OLD_CORRECTION_SCHEMA = "quantem.hot-pixel-correction/2"  # its median is rounded down, and is of 3x3 pixels


def check_scientific_metadata(scientific: Json, shape: tuple[int, ...]) -> None:
    """Raise FormatError unless the metadata is valid for a scan of this shape."""
    require(scientific.get("schema") == SCHEMA, f"the metadata schema must be {SCHEMA}")
    of_kind(scientific.get("source_metadata"), dict, "source_metadata")
    require(is_filled(scientific.get("source_metadata_coverage")), "source_metadata_coverage must be a word")
    of_kind(scientific.get("source_format", ""), str, "source_format")
    of_kind(scientific.get("extensions", {}), dict, "extensions")
    axes = _check_axes(scientific.get("axes"), shape)
    _check_recorded(_quantities(scientific, "electron_microscope"), axes)
    _check_overrides(_quantities(scientific, "calibration_overrides"))
    _check_processing(scientific.get("processing"))
    documents = _check_documents(scientific.get("source_documents", []))
    if "sample" in scientific:
        check_sample(scientific["sample"], documents)


def update_words(scientific: Json, metadata: Json, is_ours: bool) -> None:
    """Put today's words into checked metadata, in place of those that quantem.gpu no longer accepts."""
    for component in scientific.get("sample", {}).get("components", {}).values():
        for estimate in component.get("thickness_estimates", []):
            estimate["method"] = RENAMED_METHODS.get(estimate["method"], estimate["method"])
    # Version 0.2.0 took today's median, and recorded it under the older schema.
    correction = metadata.get("hot_pixel_correction")
    if is_ours and isinstance(correction, dict) and correction.get("schema") == OLD_CORRECTION_SCHEMA:
        correction["schema"] = CORRECTION_SCHEMA


def check_changes_are_declared(metadata: Json, stored_dtype: str, processing: list[Json]) -> None:
    """Require a `processing` record for each change to the counts that `metadata` shows."""
    records = {record["operation"]: record for record in processing}
    source_dtype = metadata.get("source_dtype")
    if source_dtype and source_dtype != stored_dtype:
        floats = (source_dtype, stored_dtype) == ("float64", "float32")
        operation = "exact_float_narrowing" if floats else "exact_integer_narrowing"
        record = records.get(operation, {})
        require(
            (record.get("source_dtype"), record.get("stored_dtype")) == (source_dtype, stored_dtype),
            f"the source's type is not the stored one, but no matching {operation} is recorded",
        )
    correction = metadata.get("hot_pixel_correction")
    for operation, happened in (
        ("flagged_pixel_replacement", isinstance(correction, dict) and correction.get("applied")),
        ("flagged_marker_zeroing", metadata.get("flagged_markers_stored_as_zero")),
    ):
        require(not happened or operation in records, f"processing lacks the {operation} that metadata shows")


def _check_quantity(value: object, name: str, units: tuple[str, ...] | None) -> Json:
    quantity = of_kind(value, dict, name)
    require(is_positive(quantity.get("value")), f"the value of {name} must be a number above 0")
    require(is_filled(quantity.get("unit")), f"{name} has no unit")
    if units:
        require(quantity["unit"] in units, f"the unit of {name} must be {' or '.join(units)}")
    require(is_filled(quantity.get("provenance")), f"{name} has no provenance")
    of_kind(quantity.get("evidence", ""), str, f"the evidence of {name}")
    return quantity


def _quantities(scientific: Json, section: str) -> dict[str, Json]:
    quantities = of_kind(scientific.get(section, {}), dict, section)
    for path, quantity in quantities.items():
        retired = path in _RETIRED_PATHS or path.endswith(("pixel_size_x", "pixel_size_y"))
        require(not retired, f"{section} uses the retired path {path!r:.80}")
        _check_quantity(quantity, f"{path!r:.80}", UNITS.get(path))
    return quantities


def _check_axes(value: object, shape: tuple[int, ...]) -> list[Json]:
    axes = [of_kind(axis, dict, "an axis") for axis in of_kind(value, list, "axes")]
    require([axis.get("name") for axis in axes] == list(AXES), f"axes must be {', '.join(AXES)}")
    for axis, size, path in zip(axes, shape, AXIS_STEPS, strict=True):
        require(type(axis.get("size")) is int and axis["size"] == size, "axes and shape disagree")
        if "sampling" in axis:
            _check_quantity(axis["sampling"], f"the sampling of {axis['name']}", UNITS[path])
    return axes


def _check_recorded(recorded: dict[str, Json], axes: list[Json]) -> None:
    for path, axis in zip(AXIS_STEPS, axes, strict=True):
        if path in recorded:
            sampling = axis.get("sampling", {})
            require(
                sampling.get("unit") == recorded[path]["unit"]
                and math.isclose(sampling["value"], recorded[path]["value"], rel_tol=1e-14),
                f"{path} disagrees with the sampling of {axis['name']}",
            )


def _check_overrides(overrides: dict[str, Json]) -> None:
    lowest, highest = calibration.SCAN_STEP_OVERRIDE_RANGE
    for path, override in overrides.items():
        require(override.get("evidence"), f"the override of {path!r:.80} has no evidence")
        require(path not in SCAN_STEP or lowest <= override["value"] <= highest, f"{path} is out of range")
    for row, column in (SCAN_STEP, DETECTOR_STEP):
        require(
            overrides.get(row, {}).get("unit") == overrides.get(column, {}).get("unit"),
            f"{row} and {column} must be overridden together, in one unit",
        )


def _check_processing(value: object) -> None:
    records = of_kind(value, list, "processing")
    require(records, "processing is empty")
    for item in records:
        record = of_kind(item, dict, "a processing record")
        require(is_filled(record.get("operation")), "a processing record names no operation")
        of_kind(record.get("changes_measurements"), bool, "changes_measurements")


def json_document(name: str, value: Json) -> Json:
    """Wrap a value as an entry of `source_documents`."""
    content = json.dumps(value, sort_keys=True)
    digest = hashlib.sha256(content.encode()).hexdigest()
    return {"filename": name, "mediaType": "application/json", "content": content, "sha256": digest}


def _check_documents(value: object) -> dict[str, Json]:
    documents = [
        of_kind(item, dict, "a source document") for item in of_kind(value, list, "source_documents")
    ]
    require(len(documents) <= _MOST_DOCUMENTS, "there are too many source documents")
    total = 0
    for document in documents:
        name = of_kind(document.get("filename"), str, "a source document's filename")
        require(name and not {"/", "\\"} & set(name), f"{name!r:.80} is not a bare file name")
        label = f"the source document {name!r:.80}"
        content = of_kind(document.get("content"), str, label).encode(errors="surrogatepass")
        total += len(content)
        require(total <= _MOST_DOCUMENT_BYTES, "the source documents are too large")
        require(
            hashlib.sha256(content).hexdigest() == document.get("sha256"), f"{label} has the wrong digest"
        )
        media_type = of_kind(document.get("mediaType"), str, f"the mediaType of {label}")
        if media_type == "application/json":
            parse_object(content, label)
        elif media_type == "application/xml":
            _check_xml(content, label)
    return {document["filename"]: document for document in documents}


def _check_xml(content: bytes, label: str) -> None:
    require(not re.search(rb"(?i)<!(DOCTYPE|ENTITY)", content), f"{label} declares a type or an entity")
    try:
        expat.ParserCreate("utf-8").Parse(content, True)
    except expat.ExpatError as error:
        raise FormatError(f"{label} is not well-formed XML ({error})") from None


def check_sample(value: object, documents: dict[str, Json]) -> None:
    """Raise FormatError unless `value` is a valid `sample`. `documents` are by file name."""
    sample = of_kind(value, dict, "sample")
    require(is_filled(sample.get("provenance")), "sample has no provenance")
    _check_texts(sample, "id", "name", "geometry", "description", "orientation_relationship", "evidence")
    _check_direction(sample, "growth_direction")
    components = of_kind(sample.get("components", {}), dict, "sample.components")
    labels = list(components)
    for label, component in components.items():
        require(label, "a sample component has an empty label")
        _check_component(of_kind(component, dict, "a sample component"), labels, documents)
    in_view = of_kind(sample.get("components_in_view", []), list, "components_in_view")
    require(all(label in labels for label in in_view), "components_in_view names an unknown component")


def _check_texts(section: Json, *keys: str) -> None:
    for key in keys:
        of_kind(section.get(key, ""), str, f"the sample's {key}")


def _are_integers(value: Any, *lengths: int) -> bool:
    return isinstance(value, list) and len(value) in lengths and all(type(item) is int for item in value)


def _check_direction(section: Json, key: str) -> None:
    if key in section:
        valid = _are_integers(section[key], 3, 4) and any(section[key])
        require(valid, f"the sample's {key} must be 3 or 4 integers, not all zero")


def _check_component(component: Json, labels: list[str], documents: dict[str, Json]) -> None:
    _check_texts(component, "role", "chemical_formula")
    _check_direction(component, "zone_axis")
    if "cif" in component:
        cif = of_kind(component["cif"], dict, "a component's cif")
        document = documents.get(of_kind(cif.get("document"), str, "a cif's document"), {})
        require(document and document["sha256"] == cif.get("sha256"), "a cif names no source document")
        of_kind(parse_object(document["content"], "a cif document").get("cif"), str, "a cif")
    estimates = of_kind(component.get("thickness_estimates", []), list, "thickness_estimates")
    for estimate in estimates:
        _check_thickness(of_kind(estimate, dict, "a thickness estimate"), labels)
    preferred = sum(estimate.get("preferred", False) for estimate in estimates)
    require(preferred <= 1, "a component prefers more than one thickness")


def _check_thickness(estimate: Json, labels: list[str]) -> None:
    require(is_filled(estimate.get("method")), "a thickness estimate has no method")
    require(estimate.get("unit") == "angstrom", "a thickness must be in angstrom")
    bounds = of_kind(estimate.get("range", [1, 1]), list, "a thickness range")
    numbers = [estimate.get("value"), estimate.get("uncertainty", 1), *bounds]
    require(all(map(is_positive, numbers)), "a thickness must be a number above 0")
    require(len(bounds) == 2 and bounds[0] <= bounds[1], "a thickness range must be [low, high]")
    _check_texts(estimate, "reference", "date")
    of_kind(estimate.get("preferred", False), bool, "preferred")
    require(
        "region" not in estimate or _is_region(estimate["region"], labels), "a thickness has a bad region"
    )


def _is_region(region: object, labels: list[str]) -> bool:
    if not isinstance(region, dict):
        return region in labels
    if not all(_are_integers(pair, 2) and min(pair) >= 0 for pair in region.values()):
        return False
    is_box = set(region) == {"rows", "cols"} and all(low < high for low, high in region.values())
    return is_box or set(region) == {"point"}
