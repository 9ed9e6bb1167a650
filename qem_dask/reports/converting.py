"""The reports of converting: for one scan, in the table of a batch, and in the log of `watch`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, Self

from qem_dask.reports.base import Report, Table, comparison_line
from qem_dask.util.profile import profile_lines
from qem_dask.util.text import counted, escaped, listed, shape_text, size_text

Status = Literal["converted", "dry", "declined", "existing"]
_MOST_FILES_SHOWN = 40  # a scan may have a file for each frame
_ONLY_OURS = "quantem.gpu cannot open a compact file; for one that it can, give --codec standard."
_ESSENTIAL_CALIBRATION = {
    "voltage": ["voltage_kv"],
    "semi-angle": ["semiangle_mrad"],
    "scan step": ["scan_sampling_a"],
    "detector step": ["detector_sampling_mrad", "detector_sampling_inv_a"],
}


def axes_text(axes: str, origin: str | None) -> str:
    """Describe the order of the stored axes, and who says so."""
    why = {"user": "as given", "file": "as the file says"}.get(
        origin or "", "ASSUMED: --axes sets another order"
    )
    return f"stored as {axes}, {why}"


def nominal_step_text(step: float) -> str:
    """Describe a scan step that the source marks as uncalibrated, and how to adopt it."""
    return (
        f"{step:.6g} angstrom, marked as uncalibrated. To adopt it, convert with --scan-sampling-a {step:.6g}"
    )


def auto_codec_text(standard_bytes: int) -> str:
    """Say why `auto` has taken the compact codec, and what follows from that."""
    size = size_text(standard_bytes)
    return f"compact, since standard would take about {size}, no less than the source. {_ONLY_OURS}"


def _outputs(report: Any) -> tuple[Path, ...]:
    return tuple(each.output for each in report.parts or [report] if each.output)


def outputs_text(report: Any) -> str:
    """Name a report's file, or the first and last of a series."""
    paths = _outputs(report)
    return f"{paths[0]} to {Path(paths[-1]).name}" if len(paths) > 1 else str(report.output)


def completeness_lines(left_out: tuple[str, ...], must_keep: tuple[Path, ...]) -> list[str]:
    if not left_out:
        return ["  complete: it holds all that the source does"]
    return [
        "  NOT complete. It lacks:",
        *(f"    {what}" for what in left_out),
        "  Keep these files:",
        *(f"    {path}" for path in must_keep),
    ]


