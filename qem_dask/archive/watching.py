"""Converting each acquisition of a folder once it is finished.

Network shares send no change events, and their clocks may differ from ours. So the folder is polled,
and an acquisition is as old as the time for which we have seen its files stay the same.
"""

import errno
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from qem_dask.archive.copying import Entry
from qem_dask.archive.neighbours import files_linked_by
from qem_dask.archive.other_files import OtherFiles, held_by, named_like, unclaimed
from qem_dask.conversion import folders, unfinished
from qem_dask.conversion.folders import Item, Mirror
from qem_dask.errors import OutputError, SourceUnreadableError, WorkerError
from qem_dask.execution.batch import failure_of
from qem_dask.execution.run import Run
from qem_dask.metadata.selection import Selection
from qem_dask.reports.base import Failure
from qem_dask.reports.batch import PassedOver
from qem_dask.reports.converting import ConversionReport
from qem_dask.reports.other_files import OtherFile
from qem_dask.sources import family_of, open_source
from qem_dask.sources.raw import RawSource
from qem_dask.sources.walking import UnreadableFolder, walk
from qem_dask.storage.files import SourceFile, reusing_listings
from qem_dask.util.text import listed, reason, warn_user

Outcome = ConversionReport | Failure | PassedOver | OtherFile
Stamps = dict[Path, int]  # a hash of each file's size and time
_POLLS_PER_SETTLE = 5
_REST_FACTOR = 4  # a slow share is left alone for so many times as long as a poll takes
_ABORTED_FACTOR = 60  # times --patience, so that a scan that only pauses is not taken for an aborted one
# A full disk or a lost share may recover at any moment. Other failures seldom do, and a retry costs a pass.
_TRANSIENT_ERRORS = (OutputError, SourceUnreadableError, WorkerError)
_LONGEST_TRANSIENT_BACKOFF_SECONDS = 300
_LONGEST_BACKOFF_SECONDS = 86_400


@dataclass
class _WatchedAcquisition:
    """An acquisition in the watched folder, and when it is next looked at."""

    item: Item
    stamps: Stamps
    since: float  # when the files were first seen with these stamps
    due: float
    other_files: list[SourceFile] = field(default_factory=list)  # files that are not named like the source
    has_waited: bool = False
    attempts: int = 0
    logged: object = None  # the kind of outcome that was logged last
    held: set[Path] | None = None  # the files that its copy holds, once it has one

    @property
    def claimed(self) -> set[Path]:
        """The files that are known to be its own, and so are not copied as they are."""
        return {file.path for file in self.other_files} if self.held is None else self.held


@dataclass
class _WatchedFile:
    """Any file, link or empty folder in the watched folders, and when it may be copied."""

    stamp: object
    due: float
    logged: object = None


_Folders = dict[Path, tuple[int, dict[Path, _WatchedAcquisition]]]  # each with a hash of its files' stamps


