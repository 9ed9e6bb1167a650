"""The scans that a viewer shows: loaded while shown, up to date with their files, and salvaged if damaged."""

import copy
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, cast

import numpy as np

from qem_dask.analysis.loading import load_scans
from qem_dask.analysis.summary import describe, fact_rows
from qem_dask.archive.salvaging import open_salvaged
from qem_dask.errors import DamagedFileError, NoBeamError, QemError, SourceError, UsageError
from qem_dask.format.calibration import axis_scales
from qem_dask.metadata.dataset_yaml import SIDECAR_NAMES
from qem_dask.metadata.selection import Selection
from qem_dask.scan import BaseScan
from qem_dask.sources.qem import BodyReader, is_qem, open_qem
from qem_dask.sources.source import Source
from qem_dask.storage.files import SourceFile
from qem_dask.storage.urls import Url
from qem_dask.util.fields import Json
from qem_dask.util.memory import HostArray, available_memory
from qem_dask.util.text import escaped, listed, shape_text

_LONGEST_SIDE, _MOST_PIXELS = 16384, 4500 * 4500  # of a canvas that every desktop browser can make
_SHARE_OF_MEMORY = 1 / 3  # of what is free. The user's other programs need the rest
_FLAGGED, _HOT = 1, 2  # the marks in the map of bad pixels

Stamps = dict[Path, SourceFile | None]  # None for a file that is not there


class ViewedScan:
    """A scan that the user passed in. The viewer follows changes to its header, but keeps its counts."""

    _scan: BaseScan  # after `release` a lazy copy, which stands in once the weak reference is dead
    _is_beyond_salvage: bool

    def __init__(self, scan: BaseScan, damage: str | None = None) -> None:
        """Take a scan to show. For a salvaged scan, `damage` is the note that says what is lost."""
        self._lock = threading.RLock()
        self._revision = 0
        self._first_source = scan._source
        self._stamps = _stamps_when_opened(scan)
        self._outdated: str | None = None  # why what is shown may not be what the file holds
        self._cache: dict[str, tuple[object, Any]] = {}
        self._replace(scan, damage)

    @property
    def is_salvaged(self) -> bool:
        return self._damage is not None

    @property
    def scan(self) -> BaseScan:
        return self._weak_scan() or self._scan

    @property
    def version(self) -> object:
        """A value that changes whenever `description` does."""
        return self._revision, self.scan.location, self._outdated

    def is_outdated(self) -> bool:
        """Tell whether one of the scan's files has changed since the last `refresh`."""
        return _stamps_of(self._stamps) != self._stamps

    def refresh(self) -> None:
        """Get the scan ready to be shown, and take note of any change to its files."""
        with self._lock:
            self._cache.pop("variant", None)  # or it would keep the memory of a scan that was closed
            if not self.is_outdated():
                return
            self._stamps = _stamps_of(self._stamps)
            if source := _with_current_header(self._first_source):
                self._replace(self.scan._like(source))
                self._outdated = None
            else:
                self._outdated = (
                    f"{self.scan.path.name} has changed or gone since this Scan was opened, so its counts "
                    "and calibration may be out of date. Open it again, and show the new Scan."
                )

    def release(self) -> None:
        """Stop keeping the scan in memory. Once the user drops it too, the viewer reads its file."""
        with self._lock:
            self._scan = copy.copy(self._scan)  # a copy is lazy
            self._cache = {}

    def salvage(self) -> bool:
        """Switch to the valid frames of a damaged file, and tell whether there are any."""
        with self._lock:
            scan = self.scan
            reader = scan._source.reader
            if (
                isinstance(reader, BodyReader)
                and isinstance(reader.path, Path)
                and not self._is_beyond_salvage
            ):
                try:
                    source, note = _salvaged(reader.path, ~scan.valid)
                except QemError:
                    self._is_beyond_salvage = True  # another try would take another pass over the file
                else:
                    self._replace(BaseScan(source, scan._backend, None, scan._keeps_hot_pixels), note)
            return self.is_salvaged

    def scan_with(self, *, keep_hot_pixels: bool) -> BaseScan:
        """Return the scan, or a variant in the same memory that treats hot pixels the other way."""
        scan = self.scan
        if scan._keeps_hot_pixels == keep_hot_pixels:
            return scan
        variant: BaseScan = self.cached(
            "variant", None, lambda: BaseScan(scan._source, scan._backend, scan._loaded, keep_hot_pixels)
        )
        return variant

    def cached(self, name: str, key: object, make: Callable[[], Any]) -> Any:
        """Return the result of `make`, or the last result under `name` if that had the same `key`."""
        cache = self._cache  # a result that is under way when the scan is replaced goes with the old cache
        last = cache.get(name)
        if last is None or last[0] != key:
            last = cache[name] = key, make()
        return last[1]

    def description(self) -> tuple[Json, HostArray]:
        """Return what the front end needs to know, and a map of the pixels that are flagged or hot."""
        scan, source = self.scan, self.scan._source
        notes = [note for note in (self._outdated, self._damage, *source.warnings) if note]
        hot = np.zeros_like(scan.valid)
        disk = None
        try:
            hot = scan.find_hot_pixels()
            center, radius = scan.find_disk()
            disk = {"center": center, "radius": radius}
        except NoBeamError:
            notes.append(
                "There is no direct beam to see, so no bright or dark field. Place your own detector."
            )
        except QemError as error:
            if isinstance(error, DamagedFileError) and not self.is_salvaged and self.salvage():
                return self.description()
            notes.append("Too little could be read to look for the direct beam and hot pixels.")
        facts = [("path", source.name), *fact_rows(describe(source))]
        hidden = {"bytes"}
        if self.is_salvaged:  # these facts would describe an export, and the note on the damage is enough
            hidden |= {"protected", "left out", "must keep"}
        marks = np.where(scan.valid, _HOT * hot, _FLAGGED).astype(np.uint8)
        return {
            "shape": scan.shape,
            "dtype": scan.dtype.name,
            "location": scan.location,
            "scales": [{"step": step, "unit": unit} for _, step, unit in axis_scales(scan.calibration)],
            "facts": [(label, escaped(value)) for label, value in facts if label not in hidden],
            "notes": [escaped(note.replace(source.name, scan.path.name)) for note in notes],
            "disk": disk,
            "hot": int(hot.sum()),
            "withoutHot": not scan._keeps_hot_pixels,
        }, marks

    def _replace(self, scan: BaseScan, damage: str | None = None) -> None:
        for shape in (scan.shape[:2], scan.shape[2:]):
            if max(shape) > _LONGEST_SIDE or shape[0] * shape[1] > _MOST_PIXELS:
                raise UsageError(
                    f"{scan.path} is {shape_text(scan.shape)}, and the viewer shows at most "
                    f"{_LONGEST_SIDE:,} pixels a side and {_MOST_PIXELS:,} in all. "
                    "Take a part with export --crop or scan.derive."
                )
        self._use(scan)
        self._damage = damage
        self._is_beyond_salvage = False
        self._revision += 1

    def _use(self, scan: BaseScan) -> None:
        self._scan = scan
        self._weak_scan = weakref.ref(scan)
        self._cache = {}


