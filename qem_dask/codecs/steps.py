"""The reversible steps that turn values of any type into lanes that the compact codec codes well.

Each pixel of a chunk has its own step, so a flagged pixel costs its neighbours nothing. kernels/steps.h does
the arithmetic, and docs/reference/compact-codec.md specifies it.
"""

from typing import Any, NamedTuple

import numpy as np

from qem_dask.codecs.constants import STEP_MULTIPLE, STEP_PARTS
from qem_dask.util.memory import Bytes, HostArray, Indices

# The fraction bits and the bias of each float. Of float64 only the high half counts here.
_FLOATS = {
    "float8_e4m3fn": (3, 7),
    "float8_e4m3fnuz": (3, 8),
    "float8_e5m2": (2, 15),
    "float8_e5m2fnuz": (2, 16),
    "float16": (10, 15),
    "float32": (23, 127),
    "float64": (20, 1023),
}
# For each set of steps that do not fit, given as bits, the first step that does.
_FIRST_FIT = np.array([(~misfits & misfits + 1).bit_length() - 1 for misfits in range(2**STEP_PARTS)], "u1")


class ValueType(NamedTuple):
    """A type as the kernels take it: the `ValueType` of kernels/steps.h."""

    item_bytes: int
    is_float: int
    word_bits: int
    fraction_bits: int
    bias: int

    @classmethod
    def of(cls, dtype: np.dtype[Any]) -> "ValueType":
        """Describe a type. One that is not a float with a sign is taken for a signed integer."""
        fraction_bits, bias = _FLOATS.get(dtype.name, (0, 0))
        is_float = int(dtype.name in _FLOATS)
        return cls(max(dtype.itemsize, 2), is_float, 8 * min(dtype.itemsize, 4), fraction_bits, bias)

    @property
    def step_lanes(self) -> Bytes:
        """How many lanes each step makes of a value."""
        parts = self.item_bytes // 2 + self.is_float
        return np.array([1, 1, 2, parts, parts, 2 + self.item_bytes // 2], np.uint8)


class Steps(NamedTuple):
    """The steps of some pixels, whose lanes follow one another."""

    type: ValueType
    numbers: Bytes  # of each pixel's step
    edges: Indices  # each pixel's first lane, and then the number of lanes

    @classmethod
    def of(cls, value_type: ValueType, numbers: Bytes) -> "Steps":
        """Lay out the lanes of pixels that take these steps."""
        edges = np.zeros(numbers.size + 1, np.int64)
        np.cumsum(value_type.step_lanes[numbers], dtype=np.int64, out=edges[1:])
        return cls(value_type, numbers, edges)

    @classmethod
    def first_to_fit(cls, value_type: ValueType, misfits: HostArray) -> "Steps":
        """Choose the steps from the result of `Kernels.find_misfits`."""
        return cls.of(value_type, _FIRST_FIT[misfits])

    def with_multiples(self, units: HostArray) -> "Steps":
        """Change the step of each pixel for which `Kernels.find_units` found a unit."""
        return self.of(self.type, np.where(units, np.uint8(STEP_MULTIPLE), self.numbers))

    @property
    def lanes(self) -> int:
        return int(self.edges[-1])

    def lanes_of(self, pixels: Indices) -> Indices:
        """List the lanes of some pixels, in the order of the pixels."""
        firsts = self.edges[pixels]
        widths = self.edges[pixels + 1] - firsts
        starts_in_list = widths.cumsum() - widths
        lanes: Indices = np.arange(widths.sum()) + np.repeat(firsts - starts_in_list, widths)
        return lanes
