"""How counts become the bytes of a chunk. A module here lists its codecs in `CODECS`."""

from typing import Any

import numpy as np

from qem_dask.codecs.base import Codec
from qem_dask.codecs.lanes import TYPED_LANES, WIDE_LANES
from qem_dask.errors import UsageError
from qem_dask.util import plugins
from qem_dask.util.fields import FormatError


class UnsupportedCodecError(FormatError):
    """The file may be sound, but this version cannot decode it."""


def all_codecs() -> list[Codec]:
    return [codec for listed in plugins(__name__, "CODECS") for codec in listed]


def codec_named(name: str) -> Codec:
    """By the name in a header."""
    for codec in all_codecs():
        if codec.name == name:
            return codec
    raise UnsupportedCodecError(
        f"it uses the unknown codec {name!r:.80}. Upgrade qem_dask, or use the program that wrote it"
    )


def chosen_codec(choice: str) -> Codec:
    """By the name that `--codec` takes."""
    choices = {codec.label: codec for codec in all_codecs() if codec.label == codec.choice}
    if choice not in choices:
        raise UsageError(
            f"There is no codec {choice!r}. Choose {' or '.join(sorted(choices, reverse=True))}."
        )
    return choices[choice]


def codec_for(choice: str, stored_dtype: np.dtype[Any], pixels: int) -> Codec:
    """Typed lanes hold whatever the chosen codec does not."""
    wanted = chosen_codec(choice)
    if stored_dtype.name in wanted.dtypes:
        return wanted
    return (
        TYPED_LANES if TYPED_LANES.chunk_frames(pixels * max(stored_dtype.itemsize // 2, 1)) else WIDE_LANES
    )
