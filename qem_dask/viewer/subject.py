"""One scan as the viewer shows it: kept up to date with its files, and salvaged if it is damaged."""

import copy
import threading
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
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
from qem_dask.scan import Scan
from qem_dask.sources.qem import BodyReader, is_qem, open_qem
from qem_dask.sources.source import Source
from qem_dask.storage.files import SourceFile
from qem_dask.storage.paths import PathLike, as_location
from qem_dask.util.fields import Json
from qem_dask.util.memory import HostArray, available_memory
from qem_dask.util.text import escaped, listed, shape_text

_LONGEST_SIDE, _MOST_PIXELS = 16384, 4500 * 4500  # of a canvas that every desktop browser can make
_SHARE_OF_MEMORY = 1 / 3  # of what is free. The user's other programs need the rest
_FLAGGED, _HOT = 1, 2

Stamps = dict[Path, SourceFile | None]  # None for a file that is not there


class Subject:
    """A `Scan` of the user's. The viewer follows changes to its header, but shows no other counts for it."""

    _scan: Scan  # after `release` a lazy copy, which stands in once the weak reference is dead
    _is_beyond_salvage: bool

    def __init__(self, scan: Scan, damage: str | None = None) -> None:
        """`damage` is the note that goes with a salvaged scan."""
        self._lock, self._revision = threading.RLock(), 0
        self._given, self._stamps = scan._source, _stamps_when_opened(scan)
        self._outdated: str | None = None  # why what is shown may not be what the file holds
        self._cache: dict[str, tuple[object, Any]] = {}
        self._replace(scan, damage)

    @property
    def is_salvaged(self) -> bool:
        return self._damage is not None

    @property
    def scan(self) -> Scan:
        return self._weak_scan() or self._scan

    @property
    def version(self) -> object:
        """A value that changes whenever `description` does."""
        return self._revision, self.scan.location, self._outdated

    def is_outdated(self) -> bool:
        """Whether one of its files has changed since the last `refresh`."""
        return _stamps_of(self._stamps) != self._stamps

    def refresh(self) -> None:
        """Get ready to be shown, and take note of any change to its files."""
        with self._lock:
            self._cache.pop("twin", None)  # it would keep the memory of a scan that the user has closed
            if not self.is_outdated():
                return
            self._stamps = _stamps_of(self._stamps)
            if source := _with_current_header(self._given):
                self._replace(self.scan._like(source))
                self._outdated = None
            else:
                self._outdated = (
                    f"{self.scan.path.name} has changed or gone since this Scan was opened, so its counts "
                    "and calibration may be out of date. Open it again, and show the new Scan."
                )

    def release(self) -> None:
        """Stop keeping the scan in memory. Once nobody else does, it is read from its file."""
        with self._lock:
            self._scan, self._cache = copy.copy(self._scan), {}  # a copy is lazy

    def salvage(self) -> bool:
        """After a read has met damage, turn to what is valid of the file. Returns whether there is any."""
        with self._lock:
            scan, reader = self.scan, self.scan._source.reader
            if (
                isinstance(reader, BodyReader)
                and isinstance(reader.path, Path)
                and not self._is_beyond_salvage
            ):
                try:
                    source, note = _salvaged(reader.path, ~scan.valid)
                except QemError:
                    self._is_beyond_salvage = True  # finding that out takes a pass over the file
                else:
                    self._replace(Scan(source, scan._backend, None, scan._keeps_hot_pixels), note)
            return self.is_salvaged

    def scan_with(self, *, keep_hot_pixels: bool) -> Scan:
        """The scan, or a twin in the same memory that treats hot pixels the other way."""
        scan = self.scan
        if scan._keeps_hot_pixels == keep_hot_pixels:
            return scan
        twin: Scan = self.cached(
            "twin", None, lambda: Scan(scan._source, scan._backend, scan._loaded, keep_hot_pixels)
        )
        return twin

    def cached(self, name: str, key: object, make: Callable[[], Any]) -> Any:
        """Keep the last result under each name, for the products that read the whole scan."""
        cache = self._cache  # a result that is under way when the scan is replaced goes with the old cache
        last = cache.get(name)
        if last is None or last[0] != key:
            last = cache[name] = key, make()
        return last[1]

    def description(self) -> tuple[Json, HostArray]:
        """What the front end needs to know, and a map of the pixels that are flagged or hot."""
        scan, source = self.scan, self.scan._source
        notes = [note for note in (self._outdated, self._damage, *source.warnings) if note]
        hot, disk = np.zeros_like(scan.valid), None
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
        unsaid = (
            ("bytes", "protected") if self.is_salvaged else ("bytes",)
        )  # a salvage knows of no parity file
        return {
            "shape": scan.shape,
            "dtype": scan.dtype.name,
            "location": scan.location,
            "scales": [{"step": step, "unit": unit} for _, step, unit in axis_scales(scan.calibration)],
            "facts": [(label, escaped(value)) for label, value in facts if label not in unsaid],
            "notes": [escaped(note.replace(source.name, scan.path.name)) for note in notes],
            "disk": disk,
            "hot": int(hot.sum()),
            "withoutHot": not scan._keeps_hot_pixels,
        }, (_FLAGGED * ~scan.valid + _HOT * hot).astype(np.uint8)

    def _replace(self, scan: Scan, damage: str | None = None) -> None:
        for shape in (scan.shape[:2], scan.shape[2:]):
            if max(shape) > _LONGEST_SIDE or shape[0] * shape[1] > _MOST_PIXELS:
                raise UsageError(
                    f"{scan.path} is {shape_text(scan.shape)}, and the viewer shows at most "
                    f"{_LONGEST_SIDE:,} pixels a side and {_MOST_PIXELS:,} in all. "
                    "Take a part with export --crop or scan.derive."
                )
        self._scan, self._weak_scan, self._cache = scan, weakref.ref(scan), {}
        self._damage, self._is_beyond_salvage = damage, False
        self._revision += 1