@dataclass(frozen=True, kw_only=True)
class ConversionReport(Report):
    """What the conversion of one scan did. Delete a source only if this says `verified` and `complete`.

    Attributes
    ----------
    status
        `converted`, `dry`, `declined` by `--skip-larger`, or `existing` for a file converted earlier.
    verified
        Whether this run read the file from the disk, and found every count equal to the source's.
    counts_compared
        How many counts this run compared.
    verified_earlier
        Whether an `existing` file passed a verification in an earlier run, which says nothing of the file's
        state now.
    complete
        Whether the file holds all that the source does.
    left_out, must_keep
        What the file lacks if it is not complete, and which source files to keep for that reason.
    source
        The source's path, or None for an array.
    source_files
        All the source's files. A Zarr store counts as one. Of the `parts`, only the first lists them.
    output
        Where the .qem is, or would be. Of a series, its first part.
    parts
        For a series, the report of each of its files. The other fields then speak for them all.
    outputs
        Every .qem: the `output`, or that of each part.
    moved_aside
        The new name of an earlier .qem that `--overwrite` kept, or None.
    source_bytes, output_bytes, ratio
        The sizes of the source and the output, and the first divided by the second.
    shape
        Scan rows, scan columns, detector rows and detector columns.
    scan_shape_guessed
        Whether the scan's rows and columns are only a guess.
    axes, axes_from
        The order in which the source stores its axes, and who says so: `user`, `file` or `assumed`. Both are
        None for a Dectris acquisition.
    dtype, stored_dtype, codec
        The type of the counts, the type in which they are stored, and how they are encoded.
    standard_bytes
        If `auto` has taken the compact codec: about how large a standard file would be. Otherwise None.
    calibration
        The values of the calibration that are known, by name.
    nominal_scan_step_a
        A scan step in angstrom that the source marks as uncalibrated, or None.
    saturated_counts
        How many values on unflagged pixels have all their bits set.
    resumed_frames
        How many frames an interrupted run had already written.
    body_sha256
        The SHA-256 of each 64 MiB segment of the encoded counts.
    source_sha256
        With `--source-hashes`, the SHA-256 of each source file.
    deleted, would_delete
        The files that `--delete-source` removed, or in a dry run would remove.
    spared
        The source files that stay because another acquisition needs them.
    not_deleted, too_new
        Why `--delete-source` removed nothing, and whether the only reason is `--older-than`.
    warnings
        The warnings that the conversion gave.
    profile
        With `--profile`, when each stage was busy.
    backend
        The backend that did the work.
    seconds
        How long the work took.

    Examples
    --------
    >>> report = qem_dask.convert("scans/standard_master.h5", "copy.qem", verify=True)
    >>> report.status, report.verified, report.complete
    ('converted', True, True)
    """

    source: Path | None
    output: Path | None
    status: Status
    shape: tuple[int, int, int, int]
    dtype: str
    stored_dtype: str
    codec: str
    source_bytes: int
    output_bytes: int
    backend: str
    complete: bool
    left_out: tuple[str, ...]
    must_keep: tuple[Path, ...]
    scan_shape_guessed: bool
    body_sha256: tuple[str, ...]
    source_files: tuple[Path, ...] = ()
    seconds: float = 0.0
    verified: bool = False
    verified_earlier: bool = False
    counts_compared: int = 0
    moved_aside: Path | None = None
    standard_bytes: int | None = None
    saturated_counts: int | None = None
    resumed_frames: int = 0
    source_sha256: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    profile: dict[str, Any] | None = None
    axes: str | None = None
    axes_from: str | None = None
    calibration: dict[str, Any] = field(default_factory=dict)
    nominal_scan_step_a: float | None = None
    deleted: tuple[Path, ...] = ()
    would_delete: tuple[Path, ...] = ()
    spared: tuple[Path, ...] = ()
    not_deleted: str | None = None
    too_new: bool = False
    parts: tuple["ConversionReport", ...] = ()

    @property
    def outputs(self) -> tuple[Path, ...]:
        """Every .qem: the `output`, or that of each part."""
        return _outputs(self)

    @property
    def ratio(self) -> float:
        """The source's size divided by the output's."""
        return self.source_bytes / self.output_bytes

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {"ratio": self.ratio}

    def _lines(self) -> list[str]:
        output = outputs_text(self)
        declined = listed(each.output for each in self.parts or [self] if each.status == "declined")
        headline = {
            "converted": f"Wrote {output}",
            "dry": f"Dry run of {self.source or 'the array'}: nothing was written",
            "declined": f"Did not write {declined}: it would be larger than its source",
            "existing": f"Kept {output}, which {'were' if self.parts else 'was'} converted earlier",
        }[self.status]
        stored = f", stored as {self.stored_dtype}" if self.stored_dtype != self.dtype else ""
        series = f"{counted(len(self.parts), 'scan')} of " if self.parts else ""
        guessed = " (scan shape guessed)" if self.scan_shape_guessed else ""
        exact = f", exactly {self.output_bytes:,} bytes" if self.status == "dry" else ""
        lines = [
            headline,
            f"  {series}{shape_text(self.shape)} {self.dtype}{stored}{guessed}",
            f"  {size_text(self.source_bytes)} -> {size_text(self.output_bytes)}{exact} (ratio "
            f"{self.ratio:.2f})",
            f"  {self.seconds:.2f} s, {self.codec} codec"
            + (f", {self.backend} backend" if self.backend else ""),
        ]
        if self.standard_bytes:
            lines.append(f"  {auto_codec_text(self.standard_bytes)}")
        if self.axes:
            lines.append(f"  axes {axes_text(self.axes, self.axes_from)}")
        if unknown := [
            label for label, names in _ESSENTIAL_CALIBRATION.items() if not self.calibration.keys() & names
        ]:
            lines.append(f"  not known: {listed(unknown)}")
        if self.nominal_scan_step_a:
            lines.append(f"  nominal scan step {nominal_step_text(self.nominal_scan_step_a)}")
        if self.resumed_frames:
            lines.append(f"  resumed after {counted(self.resumed_frames, 'frame')}")
        if self.saturated_counts:
            lines.append(
                f"  {counted(self.saturated_counts, 'all-ones value')} on unflagged pixels, kept exactly"
            )
        if self.status == "declined":
            return [*lines, "  Keep the source.", *self._deletion_lines()]
        if aside := [each.moved_aside for each in self.parts or [self] if each.moved_aside]:
            lines.append(f"  the earlier file of this name is now {listed(aside, 3)}")
        if self.counts_compared:
            lines.append(comparison_line(self.counts_compared, self.verified))
        elif self.verified_earlier:
            lines.append("  not read by this run; it passed an earlier verification")
        elif self.status != "dry":
            lines.append("  not verified: run verify before you delete the source")
        if self.status != "dry" or self.left_out:
            lines += completeness_lines(self.left_out, self.must_keep)
        lines += self._deletion_lines()
        if self.profile:
            lines += ["", *profile_lines(self.profile)]
        return lines

    @classmethod
    def _table(cls, reports: Sequence[Self]) -> Table:
        kept = [report for report in reports if report.status != "declined"]
        are_hdf5 = all(str(report.source).endswith(".h5") for report in reports)
        remarks = []
        for report in reports:
            if not report.too_new and (deletion := report._deletion_lines()):  # its row says all
                remarks += ["", f"{report.source}:", *deletion]
            if report.profile:
                remarks += ["", f"{report.source}:", *profile_lines(report.profile)]
        if any(report.standard_bytes for report in reports):
            remarks += [
                "",
                "A scan is compact where standard would take no less than its source.",
                _ONLY_OURS,
            ]
        if must_keep := [f"  {path}" for report in reports for path in report.must_keep]:
            remarks += ["", "Keep these files:", *must_keep]
        return Table(
            rows=[
                (str(each.source), *_sizes(each.source_bytes, each.output_bytes), _verdict_text(each))
                for each in reports
            ],
            heading=("source", "HDF5" if are_hdf5 else "size", ".qem", "saved", "verdict"),
            totals=_sizes(sum(each.source_bytes for each in kept), sum(each.output_bytes for each in kept)),
            noun="acquisition",
            remarks=remarks,
        )

    def _deletion_lines(self) -> list[str]:
        lists = {
            "deleted": self.deleted,
            "would delete, once the copy is verified": self.would_delete,
            "spared, since another acquisition needs them": self.spared,
        }
        lines = [f"  source NOT deleted. {self.not_deleted}"] if self.not_deleted else []
        for label, paths in lists.items():
            if paths:
                lines += [f"  {label}:", *(f"    {path}" for path in paths[:_MOST_FILES_SHOWN])]
            if unshown := paths[_MOST_FILES_SHOWN:]:
                lines.append(f"    and {counted(len(unshown), 'more file')}, which --json lists")
        return lines


