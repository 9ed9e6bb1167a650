"""What a master, and the companions that scan software leaves beside it, say about the instrument."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import h5py
import numpy as np

from qem_dask.errors import SourceError
from qem_dask.format import calibration
from qem_dask.format.calibration import Measured, Quantities
from qem_dask.sources.hdf5.checked import read_whole
from qem_dask.sources.hdf5.inventory import Inventory, scalar, take_inventory, text, whole_number
from qem_dask.sources.hdf5.layouts import DETECTOR, NXEM_ENDING, SPECIFIC, files_named_in, shard_stem, stem_of
from qem_dask.sources.hdf5.opening import linked_path, locate, open_hdf5, open_object
from qem_dask.support.fields import Json, is_positive
from qem_dask.support.memory import Mask
from qem_dask.support.text import shape_text

# Each table gives a unit's size in the unit that the format wants, as a power of ten.
Units = dict[str, int]
MICRO = ("u", "µ", "μ")
TIME_UNITS: Units = {"s": 6, "ms": 3, **{f"{micro}s": 0 for micro in MICRO}}
_ENERGY_UNITS: Units = {"eV": -3, "keV": 0}
# Software that streams frames asks for the most triggers there can be, and stops when it likes.
_OPEN_ENDED = 2**24 - 1
NXEM_LINK = "entry/instrument/electron_microscope"
NXEM_GROUP, STEM_GROUP = "electron_microscope", "STEM Metadata"
_REGULAR = f"{NXEM_GROUP}/scan_controller/regular_scan"
# The fields that give the scan's rows and columns.
NXEM_SIZES = (f"{_REGULAR}/n_pixels_y", f"{_REGULAR}/n_pixels_x")
STEM_SIZES = (f"{STEM_GROUP}@NumPixelsY", f"{STEM_GROUP}@NumPixelsX")
_STEP_UNITS: Units = {
    "m": 10,
    "nm": 1,
    "angstrom": 0,
    "Å": 0,
    "\u212b": 0,
    **{f"{micro}m": 4 for micro in MICRO},
}
_ANGLE_UNITS: Units = {"rad": 3, "mrad": 0}
_VOLTAGE_UNITS: Units = {"V": -3, "kV": 0}
_LENGTH_UNITS: Units = {"m": 3, "cm": 1, "mm": 0}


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
                    return read_whole(mask) == 0, warning if odd_type else None
    except SourceError as error:
        problem = f"has a pixel mask that cannot be read ({error})"
    return np.ones(detector, bool), f"{master} {problem}, so it flags no pixel. --mask can flag some."


def _mask_problem(mask: object, detector: tuple[int, int]) -> str:
    if not isinstance(mask, h5py.Dataset) or mask.dtype.kind not in "buif" or mask.is_virtual:
        return "has a pixel mask that is not a plain array of numbers"
    if mask.shape != detector:
        return f"has a {shape_text(mask.shape or (0,))} pixel mask for {shape_text(detector)} frames"
    return ""


@dataclass(frozen=True)
class Companion:
    path: Path
    fields: Json = field(default_factory=dict)
    raster: tuple[int, int] | None = None
    recorded: Quantities = field(default_factory=dict)
    serpentine: bool = False
    unusual_scan: str | None = None  # why the frames are not one raster
    unreadable: str | None = None
    linked_files: frozenset[Path] = frozenset()

    def reverses_rows_of(self, raster: tuple[int, int]) -> bool:
        """Reversing rows of another length than the scan's own would scramble the frames."""
        return self.serpentine and (self.raster or raster)[1] == raster[1]


def companion_paths(master: Path, inventory: Inventory, first_shard: Path) -> list[Path]:
    """Those that exist, the one to take calibration from first. A renamed master goes by its shards."""
    link = inventory.linked_files.get(NXEM_LINK)
    paths = [linked_path(master, link.filename)] if link else []
    stems = ((master, stem_of(master)), (first_shard, shard_stem(first_shard)))
    for ending in (NXEM_ENDING, ".h5"):  # only the first kind can tell of a serpentine scan
        paths += [neighbour.with_name(stem + ending) for neighbour, stem in stems if stem]
    return [path for path in dict.fromkeys(paths) if path != master and path.is_file()]


