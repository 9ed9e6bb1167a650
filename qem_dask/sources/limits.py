"""What a source may be, checked before anything is allocated for it."""

from typing import Any

import numpy as np

from qem_dask.errors import SourceError
from qem_dask.format.codecs import TYPED_LANES
from qem_dask.text import shape_text

# A block of 512 frames must stay below 4 GiB in the standard codec.
MOST_PIXELS = 4_000_000
# 8192x8192 positions: the list of chunks then fills most of the largest header.
MOST_FRAMES = 2**26


def check_frames(name: str, frames: int, detector: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if dtype.name not in TYPED_LANES.dtypes:
        raise SourceError(
            f"{name} holds {dtype} values, but a .qem holds integers and floats of up to 64 bits. "
            "Convert the values first, and pass them from Python as an array."
        )
    if not 0 < detector[0] * detector[1] <= MOST_PIXELS:
        raise SourceError(
            f"{name} has frames of {shape_text(detector)} pixels; the limit is 1 to {MOST_PIXELS:,} pixels. "
            "Check that the last two axes are the detector's."
        )
    if frames > MOST_FRAMES:
        raise SourceError(
            f"{name} has {frames:,} frames; the limit is {MOST_FRAMES:,}. Make it several scans."
        )
