"""The report of `export`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from qem_dask.reports.base import Report, Table, comparison_line
from qem_dask.reports.converting import auto_codec_text
from qem_dask.util.text import PositionRun, listed, size_text


@dataclass(frozen=True, kw_only=True)
class ExportReport(Report):
    """What `export` wrote.

    Attributes
    ----------
    source
        The path or the URL of the scan that was read.
    output
        What was written. Of a series, the first scan's output.
    status
        `written`, or `existing` for what a run over a folder found done earlier.
    scans
        How many scans `export` wrote, each to an output of its own.
    format
        `zarr`, `npy`, `hspy`, `emd`, `dectris-hdf5`, `qem` or `embedded-files`.
    files, output_bytes
        All files that were written, and their total size.
    source_bytes
        The size of what `export` read.
    verified
        Whether the output was read back from the disk, and found right.
    counts_compared
        How many counts were compared, which is 0 for an `_embedded.zip`.
    standard_bytes
        If `auto` has taken the compact codec: about how large a standard file would be. Otherwise None.
    lacks
        What salvaged files do not have of the original.
    salvaged
        Whether `--salvage` was given.
    lost_positions
        The first and last (row, column) of each run of scan positions that is lost. Zeros stand for them.
    flyback_columns
        The output's scan columns that have flyback frames, which other programs take for ordinary ones.
    crop_without_flyback
        The `--crop` that leaves those columns out. None if there is none, or no need for one.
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
    status: Literal["written", "existing"] = "written"
    source_bytes: int = 0
    verified: bool = False
    counts_compared: int = 0
    standard_bytes: int | None = None
    scans: int = 1
    lacks: tuple[str, ...] = ()
    salvaged: bool = False
    lost_positions: tuple[PositionRun, ...] = ()
    flyback_columns: tuple[int, ...] = ()
    crop_without_flyback: str | None = None

    def _lines(self) -> list[str]:
        written = f"{self.output} and {self.scans - 1:,} more" if self.scans > 1 else self.output
        lines = [f"Wrote {written}: {self.format}, {size_text(self.output_bytes)}, in {self.seconds:.2f} s"]
        if self.status == "existing":
            lines = [f"Kept {written}, which was done earlier: {self.format}, {size_text(self.output_bytes)}"]
        if self.standard_bytes:
            lines.append(f"  {auto_codec_text(self.standard_bytes)}")
        if self.salvaged:
            lines.append("  salvaged, NOT complete" if self.lacks else "  salvaged: nothing was found lost")
        if self.counts_compared and not self.salvaged:
            lines.append(comparison_line(self.counts_compared, self.verified))
        elif self.verified:
            lines.append("  verified: it reads back as written")
        if columns := self.flyback_columns:
            where = f"{'columns' if columns[1:] else 'column'} {listed(columns)}"
            lines.append(f"  flyback frames are in scan {where}, with the counts as recorded")
        if self.crop_without_flyback:
            lines.append(f"  to leave them out, give --crop {self.crop_without_flyback}")
        if self.lacks:
            lines += ["  The files lack:", *(f"    {what}" for what in self.lacks)]
        return lines

    def _verdict(self) -> str:
        words = ["skipped: done earlier" if self.status == "existing" else f"written as {self.output.name}"]
        if self.status == "written" and self.output == self.source:
            words = ["re-encoded"]
        if self.salvaged:
            words.append("salvaged, NOT complete" if self.lacks else "nothing was found lost")
        elif self.verified or self.status == "written":
            words.append("verified" if self.verified else "not verified")
        if self.flyback_columns:
            words.append(f"flyback frames in scan columns {listed(self.flyback_columns)}")
        return ", ".join(words)

    @classmethod
    def _table(cls, reports: Sequence[Self]) -> Table:
        return Table(
            rows=[
                (
                    str(each.source),
                    size_text(each.source_bytes),
                    size_text(each.output_bytes),
                    each._verdict(),
                )
                for each in reports
            ],
            heading=("file", "size", "output", "verdict"),
            totals=(
                size_text(sum(each.source_bytes for each in reports)),
                size_text(sum(each.output_bytes for each in reports)),
            ),
            tallies={"skipped": sum(each.status == "existing" for each in reports)},
            remarks=[line for each in reports if each.lacks for line in ("", *each._lines())],
        )
