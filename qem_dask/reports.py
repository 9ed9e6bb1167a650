"""The reports that the public functions return, and their text.

Later versions may add fields, so fields are given by keyword only.
"""

import os
import re
from dataclasses import dataclass, field, fields
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from qem_dask.util.profile import profile_lines
from qem_dask.util.text import PositionRun, counted, escaped, listed, shape_text, size_text

Status = Literal["converted", "dry", "declined", "existing"]
_LONGEST_SPECIMEN = 40
_ESSENTIAL_CALIBRATION = {
    "voltage": ["voltage_kv"],
    "semi-angle": ["semiangle_mrad"],
    "scan step": ["scan_sampling_a"],
    "detector step": ["detector_sampling_mrad", "detector_sampling_inv_a"],
}


class _Report:
    """The base of all reports, which print as text and turn into JSON values."""

    def as_dict(self) -> dict[str, Any]:
        """Return the report as plain JSON values, as `--json` prints them.

        Returns
        -------
        dict
            The fields by name. Paths become text, and tuples become lists.

        Examples
        --------
        >>> qem_dask.validate("scans/standard.qem").as_dict()["shape"]
        [64, 64, 192, 192]
        """
        report: Any = self
        return {item.name: _plain(getattr(self, item.name)) for item in fields(report)}

    def _lines(self) -> list[str]:
        raise NotImplementedError

    def __str__(self) -> str:
        return "\n".join(map(escaped, self._lines()))

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": str(self)}


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, _Report):
        return value.as_dict()
    return os.fspath(value) if isinstance(value, Path) else value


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


def specimen_text(sample: dict[str, Any] | None) -> str:
    """Name a specimen by the best that its record has, or return "" if there is none."""
    sample = sample or {}
    return str(sample.get("name") or sample.get("id") or listed(sample.get("components", ())))


def _comparison(counts: int, is_verified: bool) -> str:
    if is_verified:
        return f"  verified: all {counts:,} counts equal the source's"
    return f"  not verified: all {counts:,} counts equal the source's, but were not read from the disk"


def _completeness(left_out: tuple[str, ...], must_keep: tuple[Path, ...]) -> list[str]:
    if not left_out:
        return ["  complete: it holds all that the source does"]
    return [
        "  NOT complete. It lacks:",
        *(f"    {what}" for what in left_out),
        "  Keep these files:",
        *(f"    {path}" for path in must_keep),
    ]


@dataclass(frozen=True, kw_only=True)
class ConversionReport(_Report):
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
    output
        Where the .qem is, or would be.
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
    seconds: float = 0.0
    verified: bool = False
    verified_earlier: bool = False
    counts_compared: int = 0
    moved_aside: Path | None = None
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

    @property
    def ratio(self) -> float:
        """The source's size divided by the output's."""
        return self.source_bytes / self.output_bytes

    def as_dict(self) -> dict[str, Any]:
        return super().as_dict() | {"ratio": self.ratio}

    def _lines(self) -> list[str]:
        headline = {
            "converted": f"Wrote {self.output}",
            "dry": f"Dry run of {self.source or 'the array'}: nothing was written",
            "declined": f"Did not write {self.output}: it would be larger than its source",
            "existing": f"Kept {self.output}, which was converted earlier",
        }[self.status]
        stored = f", stored as {self.stored_dtype}" if self.stored_dtype != self.dtype else ""
        guessed = " (scan shape guessed)" if self.scan_shape_guessed else ""
        exact = f", exactly {self.output_bytes:,} bytes" if self.status == "dry" else ""
        lines = [
            headline,
            f"  {shape_text(self.shape)} {self.dtype}{stored}{guessed}",
            f"  {size_text(self.source_bytes)} -> {size_text(self.output_bytes)}{exact} (ratio "
            f"{self.ratio:.2f})",
            f"  {self.seconds:.2f} s, {self.codec} codec"
            + (f", {self.backend} backend" if self.backend else ""),
        ]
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
        if self.moved_aside:
            lines.append(f"  the earlier file of this name is now {self.moved_aside}")
        if self.counts_compared:
            lines.append(_comparison(self.counts_compared, self.verified))
        elif self.verified_earlier:
            lines.append("  not read by this run; it passed an earlier verification")
        elif self.status != "dry":
            lines.append("  not verified: run verify before you delete the source")
        if self.status != "dry" or self.left_out:
            lines += _completeness(self.left_out, self.must_keep)
        lines += self._deletion_lines()
        if self.profile:
            lines += ["", *profile_lines(self.profile)]
        return lines

    def _deletion_lines(self) -> list[str]:
        lists = {
            "deleted": self.deleted,
            "would delete, once the copy is verified": self.would_delete,
            "spared, since another acquisition needs them": self.spared,
        }
        lines = [f"  source NOT deleted. {self.not_deleted}"] if self.not_deleted else []
        for label, paths in lists.items():
            if paths:
                lines += [f"  {label}:", *(f"    {path}" for path in paths)]
        return lines


