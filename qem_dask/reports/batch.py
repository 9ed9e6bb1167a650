"""The report of any command that was given folders, or several files."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from qem_dask.reports.base import Failure, Report
from qem_dask.reports.other_files import OtherFile, other_files_lines
from qem_dask.util.text import counted, escaped

_Report = TypeVar("_Report", bound=Report, covariant=True)


@dataclass(frozen=True, kw_only=True)
class PassedOver(Report):
    """A file that a folder run has passed over.

    For `convert` it looks like a scan, but does not say that it is one. For `verify` it has no original.
    For `validate` it was once copied into the archive, and is gone.

    Attributes
    ----------
    path
        The file's path, or its URL.
    reason
        Why it was passed over.

    Examples
    --------
    >>> [each.path for each in qem_dask.convert("scans").passed_over]
    []
    """

    path: Path | str
    reason: str

    def _lines(self) -> list[str]:
        return [f"{self.path} was passed over:", *(f"  {line}" for line in self.reason.splitlines())]


def _passed_over_lines(files: Sequence[PassedOver]) -> list[str]:
    """Name the files that were passed over. A reason that several have is given once."""
    by_reason = defaultdict[str, list[PassedOver]](list)
    for file in files:
        by_reason[file.reason].append(file)
    lines = []
    for first, *others in by_reason.values():
        lines += ["", *first._lines()]
        if others:
            lines += ["  Likewise:", *(f"    {each.path}" for each in others)]
    return lines


@dataclass(frozen=True, kw_only=True)
class BatchReport(Report, Generic[_Report]):
    """The outcome of a command that was given folders, or several files.

    Attributes
    ----------
    reports
        The report of each scan that did not fail.
    failures
        A failure for each of the other scans.
    passed_over
        The files that may be scans, but do not say so. For other commands, see `PassedOver`.
    other_files
        Each file, link and empty folder that no .qem holds: after `convert`, `verify`, `validate` or
        `restore`.
    checked_earlier
        After `verify`, `validate`, `protect` or `repair`: the files that passed in an interrupted run of the
        same command, and were not read again.
    seconds
        How long the work took.

    Examples
    --------
    >>> batch = qem_dask.convert("scans", "archive/")
    >>> [report.output.name for report in batch.reports], batch.failures
    (['standard.qem'], ())
    """

    reports: tuple[_Report, ...]
    failures: tuple[Failure, ...]
    seconds: float
    passed_over: tuple[PassedOver, ...] = ()
    other_files: tuple[OtherFile, ...] = ()
    checked_earlier: tuple[Path | str, ...] = ()

    def _lines(self) -> list[str]:
        return self._summary() + [line for failure in self.failures for line in ("", *failure._lines())]

    def _summary(self) -> list[str]:
        """Format a table of verdicts, and then what else needs attention, but for the failures' messages."""
        kind = type(self.reports[0]) if self.reports else Report
        table = kind._table(self.reports)
        blank = [""] * len(table.totals)
        failed = [(str(each.source), *blank, _verdict_on(each)) for each in self.failures]
        skipped = [
            (str(each), *blank, "skipped: passed before an interrupt") for each in self.checked_earlier
        ]
        rows = sorted([*table.rows, *failed, *skipped])
        closing = (counted(len(rows), table.noun), *table.totals, self._tally(table.tallies))
        lines = _aligned([table.heading, *rows, closing]) + list(table.remarks)
        lines += other_files_lines(self.other_files)
        return lines + _passed_over_lines(self.passed_over)

    def _tally(self, tallies: dict[str, int]) -> str:
        unfinished = sum(failure.still_being_written for failure in self.failures)
        counts = {"still being written": unfinished, **tallies, "passed over": len(self.passed_over)}
        counts["checked earlier"] = len(self.checked_earlier)
        others = [f"{count:,} {label}" for label, count in counts.items() if count]
        return ", ".join([f"{len(self.failures) - unfinished:,} failed", *others, f"{self.seconds:.1f} s"])


ArchiveReport = BatchReport  # public since 0.2.0, where `validate` and `protect` had a report of their own


def _verdict_on(failure: Failure) -> str:
    if failure.still_being_written:
        return "still being written"
    if failure.repairable is None:
        return "FAILED"
    return (
        "FAILED: damaged, and repairable" if failure.repairable else "FAILED: damaged, and needs another copy"
    )


def _aligned(table: list[tuple[str, ...]]) -> list[str]:
    """Align rows that each hold a name, any figures, and a verdict."""
    rows = [tuple(map(escaped, row)) for row in table]
    name_width, *widths, _ = (max(map(len, column)) for column in zip(*rows, strict=True))
    return [
        "  ".join([name.ljust(name_width), *map(str.rjust, figures, widths), verdict])
        for name, *figures, verdict in rows
    ]
