"""Reading what a scan's `processing` records say of each position, through any later crop."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from qem_dask.analysis.derivation import Descan
from qem_dask.sources.source import Source
from qem_dask.util.fields import Json
from qem_dask.util.memory import HostArray, Indices, Mask

_FOREIGN_RECORD = (LookupError, TypeError, ValueError)  # another program may use the same name


class _Stage(NamedTuple):
    """A record, and today's scan as it was numbered when that record was made."""

    record: Json
    rows: Indices  # a column vector
    columns: Indices
    width: int  # of the scan then
    strides: HostArray  # the detector pixels then that make one now, along rows and columns


def lost_positions(source: Source) -> Mask:
    """Return the positions without a usable frame: a salvage put zeros there, or the beam was flying back."""
    lost = flyback_positions(source)
    for stage in _stages(source, "salvage"):
        with suppress(*_FOREIGN_RECORD):
            # Each run has its first and last position, so a frame is in one after an odd number of edges.
            edges = (np.array(stage.record["lost"]) @ (stage.width, 1) + (0, 1)).ravel()
            lost |= np.searchsorted(edges, stage.rows * stage.width + stage.columns, "right") % 2 == 1
    return lost


def flyback_positions(source: Source) -> Mask:
    """Return the positions whose frames were exposed while the beam flew back."""
    flyback = np.zeros(source.shape[:2], bool)
    for stage in _stages(source, "flyback"):
        with suppress(*_FOREIGN_RECORD):
            (start, stop, step), frames = stage.record["frames"], stage.rows * stage.width + stage.columns
            flyback |= (start <= frames) & (frames < stop) & ((frames - start) % max(step, 1) == 0)
    return flyback


def remaining_descan(source: Source) -> HostArray | float:
    """Return the parts of a pixel that aligning by whole pixels left at each position, as (2, y, x)."""
    left: HostArray | float = 0.0
    for record, rows, columns, _, strides in _stages(source, "descan_alignment"):
        with suppress(*_FOREIGN_RECORD):
            descan = Descan(**record["descan"])
            left = (
                left + (descan.at(rows, columns) - descan.shifts_at(rows, columns)) / strides[:, None, None]
            )
    return left


def _stages(source: Source, operation: str) -> Iterator[_Stage]:
    """Yield the records of one operation, the latest first."""
    rows, columns = np.indices(source.shape[:2], sparse=True)
    width, strides = source.shape[1], np.ones(2)
    for record in reversed(source.scientific["processing"]):
        if record["operation"] == operation:
            yield _Stage(record, rows, columns, width, strides)
        with suppress(*_FOREIGN_RECORD):
            if record["operation"] == "detector_binning":
                strides = strides * record["factor"]
            elif record["operation"] == "crop":
                (top, _, down), (left, _, across), *detector = record["ranges"]
                width, strides = record["source_shape"][1], strides * [step for _, _, step in detector]
                rows, columns = top + down * rows, left + across * columns
