"""Comparing an archive with an earlier catalog of it: what has vanished, moved, changed or come.

Only catalogs are compared here, the saved one with a new one. Whether a file's bytes still fit its header is
for `scrubbing.py` to say.
"""

import json
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from qem_dask.archive.logs import COPY_LOG
from qem_dask.errors import SourceError
from qem_dask.reports.archive import Change
from qem_dask.storage.files import reading
from qem_dask.storage.urls import Url
from qem_dask.util.fields import Json
from qem_dask.util.text import counted, listed, shape_text

Names = tuple[str, ...]  # a path or a URL, spelled alike for every system
# What a user would miss, and every version of `catalog` gives alike.
_DESCRIPTION = ("shape", "flagged_pixels", "calibration", "sample", "embedded_files", "amendments")
_COPY = "no scan"  # the `counts` of a file that was copied as it is
# The kinds of change that are failures, each with the way out.
LOSSES = {
    "vanished": "Put it back from a backup. If you removed it, save a new catalog.",
    "replaced": "Put the earlier file back from a backup. If you replaced it, save a new catalog.",
}


class Contents(NamedTuple):
    """What a catalog knows of one file. The first three are equal for two files if that part of them is."""

    header: str
    body: str
    source: str  # what the counts were made from; empty if a catalog of 0.2.0 does not say
    counts: str  # their number, type and processing, which no amendment or codec changes
    codec: str
    description: Json
    protected: bool

    @classmethod
    def of(cls, facts: Json, checksums: Json | None) -> "Contents":
        """Read an entry. Without `checksums`, the exact sizes of the file's parts stand in for them."""
        rows, columns, *detector = map(int, facts["shape"])
        description = {name: facts[name] for name in _DESCRIPTION}
        description["amendments"] = list(map(dict, description["amendments"]))
        if checksums is None:
            sizes = [int(size) for name, size in dict(facts["byte_ledger"]).items() if name != "header"]
            checksums = {
                "header": int(facts["bytes"]),
                "body": sorted(sizes),  # 0.2.0 had other names for them
                "source": facts["acquired"] and [facts["acquired"], facts["embedded_files"]],
            }
        return cls(
            str(checksums["header"]),
            str(checksums["body"]),
            str(checksums["source"] or ""),
            f"{rows * columns} frames of {shape_text(detector)} {facts['dtype']}, {facts['processing']}",
            f"{facts['codec']} {facts['stored_dtype']}",
            description,
            bool(facts["protected"]),
        )

    @classmethod
    def of_copy(cls, digests: Json) -> "Contents":
        """Read the entry of a file that was copied as it is. Its line in the log stands for a header."""
        return cls(str(digests["logged"] or ""), str(digests["sha256"]), "", _COPY, "", {}, False)


class Entry(NamedTuple):
    """A file in a catalog. One that could not be read then, or a folder that could not, has no `contents`."""

    path: str
    contents: Contents | None


class Catalog(NamedTuple):
    """The output of `catalog --json`."""

    path: Path
    entries: dict[Names, Entry]
    has_checksums: bool  # version 0.2.0 saved none

    @classmethod
    def read(cls, path: Path) -> "Catalog":
        """Read a saved catalog, and refuse any other file."""
        with reading(path):
            saved = path.read_bytes()
        try:
            document = json.loads(saved)  # which takes UTF-8 and UTF-16, with or without a BOM
            has_checksums = "checksums" in document
            return cls(path, _entries_in(document, has_checksums), has_checksums)
        except json.JSONDecodeError as error:
            cause = f"it is not whole JSON (line {error.lineno})" if saved.strip() else "it is empty"
        except (UnicodeError, RecursionError):
            cause = "it is not JSON"
        except (KeyError, TypeError, ValueError):
            cause = "its JSON is no list of files"
        raise SourceError(
            f"{path} is no catalog: {cause}. Give a file that was saved with: catalog FOLDER --json > FILE"
        )


def _entries_in(document: Json, has_checksums: bool) -> dict[Names, Entry]:
    entries = [Entry(failure["source"], None) for failure in document["failures"]]
    for facts in document["files"]:
        checksums = document["checksums"][facts["path"]] if has_checksums else None
        entries.append(Entry(facts["path"], Contents.of(facts, checksums)))
    copies = dict(document["copied_files"]) if has_checksums else {}
    entries += [Entry(path, Contents.of_copy(digests)) for path, digests in copies.items()]
    return {_names_in(entry.path): entry for entry in entries}


class Audit(NamedTuple):
    """The differences between two catalogs."""

    changes: list[Change]
    losses: dict[Path | Url, str]  # the changes that are failures: each file's place, and its message
    unchecked: int  # the earlier files that lie outside the places that were given


class _Difference(NamedTuple):
    kind: str  # as in `Change`
    detail: str  # words that follow the file's name


