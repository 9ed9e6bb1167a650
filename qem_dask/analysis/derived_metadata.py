"""Writing a derived scan's metadata: the calibration follows each change, and each has its record."""

import copy
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np

from qem_dask.analysis.derivation import Derivation
from qem_dask.format.calibration import AXIS_STEPS, NOMINAL_STEP_KEY, read_calibration, with_orientation
from qem_dask.format.envelope import NARROWING_OPERATIONS, additions, with_additions
from qem_dask.util.fields import Json
from qem_dask.util.text import counted

# These operations describe how the original is stored, or a dark frame that only its codec can hold.
_NOT_INHERITED = (*NARROWING_OPERATIONS, "mean_dark_subtraction")


def derived_scientific(original: Json, derivation: Derivation) -> Json:
    """Return the original's `scientific_metadata`, as it holds for the derived scan."""
    scientific = copy.deepcopy(with_additions(original, additions(original)))  # without the body's checksums
    inherited = [each for each in scientific["processing"] if each["operation"] not in _NOT_INHERITED]
    scientific["processing"] = inherited + [record for record, _ in _changes(derivation)]
    for axis, size in zip(scientific["axes"], derivation.shape, strict=True):
        axis["size"] = size
    for pair in (slice(0, 2), slice(2, 4)):
        if derivation.strides[pair] != [1, 1]:
            _scale_steps(scientific, pair, derivation.strides[pair])
    if derivation.strides[:2] != [1, 1]:
        scientific["source_metadata"].pop(NOMINAL_STEP_KEY, None)
    for component in scientific.get("sample", {}).get("components", {}).values():
        if "thickness_estimates" in component:
            moved = (_in_crop(each, derivation.crop[:2]) for each in component["thickness_estimates"])
            component["thickness_estimates"] = [each for each in moved if each]
    return _reoriented(scientific, derivation.flips) if any(derivation.flips) else scientific


def changes_of(scientific: Json) -> list[Json]:
    """Return the `processing` records of whatever has changed the measurements."""
    return [record for record in scientific["processing"] if record["changes_measurements"]]


def losses(derivation: Derivation) -> list[str]:
    """Return what a derivation loses of the original, in words."""
    return [lost for _, lost in _changes(derivation)]


def fill_entries(derivation: Derivation) -> Json:
    """Return the format's `metadata` entries for filled pixels, numbered as on the original's detector."""
    if not derivation.fill:
        return {}
    width, pixels = derivation.original_shape[3], derivation.filler.filled
    places = np.stack(np.divmod(pixels, width), axis=1)
    reaches = [
        int(np.abs(np.subtract(divmod(donors[0], width), place)).max())
        for place, donors in zip(places, derivation.filler.donors, strict=False)
    ]
    return {
        "detector_mask_policy": f"gpu-{derivation.fill}-corrected",
        "hot_pixel_correction": {
            "schema": "quantem.hot-pixel-correction/3",
            "method": derivation.fill,
            "applied": True,
            "source": "stored_pixel_mask",
            "pixel_count": pixels.size,
            "coordinates_row_col": places.tolist(),
            "source_flags": [1] * pixels.size,
            "largest_window_px": 2 * max(reaches) + 1 if reaches else None,
            "stage": "gpu_load_before_resident_encoding",
            "backend": "cpu",
        },
    }


def _changes(derivation: Derivation) -> list[tuple[Json, str]]:
    """Return each `processing` record of a derivation, with what that change loses."""
    changes: list[tuple[str, Json, str]] = []
    if derivation.fill:
        count = derivation.filler.filled.size
        lost = f"the original values of {counted(count, 'flagged pixel')}"
        changes.append(("flagged_pixel_replacement", {"method": derivation.fill, "pixel_count": count}, lost))
    if derivation.descan:
        lost = "the counts that aligning moved off the detector"
        changes.append(("descan_alignment", {"descan": derivation.descan._asdict()}, lost))
    if derivation.is_cropped or any(derivation.flips):
        ranges = [[each.start, each.stop, each.step] for each in derivation.crop]
        details = {"source_shape": list(derivation.original_shape), "ranges": ranges}
        lost = "the counts outside the crop" if derivation.is_cropped else "the order of the axes reversed by"
        changes.append(("crop", details, f"{lost} {derivation.crop_text}"))
    if (side := derivation.bin) > 1:
        lost = f"the counts of single pixels, which were summed {side}x{side}"
        changes.append(("detector_binning", {"factor": side, "method": "sum"}, lost))
    return [
        ({"operation": operation, "changes_measurements": True, **details}, lost)
        for operation, details, lost in changes
    ]


def _scale_steps(scientific: Json, pair: slice, strides: list[int]) -> None:
    """Multiply the steps of a pair of axes by their strides.

    The new step goes into `axes`, since as an override it could leave the range that overrides may have.
    """
    recorded, overrides = (
        scientific.get(key, {}) for key in ("electron_microscope", "calibration_overrides")
    )
    for axis, path, stride in zip(scientific["axes"][pair], AXIS_STEPS[pair], strides, strict=True):
        if step := overrides.pop(path, None) or axis.get("sampling"):
            axis["sampling"] = step | {"value": step["value"] * stride}
            recorded[path] = dict(axis["sampling"])


def _reoriented(scientific: Json, flips: list[bool]) -> Json:
    """Return the metadata with the rotation and mirroring that hold once these axes are reversed."""
    calibration = read_calibration(scientific)
    scan_rows, scan_columns, _, detector_columns = flips
    degrees, mirrored = calibration.rotation_deg, calibration.mirrored
    if degrees is not None:
        # To reverse the columns is to reverse the rows, and make half a turn.
        if scan_rows != scan_columns:
            degrees = -degrees
        if scan_columns != detector_columns:
            degrees += 180
        degrees = 180 - (180 - degrees) % 360
    if mirrored is not None and sum(flips) % 2:
        mirrored = not mirrored
    return with_orientation(scientific, degrees, mirrored)


def _in_crop(estimate: Json, crop: tuple[range, ...]) -> Json | None:
    """Return a thickness estimate with its place counted in the cropped scan, or None if it lies outside."""
    if not isinstance(region := estimate.get("region"), dict):
        return estimate
    spans = (
        [(at, at + 1) for at in region["point"]] if "point" in region else [region["rows"], region["cols"]]
    )
    rows, columns = (_span_in(kept, span) for kept, span in zip(crop, spans, strict=True))
    if rows[0] == rows[1] or columns[0] == columns[1]:
        return None
    moved = {"point": [rows[0], columns[0]]} if "point" in region else {"rows": rows, "cols": columns}
    return estimate | {"region": moved}


def _span_in(kept: range, span: Sequence[int]) -> list[int]:
    """Return where the numbers from `span[0]` up to `span[1]` start and stop in `kept`."""
    if kept.step > 0:
        return [bisect_left(kept, end) for end in span]
    return [len(kept) - bisect_left(kept[::-1], end) for end in reversed(span)]
