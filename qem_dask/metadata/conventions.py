"""How programs label an array in a tree of groups and attributes, whether that is HDF5 or Zarr."""

import json
import math
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from qem_dask.format import calibration
from qem_dask.format.calibration import Measured, Quantities, date_in, iso_date, measured, paired
from qem_dask.format.envelope import MOST_PARTS
from qem_dask.metadata.axes import Axis, Labels
from qem_dask.metadata.packing import packing_in
from qem_dask.metadata.selection import Declared, as_raster
from qem_dask.util.fields import Json, is_finite, is_positive, scalar, text
from qem_dask.util.memory import HostArray

# The ends of the keys under which a quantity is known. A unit may follow, as in camera_length_mm.
_KEYS = {
    calibration.VOLTAGE: r"(microscope|source|gun)[/@]voltage|voltage(?=_kv)|accel(erati(ng|on))?_?voltage"
    r"|high[_ ]tension|beam_energy|beam/incident_energy",
    calibration.CAMERA_LENGTH: r"camera[_ ]length|instrument/detector/distance",
    calibration.SEMIANGLE: r"(semi_)?convergence_(semi_?)?angle|semiangle",
    calibration.DWELL_TIME: r"dwell_time",
}
_HYPERSPY_UNITS = dict(zip(_KEYS, ("keV", "mm", "mrad", "s"), strict=True))
_DUBIOUS_VOLTAGES = (400, 5000)  # without a unit, a number below is in kV, and one above in V


class Tree(NamedTuple):
    """The groups, attributes and small arrays of a file, seen from one of its arrays."""

    name: str  # of the array
    shape: tuple[int, ...]
    fields: Json  # small values by path, and attributes as path@name
    numbers: Callable[[str], HostArray | None]  # a 1D array, or the first column of a 2D one
    dimensions: Sequence[str] = ()  # for each axis, the path of its coordinates or a bare name
    image: Callable[[str], HostArray | None] = lambda name: None  # a whole 2D array
    fill_value: object = None  # of a Zarr 2 array, which to xarray is its `_FillValue`

    def beside(self, name: str) -> str:
        """Return the path of a sibling of the array."""
        return posixpath.join(posixpath.dirname(self.name), name)


def labels_of(tree: Tree) -> Labels:
    """Read an array's axes, calibration, packing and mask, by the first convention that its file follows."""
    conventions = (_hyperspy, _abtem, _emd, _velox, _own_export, _nexus, _coordinates, _matlab)
    labels = next(filter(None, (convention(tree) for convention in conventions)), Labels())
    fields = dict(_nearest_first(tree))
    prefix = f"{tree.name}@"
    attributes = {key.removeprefix(prefix): fields[key] for key in fields if key.startswith(prefix)}
    if "_ARRAY_DIMENSIONS" in attributes:
        attributes.setdefault("_FillValue", tree.fill_value)
    coordinates = f"{text(attributes, 'coordinates')} {text(fields, '@coordinates')}".split()
    valid = tree.image(tree.beside("valid")) if "valid" in coordinates else None  # as `to_xarray` names it
    return replace(
        _with_stempy_scan(tree, labels),
        recorded=settings_in(fields) | own_calibration(attributes) | labels.recorded,
        packing=packing_in(attributes),
        valid=None if valid is None else valid != 0,
        acquired=labels.acquired or date_in(fields),
    )


def main_array(shapes: dict[str, tuple[int, ...]], is_scan: Callable[[str], bool]) -> str | None:
    """Choose a file's array of frames: the only one, or the largest if that is a series or the only scan.

    Returns None if the user must choose. A small array beside a larger one is never taken.
    """
    largest = max(shapes, key=lambda name: math.prod(shapes[name]), default=None)
    is_series = largest is not None and sum(size > 1 for size in shapes[largest]) > 4
    return largest if len(shapes) == 1 or is_series or list(filter(is_scan, shapes)) == [largest] else None


def settings_in(fields: Json) -> Quantities:
    """Find the microscope's settings among a file's fields. The first key that gives a quantity counts."""
    found: Quantities = {}
    for quantity, ending in _KEYS.items():
        pattern = re.compile(rf"(^|[/@])({ending})(_(?P<unit>[a-z]+))?$", re.IGNORECASE)
        for key in fields:
            if quantity not in found and (match := pattern.search(key)):
                value = scalar(fields, key)
                unit = match["unit"] or _unit_of(fields, key) or _usual_unit(quantity, key, value)
                found |= paired({quantity: measured(quantity, value, unit, key)})
    return found


