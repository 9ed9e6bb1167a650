"""The rANS tables in the layout that the kernels read (`RansTables` in kernels/streams.h)."""

from functools import cache

import numpy as np

from qem_dask.format import rans
from qem_dask.memory import Bytes


@cache
def rans_tables() -> Bytes:
    frequencies, starts, symbols = rans.frequencies(), rans.starts(), rans.slot_symbols()
    logarithms = np.searchsorted(1 << np.arange(12), frequencies)  # ceil(log2(frequency))
    ranges = frequencies | starts << 11 | logarithms << 22
    reciprocals = -(-(1 << 31 + logarithms) // frequencies)
    offsets = np.arange(rans.SLOTS) - np.take_along_axis(starts, symbols, axis=1)
    steps = np.take_along_axis(frequencies, symbols, axis=1) | offsets << 11 | symbols << 22
    members = (
        rans.lowest_means().astype("<u8"),
        np.stack([ranges, reciprocals], axis=-1).astype("<u4"),
        symbols.astype("u1"),
        steps.astype("<u4"),
    )
    return np.concatenate([member.ravel().view(np.uint8) for member in members])
