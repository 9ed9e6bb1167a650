"""The optional parts, and the line that installs each.

The line names an extra's packages, not qem-dask[extra]: no index has that name, and the checkout or wheel
that we came from may be gone.
"""

import re
import shlex
import shutil
import sys
from importlib.util import find_spec
from typing import NamedTuple


class Extra(NamedTuple):
    purpose: str
    modules: tuple[str, ...]
    requirements: tuple[str, ...]  # as in pyproject.toml
    rival: str | None = None  # a package with the same modules, which must go first


EXTRAS = {
    "cuda12": Extra("NVIDIA GPUs", ("cupy",), ("cupy-cuda12x[ctk]>=14", "numpy>=2"), "cupy-cuda13x"),
    "cuda13": Extra("NVIDIA GPUs", ("cupy",), ("cupy-cuda13x[ctk]>=14", "numpy>=2"), "cupy-cuda12x"),
    "webgpu": Extra("Apple, AMD, Intel and other GPUs", ("wgpu",), ("wgpu>=0.33",)),
    "formats": Extra(
        "Merlin, EMPAD, Gatan, MRC, blockfile and Zarr",
        ("mrcfile", "rsciio", "skimage", "zarr"),
        ("mrcfile>=1.5", "rosettasciio[blockfile]>=0.16", "zarr"),
    ),
    "viewer": Extra(
        "the viewer in a notebook, and saving TIFF",
        ("anywidget", "tifffile", "tornado"),
        ("anywidget>=0.9", "tifffile>=2023.7", "tornado>=6.2"),
    ),
    "s3": Extra("files at s3:// addresses", ("s3fs",), ("s3fs",)),
}


def has_modules(extra: str) -> bool:
    return all(map(find_spec, EXTRAS[extra].modules))


def has_package(name: str | None) -> bool:
    from importlib.metadata import distributions

    return name is not None and any(True for _ in distributions(name=name))


def is_installed(extra: str) -> bool:
    return has_modules(extra) and not has_package(EXTRAS[extra].rival)


def extra_line(extra: str) -> str:
    """Return the command that installs an extra."""
    _, _, requirements, rival = EXTRAS[extra]
    removal = f"{_pip('uninstall', '-y', str(rival))} && " if has_package(rival) else ""
    return removal + install_line(*requirements)


def install_line(*requirements: str) -> str:
    """Return the command that installs packages for this Python.

    End a message with it, or put it in brackets, so that no full stop is copied.
    """
    return _pip("install", *requirements)


def _pip(*arguments: str) -> str:
    words = [sys.executable, "-m", "pip", *arguments]
    if not find_spec("pip") and shutil.which("uv"):  # whose environments have no pip, and which never asks
        words = ["uv", "pip", *(word for word in arguments if word != "-y"), "--python", sys.executable]
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    """Quote a word for any shell.

    zsh takes [ for a pattern, every shell takes > for a file, and cmd knows only double quotes.
    """
    if sys.platform != "win32" and re.search(r'[$`!"\\]', word):
        return shlex.quote(word)
    return word if re.fullmatch(r"[\w./\\:-]+", word) else f'"{word}"'