def axis_along(name: str, unit: str, coordinates: HostArray | None) -> Axis:
    """Describe an axis by its coordinates. It has a step only if they are evenly spaced."""
    if coordinates is None or coordinates.size < 2 or not np.isfinite(coordinates).all():
        return Axis(name, unit)
    steps = np.diff(coordinates.astype(np.float64))
    digits = 6 if coordinates.dtype == np.float32 else 12
    listed = tuple(float(f"{each:.{digits + 1}g}") for each in coordinates[:MOST_PARTS].tolist())
    axis = Axis(name, unit, offset=listed[0], coordinates=listed)
    if np.allclose(steps, steps.mean(), rtol=1e-2, atol=0):
        return axis._replace(step=float(f"{steps.mean():.{digits}g}"))
    return axis._replace(falls_unevenly=bool((steps < 0).all()))


def own_calibration(known: Json) -> Quantities:
    """Read back a calibration that `Calibration.known` gave, as our own exports record it."""
    found: dict[str, Measured | None] = {}
    for name, (paths, unit) in calibration.FIELDS.items():
        values = known.get(name) if len(paths) > 1 else [known.get(name)]
        for path, value in zip(paths, values if isinstance(values, list | tuple) else (), strict=False):
            found[path] = measured(path, value, unit, name)
    return paired(found) | _orientation(known, *calibration.ORIENTATION)


def _orientation(fields: Json, rotation_key: str, mirrored_key: str) -> Quantities:
    """Read an angle in degrees and a truth value, which netCDF holds as 0 or 1."""
    rotation, mirrored = scalar(fields, rotation_key), scalar(fields, mirrored_key)
    found = {calibration.ROTATION: Measured(float(rotation), rotation_key)} if is_finite(rotation) else {}
    if mirrored in (False, True):
        found[calibration.MIRRORED] = Measured(bool(mirrored), mirrored_key)
    return found


def _py4dstem_orientation(tree: Tree) -> Quantities:
    """Read py4DSTEM's rotation. It writes `QR_flip: False` into every file, which alone says nothing."""
    for key, value in _nearest_first(tree):
        if match := re.fullmatch(r"(.*calibration[/@])QR_(rotation(_degrees)?)", key):
            degrees, flip = f"{match[1]}QR_rotation_degrees", f"{match[1]}QR_flip"
            from_radians = {degrees: math.degrees(value)} if not match[3] and is_finite(value) else {}
            found = _orientation(from_radians | tree.fields, degrees, flip)
            turn = found.get(calibration.ROTATION)
            if not turn:
                return {}
            if scalar(tree.fields, flip) == 1:  # it swaps the axes, where we reverse the rows
                found[calibration.ROTATION] = turn._replace(value=turn.value - 90)
            return found
    return {}


def _unit_of(fields: Json, key: str) -> str:
    return text(fields, f"{key}@units") or text(fields, f"{key}@unit") or text(fields, f"{key}_units")


def _usual_unit(quantity: str, key: str, value: Any) -> str:
    """Return the unit that a value without one is taken to have, or "" if that is in doubt."""
    low, high = _DUBIOUS_VOLTAGES
    if quantity == calibration.VOLTAGE and is_positive(value) and not low < value < high:
        return "kV" if value <= low else "V"
    return _HYPERSPY_UNITS[quantity] if "Acquisition_instrument" in key else ""


def _nearest_first(tree: Tree) -> Iterator[tuple[str, Any]]:
    """Yield the file's fields, those nearest to the array first.

    Fields of another signal, and of the file that this one was made from, are skipped.
    """
    signal = re.match(r"(Experiments|signals)/[^/]+(?=/)", tree.name)
    for key in sorted(tree.fields, key=lambda key: -len(posixpath.commonprefix([key, tree.name]))):
        is_anothers = signal and re.match(rf"{signal[1]}/(?!{re.escape(signal[0].split('/')[1])}[/@])", key)
        if not is_anothers and "original_metadata" not in key:
            yield key, tree.fields[key]


