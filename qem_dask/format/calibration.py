"""The conditions of an acquisition: its calibration and its date.

This module says where each quantity stands in `scientific_metadata` and in which unit, and converts values to
that form from the units and dates that source files use.
"""

import math
import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, NamedTuple

from qem_dask.format.envelope import additions, with_additions
from qem_dask.util.fields import Json, is_finite, is_positive, text

AXES = ("scan_row", "scan_column", "detector_row", "detector_column")

VOLTAGE = "electron_source/accelerating_voltage"
BEAM_ENERGY = "electron_source/beam_energy"
SEMIANGLE = "illumination_system/semi_convergence_angle"
DWELL_TIME = "scan_controller/regular_scan/dwell_time"
CAMERA_LENGTH = "imaging_system/camera_length"
SCAN_STEP = tuple(f"scan_controller/regular_scan/pixel_size_{axis}" for axis in ("row", "column"))
DETECTOR_STEP = tuple(f"imaging_system/reciprocal_pixel_size_{axis}" for axis in ("row", "column"))
AXIS_STEPS = (*SCAN_STEP, *DETECTOR_STEP)
# The format has no place for these two, so they are among our additions.
ROTATION, MIRRORED = "rotation_deg", "mirrored"
ORIENTATION = (ROTATION, MIRRORED)

UNITS: dict[str, tuple[str, ...]] = {
    VOLTAGE: ("kV",),
    BEAM_ENERGY: ("keV",),
    SEMIANGLE: ("mrad",),
    DWELL_TIME: ("us",),
    CAMERA_LENGTH: ("mm",),
    **dict.fromkeys(SCAN_STEP, ("angstrom",)),
    **dict.fromkeys(DETECTOR_STEP, ("mrad", "1/angstrom")),
}
SCAN_STEP_OVERRIDE_RANGE = (1e-4, 1e4)
VOLTAGE_RANGE = (0.5, 5000)  # in kV. Usual voltages fall outside it if they are in volts or megavolts
NOMINAL_STEP_KEY = "scan_sampling_nominal_A"  # in `source_metadata`: a step that is marked as uncalibrated


class Measured(NamedTuple):
    """The value of a quantity, and where it was found."""

    value: float
    evidence: str
    unit: str = ""  # by default the first of its path


Quantities = dict[str, Measured]
# The paths and the unit of each field of `Calibration`.
FIELDS: dict[str, tuple[tuple[str, ...], str]] = {
    "voltage_kv": ((VOLTAGE,), "kV"),
    "semiangle_mrad": ((SEMIANGLE,), "mrad"),
    "dwell_time_us": ((DWELL_TIME,), "us"),
    "camera_length_mm": ((CAMERA_LENGTH,), "mm"),
    "scan_sampling_a": (SCAN_STEP, "angstrom"),
    "detector_sampling_mrad": (DETECTOR_STEP, "mrad"),
    "detector_sampling_inv_a": (DETECTOR_STEP, "1/angstrom"),
}


def allowed_instead(path: str, value: float) -> str | None:
    """Describe the values that a quantity may have, if `value` is impossible. Else return None."""
    ranges = {VOLTAGE: VOLTAGE_RANGE} | dict.fromkeys(SCAN_STEP, SCAN_STEP_OVERRIDE_RANGE)
    lowest, highest = ranges.get(path, (value, value))
    if lowest <= value <= highest:
        return None
    is_volts = path == VOLTAGE and lowest <= value / 1000 <= highest
    hint = f" (for {value:g} volts, give {value / 1000:g})" if is_volts else ""
    return f"from {lowest:g} to {highest:g} {UNITS[path][0]}{hint}"


def paired(found: Mapping[str, Measured | None]) -> Quantities:
    """Keep the quantities that are known. A step counts only if both of its axes are, in one unit."""
    known = {path: measured for path, measured in found.items() if measured}
    for row, column in (SCAN_STEP, DETECTOR_STEP):
        if not (row in known and column in known and known[row].unit == known[column].unit):
            known = {path: measured for path, measured in known.items() if path not in (row, column)}
    return known