def compare(earlier: Catalog, now: Json, roots: Sequence[Path | Url]) -> Audit:
    """Compare a saved catalog with one that has just been made of `roots`."""
    name, entries = earlier.path, _entries_in(now, earlier.has_checksums)
    present = {names: entry for names, entry in entries.items() if _is_there(entry)}
    expected, unchecked = _expected_places(earlier, present, roots)
    if unchecked and not expected:
        raise SourceError(
            f"{name} lists {counted(unchecked, 'file')}, but none that is or was in {listed(roots)}. "
            "Give the catalog of this archive."
        )
    listed_before = {_names_in(str(place)) for place, _ in expected}
    arrivals = _Arrivals(entry for names, entry in present.items() if names not in listed_before)
    changes, losses = [], {}
    for place, old in expected:
        names = _names_in(str(place))
        if any(names[:length] in present for length in range(len(names))):
            continue  # its folder cannot be read, which is a failure of its own
        if change := _change(old, str(place), present.get(names), arrivals):
            changes.append(change)
            if change.kind in LOSSES:
                losses[place] = f"{place} is listed in {name}, but {change.detail}. {LOSSES[change.kind]}"
    changes += [Change(kind="new", path=path, earlier_path=None, detail="") for path in arrivals.left]
    return Audit(changes, losses, unchecked)