def _hyperspy(tree: Tree) -> Labels | None:
    fields = tree.fields
    groups = [tree.beside(f"axis-{axis}") for axis in range(len(tree.shape))]
    if not tree.name.endswith("/data") or f"{groups[-1]}@navigate" not in fields:
        return None
    axes = []
    for group in groups:
        scale, offset = scalar(fields, f"{group}@scale"), _offset(fields, f"{group}@offset")
        name, unit = (text(fields, f"{group}@{key}").replace("_None_", "") for key in ("name", "units"))
        axis = (
            Axis(name, unit, scale, offset=offset)
            if is_finite(scale)
            else axis_along(name, unit, tree.numbers(f"{group}/axis"))
        )
        axes.append(axis._replace(navigates=bool(scalar(fields, f"{group}@navigate"))))
    return Labels(axes)


def _abtem(tree: Tree) -> Labels | None:
    """Read the attributes of the group around one of abTEM's arrays.

    Up to version 1.0.9 they were only the arguments from which abTEM would make the array again.
    """
    group, name = posixpath.split(tree.name)
    if not (named := re.fullmatch(r"array(\d+)", name)):
        return None
    about, arguments, kind = (
        tree.fields.get(f"{group}@{key}{named[1]}") for key in ("metadata", "kwargs", "type")
    )
    with suppress(LookupError, TypeError, AttributeError):
        if isinstance(about, dict):
            kind = about.get("type")
            listed = [about["axes"][f"axis_{axis}"] for axis in range(len(tree.shape))]
        elif isinstance(arguments, dict):
            about, steps = arguments["metadata"], arguments["sampling"]
            prefix, unit = ("k", "1/Å") if kind == "DiffractionPatterns" else ("", "Å")
            steps = steps["_value"] if isinstance(steps, dict) else steps  # as it writes a tuple
            own = [{"label": prefix + "xy"[axis], "units": unit, "sampling": steps[axis]} for axis in (0, 1)]
            listed = [*arguments["ensemble_axes_metadata"], *own]
        else:
            return None
        axes = list(map(_abtem_axis, listed))
        places = ((calibration.VOLTAGE, "energy", "eV"), (calibration.SEMIANGLE, "semiangle_cutoff", "mrad"))
        recorded = paired({path: measured(path, about.get(key), unit, key) for path, key, unit in places})
        labels = Labels(axes, recorded=recorded)
        if kind not in (None, "DiffractionPatterns"):  # its last axes, such as polar bins, are no camera's
            labels = replace(
                labels,
                axes=[*axes[:-2], Axis("kx"), Axis("ky")],
                unusual_scan=f"abTEM saved it as {kind!r}, and not as diffraction patterns",
            )
        return labels if len(axes) == len(tree.shape) else None
    return None


def _abtem_axis(about: Json) -> Axis:
    """Read one of abTEM's axes. One along which a parameter changes lists that parameter's values."""
    values = about.get("values")
    values = values.get("_value") if isinstance(values, dict) else values  # as it writes a tuple
    listed = tuple(values) if isinstance(values, list) and all(map(is_finite, values)) else ()
    name, unit, step = text(about, "label"), text(about, "units"), scalar(about, "sampling")
    return Axis(name, unit, step, offset=_offset(about, "offset"), coordinates=listed)


def _offset(fields: Json, key: str) -> float:
    value = scalar(fields, key)
    return float(value) if is_finite(value) else 0.0


def _emd(tree: Tree) -> Labels | None:
    """Read the labels of an EMD file. Berkeley's layout counts its axes from 1, and py4DSTEM's from 0."""
    fields = tree.fields
    first = 0 if tree.beside("dim0") in tree.fields else 1
    paths = [tree.beside(f"dim{axis + first}") for axis in range(len(tree.shape))]
    if not all(path in fields for path in paths):
        return None
    axes = [_axis_at(tree, path, text(fields, f"{path}@name")) for path in paths]
    for index, axis in enumerate(axes):  # py4DSTEM may keep a later calibration apart
        space = re.sub("_?[xy]$", "", axis.name)  # R or Q
        ending = re.compile(rf"calibration[/@]{re.escape(space)}_pixel_size$")
        key = next((key for key, _ in _nearest_first(tree) if ending.search(key)), "")
        if (unit := text(fields, key.removesuffix("size") + "units")) not in ("", "pixels"):
            axes[index] = axis._replace(unit=unit, step=scalar(fields, key))
    # HyperSpy writes its axes backwards, with those of the detector first.
    if f"{posixpath.dirname(tree.name)}@signal_type" in fields:
        axes = [axis._replace(navigates=index > 1) for index, axis in enumerate(axes)]
        return Labels(axes, is_column_major=True)
    return Labels(axes, recorded=_py4dstem_orientation(tree))