class ViewedFile(ViewedScan):
    """A scan that the viewer opens itself, loads while it is shown, and opens again when its files change."""

    def __init__(
        self,
        open_scan: Callable[..., BaseScan],
        path: Path | Url,
        options: Json,
        backend: str,
        opened: BaseScan | None = None,
    ) -> None:
        """Open the scan at `path`, unless it is `opened`. `options` are keywords of `open_scan`."""
        self._open_scan = open_scan
        self._location = path
        self._backend = backend
        self.options = options
        sidecars = _stamps_of(self._sidecars())
        super().__init__(*((opened, None) if opened else self._open()))
        self._stamps |= sidecars

    def refresh(self) -> None:
        with self._lock:
            # The new stamps count only once opening has ended, since the user may cancel a salvage.
            stamps = _stamps_of(self._stamps)
            try:
                if stamps != self._stamps or self._differs_from_url():
                    self._replace(*self._open())
                    self._stamps = stamps | _stamps_when_opened(self.scan)
                    self._outdated = None
            except QemError as error:
                self._stamps = stamps  # the next change gets another try
                cause = " ".join(str(error).splitlines())  # a note is one line
                self._outdated = f"The scan is shown as it was before, since opening it again failed. {cause}"
            else:
                self._load()

    def _sidecars(self) -> list[Path]:
        """List the other files that affect the scan: a mask, and any dataset.yaml beside an original."""
        paths = [Path(self.options["mask"])] if "mask" in self.options else []
        if isinstance(self._location, Path) and not is_qem(self._location):
            paths += map(self._location.with_name, SIDECAR_NAMES)
        return paths

    def _open(self) -> tuple[BaseScan, str | None]:
        try:
            return self._open_scan(self._location, backend=self._backend, **self.options), None
        except DamagedFileError:
            if not (isinstance(self._location, Path) and is_qem(self._location)):
                raise
        source, note = _salvaged(self._location, self.options.get("mask"))
        return BaseScan(source, self._backend), note

    def _differs_from_url(self) -> bool:
        """Tell whether a scan at a URL has changed. Only a refresh asks, since servers are not polled."""
        if isinstance(self._location, Path):
            return False
        old, new = self.scan._source, self._open()[0]._source
        old_body, new_body = (cast(BodyReader, source.reader).digests for source in (old, new))
        return old_body != new_body or describe(old) != describe(new)

    def _load(self) -> None:
        """Load the scan if it is undamaged and fits. Otherwise each picture reports its own errors."""
        source = self.scan._source
        if self.scan._resident or self.is_salvaged or source.size > available_memory() * _SHARE_OF_MEMORY:
            return
        try:
            (loaded,) = load_scans([source], self._backend, [])
        except DamagedFileError:
            self.salvage()
        except QemError:
            pass
        else:
            self._use(BaseScan(source, self._backend, loaded))


