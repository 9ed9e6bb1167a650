"""Lay out HyperSpy's .hspy and py4DSTEM's .emd: a scan's calibration, and an empty array for its frames.

The array is not compressed. HyperSpy comes without HDF5's plugins, and gzip, which it could read, takes
over ten times as long to write.
"""

import json
import math
import uuid

import h5py
import numpy as np

from qem_dask.analysis.derived_metadata import changes_of
from qem_dask.analysis.masks import Point
from qem_dask.exports import handoffs
from qem_dask.format.calibration import read_calibration
from qem_dask.sources.source import Source
from qem_dask.util.fields import Json
from qem_dask.util.text import escaped

_HSPY_VERSION = "3.3"
_EMD_KINDS = {bool: "bool", str: "string", np.ndarray: "array"}  # anything else is a number


def hspy_group(file: h5py.File, source: Source, origin: Point | None) -> h5py.Group:
    """Describe a scan as one HyperSpy signal. Returns the group that takes the array."""
    signal = handoffs.signal_dictionary(source, None, origin or handoffs.middle_of(source), for_pyxem=True)
    file.attrs.update(file_format="HyperSpy", file_format_version=_HSPY_VERSION)
    group = file.create_group("Experiments/scan")
    for axis in signal["axes"]:
        index = axis.pop("index_in_array")
        _write_tree(group.create_group(f"axis-{index}"), {"_type": "UniformDataAxis", "scale": 1.0} | axis)
    metadata = signal["metadata"] | {"Signal": {"signal_type": "electron_diffraction"}}
    if dwell_time_us := read_calibration(source.scientific).dwell_time_us:
        metadata["Acquisition_instrument"]["TEM"]["dwell_time"] = dwell_time_us / 1e6
    _write_tree(group.create_group("metadata"), metadata)
    # Our extensions hold whole files, which only `restore` can use.
    original = {key: value for key, value in source.scientific.items() if key != "extensions"}
    group.create_group("original_metadata").attrs["scientific_metadata"] = json.dumps(original)
    return group


def _write_tree(group: h5py.Group, tree: Json) -> None:
    """Write nested dictionaries as groups with attributes. What no attribute can hold becomes JSON."""
    for key, value in tree.items():
        name = escaped(key).replace("/", "-").lstrip(".") or "-"
        if isinstance(value, dict):
            _write_tree(group.require_group(name), value)
        elif isinstance(value, str):
            group.attrs[name] = escaped(value)
        else:
            is_number = np.isscalar(value) and np.asarray(value).dtype.kind in "buif"
            group.attrs[name] = value if is_number else json.dumps(value)


def emd_group(file: h5py.File, source: Source, origin: Point | None) -> h5py.Group:
    """Describe a scan as one py4DSTEM `DataCube`, in EMD 1.0. Returns the group that takes the array."""
    file.attrs.update(emd_group_type="file", version_major=1, version_minor=0, UUID=str(uuid.uuid4()))
    file.attrs.update(authoring_program="qem_dask", authoring_user="")
    root = _emd_node(file, "datacube_root", "root", "Root")
    cube = _emd_node(root, "datacube", "array", "DataCube")

    settings: Json = {
        "R_pixel_size": 1,
        "R_pixel_units": "pixels",
        "Q_pixel_size": 1,
        "Q_pixel_units": "pixels",
    }
    settings |= handoffs.py4dstem_settings(source)
    for index, name in enumerate(("Rx", "Ry", "Qx", "Qy")):
        # Two coordinates stand for evenly spaced ones.
        axis = cube.create_dataset(f"dim{index}", data=[0.0, settings[f"{name[0]}_pixel_size"]])
        axis.attrs.update(name=name, units=settings[f"{name[0]}_pixel_units"])

    # py4DSTEM's setters derive these, and its reader does not.
    if "QR_rotation_degrees" in settings:
        settings["QR_rotation"] = math.radians(settings["QR_rotation_degrees"])
    for name, at in zip(("qx0", "qy0"), origin or (), strict=False):
        everywhere = np.full(source.shape[:2], float(at))
        settings |= {name: everywhere, f"{name}_mean": float(at), f"{name}_shift": everywhere - at}
    bundle = root.create_group("metadatabundle")
    bundle.attrs["emd_group_type"] = "metadatabundle"
    calibration = _emd_node(bundle, "calibration", "metadata", "Calibration")
    _write_emd_values(calibration, settings | {"_root_treepath": ""})
    targets = calibration.create_group("_target_paths")
    targets.attrs.update(type="list_of_strings", length=1)
    targets["0"] = "/datacube"
    microscope = _emd_node(bundle, "microscope", "metadata", "Metadata")
    known = read_calibration(source.scientific).known()
    _write_emd_values(
        microscope,
        {name: np.array(each) if isinstance(each, tuple) else each for name, each in known.items()},
    )
    return cube


def _emd_node(parent: h5py.Group, name: str, kind: str, python_class: str) -> h5py.Group:
    group = parent.create_group(name)
    group.attrs.update(emd_group_type=kind, python_class=python_class)
    return group


def _write_emd_values(group: h5py.Group, values: Json) -> None:
    for name, value in values.items():
        group.create_dataset(name, data=value).attrs["type"] = _EMD_KINDS.get(type(value), "number")


def new_array(group: h5py.Group, source: Source, tile: tuple[int, int]) -> h5py.Dataset:
    """Create the array of frames, in chunks of `tile` scan positions that have their places in the file.

    The mask and the calibration are recorded as `to_xarray` records them, which is how we read them back.
    """
    group["valid"] = source.valid.astype(np.uint8)
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    chunks = (*tile, *source.shape[2:])
    array = group.create_dataset(
        "data", source.shape, source.dtype, chunks=chunks, dcpl=settings, fill_time="never"
    )
    array.attrs.update(
        read_calibration(source.scientific).known(), units="pixel intensity", coordinates="valid"
    )
    if changes := changes_of(source.scientific):
        array.attrs["processing"] = json.dumps(changes)
    return array