@dataclass(frozen=True)
class Calibration:
    """The calibration of a scan, with a user's overrides applied. What is not known is None.

    Attributes
    ----------
    voltage_kv : float or None
        The accelerating voltage, in kilovolts.
    semiangle_mrad : float or None
        The probe's convergence semi-angle, in milliradians.
    dwell_time_us : float or None
        The time at each scan position, in microseconds.
    camera_length_mm : float or None
        The camera length, in millimetres.
    scan_sampling_a : (float, float) or None
        The step between scan rows, and between scan columns, in angstrom.
    detector_sampling_mrad : (float, float) or None
        The step between detector rows, and between detector columns, in milliradians.
    detector_sampling_inv_a : (float, float) or None
        The detector's steps in inverse angstrom. A scan records them in one of the two units.
    rotation_deg : float or None
        The angle that turns the detector's axes onto the scan's: anticlockwise, with row 0 on top.
    mirrored : bool or None
        Whether the detector's rows must be reversed before that rotation.

    Examples
    --------
    >>> qem_dask.open("scans/standard.qem").calibration.voltage_kv
    200.0
    """

    voltage_kv: float | None = None
    semiangle_mrad: float | None = None
    dwell_time_us: float | None = None
    camera_length_mm: float | None = None
    scan_sampling_a: tuple[float, float] | None = None
    detector_sampling_mrad: tuple[float, float] | None = None
    detector_sampling_inv_a: tuple[float, float] | None = None
    rotation_deg: float | None = None
    mirrored: bool | None = None

    def known(self) -> dict[str, float | tuple[float, float]]:
        """Return the quantities that are known.

        Returns
        -------
        dict
            Each field that is not None, by its name.

        Examples
        --------
        >>> qem_dask.Calibration(voltage_kv=200.0).known()
        {'voltage_kv': 200.0}
        """
        return {name: value for name, value in vars(self).items() if value is not None}


class AxisScale(NamedTuple):
    """One of a scan's four axes, with its step if that is known."""

    name: str
    step: float | None
    unit: str | None


def axis_scales(calibration: Calibration) -> Iterator[AxisScale]:
    """Yield the scale of each of the four axes. Reciprocal lengths are preferred to angles."""
    detector = (calibration.detector_sampling_mrad, "mrad")
    if calibration.detector_sampling_inv_a:
        detector = (calibration.detector_sampling_inv_a, "1/angstrom")
    for index, name in enumerate(AXES):
        steps, unit = (calibration.scan_sampling_a, "angstrom") if index < 2 else detector
        yield AxisScale(name, steps[index % 2], unit) if steps else AxisScale(name, None, None)


def read_calibration(scientific: Json) -> Calibration:
    """Read the calibration in force, from metadata that `check_scientific_metadata` has passed."""
    quantities = {
        path: quantity
        for path, quantity in scientific.get("electron_microscope", {}).items()
        if path not in AXIS_STEPS
    }
    for path, axis in zip(AXIS_STEPS, scientific["axes"], strict=True):
        if "sampling" in axis:
            quantities[path] = axis["sampling"]
    quantities |= scientific.get("calibration_overrides", {})

    def single(path: str) -> float | None:
        return float(quantities[path]["value"]) if path in quantities else None

    def pair(paths: tuple[str, ...], unit: str) -> tuple[float, float] | None:
        if any(quantities.get(path, {}).get("unit") != unit for path in paths):
            return None
        return float(quantities[paths[0]]["value"]), float(quantities[paths[1]]["value"])

    def added(name: str) -> Any:
        entry = additions(scientific).get(name)
        return entry.get("value") if isinstance(entry, dict) else None

    rotation, mirrored = added(ROTATION), added(MIRRORED)
    return Calibration(
        voltage_kv=single(VOLTAGE) or single(BEAM_ENERGY),
        semiangle_mrad=single(SEMIANGLE),
        dwell_time_us=single(DWELL_TIME),
        camera_length_mm=single(CAMERA_LENGTH),
        scan_sampling_a=pair(SCAN_STEP, "angstrom"),
        detector_sampling_mrad=pair(DETECTOR_STEP, "mrad"),
        detector_sampling_inv_a=pair(DETECTOR_STEP, "1/angstrom"),
        rotation_deg=float(rotation) if is_finite(rotation) else None,
        mirrored=mirrored if isinstance(mirrored, bool) else None,
    )


