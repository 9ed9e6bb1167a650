"""Deciding whether an output that exists already is the export that is asked for."""

import os
from pathlib import Path

import numpy as np

from qem_dask.analysis.phase import reciprocal_steps
from qem_dask.codecs.base import AUTO
from qem_dask.errors import MismatchError, QemError
from qem_dask.execution.run import Run
from qem_dask.format.calibration import read_calibration
from qem_dask.metadata.selection import Selection
from qem_dask.sources import family_of, open_source
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.source import Source
from qem_dask.storage.readback import FromStorage
from qem_dask.util.fields import Json
from qem_dask.verification.comparison import Comparison, compare_counts, difference_lines, verify_file


def earlier_export(source: Source, path: Path, codec: str, zarr_format: int | None) -> Source | None:
    """Open the output at `path`, if it says what an export of `source` would. No count is compared."""
    if zarr_format and os.path.exists(path / "zarr.json") != (zarr_format == 3):
        return None
    selection = Selection() if path.suffix == ".qem" else Selection(source.shape[:2], only_if_unrecorded=True)
    try:
        for _ in family_of(path).preflight(path, selection, True):
            pass
        written = open_source(path, selection)
    except QemError:
        return None
    if (written.shape, written.dtype) != (source.shape, source.dtype):
        return None
    if path.suffix == ".npy":  # which holds nothing but counts
        return written
    if not (np.array_equal(written.valid, source.valid) and _has_calibration_of(written, source)):
        return None
    if isinstance(written, EncodedSource):
        is_current = codec in (AUTO, written.encoding.codec.choice) and _extras(written) == _extras(source)
    else:
        is_current = not _may_have_earlier_specimen(path, source)
    return written if is_current else None


def _has_calibration_of(written: Source, source: Source) -> bool:
    ours, theirs = _comparable_calibration(source), _comparable_calibration(written)
    return ours.keys() == theirs.keys() and all(
        np.allclose(ours[name], theirs[name], rtol=1e-9, atol=0) for name in ours
    )


def _comparable_calibration(source: Source) -> Json:
    """Return a calibration as an .emd has it: in 1/angstrom if possible, and never unsure of mirroring."""
    calibration = read_calibration(source.scientific)
    known = calibration.known() | {"mirrored": bool(calibration.mirrored)}
    if steps := reciprocal_steps(calibration):
        known.pop("detector_sampling_mrad", None)
        known["detector_sampling_inv_a"] = steps
    return known


def _extras(source: Source) -> object:
    """Return the specimen, the notes and the embedded files, which only a .qem gives back."""
    description = source.description_of_copy()
    embedded = [content for _, content in description.unpacked(source.name)]
    return description.scientific.get("sample"), description.notes, embedded


def _may_have_earlier_specimen(path: Path, source: Source) -> bool:
    is_newer = any(file.modified_ns > os.stat(path).st_mtime_ns for file in source.files)
    return is_newer and bool(source.description_of_copy().earlier("sample"))


def compare_export(run: Run, source: Source, written: Source, *, verify: bool) -> tuple[int, bool]:
    """Compare every count of an earlier export. Returns how many, and whether that verified it."""
    assert written.path
    if verify and isinstance(written, EncodedSource):
        verdict = verify_file(run, written.path, source)
        return verdict.counts_compared, verdict.verified
    storage = FromStorage([file.path for file in written.files], run.warn) if verify else None
    differences, _ = compare_counts(run, Comparison(source, written, storage))
    if problem := difference_lines(source, differences, "export", "source"):
        raise MismatchError(
            f"{written.path} differs from {source.name}: {problem[0]}",
            *problem[1:],
            "Move it away, and export again.",
        )
    return differences.compared, storage is not None and storage.is_sure and not differences.from_cache
