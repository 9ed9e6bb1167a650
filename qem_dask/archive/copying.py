"""Copying one file, link or empty folder as it is: into an archive, or out of one.

A copy gets its name only once it has been read back from storage. Nothing that was there is lost: in an
archive it gets a numbered name, and elsewhere it stays and the copy fails.
"""

import hashlib
import itertools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask.archive.copied import LoggedCopy
from qem_dask.archive.logs import COPY_LOG, QEM_NAME, append_line, is_partial, logged_copies
from qem_dask.conversion.folders import make_folder
from qem_dask.conversion.unfinished import still_being_written
from qem_dask.errors import DamagedFileError, MismatchError, OutputError
from qem_dask.execution.run import Run
from qem_dask.metadata.provenance import FileAttributes
from qem_dask.reports.other_files import Kind, OtherFile
from qem_dask.storage import system
from qem_dask.storage.access import Access
from qem_dask.storage.files import SourceFile, pieces_of, reading, size_of
from qem_dask.storage.output import PARTIAL_INFIX, Output, PartialFile, new_token, remove
from qem_dask.storage.readback import FromStorage, not_from_storage
from qem_dask.storage.urls import Url, reported
from qem_dask.util.fields import Json

_LONGEST_PARTIAL_STEM = 50  # characters, so that a temporary name is never too long
_ENDING = re.compile(r"(?<=.)(\.qem)?(\.\w+)?\Z", re.DOTALL)


class Entry(NamedTuple):
    """Something in a folder, with the place of its copy. It is an item for `run_batch`."""

    source: Path | Url
    output: Path
    kind: Kind
    problem: str | None = None

    def left(self) -> OtherFile:
        """Report on the entry as it is before it is copied."""
        size = 0
        if self.kind == "file" and isinstance(self.source, Path):
            with suppress(OSError):
                size = self.source.stat().st_size
        return OtherFile(source=reported(self.source), kind=self.kind, status="left", bytes=size)


def copy_to_archive(run: Run, entry: Entry, line: Json, *, dry: bool) -> OtherFile:
    """Copy an entry unless that is done. `line` is what the archive's log says of it.

    An earlier copy that holds anything else gets a numbered name. An equal one that another program has made
    gets its line.
    """
    source, target = entry.source, entry.output
    assert isinstance(source, Path)
    if entry.kind != "file":
        return _copy_special(entry, line, dry=dry, to_archive=True)
    file = SourceFile.at(source)
    report = OtherFile(source=source, kind="file", status="existing", bytes=file.size, output=target)
    if _is_plain_file(target):
        copy = SourceFile.at(target)
        is_logged = not LoggedCopy(target, line).looks_edited()
        looks_equal = (file.size, file.modified_ns) == (copy.size, copy.modified_ns)
        # Sizes and dates can be set again. The time of the last change cannot.
        if is_logged and looks_equal and file.changed_ns < copy.changed_ns:
            return report
        if file.size == copy.size and _begins_with(source, target):
            if not (dry or source.samefile(target)):  # a hard link would pass a change on to the source
                _give_attributes(target, file)
            if not dry and LoggedCopy(target, line).looks_edited():
                _log(file, target, target, SourceFile.at(target).sha256())
            return report
    if dry:
        return replace(report, status="dry")
    with _staged(run, source, target) as staged:
        has_only_grown = _is_plain_file(target) and _begins_with(staged.path, target)
        _give_attributes(staged.path, file)
        if SourceFile.at(source) != file:
            raise still_being_written(source, "it changed while it was being copied")
        _log(file, staged.path, target, staged.sha256)
        aside = None if has_only_grown else _move_aside(source, target)
        (system.replace if has_only_grown else system.rename_without_replacing)(staged.path, target)
    return replace(report, status="copied", verified=staged.is_verified, moved_aside=aside)


