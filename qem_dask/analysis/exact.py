"""Whole numbers without overflow: putting sums together from their lanes or digits, and cutting up weights.

An exact array is int64 while its numbers fit with room to spare, and holds Python's integers beyond that.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qem_dask.codecs.reductions import LARGEST_WEIGHT
from qem_dask.util.memory import HostArray

LANE_BITS = 16
DIGIT_BITS = LARGEST_WEIGHT.bit_length()
_FLOAT_DIGITS = 3  # which keep 44 bits of the largest weight
_ROOMY = 2**62


def from_digits(digits: Sequence[HostArray], bits: int) -> HostArray:
    """Return the sum of `digits[i] << bits * i`, exactly."""
    total = digits[-1]
    for digit in digits[-2::-1]:
        if total.dtype != object and (_size(total) << bits) + _size(digit) >= _ROOMY:
            total = total.astype(object)
        total = total * (1 << bits) + digit
    return total


def as_exact(numbers: HostArray) -> HostArray:
    """Turn uint64 into an exact array."""
    return numbers.view(np.int64) if numbers.max(initial=0) < _ROOMY else numbers.astype(object)


def from_lanes(lanes: HostArray, dtype: np.dtype[Any], terms: Any) -> HostArray:
    """Put together a device's sums of the lanes of whole counts. `terms` is what the weights add up to."""
    if dtype.kind != "i":
        return from_digits(list(lanes), LANE_BITS)
    flipped = 1 << min(8 * dtype.itemsize, LANE_BITS) - 1  # was added to the last lane of each count
    return from_digits([*lanes[:-1], lanes[-1] - flipped * terms], LANE_BITS)


def as_integers(exact: HostArray, dtype: np.dtype[Any]) -> HostArray:
    """Give an exact array the type int64 or uint64, unless that cannot hold its numbers."""
    if exact.dtype != object:
        return exact.view(dtype)
    limits = np.iinfo(dtype)
    return exact.astype(dtype) if limits.min <= exact.min() and exact.max() <= limits.max else exact


def integer_digits(weights: HostArray) -> HostArray:
    """Cut integers into the fewest digits that a device takes, as in `float_digits`."""
    digits = []
    while weights.dtype != bool and _size(weights) > LARGEST_WEIGHT:
        low = weights & (1 << DIGIT_BITS) - 1
        carry = low >> DIGIT_BITS - 1
        digits.append((low - (carry << DIGIT_BITS)).astype(np.int16))
        weights = (weights >> DIGIT_BITS) + carry
    highest = weights.astype(np.int16, copy=False)
    return np.stack([*digits, highest]) if digits else highest[None]


def float_digits(weights: HostArray) -> tuple[HostArray, HostArray]:
    """Round each row of floats to a few int16 digits, as digits x rows x columns with the lowest first.

    Also return the unit of each row's lowest digit. Sums with digits are whole, and so equal on any device.
    """
    digits = np.empty((_FLOAT_DIGITS, *weights.shape), np.int16)
    exponents = np.empty((len(weights), 1), np.int32)
    for index, row in enumerate(weights):  # a row at a time, since a stack may be large
        exponents[index] = np.frexp(np.abs(row).max(initial=0))[1] + 1
        rest = np.ldexp(row, -exponents[index])
        for digit in digits[::-1, index]:
            rest *= 1 << DIGIT_BITS
            digit[:] = np.rint(rest)
            rest -= digit
    while len(digits) > 1 and not digits[0].any():
        digits = digits[1:]
    return digits, np.ldexp(1.0, exponents - DIGIT_BITS * len(digits))


def _size(numbers: HostArray) -> int:
    return max(int(numbers.max(initial=0)), -int(numbers.min(initial=0)))
