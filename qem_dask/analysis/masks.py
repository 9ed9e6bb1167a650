"""Making masks of the detector, and checking those that users give, of the detector or of the scan."""

import math
from contextlib import suppress
from typing import Any

import numpy as np

from qem_dask.errors import UsageError
from qem_dask.util.memory import HostArray, Mask
from qem_dask.util.text import shape_text

Point = tuple[float, float]


def ring_mask(detector: tuple[int, ...], center: Point, inner: float, outer: float) -> Mask:
    """Return the pixels from `inner` to `outer` away from `center`, both included."""
    if not 0 <= inner <= outer:
        raise UsageError(f"Give radii with 0 <= inner <= outer, not {inner} and {outer}.")
    distance = pixel_distances(detector, given_center(center))
    return np.asarray((distance >= inner) & (distance <= outer))


def given_center(given: Any) -> Point:
    """Check that a user's centre is a pair of finite numbers."""
    with suppress(TypeError, ValueError):
        row, column = map(float, given)
        if math.isfinite(row) and math.isfinite(column):
            return row, column
    raise UsageError(f"Give a (row, column) centre, in detector pixels, not {given!r:.80}.")


def pixel_distances(detector: tuple[int, ...], center: Point | HostArray) -> HostArray:
    """Return each pixel's distance from `center`."""
    rows, columns = np.ogrid[: detector[0], : detector[1]]
    return np.asarray(np.sqrt((rows - center[0]) ** 2 + (columns - center[1]) ** 2))


def given_weights(given: Any, detector: tuple[int, ...]) -> HostArray:
    """Check a user's mask, weights or stack of either. Weights that are all 0 or 1 become a mask."""
    advice = (
        f"The mask must be a {shape_text(detector)} array of booleans or weights, or a stack of such arrays"
    )
    try:
        weights = on_host(given)
    except ValueError:
        raise UsageError(f"{advice}, and these differ in shape.") from None
    if weights.shape[-2:] != detector or weights.dtype.kind not in "buifc" or not weights.size:
        raise UsageError(f"{advice}, not {shape_text(weights.shape)} {weights.dtype}.")
    if weights.dtype.kind in "uif" and _is_zero_or_one(weights):
        return np.asarray(weights != 0)
    return weights


def usable_weights(weights: HostArray, usable: Mask) -> HostArray:
    """Set the weights of bad pixels to 0. The result is boolean, int64, float64 or complex128."""
    if weights.dtype == bool:
        return np.asarray(weights & usable)
    inexact = np.complex128 if weights.dtype.kind == "c" else np.float64
    is_whole = weights.dtype.kind in "ui" and weights.max() < 2**63
    weights = weights.astype(np.int64 if is_whole else inexact, order="C")
    weights[..., ~usable] = 0
    if not np.isfinite(weights).all():
        raise UsageError("The weights must be finite. Give 0 to a pixel that is to be left out.")
    return weights


def given_region(region: Any, shape: tuple[int, int]) -> Mask | None:
    """Return the scan positions that a user's index picks. None stands for all, in both."""
    if region is None:
        return None
    if not isinstance(region, tuple) and np.ndim(region) == 2:  # NumPy would take it for whole rows
        region = given_mask(region, shape, "region")
    chosen = np.zeros(shape, bool)
    chosen[region] = True
    if not chosen.any():
        raise UsageError("The region holds no scan position.")
    return chosen


def given_mask(given: Any, shape: tuple[int, ...], name: str) -> Mask | None:
    """Check that a user's mask, if any, has the shape and holds only 0 and 1, and return it as booleans."""
    if given is None:
        return None
    mask = on_host(given)
    if mask.shape != shape or not (mask.dtype == bool or _is_zero_or_one(mask)):
        raise UsageError(
            f"The {name} must be a {shape_text(shape)} boolean array, "
            f"not {shape_text(mask.shape)} {mask.dtype}."
        )
    return mask.astype(bool)


def on_host(given: Any) -> HostArray:
    """Return a user's array, or a list of arrays, as a NumPy array. What a masked array hides counts as 0."""
    if isinstance(given, list | tuple) and given and np.ndim(given[0]) > 1:
        return np.stack([on_host(each) for each in given])
    return np.asarray(given.get() if hasattr(given, "__cuda_array_interface__") else np.ma.filled(given, 0))


def _is_zero_or_one(values: HostArray) -> bool:
    return bool(((values == 0) | (values == 1)).all())
