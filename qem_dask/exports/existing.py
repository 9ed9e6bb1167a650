"""Deciding whether an output that exists already is the export that is asked for."""

import os
from pathlib import Path

import numpy as np

from qem_dask.backends.choice import get_backend
from qem_dask.codecs.base import AUTO
from qem_dask.errors import MismatchError, QemError
from qem_dask.execution.run import Run
from qem_dask.metadata.selection import Selection
from qem_dask.sources import family_of, open_source
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.source import Source, frames_at
from qem_dask.storage.readback import FromStorage
from qem_dask.verification.comparison import Comparison, compare_counts, difference_lines, verify_file


def earlier_export(source: Source, path: Path, codec: str) -> Source | None:
    """Open the output at `path`, if it has the shape, the amendments and a few of the frames of `source`."""
    try:
        family = family_of(path)
        selection = (
            Selection(source.shape[:2], only_if_unrecorded=True) if path.suffix != ".qem" else Selection()
        )
        for _ in family.preflight(path, selection, False):
            pass
        written = open_source(path, selection)
        if (written.shape, written.dtype) != (source.shape, source.dtype):
            return None
        positions = np.unique([0, source.frames // 2, source.frames - 1])
        ours, theirs = (frames_at(each.reader, get_backend("cpu"), positions) for each in (source, written))
    except QemError:
        return None
    if isinstance(written, EncodedSource):
        is_current = codec in (AUTO, written.encoding.codec.choice) and (
            written.description.amendments == source.description_of_copy().amendments
        )
    else:
        is_current = not is_outdated(source, path)
    return written if is_current and ours.tobytes() == theirs.tobytes() else None


def is_outdated(source: Source, path: Path) -> bool:
    """Tell whether a scan was amended, and may have been so after `path` was exported."""
    is_newer = any(file.modified_ns > os.stat(path).st_mtime_ns for file in source.files)
    return is_newer and bool(source.description_of_copy().amendments)


def compare_export(run: Run, source: Source, written: Source) -> tuple[int, bool]:
    """Compare every count of an earlier export. Returns how many, and whether they came from storage."""
    assert written.path
    if isinstance(written, EncodedSource):
        verdict = verify_file(run, written.path, source)
        return verdict.counts_compared, verdict.verified
    storage = FromStorage([file.path for file in written.files], run.warn)
    differences, _ = compare_counts(run, Comparison(source, written, storage))
    if problem := difference_lines(source, differences, "export", "source"):
        raise MismatchError(
            f"{written.path} differs from {source.name}: {problem[0]}",
            *problem[1:],
            "Move it away, and export again.",
        )
    return differences.compared, storage.is_sure and not differences.from_cache