@dataclass
class Watch:
    """Watches folders. Nothing is saved between runs: after a restart, the outputs show what is done."""

    mirrors: Sequence[Mirror]
    selection: Selection  # only for inspecting a source, so it must cause no frame to be read
    convert: Callable[[Item], ConversionReport]
    log: Callable[[Outcome], object]
    settle: float  # seconds without a change, for an acquisition that says that it is whole
    patience: float  # likewise, for any other
    allow_incomplete: bool
    others: OtherFiles | None  # None once the user has been told that they are not copied
    copies_others: bool
    _files: dict[Entry, _WatchedFile] = field(default_factory=dict)
    _folders: _Folders = field(default_factory=dict)

    def run(self, stop: threading.Event) -> None:
        """Poll and convert until `stop` is set."""
        while not stop.is_set():
            started = time.monotonic()
            self.poll()
            rest = max(self.settle / _POLLS_PER_SETTLE, (time.monotonic() - started) * _REST_FACTOR)
            copier = self.others if self.copies_others else None
            with copier.mirroring_folders(self._files) if copier else nullcontext():
                was_busy = self.convert_due() or self.copy_due()
            if not was_busy:
                stop.wait(rest)

    def poll(self) -> None:
        """List the folder's acquisitions, and start the wait again for each whose files have changed."""
        self._poll_files()
        before = self._folders
        self._folders = {}
        for mirror in self.mirrors:
            self._poll_acquisitions(mirror, before)

    def _poll_files(self) -> None:
        before, self._files = self._files, {}
        for entry in self.others.entries() if self.others else ():
            with suppress(OSError):  # it has just gone
                status = os.lstat(str(entry.source))
                stamp, old = (status.st_size, status.st_mtime_ns, status.st_ctime_ns), before.get(entry)
                is_unchanged = old is not None and old.stamp == stamp
                self._files[entry] = (
                    old if old and is_unchanged else _WatchedFile(stamp, time.monotonic() + self.patience)
                )

    def _poll_acquisitions(self, mirror: Mirror, before: _Folders) -> None:
        unreadable: list[UnreadableFolder] = []
        for folder, paths in walk(mirror.root, unreadable, mirror.avoided):
            if folder in self._folders:  # it lies in an earlier one of the watched folders too
                continue
            stamps = dict(_stamped(paths))
            digest, known = before.get(folder, (None, {}))
            new_digest = hash(tuple(stamps.items()))
            if new_digest != digest:
                try:
                    items = list(folders.items_among(paths, mirror.output_for(folder)))
                except Exception as error:  # such as a file that went meanwhile; the next poll tries again
                    items = [Item(folder, folder, f"Cannot look into {folder}: {reason(error)}")]
                    new_digest = 0
                with reusing_listings(since=time.monotonic()):
                    known = self._updated(known, list(folders.refusing_clashes(items)), stamps)
            self._folders[folder] = new_digest, known
        for item in map(folders.unreadable_item, unreadable):
            _, known = before.get(item.source, (None, {}))
            self._folders[item.source] = 0, self._updated(known, [item], {})

    def convert_due(self) -> bool:
        """Convert the acquisitions that are due, until the next poll is. Tell whether any was due."""
        started = time.monotonic()
        due = [each for _, known in self._folders.values() for each in known.values() if each.due <= started]
        with reusing_listings(since=started):  # which is later than the poll
            for each in sorted(due, key=lambda each: each.due):
                if self._is_finished(each):
                    self._attempt(each)
                if time.monotonic() - started > self.settle:
                    break
        return bool(due)

    def copy_due(self) -> bool:
        """Copy the other files that have settled, until the next poll is due. Tell whether any is left."""
        started = time.monotonic()
        if not (self.others and (due := {key for key, each in self._files.items() if each.due <= started})):
            return False
        scans = [each for _, known in self._folders.values() for each in known.values() if each.item.is_scan]
        held = {path for each in scans for path in each.claimed}
        unconverted = [each.item.source for each in scans if each.held is None]
        entries = unclaimed(list(self._files), held, unconverted)
        if due.isdisjoint(entries):
            return False
        if not self.copies_others:
            if left := [each.source for each in entries if each in due and each.kind != "empty folder"]:
                warn_user(f"No .qem holds {listed(left, 3)}. --copy-other-files keeps such files too.")
                self.others = None
            return False
        pairs = [pair for pair in zip(entries, self.others.placed(entries), strict=True) if pair[0] in due]
        copy = self.others.copier([placed for _, placed in pairs])
        for entry, placed in pairs:
            self._copy(self._files[entry], placed, copy)
            if time.monotonic() - started > self.settle:
                return True
        return False

    def _copy(self, each: _WatchedFile, entry: Entry, copy: Callable[[Run, Entry], OtherFile]) -> None:
        """Copy a file unless it is open for writing, log a new kind of outcome, and set when to try again."""
        each.due = time.monotonic() + self.patience
        if entry.kind == "file" and unfinished.writer_of([Path(str(entry.source))]):
            return
        try:
            report = copy(Run("cpu"), entry)
        except Exception as error:  # whatever it is, the next file may do better
            each.due += _LONGEST_TRANSIENT_BACKOFF_SECONDS if each.logged else 0
            self._log_once(each, type(error).__name__, failure_of(entry, error))
        else:
            each.due = math.inf
            if report.status != "existing":
                self._log_once(each, "done", report)

    def finish(self, item: Item) -> None:
        """Convert an item at once. A poll may not find what is left of an interrupted deletion."""
        self._attempt(_WatchedAcquisition(item, {}, 0, 0))

    def _updated(
        self, known: dict[Path, _WatchedAcquisition], items: list[Item], stamps: Stamps
    ) -> dict[Path, _WatchedAcquisition]:
        """Return one folder's acquisitions. One whose files are unchanged keeps its state from `known`."""
        updated = {}
        now = time.monotonic()
        names = sorted(path.name for path in stamps)
        for item in items:
            own = {path: stamps[path] for path in map(item.source.with_name, named_like(item.source, names))}
            own[item.source] = stamps.get(item.source, 0)
            old = known.get(item.source)
            if old and old.item == item and old.stamps == own:
                updated[item.source] = old
            else:
                updated[item.source] = _WatchedAcquisition(
                    item, own, now, now + self.settle, old.other_files if old else []
                )
        return updated

    def _is_finished(self, each: _WatchedAcquisition) -> bool:
        """Tell whether an acquisition's writer has finished. If not, set when to ask again."""
        if not each.has_waited:
            quiet, files = self._quiet_needed(each.item)
            if (other_files := [file for file in files if file.path not in each.stamps]) != each.other_files:
                each.other_files = other_files
                each.since = time.monotonic()
            each.due = each.since + quiet
            if each.due > time.monotonic():
                return False
        named = [file for path in each.stamps for file in _files_of(path) if not file.is_dir()]
        has_changed = not each.item.problem and dict(_stamped(list(each.stamps))) != each.stamps
        if has_changed or unfinished.writer_of([*named, *(file.path for file in each.other_files)]):
            each.due = time.monotonic() + self.settle
            return False
        each.has_waited = True
        return True

    def _quiet_needed(self, item: Item) -> tuple[float, list[SourceFile]]:
        """Return for how many seconds an item's files must stay unchanged, and the files."""
        with suppress(Exception):  # converting the item meets the same error, and logs it
            if not item.problem:
                list(family_of(item.source).preflight(item.source, self.selection, False))
                source = open_source(item.source, self.selection)
                is_evident = isinstance(source, RawSource) and _is_evidently_whole(source)
                return self.settle if is_evident else self.patience, source.files
        return self.patience * (_ABORTED_FACTOR if self.allow_incomplete else 1), []

    def _attempt(self, each: _WatchedAcquisition) -> None:
        """Convert an acquisition, log a new kind of outcome, and set when to try again."""
        item = each.item
        first_backoff, longest_backoff = self.patience, _LONGEST_BACKOFF_SECONDS
        try:
            outcome = self._outcome(item)
        except Exception as error:  # whatever it is, the next acquisition may do better
            cause = unfinished.explained(item.source, error)
            outcome = failure_of(item, cause)
            kind = type(cause).__name__
            if isinstance(cause, _TRANSIENT_ERRORS):
                first_backoff, longest_backoff = self.settle, _LONGEST_TRANSIENT_BACKOFF_SECONDS
        else:
            each.held = held_by(outcome) if isinstance(outcome, ConversionReport) else None
            kind = "not deleted" if _may_be_deleted_later(outcome) else "done"
        backoff = min(first_backoff * 2 ** min(each.attempts, 30), longest_backoff)
        each.due = math.inf if kind == "done" else time.monotonic() + backoff
        each.attempts += 1
        self._log_once(each, kind, outcome)

    def _log_once(self, each: _WatchedAcquisition | _WatchedFile, kind: str, outcome: Outcome) -> None:
        if kind != each.logged:
            each.logged = kind
            try:
                self.log(outcome)
            except OSError as error:  # the log may be on the disk that is full
                if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                    raise

    def _outcome(self, item: Item) -> Outcome:
        if not item.is_scan:
            return PassedOver(path=item.source, reason=str(item.problem))
        item.check()
        return self.convert(item)


def _stamped(paths: list[Path]) -> Iterator[tuple[Path, int]]:
    for path in paths:
        with suppress(OSError):  # the file has just gone
            statuses = map(os.stat, _files_of(path))
            yield path, hash(tuple((status.st_size, status.st_mtime_ns) for status in statuses))


def _files_of(path: Path) -> list[Path]:
    return sorted(path.rglob("*")) if os.path.isdir(path) else [path]


def _is_evidently_whole(source: RawSource) -> bool:
    """Tell whether a source shows by itself that nothing more is to come.

    An array may have its shape long before its values, and a missing shape may come in a companion.
    """
    assert source.path
    is_counted = source.scan_shape_from in ("attribute", "header", "companion") or (
        source.scan_shape_from == "user" and source.own_raster is not None
    )
    is_in_doubt = source.warnings or source.omissions or source.part  # a series may gain a scan
    return is_counted and not is_in_doubt and all(map(os.path.exists, files_linked_by(source.path)))


def _may_be_deleted_later(outcome: Outcome) -> bool:
    if not isinstance(outcome, ConversionReport):
        return False
    return bool(outcome.not_deleted) and outcome.complete and not outcome.scan_shape_guessed