class FileSubject(Subject):
    """A scan that the viewer opens itself, loads while it is shown, and opens again when its files change."""

    def __init__(self, open_scan: Callable[..., Scan], path: PathLike, options: Json, backend: str) -> None:
        """`open_scan` is `qem_dask.open`, and `options` are its keywords."""
        self._open_scan, self._place = open_scan, as_location(path)
        self._path, self.options, self._backend = path, options, backend
        sidecars = _stamps_of(self._sidecars())
        super().__init__(*self._open())
        self._stamps |= sidecars

    def refresh(self) -> None:
        with self._lock:
            try:
                if self.is_outdated() or self._differs_from_url():
                    self._stamps = _stamps_of(self._stamps)  # should opening fail, the next change has a try
                    self._replace(*self._open())
                    self._stamps |= _stamps_when_opened(self.scan)
                    self._outdated = None
            except QemError as error:
                self._outdated = (
                    f"This is the scan as it was before, since it cannot be opened again. {error}"
                )
            else:
                self._load()

    def _sidecars(self) -> list[Path]:
        """The files that have a say in the scan, besides its own."""
        paths = [Path(self.options["mask"])] if "mask" in self.options else []
        if isinstance(self._place, Path) and not is_qem(self._place):
            paths += map(self._place.with_name, SIDECAR_NAMES)
        return paths

    def _open(self) -> tuple[Scan, str | None]:
        try:
            return self._open_scan(self._path, backend=self._backend, **self.options), None
        except DamagedFileError:
            if not (isinstance(self._place, Path) and is_qem(self._place)):
                raise
        source, note = _salvaged(self._place, self.options.get("mask"))
        return Scan(source, self._backend), note

    def _differs_from_url(self) -> bool:
        """A server is asked only here, and is not watched as files are."""
        if isinstance(self._place, Path):
            return False
        old, new = self.scan._source, self._open()[0]._source
        old_body, new_body = (cast(BodyReader, source.reader).digests for source in (old, new))
        return old_body != new_body or describe(old) != describe(new)

    def _load(self) -> None:
        """Load it if it is undamaged and fits. Otherwise it stays on disk, and pictures tell of any fault."""
        source = self.scan._source
        if self.scan._resident or self.is_salvaged or source.size > available_memory() * _SHARE_OF_MEMORY:
            return
        try:
            self._scan = Scan(source, self._backend, load_scans([source], self._backend, [])[0])
        except DamagedFileError:
            self.salvage()
        except QemError:
            pass
        else:
            self._weak_scan, self._cache = weakref.ref(self._scan), {}


def _stamps_when_opened(scan: Scan) -> Stamps:
    return {file.path: file for file in scan._source.files}


def _stamps_of(paths: Iterable[Path]) -> Stamps:
    stamps: Stamps = dict.fromkeys(paths)
    for path in stamps:
        with suppress(SourceError):
            stamps[path] = SourceFile.at(path)
    return stamps


def _with_current_header(source: Source) -> Source | None:
    """The .qem as it is now, with the user's own flags, if it was only amended or repaired."""
    if isinstance(reader := source.reader, BodyReader):
        with suppress(QemError):
            current = open_qem(reader.path, Selection())
            if cast(BodyReader, current.reader).digests == reader.digests:
                return current.with_added_flags(reader.encoding.valid & ~source.valid)
    return None


def _salvaged(path: Path, flags: object) -> tuple[Source, str]:
    """What is valid of a damaged .qem, and a note that says so."""
    salvage = open_salvaged(path, as_qem=False, progress=False)
    lacks = list(salvage.lacks)
    if salvage.lost:  # the first entry speaks of zeros, and the viewer shows none
        lacks[0] = "the scan positions " + listed((f"{first} to {last}" for first, last in salvage.lost), 5)
    state = f"What is shown lacks {'; '.join(lacks)}" if lacks else "What is shown was mended from its parity"
    note = f"{path} is damaged. {state}. Run repair, which needs its parity file or --from COPY."
    return salvage.source.with_added_flags(flags), note