def known_json(scientific: Json) -> Json:
    """Return the known calibration as JSON, by the names of the fields of `Calibration`."""
    known = read_calibration(scientific).known()
    return {name: list(value) if isinstance(value, tuple) else value for name, value in known.items()}


def nominal_step(scientific: Json) -> float | None:
    """Return the step, in angstrom, that a source marks as uncalibrated, unless a true one is known."""
    step = scientific["source_metadata"].get(NOMINAL_STEP_KEY)
    return float(step) if is_positive(step) and not read_calibration(scientific).scan_sampling_a else None


def calibration_sections(
    shape: tuple[int, ...], recorded: Quantities, overrides: Mapping[str, Measured]
) -> Json:
    """Return the sections of a new file's `scientific_metadata` that hold calibration."""
    microscope = _section(recorded, "source_metadata")
    axes = [
        {"name": name, "size": size} | ({"sampling": microscope[path]} if path in microscope else {})
        for name, size, path in zip(AXES, shape, AXIS_STEPS, strict=True)
    ]
    sections = {"axes": axes, "electron_microscope": microscope}
    return with_overrides(with_additions(sections, _orientation(recorded, "source_metadata")), overrides)


def with_overrides(scientific: Json, overrides: Mapping[str, Measured]) -> Json:
    """Return the metadata with these values in force."""
    section = scientific.get("calibration_overrides", {}) | _section(overrides, "user_override")
    if orientation := _orientation(overrides, "user_override"):
        scientific = with_additions(scientific, additions(scientific) | orientation)
    return scientific | {"calibration_overrides": section}


def with_orientation(scientific: Json, rotation_deg: float | None, mirrored: bool | None) -> Json:
    """Return the metadata with another rotation and mirroring, for a scan with reversed axes.

    None means unknown. The evidence of the earlier values is kept.
    """
    entries = dict(additions(scientific))
    for name, value in ((ROTATION, rotation_deg), (MIRRORED, mirrored)):
        earlier = entries.pop(name, None)
        if value is not None:
            entries[name] = (earlier if isinstance(earlier, dict) else {}) | {"value": value}
    return with_additions(scientific, entries)


def overrides_in(scientific: Json) -> Quantities:
    """Return the calibration that a person has set."""
    entries = dict(scientific.get("calibration_overrides", {}))
    for name in ORIENTATION:
        added = additions(scientific).get(name)
        if isinstance(added, dict) and added.get("provenance") == "user_override":
            entries[name] = added
    return {
        path: Measured(entry.get("value"), entry.get("evidence", ""), entry.get("unit", ""))
        for path, entry in entries.items()
    }


def has_overrides(scientific: Json) -> bool:
    """Tell whether a person has set any of the calibration."""
    return bool(overrides_in(scientific))


def _section(quantities: Mapping[str, Measured], provenance: str) -> Json:
    return {
        path: {"value": value, "unit": unit or UNITS[path][0], "provenance": provenance, "evidence": evidence}
        for path, (value, evidence, unit) in quantities.items()
        if path not in ORIENTATION
    }


def _orientation(quantities: Mapping[str, Measured], provenance: str) -> Json:
    return {
        name: {"value": value, "provenance": provenance, "evidence": evidence}
        for name, (value, evidence, _) in quantities.items()
        if name in ORIENTATION
    }


# Units and dates, as source files spell them

