"""What each panel shows: its values, and beside each the Python that gives the same."""

import io
from typing import NamedTuple

import numpy as np

from qem_dask.analysis.phase import gives_radians, integrated_phase
from qem_dask.errors import UsageError
from qem_dask.format.calibration import AxisScale, axis_scales
from qem_dask.support.fields import Json
from qem_dask.support.memory import HostArray, Mask
from qem_dask.viewer.front_end import require
from qem_dask.viewer.series import Subject

_COMPONENTS = {"both": "", "row": "[0]", "column": "[1]"}
# Units that both Fiji and HyperSpy know, and how many of them one of ours is.
_TIFF_UNITS = {"angstrom": ("nm", 0.1), "1/angstrom": ("1/nm", 10), "mrad": ("mrad", 1)}


class Picture(NamedTuple):
    values: HostArray
    lines: list[str]  # of Python, given `scan`
    unit: str = ""


def picture(subject: Subject, request: Json) -> Picture:
    return {"pattern": _pattern, "image": _image}[request["panel"]](subject, request)


def python_for(subject: Subject, shown: Picture) -> str:
    imports = ["import numpy as np"] * any("np." in line for line in shown.lines)
    imports += ["import qem_dask"] * bool(subject.opening)
    opening = f"scan = {subject.opening}" if subject.opening else "# scan is the Scan that is being shown"
    return "\n".join([*imports, "", opening, *shown.lines, ""]).lstrip()


def _pattern(subject: Subject, request: Json) -> Picture:
    scan, selection = subject.scan, request["selection"]
    if selection["shape"] == "all":
        mean = subject.kept("mean", None, scan.mean_pattern)
        if np.isfinite(mean[~subject.survey.hot]).all():
            return Picture(mean, ["pattern = scan.mean_pattern()"])
        # One frame of NaN would blank the mean.
        finite = np.isfinite(scan.virtual_image(~subject.survey.hot))
        line = "pattern = scan.mean_pattern(np.isfinite(scan.virtual_image(~scan.find_hot_pixels())))"
        return Picture(scan.mean_pattern(finite), [line])
    row, column = int(selection["row"]), int(selection["column"])
    if selection["shape"] == "position":
        return Picture(scan[row, column], [f"pattern = scan[{row}, {column}]"])
    bottom, right = row + int(selection["rows"]), column + int(selection["columns"])
    return Picture(
        scan.mean_pattern(np.s_[row:bottom, column:right]),
        [f"pattern = scan.mean_pattern(np.s_[{row}:{bottom}, {column}:{right}])"],
    )


def _image(subject: Subject, request: Json) -> Picture:
    scan, (mask, mask_code) = subject.scan, _detector(subject, request["detector"])
    if request["withoutHot"] and subject.survey.hot.any():
        mask, mask_code = mask & ~subject.survey.hot, f"{mask_code} & ~scan.find_hot_pixels()"
    if not (mask & scan.valid).any():
        raise UsageError("The detector covers no pixel, or only hot and flagged ones. Move it, or widen it.")
    lines = [f"mask = {mask_code}"]
    if request["product"] == "sum":
        return Picture(scan.virtual_image(mask), [*lines, "image = scan.virtual_image(mask)"])
    centers = subject.kept("centers", mask_code, lambda: scan.center_of_mass(mask))
    if request["product"] == "com":
        index = _COMPONENTS[request["component"]]
        values = centers[int(index[1])] if index else centers
        return Picture(values, [*lines, f"image = scan.center_of_mass(mask){index}"], "px")
    rotation = float(request["rotation"])
    return Picture(
        integrated_phase(centers, scan.calibration, rotation),
        [*lines, f"image = scan.integrated_dpc(rotation_deg={rotation!r}, mask=mask)"],
        "rad" if gives_radians(scan.calibration) else "arb. units",
    )


def _detector(subject: Subject, detector: Json) -> tuple[Mask, str]:
    scan, shape = subject.scan, detector["shape"]
    if shape == "all":
        return scan.valid, "scan.valid"
    center = float(detector["row"]), float(detector["column"])
    if shape == "point":
        pixel = round(center[0]), round(center[1])
        return scan.disk(pixel, 0), f"scan.disk({pixel}, 0)"
    inner, outer = float(detector["inner"]), float(detector["outer"])
    if shape == "disk":
        return scan.disk(center, outer), f"scan.disk({center}, {outer})"
    if shape == "ring":
        return scan.ring(center, inner, outer), f"scan.ring({center}, {inner}, {outer})"
    raise UsageError(f"A detector is a point, a disk, a ring or all, not {shape!r}.")


def narrowed(values: HostArray) -> HostArray:
    """The same values in a small type that JavaScript has. Totals beyond 64 bits become floats."""
    if values.dtype.kind not in "biu":
        return values.astype(np.float32 if np.can_cast(values.dtype, np.float32) else np.float64, copy=False)
    low, high = int(values.min()), int(values.max())
    kinds = (np.uint16, np.uint32, np.int32, np.int64, np.uint64)
    return values.astype(
        next(kind for kind in kinds if np.iinfo(kind).min <= low <= high <= np.iinfo(kind).max)
    )


def tiff(subject: Subject, request: Json) -> bytes:
    """The values themselves, with the size of a pixel as ImageJ records it."""
    require("tifffile")
    import tifffile

    scales: list[AxisScale] = list(axis_scales(subject.scan.calibration))
    (_, row_step, _), (_, step, unit) = scales[:2] if request["panel"] == "image" else scales[2:]
    values, file = narrowed(picture(subject, request).values), io.BytesIO()
    if values.dtype in (np.int64, np.uint64) and max(-int(values.min()), int(values.max())) <= 2**53:
        values = values.astype(np.float64)  # still exact, and ImageJ reads no 64-bit integers
    calibration: Json = {}
    if row_step and step and unit:
        name, factor = _TIFF_UNITS[unit]
        calibration = {
            "resolution": (1 / (step * factor), 1 / (row_step * factor)),
            "resolutionunit": "NONE",
            "description": f"ImageJ=1.11a\nimages={1 if values.ndim == 2 else len(values)}\nunit={name}\n",
        }
    tifffile.imwrite(file, values, photometric="minisblack", metadata=None, **calibration)
    return file.getvalue()