def copy_from_archive(run: Run, entry: Entry, line: Json) -> OtherFile:
    """Give an entry back, unless it is there already. `line` is what the archive's log says of it."""
    source, target = entry.source, entry.output
    if entry.kind != "file":
        return _copy_special(entry, line, dry=False, to_archive=False)
    size = size_of(source)
    report = OtherFile(source=reported(source), kind="file", status="existing", bytes=size, output=target)
    if os.path.lexists(target):
        if _is_plain_file(target) and size_of(target) == size and _begins_with(source, target):
            return report
        raise _taken(target, source)
    if QEM_NAME.fullmatch(source.name) and LoggedCopy(source, line).looks_edited():  # as amend does
        line = {}
    logged, attributes = LoggedCopy(source, line), FileAttributes.parse(line)
    with _staged(run, source, target) as staged:
        if not logged.is_as_logged(staged.sha256):
            raise DamagedFileError(logged.changed_message)
        if isinstance(source, Path):
            file = SourceFile.at(source)
            # The archive may itself have been copied without its dates.
            _give_attributes(staged.path, file._replace(modified_ns=(attributes or file).modified_ns))
        elif attributes:
            attributes.apply(staged.path, Access())
        else:
            Access().grant(staged.path)
        system.rename_without_replacing(staged.path, target)
    return replace(report, status="copied", verified=staged.is_verified)


class Leftovers:
    """The temporary files that killed runs have left in some folders."""

    def __init__(self, folders: Iterable[Path]) -> None:
        """List each folder once, before this run writes to it."""
        self._by_output = defaultdict[Path, list[Path]](list)
        for folder in set(folders):
            with suppress(OSError):
                for name in filter(is_partial, os.listdir(folder)):
                    self._by_output[_shortened(folder / name.rpartition(PARTIAL_INFIX)[0])].append(
                        folder / name
                    )

    def remove_for(self, output: Path) -> None:
        """Remove those of an output that is now there."""
        for path in self._by_output.pop(_shortened(output), ()):
            remove(path)


class _Staged(NamedTuple):
    """A copy under its temporary name, which has read back as it was written."""

    path: Path
    sha256: str
    is_verified: bool  # it was read from storage


@contextmanager
def _staged(run: Run, source: Path | Url, target: Path) -> Iterator[_Staged]:
    """Write a private copy beside `target`, and read it back. It is removed, unless it is renamed."""
    make_folder(target.parent, source.parent if isinstance(source, Path) else None)
    output = Output(target, access=Access(0, 0))
    path = Output(_shortened(target)).partial_path(new_token())
    digest, offset = hashlib.sha256(), 0
    try:
        with closing(PartialFile(output, path, create=True, keep_cached=False)) as file:
            for piece in pieces_of(source):
                run.check_running()
                digest.update(piece)
                file.append(np.frombuffer(piece, np.uint8), offset)
                offset += len(piece)
            file.sync()
        storage = FromStorage([path], lambda _: run.warn(not_from_storage(target)))
        if SourceFile.at(path).sha256() != digest.hexdigest():
            raise MismatchError(f"{target} did not read back as written. Check its disk, then run again.")
        with output.writing():
            yield _Staged(path, digest.hexdigest(), storage.is_sure)
        output.sync_folder()
    finally:
        remove(path)


def _copy_special(entry: Entry, line: Json, *, dry: bool, to_archive: bool) -> OtherFile:
    """Copy a link or an empty folder, with its date. Any other kind is skipped."""
    source, target, report = entry.source, entry.output, entry.left()
    if entry.kind not in ("link", "empty folder"):
        return replace(report, status="skipped")
    report = replace(report, status="existing", output=target)
    if isinstance(source, Url):
        leads_to, status = line.get("link_to") if entry.kind == "link" else None, None
    else:
        with reading(source):
            leads_to, status = os.readlink(source) if entry.kind == "link" else None, source.lstat()
    is_same_link = os.path.islink(target) and os.readlink(target) == leads_to
    if is_same_link or (leads_to is None and os.path.isdir(target)):
        return report
    if dry:
        return replace(report, status="dry")
    if os.path.lexists(target) and not to_archive:
        raise _taken(target, source)
    with Output(target).writing():
        aside = _move_aside(source, target) if isinstance(source, Path) else None
        if leads_to is None:
            make_folder(target, source if isinstance(source, Path) else None)
        else:
            make_folder(target.parent, source.parent if isinstance(source, Path) else None)
            if to_archive:
                _log_link(Path(str(source)), target)
            target.symlink_to(leads_to)
    if status:
        with suppress(OSError, NotImplementedError):  # a disk may have no dates, and Windows none for links
            os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=leads_to is None)
    Output(target).sync_folder()
    return replace(report, status="copied", verified=True, moved_aside=aside)


