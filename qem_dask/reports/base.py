"""What all reports share: printing as text, turning into JSON, and the failure of one file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from qem_dask.util.text import escaped


@dataclass(frozen=True)
class Table:
    """How reports of one kind look in the table of a `BatchReport`."""

    rows: list[tuple[str, ...]]  # each has a file's name, any figures, and a verdict
    heading: tuple[str, ...] = ("file", "verdict")
    totals: tuple[str, ...] = ()  # one for each column of figures
    noun: str = "file"  # what a row stands for
    tallies: dict[str, int] = field(default_factory=dict)  # such as {"without parity": 3}; 0 is not shown
    remarks: Sequence[str] = ()  # lines that follow the table


class Report:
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

    @classmethod
    def _table(cls, reports: Sequence[Self]) -> Table:
        """Sum up several reports of this kind."""
        return Table([])

    def __str__(self) -> str:
        return "\n".join(map(escaped, self._lines()))

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/plain": str(self)}


def _plain(value: object) -> object:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Report):
        return value.as_dict()
    return os.fspath(value) if isinstance(value, Path) else value


def comparison_line(counts: int, is_verified: bool) -> str:
    """Say that all counts were found equal, and whether that counts as verified."""
    if is_verified:
        return f"  verified: all {counts:,} counts equal the source's"
    return f"  not verified: all {counts:,} counts equal the source's, but were not read from the disk"


@dataclass(frozen=True, kw_only=True)
class Failure(Report):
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
    repairable
        Whether `repair` can undo the damage without another copy, or None if no damage was judged.

    Examples
    --------
    >>> qem_dask.validate(["missing.qem"]).failures[0].source.name
    'missing.qem'
    """

    source: Path | str
    output: Path | None
    error: str
    still_being_written: bool = False
    repairable: bool | None = None

    def _lines(self) -> list[str]:
        outcome = "was not converted" if self.still_being_written else "failed"
        return [f"{self.source} {outcome}:", *(f"  {line}" for line in self.error.splitlines())]
