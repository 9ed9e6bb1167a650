"""How counts become the bytes of a chunk. A module here lists its codecs in `CODECS`."""

from qem_dask.codecs.base import UnsupportedCodecError as UnsupportedCodecError  # FORWARD
from qem_dask.codecs.base import chosen_codec as chosen_codec  # FORWARD
from qem_dask.codecs.base import codec_for as codec_for  # FORWARD
from qem_dask.codecs.base import codec_named as codec_named  # FORWARD
