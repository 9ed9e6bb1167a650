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
from qem_dask.metadata.selection import Selection
from qem_dask.reports import ConversionReport, Failure, PassedOver
from qem_dask.sources import family_of, open_source
from qem_dask.sources.raw import RawSource
from qem_dask.storage.files import SourceFile
from qem_dask.util.text import reason

Outcome = ConversionReport | Failure | PassedOver
Stamps = dict[Path, int]  # a hash of each file's size and time
_LOOKS_A_SETTLING, _REST_A_LOOK = 5, 4  # a slow share is left alone for four times as long as a look takes
_PATIENCES_BEFORE_CUTTING = 60  # a scan that only pauses must not be taken for an aborted one
# Failures of the surroundings may end at any moment. Others seldom do, and a retry may cost a whole pass.
_PASSING = (OutputError, SourceUnreadableError, WorkerError)
_LONGEST_PAUSE = {True: 300, False: 86_400}
_name_of, _LAST = attrgetter("name"), chr(sys.maxunicode)


@dataclass
class _Acquisition:
    item: Item
    stamps: Stamps
    since: float  # when they were first seen
    due: float
    others: list[SourceFile] = field(default_factory=list)  # its files that are not named like it
    has_waited: bool = False
    attempts: int = 0
    logged: object = None


@dataclass
class Watch:
    """It remembers only what is in the folder now. What is done, the outputs tell after a restart."""

    root: Path
    out: Path
    selection: Selection  # for looking only, so it must have no frame read
    convert: Callable[[Item], ConversionReport]
    log: Callable[[Outcome], object]
    settle: float
    patience: float
    allow_incomplete: bool
    clock: Callable[[], float] = time.monotonic
    _folders: dict[Path, tuple[int, dict[Path, _Acquisition]]] = field(default_factory=dict)

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            started = time.monotonic()
            self.look()
            rest = max(self.settle / _LOOKS_A_SETTLING, (time.monotonic() - started) * _REST_A_LOOK)
            if not self.work():
                stop.wait(rest)

    def look(self) -> None:
        before, self._folders, unreadable = self._folders, {}, list[OSError]()
        for folder, paths in folders.walk(self.root, unreadable):
            stamps = dict(_stamped(paths))
            digest, known = before.get(folder, (None, {}))
            if digest != (now := hash(tuple(stamps.items()))):
                try:
                    items = list(folders.items_among(paths, self.out / folder.relative_to(self.root)))
                except Exception as error:  # such as a file that went meanwhile; the next look tries again
                    items, now = [Item(folder, folder, f"Cannot look into {folder}: {reason(error)}")], 0
                known = self._updated(known, list(folders.refusing_clashes(items)), stamps)
            self._folders[folder] = now, known
        for item in map(folders.unreadable_item, unreadable):
            self._folders[item.source] = 0, self._updated(before.get(item.source, (0, {}))[1], [item], {})

    def work(self) -> bool:
        """Deal with those that are due, for as long as the last look holds. False if there was none."""
        started = self.clock()
        due = [each for _, known in self._folders.values() for each in known.values() if each.due <= started]
        for each in sorted(due, key=lambda each: each.due):
            if self._is_finished(each):
                self._attempt(each)
            if self.clock() - started > self.settle:
                break
        return bool(due)

    def finish(self, item: Item) -> None:
        """At once, for one that no look may find."""
        self._attempt(_Acquisition(item, {}, 0, 0))

    def _updated(
        self, known: dict[Path, _Acquisition], items: list[Item], stamps: Stamps
    ) -> dict[Path, _Acquisition]:
        updated, now, paths = {}, self.clock(), sorted(stamps, key=_name_of)
        for item in items:
            stem, old = unfinished.stem_of(item.source), known.get(item.source)
            alike = paths[slice(*(bisect_left(paths, end, key=_name_of) for end in (stem, stem + _LAST)))]
            own = {path: stamps[path] for path in alike if unfinished.is_part(path.name, stem)}
            own[item.source] = stamps.get(item.source, 0)
            is_same = old and (old.item, old.stamps) == (item, own)
            fresh = _Acquisition(item, own, now, now + self.settle)
            updated[item.source] = old if old and is_same else fresh
        return updated

    def _is_finished(self, each: _Acquisition) -> bool:
        """If not, it is due again later."""
        if not each.has_waited:
            quiet, files = self._quiet_needed(each.item)
            if (others := [file for file in files if file.path not in each.stamps]) != each.others:
                each.others, each.since = others, self.clock()
            each.due = each.since + quiet
            if each.due > self.clock():
                return False
        named = [file for path in each.stamps for file in _files_of(path) if not file.is_dir()]
        has_changed = not each.item.problem and dict(_stamped(list(each.stamps))) != each.stamps
        if has_changed or unfinished.writer_of([*named, *(file.path for file in each.others)]):
            each.due = self.clock() + self.settle
            return False
        each.has_waited = True
        return True

    def _quiet_needed(self, item: Item) -> tuple[float, list[SourceFile]]:
        """Also its files. Little is needed if it says itself that it is all there."""
        with suppress(Exception):  # converting it meets the same, and logs it
            if not item.problem:
                list(family_of(item.source).preflight(item.source, self.selection, False))
                source = open_source(item.source, self.selection)
                is_evident = isinstance(source, RawSource) and _is_evidently_whole(source)
                return self.settle if is_evident else self.patience, source.files
        return self.patience * (_PATIENCES_BEFORE_CUTTING if self.allow_incomplete else 1), []

    def _attempt(self, each: _Acquisition) -> None:
        item, is_passing = each.item, False
        try:
            outcome = self._outcome(item)
        except Exception as error:  # whatever it is, the next acquisition may do better
            outcome = folders.failure_of(item, error := unfinished.explained(item.source, error))
            is_passing, kind = isinstance(error, _PASSING), type(error).__name__
        else:
            kind = "not deleted" if _may_be_deleted_later(outcome) else "done"
        pause = (self.settle if is_passing else self.patience) * 2 ** min(each.attempts, 30)
        each.due = math.inf if kind == "done" else self.clock() + min(pause, _LONGEST_PAUSE[is_passing])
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
        with suppress(OSError):  # it has just gone
            yield (
                path,
                hash(tuple((each.st_size, each.st_mtime_ns) for each in map(os.stat, _files_of(path)))),
            )


def _files_of(path: Path) -> list[Path]:
    return sorted(path.rglob("*")) if os.path.isdir(path) else [path]


def _is_evidently_whole(source: RawSource) -> bool:
    """An array may have its shape long before its values, and a missing shape may come in a companion."""
    assert source.path
    is_counted = source.scan_shape_from in ("attribute", "header", "companion") or (
        source.scan_shape_from == "user" and source.own_raster is not None
    )
    is_in_doubt = source.warnings or source.omissions
    return is_counted and not is_in_doubt and all(map(os.path.exists, files_linked_by(source.path)))


def _may_be_deleted_later(outcome: Outcome) -> bool:
    if not isinstance(outcome, ConversionReport):
        return False
    return bool(outcome.not_deleted) and outcome.complete and not outcome.scan_shape_guessed