def _verdict_text(report: ConversionReport) -> str:
    """Sum up a conversion in one line, for a table or a log."""
    if report.status == "declined":
        return "declined: larger than its source"
    dry = f"dry run, {report.output_bytes:,} bytes"
    state = {"converted": "converted", "dry": dry, "existing": "skipped: done earlier"}[report.status]
    parts = [state]
    if report.verified:
        parts.append("verified")
    elif report.status != "dry":
        parts.append("passed an earlier check" if report.verified_earlier else "not verified")
    parts.append("complete" if report.complete else "NOT complete")
    if report.scan_shape_guessed:
        parts.append(f"scan shape {shape_text(report.shape[:2])} GUESSED")
    if report.axes_from == "assumed":
        parts.append(f"axes {report.axes} ASSUMED")
    if report.output and re.search(r"~\d+$", report.output.stem):
        parts.append(f"as {report.output.name}")
    if report.moved_aside:
        parts.append(f"the earlier file is now {report.moved_aside.name}")
    if report.deleted:
        parts.append("source deleted")
    elif report.not_deleted:
        parts.append("source too new to delete" if report.too_new else "source NOT deleted")
    return ", ".join(parts)


@dataclass(frozen=True, kw_only=True)
class VerificationReport(_Report):
    """The result of comparing a .qem with its source, in which no difference was found.

    Attributes
    ----------
    output
        The .qem.
    source
        The source's path, or None for an array.
    verified
        Whether this run read the file from the disk, and found every count equal to the source's.
    counts_compared
        How many counts this run compared.
    frames_via_hdf5
        How many frames h5py read too.
    complete
        Whether the file holds all that the source does.
    left_out, must_keep
        What the file lacks if it is not complete, and which source files to keep for that reason.
    backend
        The backend that did the work.
    seconds
        How long the work took.

    Examples
    --------
    >>> report = qem_dask.verify("scans/standard.qem", "scans/standard_master.h5")
    >>> report.verified, report.counts_compared
    (True, 150994944)
    """

    output: Path
    source: Path | None
    verified: bool
    counts_compared: int
    frames_via_hdf5: int
    complete: bool
    left_out: tuple[str, ...]
    must_keep: tuple[Path, ...]
    backend: str
    seconds: float

    def _lines(self) -> list[str]:
        again = (
            f", {counted(self.frames_via_hdf5, 'frame')} also through h5py" if self.frames_via_hdf5 else ""
        )
        return [
            f"{self.output} matches {self.source or 'the array'}",
            _comparison(self.counts_compared, self.verified) + again,
            f"  {self.seconds:.2f} s, {self.backend} backend",
            *_completeness(self.left_out, self.must_keep),
        ]


@dataclass(frozen=True, kw_only=True)
class ValidationReport(_Report):
    """The result of checking one .qem without its source, in which no damage was found.

    Attributes
    ----------
    path
        The file's path, or its URL.
    shape
        Scan rows, scan columns, detector rows and detector columns.
    dtype, codec
        The type of the counts, and how they are encoded.
    counts_decoded
        How many counts were decoded, which is 0 where the checksums were enough.
    embedded_files
        The names of the source files that the .qem holds.
    protected
        Whether the file has valid parity.
    backend
        The backend that did the work.
    seconds
        How long the work took.

    Examples
    --------
    >>> report = qem_dask.validate("scans/standard.qem")
    >>> report.codec, report.protected
    ('standard', False)
    """

    path: Path | str
    shape: tuple[int, int, int, int]
    dtype: str
    codec: str
    counts_decoded: int
    embedded_files: tuple[str, ...]
    backend: str
    seconds: float
    protected: bool = False

    def _lines(self) -> list[str]:
        decoded = f"{counted(self.counts_decoded, 'count')} decoded"
        checked = decoded if self.counts_decoded else "unchanged since it was verified, checked"
        return [
            f"{self.path} is valid: {shape_text(self.shape)} {self.dtype}, {self.codec} codec, "
            f"{checked} in {self.seconds:.2f} s" + (", parity valid" if self.protected else "")
        ]