def read_companion(path: Path) -> Companion:
    try:
        with open_hdf5(path) as file:
            inventory = take_inventory(file)
    except SourceError as error:
        return Companion(path, unreadable=str(error))
    companion = _interpreted(path, inventory.fields)
    return replace(companion, linked_files=frozenset(files_named_in(path, inventory)))


def _interpreted(path: Path, fields: Json) -> Companion:
    if nxem := {key: value for key, value in fields.items() if key.startswith(f"{NXEM_GROUP}/")}:
        return _nxem_companion(path, nxem)
    if stem := {key: value for key, value in fields.items() if key.startswith(f"{STEM_GROUP}@")}:
        return _stem_companion(path, stem)
    return Companion(path, unreadable=f"{path} holds no scan metadata.")


def _raster(fields: Json, rows_key: str, columns_key: str) -> tuple[int, int] | None:
    rows, columns = whole_number(fields, rows_key), whole_number(fields, columns_key)
    return (rows, columns) if rows and columns else None


def _known(found: dict[str, Measured | None]) -> Quantities:
    """A step needs both of its axes."""
    for pair in (calibration.SCAN_STEP, calibration.DETECTOR_STEP):
        if not all(found.get(path) for path in pair):
            found = found | dict.fromkeys(pair)
    return {path: measured for path, measured in found.items() if measured}


def _nxem_companion(path: Path, fields: Json) -> Companion:
    tables = {
        calibration.VOLTAGE: _VOLTAGE_UNITS,
        calibration.SEMIANGLE: _ANGLE_UNITS,
        calibration.CAMERA_LENGTH: _LENGTH_UNITS,
        calibration.DWELL_TIME: TIME_UNITS,
        **dict.fromkeys(calibration.SCAN_STEP, _STEP_UNITS),
        **dict.fromkeys(calibration.DETECTOR_STEP, _ANGLE_UNITS),
    }
    found = {
        quantity: measure(
            fields,
            f"{NXEM_GROUP}/{quantity.replace('_row', '_y').replace('_column', '_x')}",
            units,
            file=path.name,
        )
        for quantity, units in tables.items()
    }
    kind = text(fields, f"{NXEM_GROUP}/scan_controller/scan_type").lower()
    pattern = text(fields, f"{_REGULAR}/scan_pattern").lower()
    repeats = whole_number(fields, f"{_REGULAR}/n_frames") or 1
    unusual = None
    if kind not in ("", "regular"):
        unusual = f"the scan is irregular (scan_type is {kind!r}), so its positions form no grid"
    elif repeats > 1:
        unusual = f"the scan was repeated {repeats} times (n_frames)"
    elif pattern not in ("", "raster", "serpentine"):
        unusual = f"the scan pattern is {pattern!r}, neither raster nor serpentine"
    raster = _raster(fields, *NXEM_SIZES)
    return Companion(path, fields, raster, _known(found), pattern == "serpentine" and not unusual, unusual)


def _stem_companion(path: Path, fields: Json) -> Companion:
    found = {
        calibration.VOLTAGE: measure(fields, f"{STEM_GROUP}@High Tension", _VOLTAGE_UNITS, "V", path.name),
        calibration.CAMERA_LENGTH: measure(
            fields, f"{STEM_GROUP}@Camera Length", _LENGTH_UNITS, "m", path.name
        ),
    }
    step = measure(fields, f"{STEM_GROUP}@Pixel Size", _STEP_UNITS, "nm", path.name)
    if scalar(fields, f"{STEM_GROUP}@IsPixelSizeCalibrated") == 1:
        found |= dict.fromkeys(calibration.SCAN_STEP, step)
    elif step:
        fields = fields | {"scan_sampling_nominal_A": step.value}
    return Companion(path, fields, _raster(fields, *STEM_SIZES), _known(found))
