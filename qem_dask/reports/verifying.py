"""The reports of `verify` and `validate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from qem_dask.reports.base import Report, Table, comparison_line
from qem_dask.reports.converting import completeness_lines, outputs_text
from qem_dask.util.text import counted, shape_text


@dataclass(frozen=True, kw_only=True)
class VerificationReport(Report):
    """The result of comparing a .qem with its source, in which no difference was found.

    Attributes
    ----------
    output
        The .qem's path or URL. Of a series, its first part.
    parts
        For a series, the report of each file that was found. The other fields then speak for them all, and
        the series is neither verified nor complete while a part is missing.
    source
        The source's path or URL, or None for an array.
    verified
        Whether this run read the file from its disk or server, and found every count equal to the source's.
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

    output: Path | str
    source: Path | str | None
    verified: bool
    counts_compared: int
    frames_via_hdf5: int
    complete: bool
    left_out: tuple[str, ...]
    must_keep: tuple[Path, ...]
    backend: str
    seconds: float
    parts: tuple["VerificationReport", ...] = ()

    def _lines(self) -> list[str]:
        again = (
            f", {counted(self.frames_via_hdf5, 'frame')} also through h5py" if self.frames_via_hdf5 else ""
        )
        verdict = comparison_line(self.counts_compared, self.verified) + again
        if self.parts and not self.verified and all(each.verified for each in self.parts):
            verdict = (
                f"  not verified: {counted(len(self.parts), 'part')} found equal, but others are missing"
            )
        return [
            f"{outputs_text(self)} matches {self.source or 'the array'}",
            verdict,
            f"  {self.seconds:.2f} s, {self.backend} backend",
            *completeness_lines(self.left_out, self.must_keep),
        ]

    def _verdict(self) -> str:
        words = [f"{'verified' if self.verified else 'NOT verified'} against {self.source}"]
        if self.parts:
            words.append(f"a series of {len(self.parts):,}")
        return ", ".join([*words, "complete" if self.complete else "NOT complete"])

    @classmethod
    def _table(cls, reports: Sequence[Self]) -> Table:
        doubtful = (each for each in reports if not (each.verified and each.complete))
        return Table(
            rows=[(outputs_text(each), each._verdict()) for each in reports],
            tallies={
                "verified": sum(each.verified for each in reports),
                "not verified": sum(not each.verified for each in reports),
                "not complete": sum(not each.complete for each in reports),
            },
            remarks=[line for each in doubtful for line in ("", *each._lines())],
        )


@dataclass(frozen=True, kw_only=True)
class ValidationReport(Report):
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

    @classmethod
    def _table(cls, reports: Sequence[Self]) -> Table:
        rows: list[tuple[str, ...]] = []
        for each in reports:
            how = "decoded" if each.counts_decoded else "unchanged since it was verified"
            rows.append(
                (str(each.path), f"valid, {how}, {'parity valid' if each.protected else 'no parity'}")
            )
        return Table(rows, tallies={"without parity": sum(not each.protected for each in reports)})
