"""What a user may say about a source."""

import operator
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from qem_dask.errors import UsageError
from qem_dask.format import calibration
from qem_dask.format.calibration import Measured, Quantities
from qem_dask.format.encoding import LONGEST_AXIS
from qem_dask.format.fields import is_positive

PathLike = str | os.PathLike[str]
ScanShapeLike = str | tuple[int, int] | list[int]
PairLike = float | str | tuple[float, float] | list[float]


@dataclass(frozen=True)
class Selection:
    """Which frames to take, and how to arrange them."""

    scan_shape: tuple[int, int] | None = None
    dataset: str | None = None
    channel: str | int | None = None
    allow_incomplete: bool = False
    mask: PathLike | ArrayLike | None = None  # more flagged pixels


def as_path(given: PathLike) -> Path:
    """Absolute, and still through its symbolic links, except those that a `..` steps out of."""
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"Expected a path, not {type(given).__name__}.")
    if not os.fspath(given):
        raise UsageError("A path is empty. Write . for the working directory.")
    path = Path()
    for part in Path(os.path.expanduser(given)).absolute().parts:
        if part == ".." and os.path.islink(path):
            path = Path(os.path.realpath(path))
        path = path.parent if part == ".." else path / part
    return path


def parse_scan_shape(given: ScanShapeLike | None) -> tuple[int, int] | None:
    if given is None:
        return None
    try:
        sizes = map(int, re.split("[xX×,]", given)) if isinstance(given, str) else map(operator.index, given)
        rows, columns = sizes
    except (TypeError, ValueError):
        rows = columns = 0
    if not (0 < rows <= LONGEST_AXIS and 0 < columns <= LONGEST_AXIS):
        raise UsageError(f"{given!r} is not a scan shape. Give rows and columns, such as 512x256.")
    return rows, columns


def parse_overrides(
    voltage_kv: float | None,
    semiangle_mrad: float | None,
    scan_sampling_a: PairLike | None,
    detector_sampling_mrad: PairLike | None,
) -> Quantities:
    overrides: Quantities = {}
    for flag, paths, given in (
        ("--voltage-kv", (calibration.VOLTAGE,), voltage_kv),
        ("--semiangle-mrad", (calibration.SEMIANGLE,), semiangle_mrad),
        ("--scan-sampling-a", calibration.SCAN_STEP, scan_sampling_a),
        ("--detector-sampling-mrad", calibration.DETECTOR_STEP, detector_sampling_mrad),
    ):
        if given is not None:
            for path, value in zip(paths, _numbers(flag, given, len(paths)), strict=True):
                overrides[path] = Measured(value, f"given as {flag}")
    lowest, highest = calibration.SCAN_STEP_OVERRIDE_RANGE
    if any(
        not lowest <= overrides[path].value <= highest for path in calibration.SCAN_STEP if path in overrides
    ):
        raise UsageError(f"--scan-sampling-a must lie between {lowest:g} and {highest:g} angstrom.")
    return overrides


def _numbers(flag: str, given: Any, count: int) -> list[float]:
    items = given.split(",") if isinstance(given, str) else given if hasattr(given, "__len__") else [given]
    try:
        numbers = [float(item) for item in items]
    except (TypeError, ValueError):
        numbers = []
    if len(numbers) not in (1, count) or not all(map(is_positive, numbers)):
        wanted = "a number above 0" + (", or two as ROW,COLUMN" if count == 2 else "")
        raise UsageError(f"{flag} must be {wanted}, not {given!r}.")
    return numbers * (count // len(numbers))