class ViewedSeries:
    """The scans that a viewer was given. Only a scan that some tab or cell is showing stays in memory."""

    def __init__(self, scans: Sequence[ViewedScan]) -> None:
        self._scans = scans
        self._switching = threading.Lock()
        self._shown: dict[object, ViewedScan] = {}  # by session

    @property
    def names(self) -> list[str]:
        """The scans' names, with as many of their folders as it takes to tell them apart."""
        paths = [Path(viewed.scan._source.name) for viewed in self._scans]
        parts = next(n for n in count(1) if len({path.parts[-n:] for path in paths}) == len(set(paths)))
        names = ["/".join(path.parts[-parts:]) for path in paths]
        places = (getattr(viewed.scan._source, "part", None) for viewed in self._scans)
        return [
            escaped(f"{name}: {part.name}" if part else name)
            for name, part in zip(names, places, strict=True)
        ]

    def __getitem__(self, index: object) -> ViewedScan:
        if type(index) is not int or not 0 <= index < len(self._scans):
            raise UsageError(f"The viewer was given no scan number {index!r}.")
        return self._scans[index]

    def show(self, session: object, index: object) -> ViewedScan:
        """Get a scan ready for `session`, and free the scans that no session shows any more."""
        chosen = self._shown[session] = self[index]
        with self._switching:
            self.release_unshown()
            chosen.refresh()
        return chosen

    def leave(self, session: object) -> None:
        """Forget a session. Its scan stays in memory for now, since a reloaded page will ask for it again."""
        self._shown.pop(session, None)

    def release_unshown(self) -> None:
        shown = list(self._shown.values())
        for viewed in self._scans:
            if viewed not in shown:
                viewed.release()


def _stamps_when_opened(scan: BaseScan) -> Stamps:
    return {file.path: file for file in scan._source.files}


def _stamps_of(paths: Iterable[Path]) -> Stamps:
    stamps: Stamps = dict.fromkeys(paths)
    for path in stamps:
        with suppress(SourceError):
            stamps[path] = SourceFile.at(path)
    return stamps


def _with_current_header(source: Source) -> Source | None:
    """Open a .qem again, with the user's own flags. Return None unless it was only amended or repaired."""
    if isinstance(reader := source.reader, BodyReader):
        with suppress(QemError):
            current = open_qem(reader.path, Selection())
            if cast(BodyReader, current.reader).digests == reader.digests:
                return current.with_added_flags(reader.encoding.valid & ~source.valid)
    return None


def _salvaged(path: Path, flags: object) -> tuple[Source, str]:
    """Return the valid frames of a damaged .qem as a source, and a note that says what is lost."""
    salvage = open_salvaged(path, as_qem=False, progress=False)
    omissions = list(salvage.omissions)
    if salvage.lost:  # the first entry speaks of zeros, and the viewer shows none
        runs = (f"{first} to {last}" for first, last in salvage.lost)
        omissions[0] = f"the scan positions {listed(runs, 5)}"
    if omissions:
        state = f"What is shown lacks {'; '.join(omissions)}"
    else:
        state = "What is shown was recovered from its parity"
    note = f"{path} is damaged. {state}. Run repair, which needs its parity file or --from COPY."
    return salvage.source.with_added_flags(flags), note
