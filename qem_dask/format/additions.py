"""What we say about a scan where the format has no place for it.

It stands in our extension, under `scan`. Unlike the rest of the extension it describes the scan and not the
body, so every copy carries it on, and it still holds after another program has rewritten the body.
"""

from qem_dask.util.fields import Json

EXTENSION_KEY = "qem_dask"
_SECTION = "scan"


def additions(scientific: Json) -> Json:
    """Return the entries, by name. Their values are as the file has them, unchecked."""
    extension = scientific.get("extensions", {}).get(EXTENSION_KEY)
    found = extension.get(_SECTION) if isinstance(extension, dict) else None
    return found if isinstance(found, dict) else {}


def with_additions(scientific: Json, entries: Json, about_body: Json | None = None) -> Json:
    """Return the metadata with our extension made anew, from exactly these entries and `about_body`."""
    others = {key: each for key, each in scientific.get("extensions", {}).items() if key != EXTENSION_KEY}
    if extension := (about_body or {}) | ({_SECTION: entries} if entries else {}):
        return scientific | {"extensions": others | {EXTENSION_KEY: extension}}
    return scientific | {"extensions": others} if "extensions" in scientific else scientific
