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

from qem_dask.archive.logs import COPY_LOG, append_line
from qem_dask.conversion.folders import make_folder
from qem_dask.conversion.unfinished import still_being_written
from qem_dask.errors import DamagedFileError, MismatchError, OutputError
from qem_dask.execution.run import Run
from qem_dask.metadata.provenance import FileAttributes
from qem_dask.reports.other_files import Kind, OtherFile
from qem_dask.storage import system
from qem_dask.storage.access import Access
from qem_dask.storage.files import SourceFile, reading
from qem_dask.storage.output import PARTIAL_INFIX, Output, PartialFile, is_token, new_token, remove
from qem_dask.storage.readback import FromStorage, not_from_storage
from qem_dask.storage.urls import Url, reported
from qem_dask.util.fields import Json
from qem_dask.util.memory import MIB

_PIECE_BYTES = 16 * MIB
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


def copy_to_archive(run: Run, entry: Entry, *, dry: bool = False) -> OtherFile:
    """Copy an entry unless that is done. An earlier copy that holds anything else gets a numbered name."""
    source, target = entry.source, entry.output
    assert isinstance(source, Path)
    if entry.kind != "file":
        return _copy_special(entry, dry=dry, to_archive=True)
    file = SourceFile.at(source)
    report = OtherFile(source=source, kind="file", status="existing", bytes=file.size, output=target)
    if _is_plain_file(target):
        copy = SourceFile.at(target)
        # Sizes and dates can be set again. The time of the last change cannot.
        if (file.size, file.modified_ns) == (
            copy.size,
            copy.modified_ns,
        ) and file.changed_ns < copy.changed_ns:
            return report
        if file.size == copy.size and _begins_with(source, target):
            if not (dry or source.samefile(target)):  # a hard link would pass a change on to the source
                _give_attributes(target, file)
                if SourceFile.at(target).modified_ns != copy.modified_ns:
                    _log(file, target, target, file.sha256())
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
        return _copy_special(entry, dry=False, to_archive=False)
    size = _size_of(source)
    report = OtherFile(source=reported(source), kind="file", status="existing", bytes=size, output=target)
    if os.path.lexists(target):
        if _is_plain_file(target) and _size_of(target) == size and _begins_with(source, target):
            return report
        raise _taken(target, source)
    with _staged(run, source, target) as staged:
        file = SourceFile.at(source) if isinstance(source, Path) else None
        was_edited = file and file.modified_ns != line.get("modified_ns")
        if line.get("sha256", staged.sha256) != staged.sha256 and not was_edited:
            raise DamagedFileError(
                f"{source} is damaged: it has not the SHA-256 that {COPY_LOG} records. Put it back from a "
                "backup, or copy it by hand to have it as it is."
            )
        if file:
            _give_attributes(staged.path, file)
        elif attributes := FileAttributes.parse(line):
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


def is_partial(name: str) -> bool:
    """Tell whether a name is the temporary one of an output of ours."""
    return PARTIAL_INFIX in name and is_token(name.rpartition(PARTIAL_INFIX)[2])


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


def pieces_of(place: Path | Url) -> Iterator[bytes]:
    """Read a whole file, a piece at a time."""
    if isinstance(place, Url):
        size = place.size()
        for offset in range(0, size, _PIECE_BYTES):
            place.read_into(memoryview(piece := bytearray(min(size - offset, _PIECE_BYTES))), offset)
            yield bytes(piece)
        return
    with reading(place), place.open("rb") as file:
        yield from iter(lambda: file.read(_PIECE_BYTES), b"")


def _copy_special(entry: Entry, *, dry: bool, to_archive: bool) -> OtherFile:
    """Copy a link or an empty folder, with its date. Any other kind is skipped."""
    source, target, report = entry.source, entry.output, entry.left()
    if entry.kind not in ("link", "empty folder"):
        return replace(report, status="skipped")
    report = replace(report, status="existing", output=target)
    with reading(Path(str(source))):
        leads_to = os.readlink(str(source)) if entry.kind == "link" else None
        status = source.lstat() if isinstance(source, Path) else None
    if (
        os.path.isdir(target)
        if leads_to is None
        else os.path.islink(target) and os.readlink(target) == leads_to
    ):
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
            make_folder(target.parent, Path(str(source)).parent)
            if to_archive:
                line = {"file": target.name, "copy_of": source.name, "link_to": leads_to}
                append_line(target.with_name(COPY_LOG), line, Path(str(source)).parent)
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
    system.rename_without_replacing(target, target.with_name(free))
    return target.with_name(free)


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


def _size_of(place: Path | Url) -> int:
    return place.size() if isinstance(place, Url) else SourceFile.at(place).size


def _shortened(output: Path) -> Path:
    return output.with_name(output.name[:_LONGEST_PARTIAL_STEM])
