"""What each panel shows: its values, and beside each the Python that gives the same."""

import io
from collections.abc import Callable
from typing import NamedTuple, cast

import numpy as np

from qem_dask.analysis.history import remaining_descan
from qem_dask.analysis.phase import beam_shifts, gives_radians, turned
from qem_dask.errors import DamagedFileError, UsageError
from qem_dask.format.calibration import AxisScale, axis_scales
from qem_dask.scan import BaseScan
from qem_dask.util.fields import Json
from qem_dask.util.memory import HostArray, Mask
from qem_dask.viewer.front_end import require
from qem_dask.viewer.scans import ViewedScan

TotalsAndCenters = tuple[HostArray, HostArray]  # each frame's total, and its centre of mass

SCAN = "{scan}"  # stands for the scan's variable in a recipe's lines
_COMPONENTS = {"row": 0, "column": 1}
# Units that both Fiji and HyperSpy know, and how many of them one of ours is.
_TIFF_UNITS = {"angstrom": ("nm", 0.1), "1/angstrom": ("1/nm", 10), "mrad": ("mrad", 1)}


class Picture(NamedTuple):
    """The values that a panel shows."""

    values: HostArray
    unit: str = ""
    shifts: HostArray | None = None  # the vectors that are drawn in place of two planes of values
    orientation: tuple[float, bool] | None = None  # the rotation and mirroring that were used


class Recipe(NamedTuple):
    """A function that computes a picture, and the lines of Python that give a user the same values."""

    compute: Callable[[], Picture]
    lines: list[str]


def picture(viewed: ViewedScan, request: Json) -> Picture:
    """Compute a picture. If the file turns out to be damaged, use its valid frames."""
    try:
        return recipe_for(viewed, request).compute()
    except DamagedFileError:
        if not viewed.salvage():
            raise
    return recipe_for(viewed, request).compute()


def recipe_for(viewed: ViewedScan, request: Json) -> Recipe:
    scan = viewed.scan_with(keep_hot_pixels=not request["withoutHot"])
    if request["panel"] == "pattern":
        return _pattern(viewed, scan, request["selection"], request.get("statistic", "mean"))
    mask, mask_code = _detector(scan, request["detector"])
    if not (mask & scan._usable).any():
        raise UsageError("The detector covers no pixel, or only hot and flagged ones. Move it, or widen it.")

    def moments() -> TotalsAndCenters:
        key = mask_code, request["withoutHot"]
        return cast(TotalsAndCenters, viewed.cached("moments", key, lambda: scan._moments(mask)))

    if request["product"] == "com":
        recipe = _center_of_mass(scan, moments, request)
    elif request["product"] == "dpc":
        recipe = _phase(scan, moments, request)
    else:
        recipe = _total(scan, mask)
    return Recipe(recipe.compute, [f"mask = {mask_code}", *recipe.lines])


def _pattern(viewed: ViewedScan, scan: BaseScan, selection: Json, statistic: str) -> Recipe:
    row, column = int(selection.get("row", 0)), int(selection.get("column", 0))
    if selection["shape"] == "position":
        if scan._lost[row, column]:
            raise UsageError(f"The frame at row {row}, column {column} is lost, or is the flyback's.")
        return Recipe(lambda: Picture(scan[row, column]), [f"pattern = {SCAN}[{row}, {column}]"])
    product = {"mean": scan.mean_pattern, "max": scan.max_pattern, "variance": scan.variance_pattern}[
        statistic
    ]
    call = f"pattern = {SCAN}.{statistic}_pattern"
    if selection["shape"] == "all":
        return Recipe(
            lambda: Picture(viewed.cached(statistic, scan._keeps_hot_pixels, product)), [f"{call}()"]
        )
    bottom, right = row + int(selection["rows"]), column + int(selection["columns"])
    return Recipe(
        lambda: Picture(product(np.s_[row:bottom, column:right])),
        [f"{call}(np.s_[{row}:{bottom}, {column}:{right}])"],
    )


def total_image(scan: BaseScan, mask: Mask) -> HostArray:
    """Return the virtual image with NaN at lost positions, where an integer image has a misleading 0."""
    image = scan.virtual_image(mask)
    return np.where(scan._lost, np.nan, image.astype(float)) if scan._lost.any() else image


