"""Reading the front end's files, and checking for the packages that the viewer needs."""

import re
from importlib import import_module, resources

from qem_dask.errors import UsageError
from qem_dask.util.extras import extra_line

_IMPORT = re.compile(r'^import \{[^}]*\} from "\./([\w-]+\.js)";\n', re.MULTILINE)


def text_of(name: str) -> str:
    return (resources.files("qem_dask.viewer") / "front" / name).read_text("utf-8")


def script(entry: str) -> str:
    """Join a JavaScript module and all that it imports into one script, as a widget needs.

    Each module comes once, after its imports. No two modules may use one name at their top level.
    """
    modules: dict[str, str] = {}

    def add(name: str) -> None:
        if name not in modules:
            text = text_of(name)
            for imported in _IMPORT.findall(text):
                add(imported)
            modules[name] = _IMPORT.sub("", text)

    add(entry)
    return "\n".join(modules.values())


def require(package: str) -> None:
    """Raise an error that says how to install the extra `viewer`, if its `package` is missing."""
    try:
        import_module(package)
    except ImportError:
        raise UsageError(
            f"This needs {package}, which comes with the extra 'viewer'. "
            f"Install it with: {extra_line('viewer')}"
        ) from None
