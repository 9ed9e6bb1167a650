"""The report of `restore`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from qem_dask.reports.base import Report, Table, comparison_line
from qem_dask.util.text import counted, listed, size_text


@dataclass(frozen=True, kw_only=True)
class RestoreReport(Report):
    """What `restore` gave back of one scan or series.

    Attributes
    ----------
    source
        The path or the URL of the .qem.
    output
        The master, or whichever file was named for converting.
    format
        Always `source-files`.
    files, output_bytes
        All the scan's files, and their total size.
    verified, counts_compared
        Whether the files were read back from the disk and found right, and how many counts were compared.
    byte_for_byte
        The files whose every byte is the original's.
    same_contents
        The other files, as a rule HDF5 files and Zarr stores with frames. They hold the same counts and
        metadata, but for what `lacks` names. They were compressed anew, so their checksums may differ.
    lacks
        What the files do not have of the originals.
    was_there
        Whether a folder run found all the files in place, and only compared them.
    salvaged, lost_positions
        Always False and empty, since `restore` refuses a damaged file.
    seconds
        How long the work took.

    Examples
    --------
    >>> report = qem_dask.restore("scans/standard.qem", "originals")
    >>> [path.name for path in report.same_contents]
    ['standard_data_000001.h5']
    """

    source: Path | str
    output: Path
    format: str = "source-files"
    files: tuple[Path, ...]
    output_bytes: int
    verified: bool
    counts_compared: int
    byte_for_byte: tuple[Path, ...]
    same_contents: tuple[Path, ...]
    lacks: tuple[str, ...]
    was_there: bool
    salvaged: bool = False
    lost_positions: tuple[()] = ()
    seconds: float

    def _lines(self) -> list[str]:
        done = f"Kept {self.output}, which was there" if self.was_there else f"Wrote {self.output}"
        amount = f"{counted(len(self.files), 'file')}, {size_text(self.output_bytes)}"
        lines = [
            f"{done}: {amount}, in {self.seconds:.2f} s",
            comparison_line(self.counts_compared, self.verified),
        ]
        groups = {"byte for byte": self.byte_for_byte, "with the same contents": self.same_contents}
        lines += [
            f"  {label}: {listed(path.name for path in paths)}" for label, paths in groups.items() if paths
        ]
        return lines + self._lacks_lines("  The files lack:")

    def _lacks_lines(self, heading: str) -> list[str]:
        return [heading, *(f"    {what}" for what in self.lacks)] if self.lacks else []

    @classmethod
    def _table(cls, reports: Sequence[Self]) -> Table:
        remarks = [
            line for each in reports for line in each._lacks_lines(f"The files of {each.source} lack:")
        ]
        if any(each.same_contents for each in reports):
            remarks.append("A file with the same contents was compressed anew. --json names each file.")
        return Table(
            rows=[(str(each.source), *_figures([each]), each._verdict()) for each in reports],
            heading=("file", "size", "byte for byte", "same contents", "verdict"),
            totals=_figures(reports),
            noun="scan",
            remarks=["", *remarks] if remarks else [],
        )

    def _verdict(self) -> str:
        parts = [f"{'was there' if self.was_there else 'restored'} as {self.output}"]
        parts.append("verified" if self.verified else "not verified")
        return ", ".join([*parts, "NOT complete"] if self.lacks else parts)


def _figures(reports: Sequence[RestoreReport]) -> tuple[str, str, str]:
    return (
        size_text(sum(each.output_bytes for each in reports)),
        counted(sum(len(each.byte_for_byte) for each in reports), "file"),
        counted(sum(len(each.same_contents) for each in reports), "file"),
    )
