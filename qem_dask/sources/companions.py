"""The files that scan software leaves beside a master."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from qem_dask.errors import SourceError
from qem_dask.format import calibration
from qem_dask.format.calibration import Measured, Quantities
from qem_dask.format.fields import Json
from qem_dask.sources import names
from qem_dask.sources.hdf5 import linked_path, open_hdf5
from qem_dask.sources.instrument import MICRO, TIME_UNITS, Units, measure
from qem_dask.sources.inventory import Inventory, scalar, take_inventory, text, whole_number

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
    stems = ((master, names.stem_of(master)), (first_shard, names.shard_stem(first_shard)))
    for ending in (names.NXEM_ENDING, ".h5"):  # only the first kind can tell of a serpentine scan
        paths += [neighbour.with_name(stem + ending) for neighbour, stem in stems if stem]
    return [path for path in dict.fromkeys(paths) if path != master and path.is_file()]


def read_companion(path: Path) -> Companion:
    try:
        with open_hdf5(path) as file:
            inventory = take_inventory(file)
    except SourceError as error:
        return Companion(path, unreadable=str(error))
    companion = _interpreted(path, inventory.fields)
    return replace(companion, linked_files=frozenset(names.files_named_in(path, inventory)))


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
