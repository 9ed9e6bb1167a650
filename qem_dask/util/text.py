"""Wording that messages and summaries share."""

import sys
import warnings
from collections.abc import Iterable, Sequence

from qem_dask.errors import QemWarning
from qem_dask.errors import escaped as escaped

PositionRun = tuple[tuple[int, int], tuple[int, int]]  # the row and column of its first and its last
_MOST_RANGES = 20


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:.3g} TB"


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(str(size) for size in shape)


def unit_sign(unit: str) -> str:
    return unit.replace("angstrom", "Å")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[object], most: int = 20) -> str:
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def ranges_text(runs: Sequence[range]) -> str:
    """Write the first ranges as '3, 7-9'."""
    named = runs[:_MOST_RANGES]
    text = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in named)
    return text + (" and more" if len(runs) > len(named) else "")


def as_positions(runs: Sequence[range], shape: Sequence[int]) -> tuple[PositionRun, ...]:
    return tuple((divmod(run[0], shape[1]), divmod(run[-1], shape[1])) for run in runs)


def positions_text(runs: Sequence[range], shape: Sequence[int], most: int = 10) -> str:
    ends = (" to ".join(map(str, sorted(set(run)))) for run in as_positions(runs, shape))
    return f"scan positions {listed(ends, most)} ({sum(map(len, runs)):,} of {shape[0] * shape[1]:,})"


def reason(error: BaseException) -> str:
    """Say what went wrong, without the errno and path that an OSError repeats."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return str(error) or type(error).__name__


def warn_user(message: str) -> None:
    """Warn, pointing at the first caller outside this package."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("qem_dask", "contextlib")):
        level, frame = level + 1, frame.f_back
    warnings.warn(escaped(message), QemWarning, stacklevel=level)


def with_notes(message: str, error: BaseException) -> str:
    return "\n".join([message, *map(escaped, getattr(error, "__notes__", ()))])
