"""The report on a file of a folder that no .qem holds, such as a note or an image."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from qem_dask.reports.base import Report
from qem_dask.util.text import counted, listed, size_text

Kind = Literal["file", "link", "empty folder", "unreadable folder", "snapshot folder", "special file"]
_MOST_NAMED = 10
_HEADLINES = {
    "left": "No .qem holds {}, which this run did NOT copy. convert --out --copy-other-files keeps all.",
    "dry": "Would copy {}, which no .qem holds.",
    "copied": "Copied byte for byte: {}.",
    "existing": "Skipped, as done earlier: {}.",
    "equal": "Found equal to their copies, byte for byte: {}.",
    "valid": "Unchanged since they were copied: {}.",
    "skipped": "Left out {}, which cannot be copied.",
}


@dataclass(frozen=True, kw_only=True)
class OtherFile(Report):
    """A file, link or empty folder that no .qem holds, and what a folder run did with it.

    Attributes
    ----------
    source
        Its path, or its URL.
    kind
        `file`, `link` or `empty folder`. An `unreadable folder`, a file server's `snapshot folder` and a
        `special file`, such as a pipe, cannot be copied.
    status
        `left` without `--copy-other-files`. Otherwise `copied`, `existing` for one copied earlier, `dry`, or
        `skipped` if it cannot be copied. After `verify`, `equal`, or `left` if it has no copy.
        After `validate`, `valid`.
    bytes
        The size of a file.
    output
        Where its copy is, or would be.
    verified
        Whether this run read the copy from the disk, and found it right.
    moved_aside
        If the file has changed since an earlier run: the new name of the earlier copy. Otherwise None.

    Examples
    --------
    >>> _ = open("scans/notes.txt", "x").close()
    >>> [(each.source.name, each.status) for each in qem_dask.convert("scans", "archive/").other_files]
    [('notes.txt', 'left')]
    """

    source: Path | str
    kind: Kind
    status: Literal["left", "dry", "copied", "existing", "equal", "valid", "skipped"]
    bytes: int = 0
    output: Path | None = None
    verified: bool = False
    moved_aside: Path | None = None

    @property
    def _is_unverified(self) -> bool:
        return self.status == "copied" and not self.verified

    def _lines(self) -> list[str]:
        if self.status in ("left", "skipped"):
            return [f"{self.source} ({self.kind}): NOT copied"]
        if self.status == "valid":
            how = "valid" if self.verified else "readable, and of its size. A private file has no checksum"
            return [f"{self.source}: {how}"]
        verdict = {
            "dry": "dry run",
            "copied": "copied, verified",
            "existing": "skipped: done earlier",
            "equal": "equal",
        }
        text = "copied, NOT read back from the disk" if self._is_unverified else verdict[self.status]
        if self.kind == "link":
            text += ", as a link and without what it leads to"
        if self.moved_aside:
            text += f", the earlier file is now {self.moved_aside.name}"
        return [f"{self.source} -> {self.output}: {text}"]


def other_files_lines(files: Sequence[OtherFile]) -> list[str]:
    """Count a run's other files by what became of them, and name the first that need attention."""
    lines = []
    for status, headline in _HEADLINES.items():
        if not (group := [each for each in files if each.status == status]):
            continue
        kinds = Counter(each.kind for each in group)
        amounts = [counted(count, kind) for kind, count in kinds.items() if kind != "file"]
        if kinds["file"]:
            size = size_text(sum(each.bytes for each in group))
            amounts.insert(0, f"{counted(kinds['file'], 'other file')} ({size})")
        if status == "copied":
            group = [each for each in group if each.moved_aside or each.kind == "link" or each._is_unverified]
        elif status == "valid":
            group = [each for each in group if not each.verified]
        named = [] if status in ("existing", "equal") else group
        lines += ["", headline.format(listed(amounts))]
        lines += [
            f"  {each._lines()[0] if status in ('copied', 'valid') else each.source}"
            for each in named[:_MOST_NAMED]
        ]
        if unnamed := named[_MOST_NAMED:]:
            lines.append(f"  and {len(unnamed):,} more, which --json lists")
    return lines