@dataclass(frozen=True, kw_only=True)
class ProtectionReport(_Report):
    """What `protect` did for one file.

    Attributes
    ----------
    path, parity
        The .qem, and its parity file.
    written
        Whether parity was written. It is False if the file had valid parity already.
    file_bytes, parity_bytes
        The sizes of the two files.
    seconds
        How long the work took.

    Examples
    --------
    >>> qem_dask.protect("scans/standard.qem").written
    True
    """

    path: Path
    parity: Path
    written: bool
    file_bytes: int
    parity_bytes: int
    seconds: float

    def _lines(self) -> list[str]:
        if not self.written:
            return [f"Kept {self.parity}, which is valid"]
        share = self.parity_bytes / self.file_bytes
        return [f"Wrote {self.parity}: {size_text(self.parity_bytes)} ({share:.1%}) in {self.seconds:.2f} s"]


@dataclass(frozen=True, kw_only=True)
class RepairReport(_Report):
    """What `repair` did. The file now has every byte as it was written.

    Attributes
    ----------
    path
        The .qem.
    shape
        Scan rows, scan columns, detector rows and detector columns.
    repaired
        Whether anything was repaired. It is False if the file had no damage.
    header_repaired
        Whether the header was damaged.
    positions_repaired
        The first and last (row, column) of each run of scan positions that was damaged.
    parity_renewed
        Whether the parity file was written anew.
    seconds
        How long the work took.

    Examples
    --------
    >>> qem_dask.repair("scans/standard.qem").positions_repaired
    ()
    """

    path: Path
    shape: tuple[int, int, int, int]
    repaired: bool
    header_repaired: bool
    positions_repaired: tuple[PositionRun, ...]
    parity_renewed: bool
    seconds: float

    def _lines(self) -> list[str]:
        runs = listed((f"{first} to {last}" for first, last in self.positions_repaired), 10)
        parts = ["the header"] if self.header_repaired else []
        if runs:
            parts.append(f"scan positions {runs}")
        if self.repaired:
            lines = [f"Repaired {self.path} in {self.seconds:.2f} s: {' and '.join(parts) or 'its length'}"]
        else:
            lines = [f"{self.path} needs no repair"]
        lines.append("  valid: every byte is as it was written")
        if self.parity_renewed:
            lines.append("  its parity was written anew")
        return lines


@dataclass(frozen=True, kw_only=True)
class AmendmentReport(_Report):
    """What `amend` changed in a file.

    Attributes
    ----------
    path
        The .qem.
    amended
        Whether the file changed. It is False if the file said all this already.
    changes
        The values that changed, by name, each with `earlier` and `now`.
    notes
        The notes that were added.
    protected
        Whether the file has parity, which was brought up to date.
    seconds
        How long the work took.

    Examples
    --------
    >>> report = qem_dask.amend("scans/standard.qem", semiangle_mrad=21.4)
    >>> report.changes["semiangle_mrad"]["now"]
    21.4
    """

    path: Path
    amended: bool
    changes: dict[str, dict[str, Any]]
    notes: tuple[str, ...]
    protected: bool
    seconds: float

    def _lines(self) -> list[str]:
        def text(value: Any) -> object:
            if isinstance(value, dict):  # a specimen
                return value.get("name", value.get("id", "unnamed"))
            return "unknown" if value is None else value

        if not self.amended:
            return [f"{self.path} says all this already, and stays as it is"]
        return [
            f"Amended {self.path} in {self.seconds:.2f} s",
            *(
                f"  {name}: {text(each['earlier'])} -> {text(each['now'])}"
                for name, each in self.changes.items()
            ),
            *(f"  note: {note}" for note in self.notes),
            "  every count is as before" + (", and its parity is in step" if self.protected else ""),
        ]


