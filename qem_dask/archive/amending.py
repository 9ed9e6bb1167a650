"""Correcting what a .qem says about its scan, or changing its codec. A verified copy replaces the file."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from datetime import datetime
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

import numpy as np

from qem_dask.archive.repairing import find_damage
from qem_dask.codecs.base import AUTO, Encoding
from qem_dask.conversion.graph import convert_source
from qem_dask.conversion.journal import finish_publishing, was_just_published
from qem_dask.conversion.parity import protect_file
from qem_dask.conversion.plan import Options
from qem_dask.conversion.replacing import DELETION_ENDING
from qem_dask.errors import DamagedFileError, OutputError, SourceError, UsageError
from qem_dask.execution.run import Run
from qem_dask.format.calibration import Quantities, known_json, with_overrides
from qem_dask.format.envelope import (
    Description,
    additions,
    first_body,
    pack_mask,
    unpack_mask,
    with_additions,
)
from qem_dask.format.parity import parity_path
from qem_dask.format.scientific import check_scientific_metadata
from qem_dask.metadata.dataset_yaml import read_sidecar
from qem_dask.metadata.selection import GIVEN, GUESSED, Raster, SidecarMetadata, read_added_flags, suggestion
from qem_dask.reports.archive import AmendmentReport
from qem_dask.reports.converting import ConversionReport
from qem_dask.reports.exporting import ExportReport
from qem_dask.sources import family_of
from qem_dask.sources.encoded import EncodedSource
from qem_dask.sources.qem import known_omissions, open_header, qem_source
from qem_dask.storage.files import SourceFile, changed
from qem_dask.storage.output import Output
from qem_dask.storage.readback import can_read_storage
from qem_dask.util.fields import FormatError, Json, serialise
from qem_dask.util.text import counted, shape_text


class Corrections(NamedTuple):
    """What the user asks to change. None or empty leaves a thing as it is."""

    scan_shape: Raster | None
    overrides: Quantities
    mask: object
    unmask: object
    notes: Sequence[str]
    dataset_yaml: Path | None
    only_if_unrecorded: bool = False  # as in a folder: the scan shape yields to one that the source recorded


@dataclass(frozen=True, eq=False)
class _RewrittenSource(EncodedSource):
    """A .qem with any corrections: the only kind of source that its own copy may replace."""

    @property
    def originals(self) -> list[Path]:
        return []

    def encodings(self, codec: str = AUTO) -> list[Encoding]:
        return [replace(each, shape=self.shape) for each in super().encodings(codec)]

    def check_unchanged(self) -> None:
        """Raise if the file has changed. The output's lock is held, so no other amendment is lost."""
        if any(SourceFile.at(file.path)[:3] != file[:3] for file in self.files):
            raise changed(self.name)


def amend_file(run: Run, path: Path, corrections: Corrections) -> AmendmentReport:
    """Apply corrections to a .qem, and record the earlier values and the date in its header."""
    started = time.perf_counter()
    old = _opened(path)
    if corrections.only_if_unrecorded:
        _check_shape_is_open(old, corrections.scan_shape)
    new = _reshaped(old, corrections.scan_shape)
    new = _masked(new, corrections)
    new = _with_metadata(run, new, corrections)
    # So the same command, run again after a kill, adds nothing twice.
    known = [note["text"] for note in old.description.notes]
    notes = [
        note for note in dict.fromkeys(corrections.notes) if serialise(note) not in map(serialise, known)
    ]
    earlier = _earlier_values(old, new)
    entries: list[Json] = [{"earlier": earlier}] if earlier else []
    entries += [{"note": note} for note in notes]
    if entries:
        date = datetime.now().astimezone().isoformat(timespec="seconds")
        amendments = [*old.description.amendments, *({"date": date} | entry for entry in entries)]
        new = replace(new, description=replace(new.description, amendments=amendments))
        _rewrite(run, path, _with_first_body(new, path) if "valid" in earlier else new, AUTO)
    _finish(run, path)
    before, after = _summary(old), _summary(new)
    changes = {
        name: {"earlier": before.get(name), "now": after.get(name)}
        for name in before | after
        if before.get(name) != after.get(name) or (name == "flagged_pixels" and "valid" in earlier)
    }
    return AmendmentReport(
        path=path,
        amended=bool(entries),
        changes=changes,
        notes=tuple(notes),
        protected=parity_path(path).is_file(),
        seconds=time.perf_counter() - started,
    )


