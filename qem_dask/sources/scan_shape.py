"""Deciding the scan's rows and columns, which a Dectris master does not record."""

import math
from typing import NamedTuple

from qem_dask.errors import MismatchError, SourceError
from qem_dask.format.encoding import LONGEST_AXIS
from qem_dask.text import listed, shape_text

Raster = tuple[int, int]
GUESSED = "guess"
_MOST_SUGGESTIONS = 8
_ABORTED_HINT = "If the run was aborted, convert --allow-incomplete keeps its whole scan rows."


class Declared(NamedTuple):
    raster: Raster
    origin: str  # as the header records it: user, array, attribute, companion or guess
    where: str  # as a message says it

    @property
    def frames(self) -> int:
        return self.raster[0] * self.raster[1]


class ShapeMismatchError(SourceError):
    """The frames do not fill the declared shape."""

    found = ""  # how many frames which source has

    def against(self, file: object) -> MismatchError:
        """The same fault, where the shape came from a file that is being verified."""
        return MismatchError(
            f"{file} has a scan of another size: {self.found}. Keep the source, and convert it again."
        )


def settle_scan_shape(
    name: str,
    frames: int,
    declared: Declared | None,
    planned: int | None,
    *,
    aborted: bool,
    allow_incomplete: bool | None,
) -> tuple[Declared, Raster]:
    """The shape that was meant, and the part of it that `frames` fill.

    `allow_incomplete` is None for a source that it does not apply to.
    """
    short_of_plan = planned is not None and frames < planned
    if declared is None:
        if short_of_plan and not allow_incomplete:
            raise SourceError(
                f"{name} holds {frames:,} of {planned:,} planned frames. "
                f"{_ABORTED_HINT} Otherwise {suggestion(frames)}"
            )
        meant = planned if short_of_plan else None if aborted else frames
        side = math.isqrt(meant or 0)
        if not meant or side * side != meant:
            raise SourceError(
                f"{name} has {frames:,} frames and records no scan shape. To go on, {suggestion(meant)}"
            )
        declared = Declared((side, side), GUESSED, "a square")

    rows, columns = declared.raster
    if max(rows, columns) > LONGEST_AXIS:
        raise SourceError(
            f"{name}: a scan axis may have {LONGEST_AXIS:,} positions. Give another --scan-shape."
        )
    may_cut = allow_incomplete and (frames < declared.frames or aborted or short_of_plan)
    if frames == declared.frames or (may_cut and columns <= frames < declared.frames + columns):
        return declared, (frames // columns, columns)
    if may_cut and frames < columns:
        raise SourceError(
            f"{name} has {frames:,} frames, not one whole scan row of {columns:,}. Nothing can be kept."
        )
    found = f"{name} has {frames:,} frames"
    cause = _likely_cause(frames, declared, may_be_aborted=allow_incomplete is not None)
    error = ShapeMismatchError(
        f"{found}, but {declared.where} says {shape_text(declared.raster)} = {declared.frames:,}. "
        f"{cause}To convert it all, {suggestion(frames, declared.raster)}"
    )
    error.found = found
    raise error


def suggestion(frames: int | None, near: Raster | None = None) -> str:
    if not frames:
        return "give the planned shape with --scan-shape ROWSxCOLS."
    small = [rows for rows in range(1, math.isqrt(frames) + 1) if frames % rows == 0]
    shapes = {shape for rows in small for shape in ((rows, frames // rows), (frames // rows, rows))}

    def distance(shape: Raster) -> tuple[bool, float, int]:
        shares_an_axis = near is not None and (shape[0] == near[0] or shape[1] == near[1])
        return not shares_an_axis, max(shape) / min(shape), shape[0]

    closest = sorted(shapes, key=distance)[:_MOST_SUGGESTIONS]
    return f"give --scan-shape; these fit: {listed(map(shape_text, closest))}."


def _likely_cause(frames: int, declared: Declared, *, may_be_aborted: bool) -> str:
    rows, columns = declared.raster
    if frames < declared.frames:
        return f"{_ABORTED_HINT} " if may_be_aborted else ""
    if frames % declared.frames == 0:
        return f"The scan may have been repeated {frames // declared.frames} times. "
    if frames % rows == 0:
        return f"Each row may have {frames // rows - columns} more for the flyback. "
    return ""
