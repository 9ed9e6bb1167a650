"""Finding the centre of the diffuse background, which tells the direct beam from a brighter reflection."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from qem_dask.util.memory import HostArray, Mask

_SAMPLES_A_SIDE, _TRIALS_A_SIDE = 48, 13
_LEAST_CORRELATION = 0.8  # between the ranks of brightness and of nearness to the centre
_LEAST_OPEN_SHARE = 0.3  # of the detector must lie between the disks
_SHADOW_LEVEL = 0.25  # of the surrounding background


class Halo(NamedTuple):
    """The diffuse background of a pattern."""

    center: HostArray
    is_blocked: bool  # the centre lies in a shadow, such as that of a beam stop


def find_halo(pattern: HostArray, near_disks: Mask, disk_radius: float) -> Halo | None:
    """Return the point from which the background falls off in all directions, or None if there is none.

    `near_disks` marks the pixels to ignore. Disks that it misses are removed by their size.
    """
    smooth = ndimage.uniform_filter(pattern, 3, mode="nearest")
    background = ndimage.grey_opening(smooth, 2 * round(disk_radius) + 7, mode="nearest")
    surroundings = ndimage.grey_closing(background, max(pattern.shape) // 3, mode="nearest")
    shadow = smooth < _SHADOW_LEVEL * surroundings
    stride = -(-max(pattern.shape) // _SAMPLES_A_SIDE)
    is_open = ~(near_disks | ndimage.binary_dilation(shadow, iterations=2))[::stride, ::stride]
    levels = background[::stride, ::stride][is_open]
    if is_open.mean() < _LEAST_OPEN_SHARE or np.ptp(levels) == 0:
        return None

    places, darkness = stride * np.argwhere(is_open), _standard_ranks(-levels)
    last_pixel = np.array(pattern.shape) - 1
    center, reach = last_pixel / 2, last_pixel / 2
    grid = np.linspace(-1, 1, _TRIALS_A_SIDE)[np.indices((_TRIALS_A_SIDE,) * 2).reshape(2, -1).T]
    for _ in range(2):  # over the whole detector, and then around the best trial
        trials = center + reach * grid
        distances = np.hypot(trials[:, :1] - places[:, 0], trials[:, 1:] - places[:, 1])
        correlations = (_standard_ranks(distances) * darkness).mean(axis=1)
        center, reach = trials[correlations.argmax()], 2 * reach / (_TRIALS_A_SIDE - 1)

    is_on_detector = ((center > 1) & (center < last_pixel - 1)).all()  # an even slope peaks at the rim
    if correlations.max() < _LEAST_CORRELATION or not is_on_detector:
        return None
    return Halo(center, bool(shadow[tuple(np.rint(center).astype(int))]))


def _standard_ranks(values: HostArray) -> HostArray:
    """Rank the values along the last axis, scaled to a mean of 0 and a variance of 1."""
    count = values.shape[-1]
    ranks = values.argsort().argsort()
    return np.asarray((ranks - (count - 1) / 2) / np.sqrt((count**2 - 1) / 12))