def reencode_file(run: Run, path: Path, codec: str) -> ExportReport:
    """Store a .qem's counts in another codec, and keep all else. A file that is in that codec stays."""
    started, old = time.perf_counter(), _opened(path)
    written = None
    if old.encoding.codec.choice != codec:
        if os.path.lexists(f"{path}{DELETION_ENDING}"):
            raise OutputError(
                f"{path} stays as it is, since the deletion of its source was interrupted. "
                "Run that convert --delete-source again first."
            )
        written = _rewrite(run, path, _with_first_body(old, path), codec)
    _finish(run, path)
    return ExportReport(
        source=path,
        output=path,
        format="qem",
        status="existing" if old.encoding.codec.choice == codec else "written",
        files=(path,),
        source_bytes=old.size,
        output_bytes=SourceFile.at(path).size,
        seconds=time.perf_counter() - started,
        verified=written is not None and written.verified,
        counts_compared=written.counts_compared if written else 0,
    )


def _opened(path: Path) -> EncodedSource:
    file = SourceFile.at(path)  # before the header is read, so that a change in between is noticed
    return replace(qem_source(path, open_header(path)), files=[file])


def _with_first_body(source: EncodedSource, path: Path) -> EncodedSource:
    """Record which body a file had, if that is about to change and the file names no source."""
    description = source.description
    if description.origin and description.origin.location:
        return source
    scientific = description.scientific
    entries = additions(scientific) | {"first_body": first_body(scientific, open_header(path).digests)}
    return replace(source, description=replace(description, scientific=with_additions(scientific, entries)))


def _rewrite(run: Run, path: Path, source: EncodedSource, codec: str) -> ConversionReport | None:
    """Replace a file by a copy of `source`, once that is verified. Returns the report, unless it was lost."""
    if codec != AUTO and not can_read_storage(path, open_header(path).body_offset):
        raise OutputError(
            f"{path} stays as it is: this system cannot read it past its memory, so a new file could not be "
            "verified. Run this on another computer."
        )
    description = source.description
    if description.origin:  # the record of a later verification goes with the old file
        origin = replace(description.origin, left_out=tuple(known_omissions(source)))
        source = replace(source, description=replace(description, origin=origin))
    rewritten = _RewrittenSource(**{each.name: getattr(source, each.name) for each in fields(source)})
    try:
        return convert_source(run, rewritten, path, Options(codec=codec, verify=True, overwrite=True))
    except (SourceError, DamagedFileError) as error:
        # A worker may die just after publishing. The next attempt then finds that its source has changed.
        header = open_header(path)
        has_amendments = serialise(Description.of(header).amendments) == serialise(description.amendments)
        if has_amendments and codec in (AUTO, header.encoding.codec.choice):
            return None
        # The new file goes by the old one's name, so the error does not tell which of them is damaged.
        if isinstance(error, DamagedFileError) and error.file and not find_damage(run, path, header):
            raise DamagedFileError(
                f"{path} stays as it is, and passes its checksums, but gave no valid new file: "
                f"{error.cause}. Check the disk, validate the file, then run again."
            ) from None
        raise


def _finish(run: Run, path: Path) -> None:
    """Do what a run that was killed just after replacing the file has left undone."""
    if was_just_published(path):
        finish_publishing(Output(path))
    if parity_path(path).is_file():
        protect_file(run.progress, path)


def _summary(source: EncodedSource) -> Json:
    origin = source.description.origin
    return known_json(source.scientific) | {
        "scan_shape": list(source.shape[:2]),
        "scan_shape_from": origin and origin.scan_shape_from,
        "flagged_pixels": int(np.count_nonzero(~source.valid)),
        "sample": source.scientific.get("sample"),
    }


def _earlier_values(old: EncodedSource, new: EncodedSource) -> Json:
    """Return the old value of everything that changes, as `info` showed it and as the header had it."""

    def values(source: EncodedSource) -> Json:
        sections = {key: source.scientific.get(key) for key in ("calibration_overrides", "source_documents")}
        return _summary(source) | sections | {"valid": pack_mask(source.valid)}

    before, after = values(old), values(new)
    return {name: before.get(name) for name in before | after if before.get(name) != after.get(name)}


def _check_shape_is_open(source: EncodedSource, raster: Raster | None) -> None:
    origin = source.description.origin
    if raster not in (None, source.shape[:2]) and origin and origin.scan_shape_from not in (GUESSED, GIVEN):
        raise UsageError(
            f"{source.name} stays as it is, since its source recorded the scan shape "
            f"{shape_text(source.shape[:2])}. To change that too, name the file."
        )


