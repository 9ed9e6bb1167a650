"""Taking the one fixed sample of a scan, from which its bad pixels and its direct beam are found."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qem_dask.errors import DamagedFileError, SourceError
from qem_dask.util.memory import HostArray, Indices, split_range

_RUNS, _RUN_FRAMES = 4, 1024


class Sample(NamedTuple):
    """A few runs of frames from all over a scan. A pixel that is never a number has a mean of NaN."""

    positions: Indices
    mean: HostArray
    lowest: HostArray  # the least of the runs' means


def take_sample(positions: Indices | range, mean_at: Callable[[Indices | range], HostArray]) -> Sample:
    """Sample the given positions, all of them if they are few. Runs that cannot be read are passed over."""
    runs, means, errors = [], [], []
    for part in split_range(range(len(positions)), -(-len(positions) // _RUNS)):
        middle = part[max(len(part) - _RUN_FRAMES, 0) // 2 :][:_RUN_FRAMES]
        run = positions[middle.start : middle.stop]
        try:
            means.append(mean_at(run))
            runs.append(run)
        except (DamagedFileError, SourceError) as error:  # so that the valid parts of a file stay usable
            errors.append(error)
    if not runs:
        raise errors[0]
    weights = np.isfinite(means) * np.reshape([len(run) for run in runs], (-1, 1, 1))
    with np.errstate(invalid="ignore", over="ignore"):
        mean = np.nansum(means * weights, axis=0) / weights.sum(axis=0)
    return Sample(np.concatenate(runs), mean, np.fmin.reduce(means))


def one_count(mean: HostArray, frames: int) -> float:
    """Return what one electron adds to a mean of so many frames. Floats may be scaled so that it is less."""
    return float(np.diff(np.unique(mean[np.isfinite(mean)])).min(initial=1 / frames))
