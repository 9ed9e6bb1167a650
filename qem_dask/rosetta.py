"""The reader that HyperSpy calls, in RosettaSciIO's form."""

from typing import Any

from qem_dask.api import opening
from qem_dask.format.calibration import axis_scales
from qem_dask.sources.options import PathLike
from qem_dask.text import unit_sign

_TEM_FIELDS = {
    "voltage_kv": "beam_energy",
    "semiangle_mrad": "convergence_angle",
    "camera_length_mm": "camera_length",
}


def file_reader(filename: PathLike, lazy: bool = False, **options: Any) -> list[dict[str, Any]]:
    """For `hs.load(path, file_format=qem_dask)`. `options` are those of `qem_dask.open`."""
    scan = opening.open(filename, **options)
    axes = [
        {"name": name, "size": scan.shape[index], "index_in_array": index, "navigate": index < 2, "offset": 0}
        | ({"scale": step, "units": unit_sign(unit)} if step and unit else {})
        for index, (name, step, unit) in enumerate(axis_scales(scan.calibration))
    ]
    known = scan.calibration.known()
    microscope = {field: known[name] for name, field in _TEM_FIELDS.items() if name in known}
    metadata = {
        "General": {"title": scan.path.stem, "original_filename": scan.path.name},
        "Signal": {"signal_type": ""},
        "Acquisition_instrument": {"TEM": microscope},
    }
    data = scan.to_dask() if lazy else scan[...]
    return [{"data": data, "axes": axes, "metadata": metadata, "original_metadata": scan.metadata}]
