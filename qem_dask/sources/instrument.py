"""What a Dectris master says about the detector: calibration, planned frames and the mask."""

import os
from pathlib import Path

import h5py
import numpy as np

from qem_dask.errors import SourceError
from qem_dask.format import calibration
from qem_dask.format.calibration import Measured, Quantities
from qem_dask.format.encoding import Mask
from qem_dask.format.fields import Json, is_positive
from qem_dask.sources.hdf5 import locate, open_hdf5, open_object
from qem_dask.sources.inventory import scalar, text, whole_number
from qem_dask.sources.layouts import DETECTOR, SPECIFIC
from qem_dask.text import reason, shape_text

# Each table gives a unit's size in the unit that the format wants, as a power of ten.
Units = dict[str, int]
MICRO = ("u", "µ", "μ")
TIME_UNITS: Units = {"s": 6, "ms": 3, **{f"{micro}s": 0 for micro in MICRO}}
_ENERGY_UNITS: Units = {"eV": -3, "keV": 0}
# Software that streams frames asks for the most triggers there can be, and stops when it likes.
_OPEN_ENDED = 2**24 - 1


def measure(fields: Json, key: str, units: Units, default_unit: str = "", file: str = "") -> Measured | None:
    """None unless the value is finite, above 0 and in a known unit."""
    value, unit = scalar(fields, key), text(fields, f"{key}@units") or default_unit
    if not is_positive(value) or unit not in units:
        return None
    power = units[unit]
    scaled = value * 10.0**power if power >= 0 else value / 10.0**-power
    # Fifteen digits keep 2.5e-11 m from becoming 0.24999999999999997 angstrom.
    return (
        Measured(float(f"{scaled:.15g}"), f"{file}: {key}" if file else key) if is_positive(scaled) else None
    )


def is_arina(fields: Json) -> bool:
    return "arina" in text(fields, f"{DETECTOR}/description").lower()


def master_calibration(fields: Json) -> Quantities:
    # On an ARINA, photon_energy is the electron energy; elsewhere it is a threshold setting.
    choices = {
        calibration.VOLTAGE: (
            measure(fields, f"{DETECTOR}/incident_energy", _ENERGY_UNITS),
            measure(fields, "entry/instrument/beam/incident_energy", _ENERGY_UNITS),
            measure(fields, f"{SPECIFIC}/photon_energy", _ENERGY_UNITS, "eV") if is_arina(fields) else None,
        ),
        calibration.DWELL_TIME: (
            measure(fields, f"{DETECTOR}/count_time", TIME_UNITS, "s"),
            measure(fields, f"{DETECTOR}/frame_time", TIME_UNITS, "s"),
        ),
    }
    return {path: first for path, found in choices.items() if (first := next(filter(None, found), None))}


def planned_frames(fields: Json) -> int | None:
    triggers = whole_number(fields, f"{SPECIFIC}/ntrigger")
    images = whole_number(fields, f"{SPECIFIC}/nimages") or 1
    return triggers * images if triggers and max(triggers, images) < _OPEN_ENDED else None


def read_mask(master: Path, channel: str | None, detector: tuple[int, int]) -> tuple[Mask, str | None]:
    """The usable pixels, and a warning if the mask is not as a detector writes it."""
    groups = ([f"{DETECTOR}/{channel}_channel"] if channel else []) + [SPECIFIC, DETECTOR]
    problem = "has no pixel mask"
    try:
        with open_hdf5(master) as file:
            for location in filter(None, (locate(file, f"{group}/pixel_mask") for group in groups)):
                with open_object(file, location) as mask:
                    if problem := _mask_problem(mask, detector):
                        break
                    odd_type = mask.dtype.newbyteorder("=") != np.uint32
                    warning = (
                        f"{master} has a pixel mask of {mask.dtype}, not uint32. Non-zero pixels are flagged."
                    )
                    return mask[()] == 0, warning if odd_type else None
    except SourceError as error:
        problem = f"has a pixel mask that cannot be read ({error})"
    return np.ones(detector, bool), f"{master} {problem}, so it flags no pixel. --mask can flag some."


def _mask_problem(mask: object, detector: tuple[int, int]) -> str:
    if not isinstance(mask, h5py.Dataset) or mask.dtype.kind not in "buif" or mask.is_virtual:
        return "has a pixel mask that is not a plain array of numbers"
    if mask.shape != detector:
        return f"has a {shape_text(mask.shape or (0,))} pixel mask for {shape_text(detector)} frames"
    return ""


def read_added_flags(given: object, detector: tuple[int, int]) -> Mask:
    """The pixels that a user's mask flags: a .npy file or an array, non-zero where flagged."""
    advice = f"Give a {shape_text(detector)} array of numbers in a .npy file, non-zero for flagged pixels."
    name = os.path.expanduser(given) if isinstance(given, str | os.PathLike) else None
    try:
        mask = np.lib.format.open_memmap(name, "r") if name is not None else np.asarray(given)
    except (OSError, ValueError, EOFError) as error:
        raise SourceError(f"Cannot read the mask {name or 'array'}: {reason(error)}. {advice}") from None
    if mask.shape != detector or mask.dtype.kind not in "buif":
        raise SourceError(f"The mask {name or 'array'} is {shape_text(mask.shape)} {mask.dtype}. {advice}")
    return np.array(mask != 0)
