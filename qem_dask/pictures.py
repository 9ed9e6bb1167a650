"""One picture of a scan: mean pattern, bright field, dark field and centre of mass."""

import io
import math
from typing import Any

import numpy as np
from matplotlib import colors, patches, patheffects
from matplotlib.figure import Figure

from qem_dask.errors import QemError
from qem_dask.format.calibration import AxisScale, axis_scales
from qem_dask.memory import HostArray
from qem_dask.reading.detectors import fit_disk
from qem_dask.scan import Scan
from qem_dask.text import harmless, shape_text

_DARK_FIELD_FROM = 1.2  # times the disk's radius, to stay clear of its soft edge
_UNIT_SIGNS = {"angstrom": "Å", "1/angstrom": "1/Å"}
_OUTLINE = [patheffects.withStroke(linewidth=2.5, foreground="black")]


def draw_preview(scan: Scan) -> bytes:
    """A PNG."""
    pattern, detector = scan.mean_pattern(), scan.shape[2:]
    try:
        center, radius = fit_disk(pattern, str(scan.path))
    except QemError:  # an empty scan still gets its picture
        center, radius = ((detector[0] - 1) / 2, (detector[1] - 1) / 2), min(detector) / 4
    scales = list(axis_scales(scan.calibration))

    figure = Figure(figsize=(13, 3.75), dpi=100, layout="constrained")
    figure.suptitle(f"{harmless(scan.path.name)}    {shape_text(scan.shape)} {scan.dtype}", parse_math=False)
    panels = figure.subplots(1, 4)
    _show(
        panels[0],
        "Mean pattern",
        pattern,
        scales[2:],
        cmap="inferno",
        norm=colors.PowerNorm(0.5, *_limits(pattern, 0, 99.9)),
    )
    panels[0].add_patch(
        patches.Circle(center[::-1], radius, fill=False, color="cyan", linestyle="--", linewidth=0.8)
    )
    for panel, title, mask in (
        (panels[1], "Bright field", scan.disk(center, radius)),
        (panels[2], "Dark field", scan.ring(center, _DARK_FIELD_FROM * radius, math.inf)),
    ):
        image = scan.virtual_image(mask).astype(np.float64)
        _show(panel, title, image, scales[:2], cmap="gray", norm=colors.Normalize(*_limits(image, 0.5, 99.5)))
    _show_shifts(panels[3], scan.center_of_mass(), scales[:2])

    png = io.BytesIO()
    figure.savefig(png, format="png")
    return png.getvalue()


def _limits(image: HostArray, low: float, high: float) -> tuple[float, float]:
    finite = image[np.isfinite(image)]
    bottom, top = np.percentile(finite, [low, high]) if finite.size else (0, 0)
    return bottom, top if top > bottom else bottom + 1


def _show(panel: Any, title: str, image: HostArray, scales: list[AxisScale], **style: Any) -> None:
    (_, row_step, _), (_, step, unit) = scales
    panel.imshow(image, aspect=row_step / step if row_step and step else 1, **style)
    panel.set(title=title, xticks=[], yticks=[])
    if step and unit:
        _add_scale_bar(panel, image.shape[1] * step, unit)


def _add_scale_bar(panel: Any, width: float, unit: str) -> None:
    decade = 10.0 ** math.floor(math.log10(width / 3))
    length = max(factor * decade for factor in (1, 2, 5) if factor == 1 or factor * decade <= width / 3)
    text = (
        f"{length / 10:g} nm"
        if unit == "angstrom" and length >= 10
        else f"{length:g} {_UNIT_SIGNS.get(unit, unit)}"
    )
    place = {"transform": panel.transAxes, "color": "white"}
    outline = [patheffects.withStroke(linewidth=5, foreground="black")]
    panel.plot(
        [0.05, 0.05 + length / width],
        [0.05, 0.05],
        linewidth=3,
        solid_capstyle="butt",
        path_effects=outline,
        scalex=False,
        scaley=False,
        **place,
    )
    panel.text(0.05, 0.08, text, path_effects=_OUTLINE, **place)


def _show_shifts(panel: Any, centers: HostArray, scales: list[AxisScale]) -> None:
    """Hue is the direction of each shift from the median, and brightness its length."""
    known = np.isfinite(centers).all(axis=0)
    shifts = np.where(
        known, centers - (np.median(centers[:, known], axis=1)[:, None, None] if known.any() else 0), 0
    )
    _show(panel, "Centre of mass", _as_colours(shifts / _limits(np.hypot(*shifts), 0, 99.5)[1]), scales)
    wheel = np.mgrid[-1:1:65j, -1:1:65j]
    key = panel.inset_axes((0.8, 0.02, 0.18, 0.18))
    key.imshow(np.dstack([_as_colours(wheel), np.hypot(*wheel) <= 1]))
    key.set_axis_off()


def _as_colours(shifts: HostArray) -> HostArray:
    hue, value = np.arctan2(*shifts) / (2 * np.pi) % 1, np.hypot(*shifts).clip(0, 1)
    return colors.hsv_to_rgb(np.dstack([hue, np.ones_like(hue), value]))