LENGTH, RECIPROCAL, ANGLE, TIME, VOLTS = "length", "reciprocal length", "angle", "time", "voltage"
_PREFIXES = {"": 1, "M": 1e6, "k": 1e3, "c": 1e-2, "m": 1e-3, "u": 1e-6, "n": 1e-9, "p": 1e-12}
_SPELLED = {
    "mega": "M",
    "kilo": "k",
    "centi": "c",
    "milli": "m",
    "micro(?!n)": "u",
    "μ": "u",
    "nano": "n",
    "pico": "p",
    "met(er|re)s?": "m",
    "microns?": "um",
    "[aå]ng(str(o|ö|oe)ms?)?|å|^aa": "a",
    "radians?": "rad",
    "degrees?|°": "deg",
    "sec(onds?)?": "s",
    "electronvolts?": "ev",
    "volts?": "v",
}
# Each unit's kind and its size. An electron's energy in eV is its voltage.
_UNIT_SIZES = {
    prefix + name: (kind, size)
    for name, kind in {"m": LENGTH, "rad": ANGLE, "s": TIME, "v": VOLTS, "ev": VOLTS}.items()
    for prefix, size in _PREFIXES.items()
} | {"a": (LENGTH, 1e-10), "deg": (ANGLE, math.pi / 180)}
_RECIPROCAL = re.compile(r"(?:1?/|inv\.?(?:erse)?|per)(.+)|(.+?)(?:\^|\*\*)?[-\u2212]1")


def kind_of(unit: str) -> str | None:
    """Return what a unit measures, such as LENGTH or ANGLE, or None if the unit is not known."""
    return _parsed(unit)[0]


def measured(quantity: str, value: Any, unit: str, evidence: str) -> Measured | None:
    """Convert a file's value to the header's unit. Returns None for an impossible value or a wrong unit."""
    kind, size = _parsed(unit)
    wanted = next((each for each in UNITS[quantity] if kind_of(each) == kind), None)
    if wanted is None or not is_positive(value):
        return None
    scaled = value * (size / _parsed(wanted)[1])
    if not is_positive(scaled):  # it has overflowed, or underflowed
        return None
    # Fourteen digits keep 2.5e-11 m from becoming 0.24999999999999997 angstrom.
    scaled = float(f"{scaled:.14g}")
    if quantity == VOLTAGE and allowed_instead(VOLTAGE, scaled):
        return None
    return Measured(scaled, evidence, wanted)


@lru_cache(64)
def _parsed(unit: str) -> tuple[str | None, float]:
    """Return a unit's kind, and its size in SI units."""
    # EMD writes [n_m^-1], and plotting scripts $nm^{-1}$.
    spelling = re.sub(r"[][(){}$\\_\s]", "", unicodedata.normalize("NFKC", unit[:40]))
    # Letter case counts only here. MV, MeV, MEV and mev are mega, and mV and meV milli.
    is_mega = re.fullmatch("M[eE]?[vV]|me?v", spelling)
    spelling = f"M{spelling[1:].lower()}" if is_mega else spelling.lower()
    inverse = _RECIPROCAL.fullmatch(spelling)
    if inverse:
        spelling = inverse[1] or inverse[2]
    for spelled, short in _SPELLED.items():
        spelling = re.sub(spelled, short, spelling)
    kind, size = _UNIT_SIZES.get(spelling, (None, 1.0))
    if inverse:
        return RECIPROCAL if kind == LENGTH else None, 1 / size
    return kind, size


_DATE_KEY = re.compile(r"(^|[/@])(start_time|acquisition_date|data_collection_date)$|General@date$")


def date_in(fields: Json) -> str | None:
    """Find the date of the acquisition among a source's fields, and return it in ISO 8601."""
    likely = [key for key in fields if key.endswith(("time", "date"))]  # the search itself is slow
    for key in filter(_DATE_KEY.search, likely):
        time = text(fields, key.removesuffix("date") + "time") if key.endswith("@date") else ""
        if date := iso_date(f"{text(fields, key)}T{time}".removesuffix("T")):
            return date
    return None


def iso_date(given: object) -> str | None:
    """Normalise ISO 8601 text, or seconds since 1970, to ISO 8601. Returns None for anything else."""
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(given, str):
            moment = datetime.fromisoformat(given)
            return moment.date().isoformat() if len(given) <= 10 else moment.isoformat(timespec="seconds")
        if isinstance(given, int | float) and given > 0:
            return datetime.fromtimestamp(given, UTC).isoformat(timespec="seconds")
    return None