def _total(scan: BaseScan, mask: Mask) -> Recipe:
    lines = [f"image = {SCAN}.virtual_image(mask)"]
    if scan._lost.any():
        edges = np.flatnonzero(np.diff(scan._lost.ravel(), prepend=False, append=False))
        runs = ", ".join(f"{start}:{stop}" for start, stop in edges.reshape(-1, 2))
        lines = [f"{lines[0]}.astype(float)", f"image.flat[np.r_[{runs}]] = np.nan  # lost positions"]
    return Recipe(lambda: Picture(total_image(scan, mask)), lines)


def shifts_on_scan_axes(
    scan: BaseScan, centers: HostArray, rotation_deg: float | None = None, mirrored: bool | None = None
) -> tuple[HostArray, tuple[float, bool]]:
    """Return the beam's shifts as `integrated_dpc` takes them, and the rotation and mirroring used."""
    centers = centers - remaining_descan(scan._source)
    used = scan._orientation(centers, rotation_deg, mirrored)
    return turned(beam_shifts(centers), *used), used


def _center_of_mass(scan: BaseScan, moments: Callable[[], TotalsAndCenters], request: Json) -> Recipe:
    line = f"image = {SCAN}.center_of_mass(mask)"
    if request["component"] != "both":
        axis = _COMPONENTS[request["component"]]
        return Recipe(lambda: Picture(moments()[1][axis], "px"), [f"{line}[{axis}]"])

    def compute() -> Picture:
        _, centers = moments()
        return Picture(centers, "px", *shifts_on_scan_axes(scan, centers, *_chosen_orientation(request)))

    return Recipe(compute, [line])


def _phase(scan: BaseScan, moments: Callable[[], TotalsAndCenters], request: Json) -> Recipe:
    degrees, mirrored = _chosen_orientation(request)

    def compute() -> Picture:
        phase, used = scan._phase(moments(), degrees, mirrored)
        return Picture(phase, "rad" if gives_radians(scan.calibration) else "arb. units", orientation=used)

    keywords = "" if degrees is None else f"rotation_deg={degrees!r}, mirrored={mirrored!r}, "
    return Recipe(compute, [f"image = {SCAN}.integrated_dpc({keywords}mask=mask)"])


def _chosen_orientation(request: Json) -> tuple[float | None, bool | None]:
    chosen = request["orientation"]
    return (float(chosen["rotation"]), bool(chosen["mirrored"])) if chosen else (None, None)


def _detector(scan: BaseScan, detector: Json) -> tuple[Mask, str]:
    """Return a detector's mask, and the Python expression for the mask."""
    shape = detector["shape"]
    if shape == "all":
        return scan.valid, f"{SCAN}.valid"
    center = float(detector["row"]), float(detector["column"])
    if shape == "point":
        pixel = round(center[0]), round(center[1])
        return scan.disk(pixel, 0), f"{SCAN}.disk({pixel}, 0)"
    inner, outer = float(detector["inner"]), float(detector["outer"])
    if shape == "disk":
        return scan.disk(center, outer), f"{SCAN}.disk({center}, {outer})"
    if shape == "ring":
        return scan.ring(center, inner, outer), f"{SCAN}.ring({center}, {inner}, {outer})"
    raise UsageError(f"A detector is a point, a disk, a ring or all, not {shape!r}.")


def in_javascript_type(values: HostArray) -> HostArray:
    """Return the same values in a small type that JavaScript has. Totals beyond 64 bits become floats."""
    if values.dtype.kind not in "biu":
        return values.astype(np.float32 if np.can_cast(values.dtype, np.float32) else np.float64, copy=False)
    low, high = int(values.min()), int(values.max())
    kinds = (np.uint16, np.uint32, np.int32, np.int64, np.uint64)
    return values.astype(
        next(kind for kind in kinds if np.iinfo(kind).min <= low <= high <= np.iinfo(kind).max)
    )


def tiff(viewed: ViewedScan, request: Json) -> bytes:
    """Return a picture's values as a TIFF, with the size of a pixel as ImageJ records it."""
    require("tifffile")
    import tifffile

    values = in_javascript_type(picture(viewed, request).values)
    scales: list[AxisScale] = list(axis_scales(viewed.scan.calibration))
    (_, row_step, _), (_, step, unit) = scales[:2] if request["panel"] == "image" else scales[2:]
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
    file = io.BytesIO()
    tifffile.imwrite(file, values, photometric="minisblack", metadata=None, **calibration)
    return file.getvalue()
