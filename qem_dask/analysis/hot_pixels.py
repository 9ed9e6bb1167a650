"""Finding the pixels that count far more than the electrons which reach them.

Whatever the beam makes, however sharp, raises the pixels around it too. A hot pixel stands alone,
and does so all through the scan.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from qem_dask.support.memory import HostArray, Mask, split_range

_RUNS, _RUN_FRAMES = 4, 1024
_SIDE = 5  # of the square that a pixel is compared with
# How many times it must stand higher than the second brightest of the others, which allows for a pair, and
# than the fourth and the square's rim, for a clump of four. A Gaussian spot passes neither unless its sigma
# is below 0.41 pixels.
_OVER_SECOND, _OVER_FOURTH = 20, 400
_FEWEST_AROUND_A_CLUMP = 14  # a corner of the detector cuts a spot down to four pixels
_PIXELS_AT_ONCE = 2**16
_HARMLESS_SHARE = 0.01  # of the counts. Hot pixels shrink each shift of the centre of mass by theirs


class Sample(NamedTuple):
    """What a few thousand frames tell about a scan."""

    pattern: HostArray  # their mean
    hot: Mask

    def weighty_hot_pixels(self, used: Mask) -> int:
        """How many of those `used` are hot, or 0 if they hardly matter."""
        hot = self.hot & used
        with np.errstate(invalid="ignore", over="ignore"):
            is_harmless = self.pattern[hot].sum() < _HARMLESS_SHARE * self.pattern[used].sum()
        return 0 if is_harmless else int(hot.sum())


def take_sample(mean_at: Callable[[range], HostArray], frames: int, valid: Mask) -> Sample:
    runs = sample_runs(frames)
    patterns, lengths, rest = list(map(mean_at, runs)), list(map(len, runs)), valid.copy()
    with np.errstate(invalid="ignore", over="ignore"):
        mean = np.average(patterns, axis=0, weights=lengths)
    # A hot pixel may hide a fainter one nearby.
    while (found := _standing_out(patterns, mean, sum(lengths), rest)).any():
        rest &= ~found
    return Sample(mean, valid & ~rest)


def sample_runs(frames: int) -> list[range]:
    """Stretches from all over a scan, or the whole of a small one."""
    parts = split_range(range(frames), -(-frames // _RUNS))
    return [part[max(len(part) - _RUN_FRAMES, 0) // 2 :][:_RUN_FRAMES] for part in parts]


def _standing_out(patterns: Sequence[HostArray], mean: HostArray, frames: int, valid: Mask) -> Mask:
    with np.errstate(invalid="ignore", over="ignore"):
        usable = valid & np.isfinite(mean)
        background, second, fourth = _surroundings(np.where(usable, mean, -np.inf))
        # What one count adds to the mean. Floats may be scaled so that it is less.
        count = np.diff(np.unique(mean[usable])).min(initial=1 / frames)
        noise = np.sqrt(count * (np.abs(background) + count))
        excess = mean - background
        stands_alone = (excess > _OVER_SECOND * np.maximum(second - background, noise)) | (
            excess > _OVER_FOURTH * np.maximum(fourth - background, noise)
        )
        lasts = np.min(patterns, axis=0) - background > excess / 10
    is_hot = stands_alone & lasts & (excess > np.abs(background))
    return np.asarray(valid & np.isfinite(fourth) & (is_hot | ~np.isfinite(patterns).any(axis=0)))


def _surroundings(pattern: HostArray) -> HostArray:
    """Around each pixel: the median, and what a pair and a clump must outshine. Gaps are minus infinity."""
    padded = np.pad(pattern, _SIDE // 2, constant_values=-np.inf)
    squares = np.lib.stride_tricks.sliding_window_view(padded, (_SIDE, _SIDE))
    rim, strips = np.pad(np.zeros((_SIDE - 2, _SIDE - 2), bool), 1, constant_values=True), []
    for rows in np.array_split(squares, min(pattern.size // _PIXELS_AT_ONCE + 1, len(pattern))):
        others = np.delete(rows.reshape(*rows.shape[:2], -1), _SIDE**2 // 2, axis=2)
        falling = np.sort(others, axis=2)[..., ::-1]
        known = np.isfinite(falling).sum(axis=2)
        median = np.take_along_axis(falling, known[..., None] // 2, axis=2)[..., 0]
        fourth = np.maximum(falling[..., 3], rows[..., rim].max(axis=2))
        second = falling[..., 1]
        strips.append(np.stack([median, second, np.where(known < _FEWEST_AROUND_A_CLUMP, second, fourth)]))
    return np.concatenate(strips, axis=1)