def _velox(tree: Tree) -> Labels | None:
    if not re.fullmatch("Data/Image/[^/]+/Data", tree.name) or len(tree.shape) != 3:
        return None
    labels = Labels(order="ky,kx,frame")
    stored = tree.numbers(tree.beside("Metadata"))
    with suppress(ValueError, TypeError, AttributeError, RecursionError):
        about = json.loads(np.asarray(stored, np.uint8).tobytes().rstrip(b"\0"))
        optics, image = about.get("Optics", {}), about.get("BinaryResult", {})
        found = {
            path: measured(path, float(optics.get(key, 0)), unit, f"Optics.{key}")
            for path, key, unit in (
                (calibration.VOLTAGE, "AccelerationVoltage", "V"),
                (calibration.CAMERA_LENGTH, "CameraLength", "m"),
            )
        }
        axes = [
            Axis("", str(image.get(f"PixelUnit{axis}")), float(image.get("PixelSize", {}).get(side, 0)))
            for axis, side in (("Y", "height"), ("X", "width"))
        ]
        started = about.get("Acquisition", {}).get("AcquisitionStartDatetime", {}).get("DateTime", 0)
        return replace(labels, axes=[*axes, Axis()], recorded=paired(found), acquired=iso_date(int(started)))
    return labels


def _own_export(tree: Tree) -> Labels | None:
    known = tree.fields.get(f"{tree.name}@calibration")
    if f"{tree.name}@flagged_pixels" not in tree.fields or not isinstance(known, dict):
        return None
    return Labels(order="y,x,ky,kx", recorded=own_calibration(known)) if len(tree.shape) == 4 else None


def _nexus(tree: Tree) -> Labels | None:
    group = posixpath.dirname(tree.name)
    given = tree.fields.get(f"{group}@axes", tree.fields.get(f"{tree.name}@axes"))
    names = re.split("[:,]", given) if isinstance(given, str) else given
    if not isinstance(names, list) or len(names) != len(tree.shape):
        return None
    names = [name.strip(" .") if isinstance(name, str) else "" for name in names]
    return Labels([_axis_at(tree, tree.beside(name), name) if name else Axis() for name in names])


def _coordinates(tree: Tree) -> Labels | None:
    """Read axes from HDF5's dimension scales, which netCDF uses, or from Zarr's names of dimensions."""
    if not any(tree.dimensions):
        return None
    axes = [_axis_at(tree, path, posixpath.basename(path)) for path in tree.dimensions]
    return Labels(axes)


def _matlab(tree: Tree) -> Labels | None:
    return Labels(is_column_major=True) if f"{tree.name}@MATLAB_class" in tree.fields else None


def _axis_at(tree: Tree, path: str, name: str) -> Axis:
    coordinates = tree.numbers(path) if path else None
    scale = scalar(tree.fields, f"{path}@scale_factor")
    if coordinates is not None and is_finite(scale):
        coordinates = coordinates * float(scale)
    if coordinates is not None and (offset := _offset(tree.fields, f"{path}@add_offset")):
        coordinates = coordinates + offset
    return axis_along(name, _unit_of(tree.fields, path), coordinates)


def _with_stempy_scan(tree: Tree, labels: Labels) -> Labels:
    sizes = as_raster(tree.fields.get(f"{tree.name}@scan_dimensions"))
    if not sizes or len(tree.shape) != 3:
        return labels
    positions = tree.numbers(tree.beside("scan_positions"))
    is_in_order = positions is None or bool((np.diff(positions.astype(np.int64)) == 1).all())
    return replace(
        labels,
        order="frame,ky,kx",
        scan=Declared((sizes[1], sizes[0]), "attribute", "its scan_dimensions attribute"),
        unusual_scan=None if is_in_order else "its scan_positions are not in raster order",
    )