def _reshaped(source: EncodedSource, raster: Raster | None) -> EncodedSource:
    """Give the frames another scan shape, in the same order. Giving a guessed shape again confirms it."""
    if raster is None:
        return source
    description = source.description
    origin = description.origin
    is_new = raster != source.shape[:2]
    if raster[0] * raster[1] != source.frames:
        raise UsageError(
            f"{source.name} has {counted(source.frames, 'frame')}, which do not fill {shape_text(raster)}. "
            f"To go on, {suggestion(source.frames, raster)}"
        )
    if is_new and any(
        each["operation"] == "serpentine_to_raster" for each in source.scientific["processing"]
    ):
        raise UsageError(
            f"Every other row of {source.name} was turned round when it was converted, so another shape "
            "would put its frames out of order. Restore it, and convert the result with --scan-shape to a "
            "new name. Keep this file, since that copy will lack its amendments."
        )
    if origin:
        planned = (
            {"planned_scan_shape": raster} if is_new and "planned_scan_shape" in origin.selection else {}
        )
        origin = replace(origin, scan_shape_from="user", selection=origin.selection | planned)
    shape = (*raster, *source.shape[2:])
    axes = [axis | {"size": size} for axis, size in zip(source.scientific["axes"], shape, strict=True)]
    description = replace(description, origin=origin, scientific=source.scientific | {"axes": axes})
    return replace(source, shape=shape, description=description)


def _masked(source: EncodedSource, corrections: Corrections) -> EncodedSource:
    """Unflag the pixels of `unmask`, and then flag the pixels of `mask`."""
    if corrections.unmask is not None:
        detector = source.shape[2:]
        origin = source.description.origin
        freed = read_added_flags(corrections.unmask, detector) & ~source.valid
        if freed.flat[source.encoding.marker_pixels].any():
            raise UsageError(
                f"--unmask frees pixels of {source.name} that hold no counts, only the detector's marker. "
                "Leave those out."
            )
        if origin and "flags" in origin.selection:
            flags = pack_mask(unpack_mask(origin.selection["flags"], detector) & ~freed)
            origin = replace(origin, selection=origin.selection | {"flags": flags})
        source = replace(
            source, valid=source.valid | freed, description=replace(source.description, origin=origin)
        )
    return source.with_added_flags(corrections.mask)


def _with_metadata(run: Run, source: EncodedSource, corrections: Corrections) -> EncodedSource:
    """Apply the calibration and the specimen, from the corrections and their dataset.yaml."""
    sidecar = (
        _read_dataset_yaml(source, corrections.dataset_yaml)
        if corrections.dataset_yaml
        else SidecarMetadata()
    )
    for warning in sidecar.displaced_by(corrections.overrides):
        run.warn(f"For {source.name}, {warning}")
    overrides = {**sidecar.overrides, **corrections.overrides}
    scientific = with_overrides(source.scientific, overrides) if overrides else dict(source.scientific)
    if sidecar.sample or sidecar.documents:
        outdated = {document["filename"] for document in sidecar.documents}
        if sidecar.sample:
            components = scientific.get("sample", {}).get("components", {}).values()
            outdated |= {each["cif"]["document"] for each in components if "cif" in each}
            scientific["sample"] = sidecar.sample
        kept = [each for each in scientific.get("source_documents", []) if each["filename"] not in outdated]
        scientific["source_documents"] = sorted(
            [*kept, *sidecar.documents], key=lambda each: each["filename"]
        )
    try:
        check_scientific_metadata(scientific, source.shape)
    except FormatError as error:
        raise UsageError(f"{source.name} cannot be amended so: {error}.") from None
    return replace(source, description=replace(source.description, scientific=scientific))


def _read_dataset_yaml(source: EncodedSource, file: Path) -> SidecarMetadata:
    """Read a scan's entry in a dataset.yaml: by its original's name, as when converting, or by its own."""
    path = Path(source.name)
    original = Path(PureWindowsPath(str(source.description.metadata.get("source_path", path))).name)
    stem = path.stem if original.suffix == ".qem" else family_of(original).stem(original)
    sidecar = read_sidecar(file, path.with_name(original.name), stem, [path.name])
    if sidecar.warnings:
        raise UsageError(f"{path} stays as it is. Correct {file}, and run again:", *sidecar.warnings)
    if not (sidecar.overrides or sidecar.sample):
        raise UsageError(f"{file} gives no calibration and no specimen for {original}. Check its entries.")
    return sidecar