@dataclass(frozen=True, kw_only=True)
class Failure(_Report):
    """One file of several for which the work failed.

    Attributes
    ----------
    source
        The file's path, or its URL.
    output
        The file that was to be written, or None.
    error
        The message, which names the cause and a way out.
    still_being_written
        Whether the acquisition is not all there, and its files are open for writing or changed in the last
        two minutes.

    Examples
    --------
    >>> qem_dask.validate(["missing.qem"]).failures[0].source.name
    'missing.qem'
    """

    source: Path | str
    output: Path | None
    error: str
    still_being_written: bool = False

    def _lines(self) -> list[str]:
        outcome = "was not converted" if self.still_being_written else "failed"
        return [f"{self.source} {outcome}:", *(f"  {line}" for line in self.error.splitlines())]


@dataclass(frozen=True, kw_only=True)
class PassedOver(_Report):
    """A file in a folder that was not converted: it looks like a scan, but does not say that it is one.

    Attributes
    ----------
    path
        The file.
    reason
        What is unclear about the file.

    Examples
    --------
    >>> [each.path for each in qem_dask.convert("scans").passed_over]
    []
    """

    path: Path
    reason: str

    def _lines(self) -> list[str]:
        return [f"{self.path} was passed over, NOT converted:", *(f"  {x}" for x in self.reason.splitlines())]


def log_line(outcome: ConversionReport | Failure | PassedOver) -> str:
    """Format an outcome as one line of the log of `watch`, with the time."""
    if isinstance(outcome, ConversionReport):
        sizes = f"{size_text(outcome.source_bytes)} -> {size_text(outcome.output_bytes)}"
        verdict = f"{_verdict_text(outcome)}; {sizes}, {outcome.seconds:.1f} s."
        lacks = f"It lacks {listed(outcome.left_out)}." if outcome.left_out else ""
        parts = [f"{outcome.source} -> {outcome.output}:", verdict, outcome.not_deleted or lacks]
    else:
        parts = outcome._lines()
    return escaped(" ".join([f"{datetime.now():%Y-%m-%d %H:%M:%S}", *map(str.strip, parts)]).rstrip())


@dataclass(frozen=True, kw_only=True)
class BatchReport(_Report):
    """The outcome of converting several sources, or folders.

    Attributes
    ----------
    reports
        The report of each scan that did not fail.
    failures
        A failure for each of the other scans.
    passed_over
        The files that may be scans, but do not say so.
    seconds
        How long the work took.

    Examples
    --------
    >>> batch = qem_dask.convert("scans", "archive/")
    >>> [report.output.name for report in batch.reports], batch.failures
    (['standard.qem'], ())
    """

    reports: tuple[ConversionReport, ...]
    failures: tuple[Failure, ...]
    seconds: float
    passed_over: tuple[PassedOver, ...] = ()

    def _lines(self) -> list[str]:
        return [
            line for entry in (*self.reports, *self.passed_over, *self.failures) for line in entry._lines()
        ]


def batch_text(batch: BatchReport) -> str:
    """Format a batch as the command line prints it: a table of verdicts, then what needs attention."""
    rows = [
        (str(report.source), *_sizes(report.source_bytes, report.output_bytes), _verdict_text(report))
        for report in batch.reports
    ]
    rows += [
        (str(each.source), "", "", "", "still being written" if each.still_being_written else "FAILED")
        for each in batch.failures
    ]
    kept = [report for report in batch.reports if report.status != "declined"]
    totals = _sizes(sum(report.source_bytes for report in kept), sum(report.output_bytes for report in kept))
    passed_over = f"{counted(len(batch.passed_over), 'file')} passed over, " if batch.passed_over else ""
    unfinished = sum(failure.still_being_written for failure in batch.failures)
    waiting = f"{unfinished:,} still being written, " if unfinished else ""
    closing = f"{len(batch.failures) - unfinished:,} failed, {waiting}{passed_over}{batch.seconds:.1f} s"
    are_hdf5 = all(row[0].endswith(".h5") for row in rows)
    table = [
        ("source", "HDF5" if are_hdf5 else "size", ".qem", "saved", "verdict"),
        *sorted(rows),
        (counted(len(rows), "acquisition"), *totals, closing),
    ]
    width = max(len(escaped(row[0])) for row in table)
    lines = [
        f"{escaped(name):<{width}}  {before:>8}  {after:>8}  {saved:>5}  {verdict}"
        for name, before, after, saved, verdict in table
    ]
    for report in batch.reports:
        if deletion := report._deletion_lines():
            lines += ["", *map(escaped, [f"{report.source}:", *deletion])]
        if report.profile:
            lines += ["", f"{escaped(report.source)}:", *profile_lines(report.profile)]
    if must_keep := [f"  {escaped(path)}" for report in batch.reports for path in report.must_keep]:
        lines += ["", "Keep these files:", *must_keep]
    return "\n".join(lines + [f"\n{entry}" for entry in (*batch.passed_over, *batch.failures)])


