"""Converting each acquisition of a folder once it is finished.

Network shares send no change events, and their clocks may differ from ours. So the folder is polled,
and an acquisition is as old as the time for which we have seen its files stay the same.
"""

import errno
import math
import os
import sys
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from qem_dask.archive.neighbours import files_linked_by
from qem_dask.conversion import folders, unfinished
from qem_dask.conversion.folders import Item
from qem_dask.errors import OutputError, SourceUnreadableError, WorkerError
from qem_dask.execution.batch import failure_of
from qem_dask.metadata.selection import Selection
from qem_dask.reports import ConversionReport, Failure, PassedOver
from qem_dask.sources import family_of, open_source
from qem_dask.sources.raw import RawSource
from qem_dask.sources.walking import UnreadableFolder, walk
from qem_dask.storage.files import SourceFile
from qem_dask.util.text import reason

Outcome = ConversionReport | Failure | PassedOver
Stamps = dict[Path, int]  # a hash of each file's size and time
_POLLS_PER_SETTLE = 5
_REST_FACTOR = 4  # a slow share is left alone for so many times as long as a poll takes
_ABORTED_FACTOR = 60  # times --patience, so that a scan that only pauses is not taken for an aborted one
# A full disk or a lost share may recover at any moment. Other failures seldom do, and a retry costs a pass.
_TRANSIENT_ERRORS = (OutputError, SourceUnreadableError, WorkerError)
_LONGEST_TRANSIENT_BACKOFF_SECONDS = 300
_LONGEST_BACKOFF_SECONDS = 86_400
_LAST_CHARACTER = chr(sys.maxunicode)
_name_of = attrgetter("name")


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


@dataclass
class Watch:
    """Watches a folder. Nothing is saved between runs: after a restart, the outputs show what is done."""

    root: Path
    out: Path
    selection: Selection  # only for inspecting a source, so it must cause no frame to be read
    convert: Callable[[Item], ConversionReport]
    log: Callable[[Outcome], object]
    settle: float  # seconds without a change, for an acquisition that says that it is whole
    patience: float  # likewise, for any other
    allow_incomplete: bool
    _folders: dict[Path, tuple[int, dict[Path, _WatchedAcquisition]]] = field(default_factory=dict)

    def run(self, stop: threading.Event) -> None:
        """Poll and convert until `stop` is set."""
        while not stop.is_set():
            started = time.monotonic()
            self.poll()
            rest = max(self.settle / _POLLS_PER_SETTLE, (time.monotonic() - started) * _REST_FACTOR)
            if not self.convert_due():
                stop.wait(rest)

    def poll(self) -> None:
        """List the folder's acquisitions, and start the wait again for each whose files have changed."""
        before = self._folders
        self._folders = {}
        unreadable: list[UnreadableFolder] = []
        for folder, paths in walk(self.root, unreadable):
            stamps = dict(_stamped(paths))
            digest, known = before.get(folder, (None, {}))
            new_digest = hash(tuple(stamps.items()))
            if new_digest != digest:
                try:
                    items = list(folders.items_among(paths, self.out / folder.relative_to(self.root)))
                except Exception as error:  # such as a file that went meanwhile; the next poll tries again
                    items = [Item(folder, folder, f"Cannot look into {folder}: {reason(error)}")]
                    new_digest = 0
                known = self._updated(known, list(folders.refusing_clashes(items)), stamps)
            self._folders[folder] = new_digest, known
        for item in map(folders.unreadable_item, unreadable):
            _, known = before.get(item.source, (None, {}))
            self._folders[item.source] = 0, self._updated(known, [item], {})

    def convert_due(self) -> bool:
        """Convert the acquisitions that are due, until the next poll is. Tell whether any was due."""
        started = time.monotonic()
        due = [each for _, known in self._folders.values() for each in known.values() if each.due <= started]
        for each in sorted(due, key=lambda each: each.due):
            if self._is_finished(each):
                self._attempt(each)
            if time.monotonic() - started > self.settle:
                break
        return bool(due)

    def finish(self, item: Item) -> None:
        """Convert an item at once. A poll may not find what is left of an interrupted deletion."""
        self._attempt(_WatchedAcquisition(item, {}, 0, 0))

    def _updated(
        self, known: dict[Path, _WatchedAcquisition], items: list[Item], stamps: Stamps
    ) -> dict[Path, _WatchedAcquisition]:
        """Return one folder's acquisitions. One whose files are unchanged keeps its state from `known`."""
        updated = {}
        now = time.monotonic()
        paths = sorted(stamps, key=_name_of)
        for item in items:
            stem = unfinished.stem_of(item.source)
            first = bisect_left(paths, stem, key=_name_of)
            alike = paths[first : bisect_left(paths, stem + _LAST_CHARACTER, key=_name_of)]
            own = {path: stamps[path] for path in alike if unfinished.is_part(path.name, stem)}
            own[item.source] = stamps.get(item.source, 0)
            old = known.get(item.source)
            if old and old.item == item and old.stamps == own:
                updated[item.source] = old
            else:
                updated[item.source] = _WatchedAcquisition(item, own, now, now + self.settle)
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
            kind = "not deleted" if _may_be_deleted_later(outcome) else "done"
        backoff = min(first_backoff * 2 ** min(each.attempts, 30), longest_backoff)
        each.due = math.inf if kind == "done" else time.monotonic() + backoff
        each.attempts += 1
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
