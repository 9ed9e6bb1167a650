"""The Python that a panel's button copies: how to reach the scan, and then the picture's own lines."""

import sys
from contextlib import suppress

import numpy as np

from qem_dask.analysis.summary import describe
from qem_dask.errors import QemError
from qem_dask.metadata.selection import Selection
from qem_dask.scan import Scan
from qem_dask.sources import open_source
from qem_dask.sources.source import Source
from qem_dask.util.fields import Json
from qem_dask.viewer.pictures import SCAN, recipe_for
from qem_dask.viewer.subject import FileSubject, Subject


def python_for(subject: Subject, request: Json) -> str:
    """Code that gives the values of a picture. It changes no variable in which the user holds a scan."""
    scan, setup = subject.scan_with(keep_hot_pixels=not request["withoutHot"]), []
    name = _users_name_for(scan)
    if name is None:
        name = "scan" if isinstance(subject, FileSubject) else "shown"
        setup = _opening(subject, scan, name)
    lines = [line.replace(SCAN, name) for line in recipe_for(subject, request).lines]
    imports = ["import numpy as np"] if any("np." in line for line in lines) else []
    if setup:
        imports.append("import qem_dask")
    return "\n".join([*imports, "", *setup, *lines, ""]).lstrip()


def _users_name_for(scan: Scan) -> str | None:
    """What the notebook or script calls it at this moment, such as `other` or `scans[2]`."""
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


def _opening(subject: Subject, scan: Scan, name: str) -> list[str]:
    options = {"keep_hot_pixels": True} if scan._keeps_hot_pixels else {}
    if isinstance(subject, FileSubject):
        options = subject.options | options
    elif not _is_as_opened_by_default(scan._source):
        return [f"{name} = ...  # put the Scan that is shown here: no variable holds it"]
    path, lines = repr(scan._source.name), []
    if subject.is_salvaged:
        copy = repr(f"{scan.path.stem}_salvaged.qem")
        path, lines = copy, [f"qem_dask.export({path}, {copy}, salvage=True, overwrite=True)"]
    arguments = [path, *(f"{keyword}={value!r}" for keyword, value in options.items())]
    return [*lines, f"{name} = qem_dask.open({', '.join(arguments)})"]


def _is_as_opened_by_default(source: Source) -> bool:
    """Whether its path alone gives the same scan: not derived, masked, or chosen among others in its file."""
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