def _sizes(before: int, after: int) -> tuple[str, str, str]:
    return size_text(before), size_text(after), f"{1 - after / before:.0%}" if before else ""


@dataclass(frozen=True, kw_only=True)
class CatalogReport(_Report):
    """The files that `catalog` found.

    Attributes
    ----------
    files
        What `info` gives for each file.
    failures
        A failure for each file that could not be read.
    undated
        How many files a search by date left out, because they record no date.
    seconds
        How long the work took.

    Examples
    --------
    >>> len(qem_dask.catalog("scans").files)
    1
    """

    files: tuple[dict[str, Any], ...]
    failures: tuple[Failure, ...]
    undated: int
    seconds: float

    def _lines(self) -> list[str]:
        states = ("verified earlier", "complete", "protected")
        heading = ("acquired", "shape", "kV", "specimen", "size", *states, "file")
        table = [tuple(map(escaped, row)) for row in (heading, *map(_catalog_row, self.files))]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table] if self.files else []
        total = size_text(sum(facts["bytes"] for facts in self.files))
        undated = f"; left out {counted(self.undated, 'file')} without a date" if self.undated else ""
        lines.append(f"{counted(len(self.files), 'file')}, {total}{undated}")
        return lines + [line for failure in self.failures for line in failure._lines()]


def _catalog_row(facts: dict[str, Any]) -> tuple[str, ...]:
    voltage = facts["calibration"].get("voltage_kv")
    states = (facts["verified_earlier"], facts["complete"], facts["protected"])
    return (
        (facts["acquired"] or "-")[:16].replace("T", " "),
        shape_text(facts["shape"]),
        f"{voltage:g}" if voltage else "-",
        specimen_text(facts["sample"])[:_LONGEST_SPECIMEN] or "-",
        size_text(facts["bytes"]),
        *({True: "yes", False: "no", None: "?"}[state] for state in states),
        facts["path"],
    )


@dataclass(frozen=True, kw_only=True)
class ArchiveReport(_Report):
    """The outcome of validating or protecting several files, or folders.

    Attributes
    ----------
    reports
        The report of each file that did not fail.
    failures
        A failure for each of the other files.
    seconds
        How long the work took.

    Examples
    --------
    >>> archive = qem_dask.validate("scans")
    >>> len(archive.reports), archive.failures
    (1, ())
    """

    reports: tuple[ValidationReport | ProtectionReport, ...]
    failures: tuple[Failure, ...]
    seconds: float

    def _totals(self) -> str:
        without_parity = sum(
            isinstance(each, ValidationReport) and not each.protected for each in self.reports
        )
        files = counted(len(self.reports) + len(self.failures), "file")
        unprotected = f"{without_parity:,} without parity, " if without_parity else ""
        return f"{files}, {len(self.failures):,} failed, {unprotected}{self.seconds:.1f} s"

    def _lines(self) -> list[str]:
        return [*(line for each in (*self.reports, *self.failures) for line in each._lines()), self._totals()]


@dataclass(frozen=True, kw_only=True)
class ExportReport(_Report):
    """What `export` or `restore` wrote.

    Attributes
    ----------
    source
        The path or the URL of the scan that was read.
    output
        What was written. After `restore`, the master.
    format
        `zarr`, `npy`, `dectris-hdf5`, `qem`, `embedded-files`, or `source-files` after `restore`.
    files, output_bytes
        All files that were written, and their total size.
    verified
        Whether the output was read back from the disk, and found right.
    counts_compared
        How many counts were compared, which is 0 for an `_embedded.zip`.
    lacks
        What restored or salvaged files do not have of the original.
    salvaged
        Whether `--salvage` was given.
    lost_positions
        The first and last (row, column) of each run of scan positions that is lost. Zeros stand for them.
    seconds
        How long the work took.

    Examples
    --------
    >>> report = qem_dask.export("scans/standard.qem", "small.qem", codec="compact", verify=True)
    >>> report.format, report.verified
    ('qem', True)
    """

    source: Path | str
    output: Path
    format: str
    files: tuple[Path, ...]
    output_bytes: int
    seconds: float
    verified: bool = False
    counts_compared: int = 0
    lacks: tuple[str, ...] = ()
    salvaged: bool = False
    lost_positions: tuple[PositionRun, ...] = ()

    def _lines(self) -> list[str]:
        lines = [
            f"Wrote {self.output}: {self.format}, {size_text(self.output_bytes)}, in {self.seconds:.2f} s"
        ]
        if self.salvaged:
            lines.append("  salvaged, NOT complete" if self.lacks else "  salvaged: nothing was found lost")
        if self.counts_compared and not self.salvaged:
            lines.append(_comparison(self.counts_compared, self.verified))
        elif self.verified:
            lines.append("  verified: it reads back as written")
        if self.lacks:
            lines += ["  The files lack:", *(f"    {what}" for what in self.lacks)]
        return lines


