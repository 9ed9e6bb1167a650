"""What each operation reports. Later versions may add fields, so there is no positional order."""

import os
import re
from dataclasses import dataclass, field, fields
from datetime import datetime
from pathlib import Path
from typing import Any, Literal

from qem_dask.util.text import PositionRun, counted, escaped, listed, shape_text, size_text
from qem_dask.util.timeline import profile_lines

Status = Literal["converted", "dry", "declined", "existing"]
_LONGEST_SPECIMEN = 40
_ESSENTIALS = {
    "voltage": ["voltage_kv"],
    "semi-angle": ["semiangle_mrad"],
    "scan step": ["scan_sampling_a"],
    "detector step": ["detector_sampling_mrad", "detector_sampling_inv_a"],
}


class _Report:
    def as_dict(self) -> dict[str, Any]:
        """The fields as plain JSON values, as `--json` prints them."""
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
    why = {"user": "as given", "file": "as the file says"}.get(
        origin or "", "ASSUMED: --axes sets another order"
    )
    return f"stored as {axes}, {why}"


def nominal_step_text(step: float) -> str:
    return (
        f"{step:.6g} angstrom, marked as uncalibrated. To adopt it, convert with --scan-sampling-a {step:.6g}"
    )


def specimen_text(sample: dict[str, Any] | None) -> str:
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
    source: Path | None  # None for an array
    output: Path | None  # where the file is, or would be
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
    body_sha256: tuple[str, ...]  # one digest for each 64 MiB
    seconds: float = 0.0
    verified: bool = False  # this run read the file from storage, and compared every count
    verified_earlier: bool = False  # an earlier run did, which says nothing of the file's state now
    counts_compared: int = 0
    moved_aside: Path | None = None  # the new name of the .qem that was at `output`
    saturated_counts: int | None = None  # all-ones values on unflagged pixels
    resumed_frames: int = 0
    source_sha256: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    profile: dict[str, Any] | None = None
    axes: str | None = None  # as the source stores them; None for a Dectris acquisition
    axes_from: str | None = None  # user, file or assumed
    calibration: dict[str, Any] = field(default_factory=dict)  # what is known
    nominal_scan_step_a: float | None = None  # one that the source marks as uncalibrated
    # With delete_source:
    deleted: tuple[Path, ...] = ()
    would_delete: tuple[Path, ...] = ()  # in a dry run
    spared: tuple[Path, ...] = ()  # another acquisition needs them
    not_deleted: str | None = None  # why the source stays
    too_new: bool = False  # it stays only because of older_than

    @property
    def ratio(self) -> float:
        """The source's size over the output's."""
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
        if unknown := [label for label, names in _ESSENTIALS.items() if not self.calibration.keys() & names]:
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
        return lines + self._deletion_lines() + (["", *profile_lines(self.profile)] if self.profile else [])

    def _deletion_lines(self) -> list[str]:
        lists = {
            "deleted": self.deleted,
            "would delete, once the copy is verified": self.would_delete,
            "spared, since another acquisition needs them": self.spared,
        }
        lines = [f"  source NOT deleted. {self.not_deleted}"] if self.not_deleted else []
        for label, paths in lists.items():
            lines += [f"  {label}:", *(f"    {path}" for path in paths)] if paths else []
        return lines


def verdict_text(report: ConversionReport) -> str:
    if report.status == "declined":
        return "declined: larger than its source"
    dry = f"dry run, {report.output_bytes:,} bytes"
    state = {"converted": "converted", "dry": dry, "existing": "skipped: done earlier"}[report.status]
    unverified = "passed an earlier check" if report.verified_earlier else "not verified"
    checks = [] if report.status == "dry" else ["verified" if report.verified else unverified]
    guess = [f"scan shape {shape_text(report.shape[:2])} GUESSED"] if report.scan_shape_guessed else []
    guess += [f"axes {report.axes} ASSUMED"] if report.axes_from == "assumed" else []
    parts = [state, *checks, "complete" if report.complete else "NOT complete", *guess]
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
    path: Path | str  # a URL is text
    shape: tuple[int, int, int, int]
    dtype: str
    codec: str
    counts_decoded: int
    embedded_files: tuple[str, ...]
    backend: str
    seconds: float
    protected: bool = False  # it has parity, which is sound

    def _lines(self) -> list[str]:
        decoded = f"{counted(self.counts_decoded, 'count')} decoded"
        checked = decoded if self.counts_decoded else "unchanged since it was verified, checked"
        return [
            f"{self.path} is valid: {shape_text(self.shape)} {self.dtype}, {self.codec} codec, "
            f"{checked} in {self.seconds:.2f} s" + (", parity sound" if self.protected else "")
        ]


@dataclass(frozen=True, kw_only=True)
class ProtectionReport(_Report):
    path: Path
    parity: Path
    written: bool  # False if it had sound parity already
    file_bytes: int
    parity_bytes: int
    seconds: float

    def _lines(self) -> list[str]:
        if not self.written:
            return [f"Kept {self.parity}, which is sound"]
        share = self.parity_bytes / self.file_bytes
        return [f"Wrote {self.parity}: {size_text(self.parity_bytes)} ({share:.1%}) in {self.seconds:.2f} s"]


