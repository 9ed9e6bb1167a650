"""Finding the pixels whose values do not come from the electrons that reach them.

A hot pixel stands far above its neighbours, all through the scan. So does a spot that is sharper than a
pixel. But nothing that the beam makes is sharper than the direct beam, so where that is wider, such a pixel
is hot. Where it is not, a pixel is hot only if it lacks the shot noise of its counts.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qem_dask.analysis.masks import pixel_distances
from qem_dask.analysis.sample import Sample, one_count
from qem_dask.util.memory import HostArray, Indices, Mask, split_range

_SIDE = 5  # of the square that a pixel is compared with
_RIM = np.pad(np.zeros((_SIDE - 2, _SIDE - 2), bool), 1, constant_values=True)
# How many times a hot pixel must stand higher than the second brightest of the others, which allows for a
# pair, and than the fourth and the square's rim, for a clump of four. A Gaussian spot passes neither unless
# its sigma is below 0.41 pixels.
_OVER_SECOND, _OVER_FOURTH = 20, 400
_FEWEST_AROUND_A_CLUMP = 14  # a corner of the detector cuts a spot down to four pixels
_POINT_OVER_FOURTH = 12  # a beam that is as sharp as this may have reflections that look hot
_PIXELS_AT_ONCE = 2**16
_FAINTEST_GLOW = 1 / 2000  # of its height, next to a saturated spot
_SATURATED = 0.95  # of the highest mean
_COUNTER_LIMITS = (2**12 - 1, 2**16 - 1, 2**24 - 1)  # counters that are stored in a wider type
_CHANCE = 1e-6  # that real counts are as steady as a hot pixel's must be


class _Surroundings(NamedTuple):
    """The median around each of some pixels, and the levels that a pair and a clump must outshine."""

    background: HostArray
    second: HostArray
    fourth: HostArray


def find_bad_pixels(
    sample: Sample, valid: Mask, dtype: np.dtype[Any], values_of: Callable[[Indices], HostArray]
) -> Mask:
    """Return the valid pixels that are hot, stuck at the type's largest value, or never a number.

    `values_of` reads some pixels of the sample's frames. Few scans need that.
    """
    is_number = np.isfinite(sample.mean)
    good = valid & is_number if is_number[valid].any() else valid.copy()
    never_a_number = valid & ~good
    stuck = np.zeros_like(valid)
    if dtype.kind in "ui":
        stuck = _stuck_patches(sample, good, _counter_limit(sample.mean[good], dtype))
        good &= ~stuck
    count = one_count(sample.mean[good], len(sample.positions))
    rest = good.copy()
    # A hot pixel may hide a fainter one nearby.
    while (found := _standing_out(sample, rest, count)).any():
        rest &= ~found
    hot = good & ~rest
    if hot.any() and (doubtful := _could_be_spots(sample.mean, rest, hot, count)).any():
        hot[doubtful] = _lack_shot_noise(sample.mean, rest, doubtful, values_of)
    bright = stuck | hot
    if bright.any():
        bright &= ~_saturated_spots(sample.mean, good & ~hot, rest, bright, count)
    return np.asarray(never_a_number | bright)


def _counter_limit(means: HostArray, dtype: np.dtype[Any]) -> int:
    """Return the value with all bits set: that of the type, or of a narrower counter that is stored in it."""
    highest = means.max(initial=0)
    return int(highest if highest in _COUNTER_LIMITS else np.iinfo(dtype).max)


def _saturated_spots(mean: HostArray, good: Mask, rest: Mask, suspects: Mask, count: float) -> Mask:
    """Return the suspects that belong to saturated diffraction spots, which are as steady as stuck pixels.

    A spot that saturates one pixel spills onto a neighbour. If a third of the suspects at the highest value
    spill, that value is the detector's limit, and the others that hold it are spots too.

    `good` has the pixels that are not suspects, and `rest` those of them that do not stand out from their
    surroundings either. `count` is the value that one electron gives.
    """
    limit = _SATURATED * mean[good | suspects].max()
    spots = suspects & (mean >= limit)
    unsaturated = np.where((good | suspects) & ~spots, mean, -np.inf)
    padded = np.pad(unsaturated, _SIDE // 2, constant_values=-np.inf)
    squares = np.lib.stride_tricks.sliding_window_view(padded, (_SIDE, _SIDE))[spots]
    neighbour = squares[:, ~_RIM].max(axis=1)
    rim = squares[:, _RIM].max(axis=1, initial=0)
    # Clearly above the surroundings: twice their level, and seven times their shot noise more.
    spills = neighbour > 2 * rim + 7 * np.sqrt(count * (rim + count))
    if not spills.any():
        return np.zeros_like(suspects)
    from scipy import ndimage

    from qem_dask.analysis.disk import strongest_disk
    from qem_dask.analysis.edges import BROAD_RADIUS

    # Hot pixels may spill too. Spots are as wide as the beam, so beside a wide beam these are hot pixels.
    if mean[good].max(initial=0) < limit and _has_wide_beam(mean, rest, suspects, count):
        disk = strongest_disk(mean, rest, count)
        if spills.sum() < 3 or (disk and disk.radius > BROAD_RADIUS):
            return np.zeros_like(suspects)
    if 3 * spills.sum() < spills.size:
        spots[spots] = spills
    return np.asarray(suspects & ndimage.binary_dilation(spots, np.ones((3, 3), bool)))


def _could_be_spots(mean: HostArray, rest: Mask, suspects: Mask, count: float) -> Mask:
    """Return those of the suspects that the beam could have made."""
    if not _has_wide_beam(mean, rest, suspects, count):
        return suspects
    # A disk beyond the detector's rim may reach just one of its pixels.
    doubtful = suspects & (mean <= mean[rest].max())
    doubtful[1:-1, 1:-1] = False
    # A saturated beam spreads, so its reflections may be sharper. They still spill onto their neighbours.
    if (as_bright := suspects & np.isclose(mean, mean[rest].max(), rtol=1 - _SATURATED, atol=0)).any():
        from scipy import ndimage

        doubtful |= suspects & ndimage.binary_dilation(as_bright, np.ones((3, 3), bool))
    doubtful[suspects] |= _glowing(mean, rest, suspects)
    return np.asarray(doubtful)


def _standing_out(sample: Sample, good: Mask, count: float) -> Mask:
    """Return the pixels that stand far above their surroundings, in each run of the sample."""
    mean = np.where(good & np.isfinite(sample.mean), sample.mean, -np.inf)
    # Most pixels need no closer look: two of the four that lie two steps away are over half as bright.
    padded = np.pad(mean, 2, constant_values=-np.inf)
    apart = (padded[4:, 2:-2], padded[:-4, 2:-2], padded[2:-2, 4:], padded[2:-2, :-4])
    places = np.argwhere((mean > 0) & (np.sum([each > 0.6 * mean for each in apart], axis=0) < 2))
    found = np.zeros(good.shape, bool)
    for part in split_range(range(len(places)), _PIXELS_AT_ONCE):
        at = tuple(places[part.start : part.stop].T)
        background, second, fourth = _surroundings(mean, at)
        with np.errstate(invalid="ignore", over="ignore"):
            excess, noise = mean[at] - background, np.sqrt(count * (np.abs(background) + count))
            is_pair = excess > _OVER_SECOND * np.maximum(second - background, noise)
            is_clump = excess > _OVER_FOURTH * np.maximum(fourth - background, noise)
            lasts = sample.lowest[at] - background > excess / 10
        found[at] = (is_pair | is_clump) & lasts & (excess > np.abs(background)) & np.isfinite(fourth)
    return found


def _surroundings(pattern: HostArray, at: tuple[Any, ...]) -> _Surroundings:
    """Measure the surroundings of the pixels `at` some rows and columns. Gaps are minus infinity."""
    padded = np.pad(pattern, _SIDE // 2, constant_values=-np.inf)
    squares = np.lib.stride_tricks.sliding_window_view(padded, (_SIDE, _SIDE))[at]
    falling = np.sort(np.delete(squares.reshape(-1, _SIDE**2), _SIDE**2 // 2, axis=1))[:, ::-1]
    known, second = np.isfinite(falling).sum(axis=1), falling[:, 1]
    fourth = np.maximum(falling[:, 3], squares[:, _RIM].max(axis=1))
    median = falling[np.arange(len(falling)), known // 2]
    return _Surroundings(median, second, np.where(known < _FEWEST_AROUND_A_CLUMP, second, fourth))


def _has_wide_beam(mean: HostArray, rest: Mask, suspects: Mask, count: float) -> bool:
    """Tell whether the pattern, without the suspects, shows a disk that is wider than they are."""
    from qem_dask.analysis.disk import strongest_disk
    from qem_dask.analysis.edges import BROAD_RADIUS

    if not (disk := strongest_disk(mean, rest, count)):
        return False
    known = np.where(rest, mean, -np.inf)
    distance = pixel_distances(mean.shape, disk.center) / disk.radius
    inside = distance <= 1
    is_broad = disk.radius > BROAD_RADIUS
    if not (rest & inside).any():
        return False
    # The disk may be only the halo of a suspect. A soft disk may lie anywhere on that halo's slope.
    within = suspects & (distance < (0.5 if disk.is_sharp and is_broad else 1.5))
    if not (disk.is_sharp and is_broad):
        near = np.nonzero(suspects & (distance < 3))
        within[near] |= _surroundings(known, near).background > np.median(mean[rest & inside]) / 2
    if within.any():
        return is_broad and _is_plateau(mean, rest, distance) and not _glowing(mean, rest, within).any()
    brightest = tuple(np.argwhere(rest & inside)[[mean[rest & inside].argmax()]].T)
    background, _, fourth = _surroundings(known, brightest)
    is_point = mean[brightest] - background > _POINT_OVER_FOURTH * (fourth - background)
    return is_broad or not is_point.item()


def _is_plateau(mean: HostArray, good: Mask, distance: HostArray) -> bool:
    """Tell whether the pattern is level out to a `distance` of about 1, and then drops."""
    rings = [
        mean[good & (low <= distance) & (distance < high)] for low, high in ((0, 0.5), (0.5, 0.8), (1.3, 1.6))
    ]
    middle, core, outside = (ring.sum() / max(ring.size, 1) for ring in rings)
    return bool(0.7 * core < middle < 1.1 * core and outside < core / 2)


def _lack_shot_noise(
    mean: HostArray, rest: Mask, suspects: Mask, values_of: Callable[[Indices], HostArray]
) -> Mask:
    """Tell for each suspect whether it varies much less from frame to frame than its counts would."""
    from scipy import ndimage, special

    others = rest & ndimage.binary_dilation(suspects, np.ones((_SIDE, _SIDE), bool))
    others.flat[np.where(rest, mean, -np.inf).argmax()] = True  # in case those around are dark
    others &= rest & (mean > 0)
    values = values_of(np.concatenate([np.flatnonzero(suspects), np.flatnonzero(others)]))
    dtype = values.dtype
    values = values[np.isfinite(values).all(axis=1)].astype(np.float64)
    if len(values) < 2:
        return np.zeros(suspects.sum(), bool)
    own, usual = np.split(values.var(axis=0, ddof=1), [suspects.sum()])
    # The variance that a count brings. A simulation without noise has none, and so has no hot pixels either.
    gain = min(np.median(usual / mean[others]), 1) if others.any() else float(dtype.kind in "ui")
    freedom = len(values) - 1
    lacks = own < gain * mean[suspects] * min(special.chdtri(freedom, 1 - _CHANCE) / freedom, 0.25)
    # Nor does a saturated spot vary. It glows, unless it is faint, as one that fills a byte may be.
    is_saturated = _glowing(mean, rest, suspects) | ((dtype == np.uint8) & (mean[suspects] > 240))
    return np.asarray(lacks & ~is_saturated)


def _glowing(mean: HostArray, good: Mask, pixels: Mask) -> Mask:
    """Tell for each of some pixels whether the pattern falls away from it on every side."""
    boxes = [np.s_[row : row + 1, column : column + 1] for row, column in np.argwhere(pixels)]
    return np.array([_glows(mean, good, box) for box in boxes], bool)


def _stuck_patches(sample: Sample, good: Mask, largest: int) -> Mask:
    """Return the pixels that always hold the largest value, but for those that the beam saturates."""
    full = good & (sample.lowest >= largest)
    if not full.any() or largest >= 2**31 - 1:  # no beam fills such a counter
        return np.asarray(full)
    from scipy import ndimage

    labels, _ = ndimage.label(full, np.ones((3, 3)))
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        patch = labels[box] == label
        around = tuple(slice(max(part.start - 1, 0), part.stop + 1) for part in box)
        touching = ndimage.binary_dilation(labels[around] == label, np.ones((3, 3), bool))
        rim = sample.mean[around][touching & good[around] & (labels[around] == 0)]
        has_cliff = rim.size > 0 and np.percentile(rim, 90) < largest / 3
        may_be_spot = largest < 256 and patch.sum() <= 4  # it is judged as a hot pixel is
        if not has_cliff or may_be_spot or _is_round(patch) or _glows(sample.mean, good, box):
            full[box] &= ~patch
    return np.asarray(full)


def _is_round(patch: Mask) -> bool:
    """Tell whether a patch, in its bounding box, is a disk rather than a block or a line."""
    places = np.argwhere(patch)
    within = np.hypot(*(places - places.mean(axis=0)).T) <= np.sqrt(len(places) / np.pi) + 0.25
    return bool(len(places) > 4 and patch.mean() < 0.9 and within.mean() > 0.85)


def _glows(mean: HostArray, good: Mask, box: tuple[slice, ...]) -> bool:
    """Tell whether the pattern falls away from a box on every side that the detector shows."""
    height, falls = mean[box].max(), []
    for axis in (0, 1):
        image, known = (np.moveaxis(each, axis, 0)[:, box[1 - axis]] for each in (mean, good))
        for near, far in ((box[axis].start - 1, box[axis].start - 4), (box[axis].stop, box[axis].stop + 3)):
            if (
                min(near, far) >= 0
                and max(near, far) < len(image)
                and (seen := known[near] & known[far]).any()
            ):
                inner, outer = image[near][seen].mean(), image[far][seen].mean()
                falls.append(inner - outer > max(_FAINTEST_GLOW * height, 0.03 * outer))
    return len(falls) > 1 and all(falls)
