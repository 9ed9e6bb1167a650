"""Units as files spell them, and turning a value into the unit that a header records."""

import math
import re
import unicodedata
from typing import Any

from qem_dask.format.calibration import UNITS, VOLTAGE, Measured, allowed_instead
from qem_dask.util.fields import is_positive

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
_UNITS = {
    prefix + name: (kind, size)
    for name, kind in {"m": LENGTH, "rad": ANGLE, "s": TIME, "v": VOLTS, "ev": VOLTS}.items()
    for prefix, size in _PREFIXES.items()
} | {"a": (LENGTH, 1e-10), "deg": (ANGLE, math.pi / 180)}
_RECIPROCAL = re.compile(r"(?:1?/|inv\.?(?:erse)?|per)(.+)|(.+?)(?:\^|\*\*)?[-\u2212]1")


def kind_of(unit: str) -> str | None:
    return _parsed(unit)[0]


def measured(quantity: str, value: Any, unit: str, evidence: str) -> Measured | None:
    """Convert a file's value to the header's unit. None unless it is possible, in a unit that suits it."""
    kind, size = _parsed(unit)
    for wanted in UNITS[quantity] if is_positive(value) else ():
        if kind == kind_of(wanted) and is_positive(scaled := value * (size / _parsed(wanted)[1])):
            # Fourteen digits keep 2.5e-11 m from becoming 0.24999999999999997 angstrom.
            scaled = float(f"{scaled:.14g}")
            is_impossible = quantity == VOLTAGE and allowed_instead(VOLTAGE, scaled)
            return None if is_impossible else Measured(scaled, evidence, wanted)
    return None


def _parsed(unit: str) -> tuple[str | None, float]:
    # EMD writes [n_m^-1], and plotting scripts $nm^{-1}$.
    text = re.sub(r"[][(){}$\\_\s]", "", unicodedata.normalize("NFKC", unit[:40]))
    # Letter case counts only here. MV, MeV, MEV and mev are mega, and mV and meV milli.
    is_mega = re.fullmatch("M[eE]?[vV]|me?v", text)
    text = f"M{text[1:].lower()}" if is_mega else text.lower()
    inverse = _RECIPROCAL.fullmatch(text)
    text = (inverse[1] or inverse[2]) if inverse else text
    for spelled, short in _SPELLED.items():
        text = re.sub(spelled, short, text)
    kind, size = _UNITS.get(text, (None, 1.0))
    return (RECIPROCAL if kind == LENGTH else None, 1 / size) if inverse else (kind, size)