def _give_attributes(path: Path, original: SourceFile) -> None:
    """Give a copy its original's date, and its permissions as far as the original's folders honour them."""
    with suppress(OSError):  # a disk may have no dates
        os.utime(path, ns=(path.stat().st_atime_ns, original.modified_ns))
    with reading(original.path):
        Access.of([original.path], path).grant(path, like=original.path)


def _log(original: SourceFile, copy: Path, target: Path, sha256: str) -> None:
    """Record a copy, so that `restore` can check it, and tell it from the files that we write ourselves."""
    line: Json = {"file": target.name, "copy_of": original.path.name, "bytes": original.size}
    line |= FileAttributes.of(SourceFile.at(copy)).to_json()
    file, log = (Access.of([path], target) for path in (original.path, original.path.parent))
    if not (log.everyone & ~file.everyone | log.members & ~file.members) & os.R_OK:
        line["sha256"] = sha256  # but not if those who read the log could then guess a short, private file
    # Only a name like ours needs its line to be restored, and a sync costs as much as a small file.
    is_like_ours = ".qem" in target.name.lower() or target.name != original.path.name
    append_line(target.with_name(COPY_LOG), line, original.path.parent, sync=is_like_ours)


def _log_link(original: Path, target: Path) -> None:
    line = {"file": target.name, "copy_of": original.name, "link_to": os.readlink(original)}
    append_line(target.with_name(COPY_LOG), line, original.parent)


def make_way_for_folder(source: Path, target: Path) -> None:
    """Move aside the copy of a file or link that had a folder's name. A link would lead scans astray."""
    log = target.with_name(COPY_LOG)
    if (os.path.islink(target) or os.path.isfile(target)) and target.name in logged_copies(log).files:
        with Output(target).writing():
            aside = _move_aside(source, target)
        append_line(log, {"file": target.name, "moved_to": aside and aside.name}, source.parent)


def _move_aside(source: Path, target: Path) -> Path | None:
    """Give what lies at `target` the first numbered name that is free, there and beside `source`."""
    if not os.path.lexists(target):
        return None
    if os.path.isdir(target) and not os.path.islink(target):
        raise OutputError(f"{target} is a folder, and {source} is not. Give one of them another name.")
    names = (with_mark(target.name, f"~{number}") for number in itertools.count(2))
    free = next(
        name for name in names if not any(os.path.lexists(p.with_name(name)) for p in (source, target))
    )
    system.rename_without_replacing(target, aside := target.with_name(free))
    if aside.is_symlink():
        _log_link(aside, aside)
    elif aside.is_file():
        file = SourceFile.at(aside)
        _log(file, aside, aside, file.sha256())
    return aside


def with_mark(name: str, mark: str) -> str:
    """Put a mark before a name's ending, so that scan.qem and scan.qem.parity still go together."""
    return _ENDING.sub(lambda ending: mark + ending[0], name, count=1)


def _taken(target: Path, source: Path | Url) -> OutputError:
    return OutputError(f"{target} already exists, and differs from {source}. Move it away, and run again.")


def _begins_with(place: Path | Url, beginning: Path) -> bool:
    pairs = itertools.zip_longest(pieces_of(place), pieces_of(beginning), fillvalue=b"")
    return all(piece.startswith(part) for piece, part in pairs)


def _is_plain_file(path: Path) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)


def _shortened(output: Path) -> Path:
    return output.with_name(output.name[:_LONGEST_PARTIAL_STEM])
