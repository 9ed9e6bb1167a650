"""Checking a scan shape that was guessed."""

from dataclasses import replace

from qem_dask.sources.options import GUESSED, Selection
from qem_dask.sources.raw import RawSource
from qem_dask.support.text import shape_text


def with_guess_checked(source: RawSource, selection: Selection) -> RawSource:
    """Return the source, with a warning if its shape was guessed just now."""
    if source.scan_shape_from != GUESSED or selection.scan_shape:
        return source
    warning = (
        f"{source.path or 'The array'} records no scan shape, so {shape_text(source.shape[:2])} is a guess. "
        "--scan-shape sets another."
    )
    return replace(source, warnings=[warning, *source.warnings])
