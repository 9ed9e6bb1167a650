"""Masks for virtual detectors, and finding the bright-field disk."""

import numpy as np

from qem_dask.errors import QemError, UsageError
from qem_dask.format.encoding import Mask
from qem_dask.memory import HostArray

Point = tuple[float, float]


def ring_mask(detector: tuple[int, ...], center: Point, inner: float, outer: float) -> Mask:
    if np.shape(center) != (2,) or not np.isfinite(center).all() or not 0 <= inner <= outer:
        raise UsageError(
            f"Give a (row, column) centre and 0 <= inner <= outer, not {center}, {inner}, {outer}."
        )
    rows, columns = np.ogrid[: detector[0], : detector[1]]
    distance = np.sqrt((rows - center[0]) ** 2 + (columns - center[1]) ** 2)
    return np.asarray((distance >= inner) & (distance <= outer))


def despeckled(pattern: HostArray) -> HostArray:
    """A 3x3 median removes hot pixels and fills the holes of flagged ones, unless it leaves nothing."""
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(pattern, 1, "edge"), (3, 3))
    smooth: HostArray = np.median(windows, axis=(2, 3))
    return smooth if smooth.any() else pattern


def fit_disk(pattern: HostArray, name: str) -> tuple[Point, float]:
    """The centroid and equal-area radius of what is brighter than half the disk's plateau."""
    smooth = despeckled(np.nan_to_num(pattern, posinf=0).clip(min=0))
    if not smooth.any():
        raise QemError(
            f"{name} has no counts, so it has no bright-field disk. Give the centre and radius yourself."
        )
    # Weighted by intensity squared, the median lies on the plateau even under a strong halo.
    values = np.sort(smooth, axis=None)
    weights = np.cumsum((values / values[-1]) ** 2)
    rows, columns = np.nonzero(smooth > values[np.searchsorted(weights, weights[-1] / 2)] / 2)
    return (float(rows.mean()), float(columns.mean())), float(np.sqrt(rows.size / np.pi))
