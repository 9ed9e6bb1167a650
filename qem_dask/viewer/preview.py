"""One picture of a scan: mean pattern, bright field, dark field and centre of mass."""

import io
import math
import warnings
from typing import Any

import numpy as np
from matplotlib import colormaps, colors, lines, patches, patheffects, transforms
from matplotlib.figure import Figure

from qem_dask.errors import NoBeamError
from qem_dask.format.calibration import AxisScale, axis_scales
from qem_dask.scan import BaseScan
from qem_dask.util.memory import HostArray
from qem_dask.util.text import counted, escaped, shape_text, unit_sign
from qem_dask.viewer.pictures import shifts_on_scan_axes, total_image

_DARK_FIELD_FROM = 1.2  # times the disk's radius, to stay clear of its soft edge
_LONGEST_PANEL = 4  # times its other side; a thinner scan is stretched, or it would be a hairline
_NOT_A_NUMBER = "lightsteelblue"  # in no colour map, nor on the colour wheel
_KEY_INCHES = 0.55


def draw_preview(scan: BaseScan) -> bytes:
    """Draw the four panels, and return them as a PNG."""
    facts = [escaped(scan.path.name), f"{shape_text(scan.shape)} {scan.dtype}"]
    if hot := int(scan.find_hot_pixels().sum()):
        facts.append(f"{counted(hot, 'hot pixel')} left out")
    scales = list(axis_scales(scan.calibration))
    figure = Figure(figsize=(13, 3.75), dpi=100, layout="constrained")
    panels = figure.subplots(1, 4)

    pattern = scan.mean_pattern()
    root = colors.PowerNorm(0.5, *_limits(pattern, 0, 99.9))
    _show(panels[0], "Mean pattern", pattern, scales[2:], cmap=_colour_map("inferno"), norm=root)
    try:
        center, radius = scan.find_disk()
        titles = "Bright field", "Dark field"
    except NoBeamError:
        rows, columns = scan.shape[2:]
        center, radius = ((rows - 1) / 2, (columns - 1) / 2), min(rows, columns) / 4
        titles = "Inside the circle", "Outside the circle"
        facts.append("no direct beam")
    circle = patches.Circle(center[::-1], radius, fill=False, color="cyan", linewidth=1)
    circle.set_path_effects([patheffects.withStroke(linewidth=2.5, foreground="black")])  # on a bright disk
    panels[0].add_patch(circle)
    masks = scan.disk(center, radius), scan.ring(center, _DARK_FIELD_FROM * radius, math.inf)
    for panel, title, mask in zip(panels[1:3], titles, masks, strict=True):
        image = total_image(scan, mask).astype(np.float64)
        linear = colors.Normalize(*_limits(image, 0.5, 99.5))
        _show(panel, title, image, scales[:2], cmap=_colour_map("gray"), norm=linear)

    shifts, (degrees, mirrored) = shifts_on_scan_axes(scan, scan.center_of_mass())
    _show_shifts(panels[3], shifts, scales[:2])
    origin = "fitted" if scan.calibration.rotation_deg is None else "recorded"
    facts.append(f"{origin} rotation {round(degrees)}°{', mirrored' if mirrored else ''}")
    figure.suptitle("    ".join(facts), parse_math=False)

    png = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")  # of a file's name; a box stands in
        figure.savefig(png, format="png")
    return png.getvalue()


def _colour_map(name: str) -> colors.Colormap:
    return colormaps[name].with_extremes(bad=_NOT_A_NUMBER)


def _limits(image: HostArray, low: float, high: float) -> tuple[float, float]:
    finite = image[np.isfinite(image)]
    bottom, top = np.percentile(finite, [low, high]) if finite.size else (0, 0)
    return bottom, top if top > bottom else bottom + 1


def _show(panel: Any, title: str, image: HostArray, scales: list[AxisScale], **style: Any) -> None:
    (_, row_step, _), (_, step, unit) = scales
    rows, columns = image.shape[:2]
    height = rows / columns * (row_step / step if row_step and step else 1)
    panel.imshow(image, aspect=np.clip(height, 1 / _LONGEST_PANEL, _LONGEST_PANEL) * columns / rows, **style)
    panel.set(title=title, xticks=[], yticks=[])
    if step and unit:
        _add_scale_bar(panel, columns * step, unit)


def _add_scale_bar(panel: Any, width: float, unit: str) -> None:
    decade = 10.0 ** math.floor(math.log10(width / 3))
    length = max(factor * decade for factor in (1, 2, 5) if factor == 1 or factor * decade <= width / 3)
    text = f"{length / 10:g} nm" if unit == "angstrom" and length >= 10 else f"{length:g} {unit_sign(unit)}"
    bar = lines.Line2D([0, length / width], [0, 0], linewidth=3, color="white", solid_capstyle="butt")
    outline = patheffects.withStroke(linewidth=7, foreground="black", capstyle="projecting")
    bar.set(transform=_offset(panel, 8, 8), path_effects=[outline])
    panel.add_artist(bar)
    plate = {"facecolor": "black", "linewidth": 0, "pad": 2.5}  # so that it shows on a bright image too
    panel.text(0, 0, text, color="white", transform=_offset(panel, 7, 15), bbox=plate)


def _offset(panel: Any, right: float, up: float) -> transforms.Transform:
    """Return the panel's coordinates, offset by some points, which do not shrink with the panel."""
    return transforms.offset_copy(panel.transAxes, panel.figure, right, up, "points")


def _show_shifts(panel: Any, shifts: HostArray, scales: list[AxisScale]) -> None:
    """Draw the beam's shifts, with hue for direction and brightness for length, and a colour wheel."""
    picture = _as_colours(np.nan_to_num(shifts / _limits(np.hypot(*shifts), 0, 99.5)[1]))
    picture[np.isnan(shifts).any(axis=0)] = colors.to_rgb(_NOT_A_NUMBER)
    _show(panel, "Centre of mass", picture, scales)
    wheel = np.mgrid[-1:1:65j, -1:1:65j]
    from_corner = panel.figure.dpi_scale_trans + transforms.ScaledTranslation(1, 1, panel.transAxes)
    corner = -1.1 * _KEY_INCHES
    key = panel.inset_axes((corner, corner, _KEY_INCHES, _KEY_INCHES), transform=from_corner)
    key.imshow(np.dstack([_as_colours(wheel), np.hypot(*wheel) <= 1]))
    key.set_axis_off()


def _as_colours(shifts: HostArray) -> HostArray:
    hue, value = np.arctan2(*shifts) / (2 * np.pi) % 1, np.hypot(*shifts).clip(0, 1)
    return colors.hsv_to_rgb(np.dstack([hue, np.ones_like(hue), value]))