class _Arrivals:
    """The files at places where the catalog has none. Each may be one that has left another place."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self.left = {path: contents for path, contents in entries if contents}
        self._alike = defaultdict[str, dict[str, Contents]](dict)  # by body, and by source
        for path, contents in self.left.items():
            for key in filter(None, (contents.body, contents.source)):
                self._alike[key][path] = contents

    def take(self, old: Contents) -> tuple[str, _Difference | None] | None:
        """Remove a file that holds what `old` held, and return its path and how else it has changed."""
        for path, new in chain(self._alike[old.body].items(), self._alike[old.source].items()):
            difference = _difference(old, new)
            if not (difference and difference.kind in LOSSES):
                for files in (self.left, self._alike[new.body], self._alike[new.source]):
                    files.pop(path, None)
                return path, difference
        return None


def _change(old: Entry, place: str, new: Entry | None, arrivals: _Arrivals) -> Change | None:
    """Say what has become of a file that should be at `place`, where `new` is now."""
    if new is None and old.contents and old.contents.counts == _COPY and os.path.isfile(place):
        difference = _Difference("replaced", f"cannot be checked, since {COPY_LOG} has lost its line")
    elif new is None:
        difference = _Difference("vanished", "is gone")
    elif old.contents and new.contents and (found := _difference(old.contents, new.contents)):
        difference = found
    else:  # a damaged header is a failure of its own
        return None
    kind, detail = difference
    if kind in LOSSES and old.contents and (arrival := arrivals.take(old.contents)):
        path, further = arrival
        if new:
            detail += f"; the earlier file is now {path}"
        else:
            kind, detail = "moved", f"was {place}" + (f", and {further.detail}" if further else "")
            place = path
    return Change(kind=kind, path=place, earlier_path=old.path, detail=detail)


def _difference(old: Contents, new: Contents) -> _Difference | None:
    """Say how one file differs from an earlier one, by the gravest difference. None if it does not."""
    if old.counts != new.counts:
        return _Difference("replaced", "holds another scan")
    if old.counts == _COPY:
        if old.body == new.body:
            return None
        if new.header not in ("", old.header):
            return _Difference("updated", "was copied again from its source")
        return _Difference("replaced", "has other bytes: it was edited, or is damaged")
    changed = [name for name in _DESCRIPTION if old.description[name] != new.description[name]]
    before, after = old.description["amendments"], new.description["amendments"]
    is_amended = len(after) > len(before) and after[: len(before)] == before
    # A codec and a mask decide the body. Nothing else in a header can tell that the counts are the same.
    has_new_mask = is_amended and any("valid" in each.get("earlier", ()) for each in after[len(before) :])
    if old.body != new.body:
        if old.codec == new.codec and not has_new_mask:
            return _Difference("replaced", "holds other counts")
        if old.source != new.source:
            return _Difference("replaced", "has other encoded counts, and does not name the same source")
        if not old.source:
            return _Difference("replaced", "was encoded anew, and nothing shows that its counts are the same")
    gained = set(new.description["embedded_files"]) - set(old.description["embedded_files"])
    has_all = set(old.description["embedded_files"]) <= set(new.description["embedded_files"])
    if gained and has_all and after == before:
        return _Difference("updated", f"has the same counts, and now holds {listed(sorted(gained))} too")
    if changed and not is_amended:
        what = listed(name.replace("_", " ") for name in changed)
        return _Difference("replaced", f"differs in its {what}, and no new amendment says why")
    if old.codec != new.codec:
        also = ", and amended" if is_amended else ""
        return _Difference("re-encoded", f"was {old.codec}, and is {new.codec}{also}")
    if is_amended:
        what = listed(name.replace("_", " ") for name in changed if name != "amendments") or "notes or mask"
        return _Difference("amended", f"has new {what}, since {str(after[len(before)].get('date'))[:10]}")
    if old.header != new.header:
        return _Difference("rewritten", "has the same counts under a new header")
    if old.protected and not new.protected:
        return _Difference("unprotected", "has lost its parity")
    return None


# Where the catalog's files should be now


def _names_in(path: str) -> Names:
    """Split a path that any system may have written, or a URL."""
    is_windows = re.match(r"[A-Za-z]:\\|\\\\", path)
    names = path.rstrip("/").split("/") if not is_windows else path.rstrip("\\").split("\\")
    names = list(map(unquote, names)) if path.startswith("http") else names
    return tuple(unicodedata.normalize("NFC", name) for name in names)  # macOS stores accents apart


def _is_there(entry: Entry) -> bool:
    """Tell a file that cannot be read from one that was named, and does not exist."""
    return bool(entry.contents) or _may_exist(entry.path)


def _may_exist(path: str) -> bool:
    return "://" in path or os.path.lexists(path)


def _expected_places(
    earlier: Catalog, present: Mapping[Names, Entry], roots: Sequence[Path | Url]
) -> tuple[list[tuple[Path | Url, Entry]], int]:
    """Pair the earlier files with the places where they belong, and count those outside `roots`.

    A file outside the roots is expected only if it is seen to be gone: a pattern such as archive/* does not
    name a folder that has vanished.
    """
    files = {
        names: entry
        for names, entry in earlier.entries.items()
        if entry.contents or names[-1].endswith(".qem")
    }
    origins = _earlier_roots(files, present, roots)
    expected: list[tuple[Path | Url, Entry]] = []
    for names, entry in files.items():
        if start := next((names[:n] for n in range(len(names), 0, -1) if names[:n] in origins), None):
            root, below = origins[start], names[len(start) :]
            expected.append((root.joinpath(*below) if below else root, entry))
        elif not _may_exist(entry.path):
            beside = _place_beside(names, origins)
            if not (beside and _may_exist(str(beside))):
                expected.append((beside or Path(entry.path), entry))
    return expected, len(files) - len(expected)


def _earlier_roots(
    files: Mapping[Names, Entry], present: Mapping[Names, Entry], roots: Sequence[Path | Url]
) -> dict[Names, Path | Url]:
    """Find what the catalog calls each root, which may have been mounted elsewhere, copied or uploaded.

    That is the root's own name, if the catalog has it. Otherwise it is the folder below which the most files
    had the names and the counts that they have below the root.
    """
    known = {names[:length] for names in files for length in range(len(names) + 1)}
    given = {_names_in(str(root)): root for root in roots}
    origins = {names: root for names, root in given.items() if names in known}
    by_ending = defaultdict[Names, list[Names]](list)
    by_ending_and_body = defaultdict[tuple[Names, str], list[Names]](list)
    for names, old in files.items() if len(origins) < len(given) else ():
        is_gone = not os.path.lexists(old.path)  # or else a file of its name is only a namesake
        for start in range(1, len(names)):
            if is_gone:
                by_ending[names[start:]].append(names)
            if old.contents:
                by_ending_and_body[names[start:], old.contents.body].append(names)
    files_below = defaultdict[Names, list[tuple[Names, str]]](list)
    for names, new in present.items():
        for length in (n for n in range(len(names) + 1) if names[:n] in given and names[:n] not in known):
            files_below[names[:length]].append((names[length:], new.contents.body if new.contents else ""))
    for names, found in files_below.items():
        same_counts = Counter(
            old[: len(old) - len(below)]
            for below, body in found
            for old in by_ending_and_body[below or names[-1:], body]
        )
        votes = same_counts or Counter(
            old[: len(old) - len(below)] for below, _ in found for old in by_ending[below or names[-1:]]
        )
        # Of folders that hold equal files, the one of the root's own name is the likeliest.
        free = [
            (count, each[-1:] == names[-1:], each) for each, count in votes.items() if each not in origins
        ]
        if free:
            origins[max(free)[-1]] = given[names]
    return origins


def _place_beside(names: Names, origins: Mapping[Names, Path | Url]) -> Path | Url | None:
    """Return where a file outside the roots would be, if it had moved along with one of them."""
    for origin, root in origins.items():
        while origin and origin[-1] == root.name:
            origin, root = origin[:-1], root.parent
            if names[: len(origin)] == origin:
                return root.joinpath(*names[len(origin) :])
    return None
