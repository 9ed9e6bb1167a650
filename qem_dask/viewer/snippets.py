"""The Python that a panel's button copies: how to reach the scan, and then the picture's own lines."""

import sys
from contextlib import suppress

import numpy as np

from qem_dask.analysis.summary import describe
from qem_dask.errors import QemError
from qem_dask.metadata.selection import Selection
from qem_dask.scan import BaseScan
from qem_dask.sources import open_source
from qem_dask.sources.source import Source
from qem_dask.util.fields import Json
from qem_dask.viewer.pictures import SCAN, recipe_for
from qem_dask.viewer.scans import ViewedFile, ViewedScan


def python_for(viewed: ViewedScan, request: Json) -> str:
    """Write code that gives the values of a picture, and replaces no file and no scan of the user's."""
    scan = viewed.scan_with(keep_hot_pixels=not request["withoutHot"])
    setup = []
    name = _users_name_for(scan)
    if name is None:
        name = "scan" if isinstance(viewed, ViewedFile) else "shown"
        setup = _opening(viewed, scan, name)
    lines = [line.replace(SCAN, name) for line in recipe_for(viewed, request).lines]
    imports = []
    if setup and viewed.is_salvaged:
        imports.append("import tempfile")
    if any("np." in line for line in lines):
        imports.append("import numpy as np")
    if setup:
        imports.append("import qem_dask")
    return "\n".join([*imports, "", *setup, *lines, ""]).lstrip()


def _users_name_for(scan: BaseScan) -> str | None:
    """Find what the notebook or script calls a scan at this moment, such as `other` or `scans[2]`."""
    for name, value in list(vars(sys.modules["__main__"]).items()):
        if name.startswith("_") or name == "Out":  # IPython's history
            continue
        if value is scan:
            return name
        if type(value) in (list, tuple, dict):
            for key, item in list(value.items()) if type(value) is dict else enumerate(value):
                if item is scan and type(key) in (int, str):
                    return f"{name}[{key!r}]"
    return None


def _opening(viewed: ViewedScan, scan: BaseScan, name: str) -> list[str]:
    """Write the lines that open the scan as the variable `name`."""
    options = {"keep_hot_pixels": True} if scan._keeps_hot_pixels else {}
    if isinstance(viewed, ViewedFile):
        options = viewed.options | options
    elif not _is_as_opened_by_default(scan._source):
        return [f"{name} = ...  # put the Scan that is shown here: no variable holds it"]
    path = repr(scan._source.name)
    lines = []
    if viewed.is_salvaged:  # into a new folder, since an earlier salvage may hold frames that are now lost
        lines = [
            'salvaged = tempfile.mkdtemp(prefix="salvaged_", dir=".") + "/scan.qem"',
            f"qem_dask.export({path}, salvaged, salvage=True)",
        ]
        path = "salvaged"
    arguments = [path, *(f"{keyword}={value!r}" for keyword, value in options.items())]
    return [*lines, f"{name} = qem_dask.open({', '.join(arguments)})"]


def _is_as_opened_by_default(source: Source) -> bool:
    """Tell whether a source's path alone gives the same scan: not derived, masked, or chosen among others."""
    with suppress(QemError):
        if source.path and source.files:
            plain = open_source(source.path, Selection())
            return (
                type(plain) is type(source)
                and describe(plain) == describe(source)
                and np.array_equal(plain.valid, source.valid)
                and getattr(plain, "selection", None) == getattr(source, "selection", None)
            )
    return False