@dataclass(frozen=True, kw_only=True)
class RepairReport(_Report):
    path: Path
    shape: tuple[int, int, int, int]
    repaired: bool  # False if it was sound
    header_repaired: bool
    positions_repaired: tuple[PositionRun, ...]
    parity_renewed: bool
    seconds: float

    def _lines(self) -> list[str]:
        runs = listed((f"{first} to {last}" for first, last in self.positions_repaired), 10)
        parts = ["the header"] * self.header_repaired + [f"scan positions {runs}"] * bool(runs)
        return [
            f"Repaired {self.path} in {self.seconds:.2f} s: {' and '.join(parts) or 'its length'}"
            if self.repaired
            else f"{self.path} needs no repair",
            "  valid: every byte is as it was written",
            *["  its parity was written anew"] * self.parity_renewed,
        ]


@dataclass(frozen=True, kw_only=True)
class AmendmentReport(_Report):
    path: Path
    amended: bool  # False if it said all this already
    changes: dict[str, dict[str, Any]]  # by name, each with `earlier` and `now`
    notes: tuple[str, ...]  # those that were added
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
    source: Path | str  # a URL is text
    output: Path | None
    error: str
    still_being_written: bool = False

    def _lines(self) -> list[str]:
        outcome = "was not converted" if self.still_being_written else "failed"
        return [f"{self.source} {outcome}:", *(f"  {line}" for line in self.error.splitlines())]


@dataclass(frozen=True, kw_only=True)
class PassedOver(_Report):
    """A file that looks like a scan, but does not say that it is one."""

    path: Path
    reason: str

    def _lines(self) -> list[str]:
        return [f"{self.path} was passed over, NOT converted:", *(f"  {x}" for x in self.reason.splitlines())]


def log_line(outcome: ConversionReport | Failure | PassedOver) -> str:
    if isinstance(outcome, ConversionReport):
        sizes = f"{size_text(outcome.source_bytes)} -> {size_text(outcome.output_bytes)}"
        verdict = f"{verdict_text(outcome)}; {sizes}, {outcome.seconds:.1f} s."
        lacks = f"It lacks {listed(outcome.left_out)}." if outcome.left_out else ""
        parts = [f"{outcome.source} -> {outcome.output}:", verdict, outcome.not_deleted or lacks]
    else:
        parts = outcome._lines()
    return escaped(" ".join([f"{datetime.now():%Y-%m-%d %H:%M:%S}", *map(str.strip, parts)]).rstrip())


@dataclass(frozen=True, kw_only=True)
class BatchReport(_Report):
    """The outcome of converting several sources, or folders."""

    reports: tuple[ConversionReport, ...]
    failures: tuple[Failure, ...]
    seconds: float
    passed_over: tuple[PassedOver, ...] = ()

    def _lines(self) -> list[str]:
        return [
            line for entry in (*self.reports, *self.passed_over, *self.failures) for line in entry._lines()
        ]


def batch_text(batch: BatchReport) -> str:
    rows = [
        (str(report.source), *_sizes(report.source_bytes, report.output_bytes), verdict_text(report))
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
    files: tuple[dict[str, Any], ...]  # what `info` gives for each
    failures: tuple[Failure, ...]
    undated: int  # files that a search by date left out, because they record none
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
    """The outcome of validating or protecting several files, or folders."""

    reports: tuple[ValidationReport | ProtectionReport, ...]
    failures: tuple[Failure, ...]
    seconds: float

    def _totals(self) -> str:
        bare = sum(isinstance(each, ValidationReport) and not each.protected for each in self.reports)
        files = counted(len(self.reports) + len(self.failures), "file")
        unprotected = f"{bare:,} without parity, " if bare else ""
        return f"{files}, {len(self.failures):,} failed, {unprotected}{self.seconds:.1f} s"

    def _lines(self) -> list[str]:
        return [*(line for each in (*self.reports, *self.failures) for line in each._lines()), self._totals()]


@dataclass(frozen=True, kw_only=True)
class ExportReport(_Report):
    source: Path | str  # a URL is text
    output: Path
    format: str
    files: tuple[Path, ...]
    output_bytes: int
    seconds: float
    verified: bool = False
    counts_compared: int = 0
    lacks: tuple[str, ...] = ()  # what restored files do not have of their originals
    salvaged: bool = False
    lost_positions: tuple[PositionRun, ...] = ()  # zeros stand for them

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
        return lines + (["  The files lack:", *(f"    {what}" for what in self.lacks)] if self.lacks else [])


@dataclass(frozen=True, kw_only=True)
class BackendCheck(_Report):
    name: str
    status: Literal["works", "failed", "absent", "not installed"]
    devices: tuple[str, ...]
    problem: str | None  # why it failed
    extra: str | None  # the one that it needs on this machine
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
    name: str
    purpose: str
    installed: bool
    install: str | None  # the line that would install it

    def _lines(self) -> list[str]:
        if self.installed:
            return [f"  {self.name:<9}installed, for {self.purpose}"]
        return [f"  {self.name:<9}not installed. For {self.purpose}, run:", f"{'':<11}{self.install}"]


@dataclass(frozen=True, kw_only=True)
class DoctorReport(_Report):
    ok: bool  # all that is present works
    versions: dict[str, str]
    system: str
    backends: tuple[BackendCheck, ...]
    auto: str | None  # the backend that is taken by default
    extras: tuple[ExtraCheck, ...]
    seconds: float

    def _lines(self) -> list[str]:
        program, python, *libraries = (f"{name} {version}" for name, version in self.versions.items())
        failed = listed(each.name for each in self.backends if each.status == "failed")
        verdict = f"FAILED: {failed}." if failed else "All that is present works."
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
            verdict
            + (f" Use --backend {self.auto}." if failed else f" By default, {self.auto} does the work.")
            * bool(self.auto),
        ]
