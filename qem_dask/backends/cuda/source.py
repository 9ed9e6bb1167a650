"""The CUDA sources as one text."""

import re
from importlib.resources import files

_INCLUDE = re.compile(r'^#include "(\.\./)?(.+)"$', re.MULTILINE)


def cuda_source() -> str:
    """Every .cu file, with its headers inlined: CuPy's cache does not notice changed includes."""
    root = files("qem_dask.kernels")
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        folder = root / "cuda" if name.endswith((".cu", ".cuh")) else root
        return _INCLUDE.sub(lambda match: expand(match[2]), (folder / name).read_text())

    names = sorted(file.name for file in (root / "cuda").iterdir())
    return "".join(expand(name) for name in names if name.endswith(".cu"))
