"""Handing a scan to HyperSpy, py4DSTEM and xarray, with its calibration in their conventions."""

import copy
import importlib
import importlib.util
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from qem_dask.analysis.masks import Point
from qem_dask.analysis.phase import reciprocal_steps, wavelength_a
from qem_dask.errors import TooLargeError, UsageError
from qem_dask.format.calibration import AXES, axis_scales, read_calibration
from qem_dask.sources.source import Source
from qem_dask.util.extras import install_line
from qem_dask.util.fields import Json
from qem_dask.util.memory import HostArray, available_memory
from qem_dask.util.text import size_text, unit_sign, warn_user

_TEM_FIELDS = {
    "voltage_kv": "beam_energy",
    "semiangle_mrad": "convergence_angle",
    "camera_length_mm": "camera_length",
    "rotation_deg": "scan_rotation",
    "mirrored": "mirrored",
}
_PY4DSTEM_UNITS = {"angstrom": "A", "1/angstrom": "A^-1", "mrad": "mrad"}


def import_package(module: str, method: str) -> ModuleType:
    """Import what a method of `Scan` needs, or raise a `UsageError` that says how to install it."""
    package = module.partition(".")[0]
    if not importlib.util.find_spec(package):
        raise UsageError(f"{method} needs the {package} package. Install it with: {install_line(package)}")
    return importlib.import_module(module)


def middle_of(source: Source) -> Point:
    return (source.shape[2] - 1) / 2, (source.shape[3] - 1) / 2


def signal_dictionary(source: Source, data: Any, origin: Point = (0, 0), *, for_pyxem: bool = False) -> Json:
    """Describe a scan as HyperSpy's readers do. `origin` is the detector pixel whose coordinates are 0.

    pyxem also needs the wavelength, and converts reciprocal lengths only from its own spelling.
    """
    calibration = read_calibration(source.scientific)
    path = Path(source.name)
    axes = []
    for index, (name, step, unit) in enumerate(axis_scales(calibration)):
        axis = {"name": name, "size": source.shape[index], "index_in_array": index, "navigate": index < 2}
        axis["offset"] = 0 if index < 2 else 0 - origin[index - 2] * (step or 1)  # never -0.0
        if step and unit:
            axis |= {
                "scale": step,
                "units": "A^-1" if for_pyxem and unit == "1/angstrom" else unit_sign(unit),
            }
        axes.append(axis)
    known = calibration.known()
    microscope = {field: known[name] for name, field in _TEM_FIELDS.items() if name in known}
    if for_pyxem and calibration.voltage_kv:
        microscope["wavelength"] = wavelength_a(calibration.voltage_kv)
    metadata: Json = {
        "General": {"title": path.stem, "original_filename": path.name},
        "Signal": {"signal_type": ""},
        "Acquisition_instrument": {"TEM": microscope},
    }
    if sample := source.scientific.get("sample"):
        metadata["Sample"] = _hyperspy_sample(sample)
    original = copy.deepcopy(source.scientific)
    return {"data": data, "axes": axes, "metadata": metadata, "original_metadata": original}


def _hyperspy_sample(sample: Json) -> Json:
    """Return the specimen's fields, with the `description` that HyperSpy expects."""
    words = sample.get("description") or sample.get("name") or sample.get("id")
    return copy.deepcopy(sample) | {"description": words or ", ".join(sample.get("components", ()))}


def hyperspy_signal(hyperspy: ModuleType, source: Source, data: Any, origin: Point) -> Any:
    """Return a lazy signal, which is one of electron diffraction if pyxem is installed."""
    has_pyxem = bool(importlib.util.find_spec("pyxem"))
    dictionary = signal_dictionary(source, data, origin, for_pyxem=has_pyxem)
    signal = hyperspy.signals.Signal2D(**dictionary).as_lazy()
    if has_pyxem:
        signal.set_signal_type("electron_diffraction")
    return signal


def check_fits_in_memory(source: Source) -> None:
    """Raise `TooLargeError` if the decoded scan is larger than the free memory."""
    size = source.frames * source.valid.size * source.dtype.itemsize
    room = available_memory()
    if size > room:
        raise TooLargeError(
            f"py4DSTEM holds all counts in memory: {size_text(size)} for {source.name}, and "
            f"{size_text(room)} is free. Make it smaller first, as with "
            "scan.derive(crop=np.s_[:128, :128], bin=4).to_py4dstem()."
        )


def py4dstem_cube(py4dstem: ModuleType, source: Source, data: HostArray, origin: Point | None) -> Any:
    """Return a `DataCube` with the scan's steps, origin and rotation."""
    cube = py4dstem.DataCube(data)
    if origin:
        cube.calibration.set_origin(tuple(np.full(source.shape[:2], at) for at in origin))
    for name, value in py4dstem_settings(source).items():
        getattr(cube.calibration, f"set_{name}")(value)
    return cube


def py4dstem_settings(source: Source) -> Json:
    """Return the scan's steps and rotation, by their names in py4DSTEM's `Calibration`."""
    calibration = read_calibration(source.scientific)
    # py4DSTEM's crystallography takes the detector's step for 1/angstrom, whatever unit it is told.
    scales = list(axis_scales(replace(calibration, detector_sampling_inv_a=reciprocal_steps(calibration))))
    # py4DSTEM mirrors by swapping the axes, which is to reverse the rows and turn back by a right angle.
    settings: Json = {"QR_flip": bool(calibration.mirrored)}
    if calibration.rotation_deg is not None:
        settings["QR_rotation_degrees"] = calibration.rotation_deg + (90 if calibration.mirrored else 0)
    if calibration.detector_sampling_mrad and not calibration.voltage_kv:
        warn_user(
            f"{source.name} records no voltage, so py4DSTEM gets its detector step in mrad. "
            "Its orientation matching needs 1/angstrom: record the voltage with amend."
        )
    for part, letter, (rows, columns) in (("scan", "R", scales[:2]), ("detector", "Q", scales[2:])):
        if not (rows.step and columns.step and rows.unit):
            continue
        if np.isclose(rows.step, columns.step, rtol=1e-6, atol=0):
            settings[f"{letter}_pixel_size"] = rows.step
            settings[f"{letter}_pixel_units"] = _PY4DSTEM_UNITS[rows.unit]
        else:
            warn_user(
                f"py4DSTEM has one {part} step, and {source.name} has two: {rows.step:g} and "
                f"{columns.step:g} {rows.unit}. That one stays in pixels; set it in cube.calibration."
            )
    return settings


def labelled_array(xarray: ModuleType, source: Source, data: Any) -> Any:
    """Return a `DataArray` with calibrated coordinates, and the flags as the coordinate `valid`."""
    calibration = read_calibration(source.scientific)
    coordinates: dict[str, Any] = {
        name: (name, np.arange(size) * (step or 1), {"units": unit} if unit else {})
        for (name, step, unit), size in zip(axis_scales(calibration), source.shape, strict=True)
    }
    coordinates["valid"] = (AXES[2:], source.valid.copy())
    # netCDF has no boolean attributes.
    known = {
        name: int(each) if isinstance(each, bool) else each for name, each in calibration.known().items()
    }
    return xarray.DataArray(data, coordinates, AXES, "counts", known)