def _verdict_text(report: ConversionReport) -> str:
    """Sum up a conversion in one line, for a table or a log."""
    if report.status == "declined":
        return "declined: larger than its source"
    dry = f"dry run, {report.output_bytes:,} bytes"
    state = {"converted": "converted", "dry": dry, "existing": "skipped: done earlier"}[report.status]
    parts = [state, f"a series of {len(report.parts):,}"] if report.parts else [state]
    if report.verified:
        parts.append("verified")
    elif report.status != "dry":
        parts.append("passed an earlier check" if report.verified_earlier else "not verified")
    parts.append("complete" if report.complete else "NOT complete")
    if report.standard_bytes:
        parts.append("compact (--codec standard for quantem.gpu)")
    if report.scan_shape_guessed:
        parts.append(f"scan shape {shape_text(report.shape[:2])} GUESSED")
    if report.axes_from == "assumed":
        parts.append(f"axes {report.axes} ASSUMED")
    if report.output and re.search(r"~\d+(_0000)?$", report.output.stem):
        parts.append(f"as {report.output.name}")
    if report.moved_aside:
        parts.append(f"the earlier file is now {report.moved_aside.name}")
    if report.deleted:
        parts.append("source deleted")
    elif report.not_deleted:
        parts.append("source too new to delete" if report.too_new else "source NOT deleted")
    return ", ".join(parts)


def log_line(outcome: Report) -> str:
    """Format an outcome as one line of the log of `watch`, with the time."""
    if isinstance(outcome, ConversionReport):
        sizes = f"{size_text(outcome.source_bytes)} -> {size_text(outcome.output_bytes)}"
        verdict = f"{_verdict_text(outcome)}; {sizes}, {outcome.seconds:.1f} s."
        lacks = f"It lacks {listed(outcome.left_out)}." if outcome.left_out else ""
        parts = [f"{outcome.source} -> {outputs_text(outcome)}:", verdict, outcome.not_deleted or lacks]
    else:
        parts = outcome._lines()
    return escaped(" ".join([f"{datetime.now():%Y-%m-%d %H:%M:%S}", *map(str.strip, parts)]).rstrip())


def _sizes(before: int, after: int) -> tuple[str, str, str]:
    return size_text(before), size_text(after), f"{1 - after / before:.0%}" if before else ""
