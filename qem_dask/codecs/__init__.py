"""How counts become the bytes of a chunk. A module here lists its codecs in `CODECS`."""

from qem_dask.codecs.base import Codec
from qem_dask.codecs.lanes import TYPED_LANES
from qem_dask.errors import UsageError
from qem_dask.support import plugins
from qem_dask.support.fields import FormatError


class UnsupportedCodecError(FormatError):
    """The file may be sound, but this version cannot decode it."""


def all_codecs() -> list[Codec]:
    return [codec for listed in plugins(__name__, "CODECS") for codec in listed]


def codec_named(name: str) -> Codec:
    """By the name in a header."""
    for codec in all_codecs():
        if codec.name == name:
            return codec
    if name == "scaled-uint16-column-rans-v1":
        raise UnsupportedCodecError(f"it uses the lossy codec {name}. Open it with quantem.gpu")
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


def codec_for(choice: str, stored_dtype: str) -> Codec:
    """Typed lanes hold whatever the chosen codec does not."""
    wanted = chosen_codec(choice)
    return wanted if stored_dtype in wanted.dtypes else TYPED_LANES