@dataclass(frozen=True, kw_only=True)
class BackendCheck(_Report):
    """What `doctor` found out about one backend.

    Attributes
    ----------
    name
        The backend's name, as `--backend` takes it.
    status
        `works`, `failed`, `absent` if there is no such device, or `not installed`.
    devices
        A description of each device.
    problem
        Why the backend failed, or None.
    extra
        The extra that the backend needs on this machine, or None.
    counts_compared
        How many counts the trial conversions compared.

    Examples
    --------
    >>> {check.name: check.status for check in qem_dask.doctor().backends}["cpu"]
    'works'
    """

    name: str
    status: Literal["works", "failed", "absent", "not installed"]
    devices: tuple[str, ...]
    problem: str | None
    extra: str | None
    counts_compared: int

    def _lines(self) -> list[str]:
        verdict = {
            "works": "works: it converted and verified a tiny scan",
            "failed": f"FAILED: {self.problem}",
            "absent": "no GPU found",
            "not installed": f"not tried: it needs the extra {self.extra}",
        }[self.status]
        first, *rest = *verdict.splitlines(), *self.devices
        return [f"  {self.name:<9}{first}", *(f"{'':<11}{line}" for line in rest)]


@dataclass(frozen=True, kw_only=True)
class ExtraCheck(_Report):
    """Whether one extra, a set of optional packages, is installed.

    Attributes
    ----------
    name, purpose
        The extra's name, and what it is for.
    installed
        Whether all its packages are there.
    install
        The line that would install the extra, or None.

    Examples
    --------
    >>> "viewer" in [extra.name for extra in qem_dask.doctor().extras]
    True
    """

    name: str
    purpose: str
    installed: bool
    install: str | None

    def _lines(self) -> list[str]:
        if self.installed:
            return [f"  {self.name:<9}installed, for {self.purpose}"]
        return [f"  {self.name:<9}not installed. For {self.purpose}, run:", f"{'':<11}{self.install}"]


@dataclass(frozen=True, kw_only=True)
class DoctorReport(_Report):
    """What `doctor` found installed, and whether it works.

    Attributes
    ----------
    ok
        Whether all that is present works. A missing GPU or extra is no failure.
    auto
        The backend that is taken by default.
    versions, system
        The packages' versions by name, and the operating system.
    backends
        A check of each backend.
    extras
        A check of each extra.
    seconds
        How long the work took.

    Examples
    --------
    >>> qem_dask.doctor().versions["qem-dask"] == qem_dask.__version__
    True
    """

    ok: bool
    versions: dict[str, str]
    system: str
    backends: tuple[BackendCheck, ...]
    auto: str | None
    extras: tuple[ExtraCheck, ...]
    seconds: float

    def _lines(self) -> list[str]:
        program, python, *libraries = (f"{name} {version}" for name, version in self.versions.items())
        failed = listed(each.name for each in self.backends if each.status == "failed")
        verdict = f"FAILED: {failed}." if failed else "All that is present works."
        if self.auto:
            verdict += (
                f" Use --backend {self.auto}." if failed else f" By default, {self.auto} does the work."
            )
        return [
            f"{program}, {python}, {self.system}",
            *(f"  {listed(libraries[first : first + 5])}" for first in range(0, len(libraries), 5)),
            "",
            "Backends",
            *(line for each in self.backends for line in each._lines()),
            "",
            "Extras",
            *(line for each in self.extras for line in each._lines()),
            "",
            verdict,
        ]
