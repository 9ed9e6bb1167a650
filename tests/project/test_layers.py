"""The layers that docs/architecture.md lists are a rule."""

import ast
import re
from pathlib import Path

import qem_dask

ROOT = Path(__file__).parents[2]
PACKAGE = Path(qem_dask.__file__).parent
# The layer from which on a library may be imported.
FIRST_USER = {
    "h5py": "storage",
    "hdf5plugin": "sources",
    "cupy": "backends",
    "distributed": "execution",
    "click": "cli",
}


def ranks():
    section = (ROOT / "docs/architecture.md").read_text("utf-8").split("## Layers")[1].split("\n## ")[0]
    rows = [
        re.findall(r"`(\w+)`", line.split("|")[1]) for line in section.splitlines() if line.startswith("| `")
    ]
    return {name: rank for rank, names in enumerate(rows) for name in names}


def imports():
    """The top-level part of the package that imports, and the dotted name that it imports."""
    for path in sorted(PACKAGE.rglob("*.py")):
        part = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text("utf-8"))) if not part.startswith("__") else ():
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((part, (prefix + alias.name).split(".")) for alias in node.names)


def test_each_layer_imports_only_from_itself_and_those_before():
    rank = ranks()
    needed = (
        (part, name[1] if name[0] == "qem_dask" and name[1:] else FIRST_USER.get(name[0]))
        for part, name in imports()
    )
    assert {(part, other) for part, other in needed if other and rank[other] > rank[part]} == set()
