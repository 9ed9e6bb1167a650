"""The reports of looking after files: auditing, protecting, repairing, amending and listing them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from qem_dask.reports.base import Failure, Report, Table
from qem_dask.reports.batch import BatchReport
from qem_dask.reports.verifying import ValidationReport
from qem_dask.util.text import PositionRun, counted, escaped, listed, shape_text, size_text

_LONGEST_SPECIMEN = 40


@dataclass(frozen=True, kw_only=True)
class Change(Report):
    """One way in which an archive differs from an earlier catalog of it.

    Attributes
    ----------
    kind
        `vanished` and `replaced` are failures too. The others lose no count: `moved`, `amended`,
        `re-encoded`, `rewritten` under a new header, `unprotected` since its parity is gone, `new`,
        and `updated` for a .qem that has gained a source file, or another file that was copied again.
    path
        Where the file is now or, if it has vanished, where it should be.
    earlier_path
        The file's path in the catalog, or None for a new file.
    detail
        What has changed, in words.

    Examples
    --------
    >>> import json, pathlib
    >>> _ = pathlib.Path("march.json").write_text(json.dumps(qem_dask.catalog("scans").as_dict()))
    >>> _ = pathlib.Path("scans/standard.qem").rename("scans/gold.qem")
    >>> [change.kind for change in qem_dask.validate("scans", catalog="march.json").changes]
    ['moved']
    """

    kind: str
    path: str
    earlier_path: str | None
    detail: str

    def _lines(self) -> list[str]:
        return [f"{self.kind:<11}  {self.path} {self.detail}".rstrip()]


@dataclass(frozen=True, kw_only=True)
class AuditReport(BatchReport[ValidationReport]):
    """The outcome of validating an archive against an earlier catalog of it.

    Attributes
    ----------
    reports, failures, passed_over, other_files, seconds, checked_earlier
        As in a `BatchReport`. A file that has vanished or was replaced is a failure.
    changes
        Each difference from the catalog.
    unchecked
        How many of the catalog's files lie outside the paths that were given.

    Examples
    --------
    >>> import json, pathlib
    >>> _ = pathlib.Path("march.json").write_text(json.dumps(qem_dask.catalog("scans").as_dict()))
    >>> audit = qem_dask.validate("scans", catalog="march.json")
    >>> audit.changes, audit.failures
    ((), ())
    """

    changes: tuple[Change, ...]
    unchecked: int

    def _summary(self) -> list[str]:
        kinds = Counter(change.kind for change in self.changes)
        tally = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()) or "no change"
        lines = [f"  {line}" for change in self.changes for line in change._lines()]
        return [*super()._summary(), "", f"Since the catalog: {tally}", *lines]


@dataclass(frozen=True, kw_only=True)
class ProtectionReport(Report):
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

    @classmethod
    def _table(cls, reports: Sequence[Self]) -> Table:
        verdicts = {True: "protected", False: "skipped: its parity is valid"}
        return Table(
            rows=[(str(each.path), size_text(each.parity_bytes), verdicts[each.written]) for each in reports],
            heading=("file", "parity", "verdict"),
            totals=(size_text(sum(each.parity_bytes for each in reports)),),
        )


@dataclass(frozen=True, kw_only=True)
class RepairReport(Report):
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

    @classmethod
    def _table(cls, reports: Sequence[Self]) -> Table:
        rows: list[tuple[str, ...]] = []
        for each in reports:
            parity = ", parity written anew" if each.parity_renewed else ""
            rows.append((str(each.path), ("repaired" if each.repaired else "needs no repair") + parity))
        return Table(rows, tallies={"repaired": sum(each.repaired for each in reports)})


@dataclass(frozen=True, kw_only=True)
class AmendmentReport(Report):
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
        if not self.amended:
            return [f"{self.path} says all this already, and stays as it is"]
        return [
            f"Amended {self.path} in {self.seconds:.2f} s",
            *(f"  {change}" for change in self._changes()),
            "  every count is as before" + (", and its parity is in step" if self.protected else ""),
        ]

    def _changes(self) -> list[str]:
        def text(value: Any) -> object:
            if isinstance(value, dict):  # a specimen
                return value.get("name", value.get("id", "unnamed"))
            return "unknown" if value is None else value

        return [
            *(
                f"{name}: {text(each['earlier'])} -> {text(each['now'])}"
                for name, each in self.changes.items()
            ),
            *(f"note: {note}" for note in self.notes),
        ]

    @classmethod
    def _table(cls, reports: Sequence[Self]) -> Table:
        rows: list[tuple[str, ...]] = []
        for each in reports:
            changes = "; ".join(each._changes())
            rows.append(
                (str(each.path), f"amended, {changes}" if each.amended else "skipped: says so already")
            )
        return Table(rows, tallies={"amended": sum(each.amended for each in reports)})


@dataclass(frozen=True, kw_only=True)
class CatalogReport(Report):
    """The files that `catalog` found.

    Attributes
    ----------
    files
        What `info` gives for each file.
    checksums
        For each file's path, digests of its `header`, its `body` and its `source`, for `validate --catalog`.
    copied_files
        For the path of each file that `--copy-other-files` brought, its `sha256`, and `logged`: a digest of
        its line in the log, or None if the file does not fit that. A search lists none.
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
    checksums: dict[str, dict[str, str | None]]
    copied_files: dict[str, dict[str, str | None]]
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
        lines += _series_lines(self.files)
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


def part_text(part: dict[str, Any]) -> str:
    """Describe a scan's place in its series, from `series` in what `info` gives."""
    text = f"scan {part['index']} of {part['count']:,}, counted from 0"
    if part["name"] != str(part["index"]):
        text += f": {part['name']}"
    if part["value"] is not None:
        text += f"; {part['axis'] or 'at'} {part['value']:g} {part['unit']}".rstrip()
    return text


def _series_lines(files: tuple[dict[str, Any], ...]) -> list[str]:
    """Sum up each series that some files are parts of, and name its missing parts."""
    parts = (facts["series"] for facts in files if "files" in (facts["series"] or ()))
    lines = []
    for first, series in {part["files"][0]: part for part in parts}.items():
        state = f"LACKS {listed(series['missing'])}" if series["missing"] else "has all its parts"
        lines.append(f"The series of {first}, {counted(series['count'], 'scan')}, {state}")
    return lines


def specimen_text(sample: dict[str, Any] | None) -> str:
    """Name a specimen by the best that its record has, or return "" if there is none."""
    sample = sample or {}
    return str(sample.get("name") or sample.get("id") or listed(sample.get("components", ())))
