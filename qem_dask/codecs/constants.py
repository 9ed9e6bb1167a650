"""The numbers that Python shares with the kernels, read from kernels/constants.h, which explains each.

Import one by its name there: `from qem_dask.codecs.constants import BLOCK_FRAMES`.
"""

import re
from importlib.resources import files
from typing import TYPE_CHECKING

_HEADER = files("qem_dask.kernels").joinpath("constants.h").read_text()
_DEFINITION = re.compile(r"^#define (\w+) +(.+?)u? *(?:/\*.*)?$", re.MULTILINE)

CONSTANTS = {name: int(literal, 0) for name, literal in _DEFINITION.findall(_HEADER)}
globals().update(CONSTANTS)

if TYPE_CHECKING:

    def __getattr__(name: str) -> int: ...
