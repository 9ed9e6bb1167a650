"""The scans that a viewer was given, and what it finds out about each before it shows it."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qem_dask.analysis.loading import load_scans
from qem_dask.analysis.products import Point
from qem_dask.analysis.summary import describe, fact_rows
from qem_dask.errors import NoBeamError, QemError, UsageError
from qem_dask.format.calibration import axis_scales
from qem_dask.scan import Scan
from qem_dask.support.fields import Json
from qem_dask.support.memory import HostArray, Mask, available_memory
from qem_dask.support.text import harmless, shape_text

_LONGEST_SIDE, _MOST_PIXELS = 16384, 4500 * 4500  # of a canvas that every desktop browser can make
_SHARE_OF_MEMORY = 1 / 3  # of what is free. The user's other programs need the rest
_FLAGGED, _HOT = 1, 2


class Survey(NamedTuple):
    hot: Mask
    center: Point
    radius: float
    problem: str | None = None


class Subject:
    """One scan of a series. `opening` is the Python that gives it, or None for a `Scan` of the user's."""

    def __init__(self, scan: Scan, opening: str | None = None) -> None:
        for shape in (scan.shape[:2], scan.shape[2:]):
            if max(shape) > _LONGEST_SIDE or shape[0] * shape[1] > _MOST_PIXELS:
                raise UsageError(
                    f"{scan.path} is {shape_text(scan.shape)}, and the viewer shows at most "
                    f"{_LONGEST_SIDE:,} pixels a side and {_MOST_PIXELS:,} in all. "
                    "Take a part with export --crop or scan.derive."
                )
        self.scan, self.opening = scan, opening
        self._survey: Survey | None = None
        self._kept: dict[str, tuple[object, HostArray]] = {}

    @property
    def survey(self) -> Survey:
        self._survey = self._survey or _survey(self.scan)
        return self._survey

    def kept(self, name: str, key: object, make: Callable[[], HostArray]) -> HostArray:
        """The last result under each name is kept, for the products that read the whole scan."""
        last = self._kept.get(name)
        if last is None or last[0] != key:
            last = self._kept[name] = key, make()
        return last[1]

    def hold(self) -> None:
        """Load it if it fits. If it is damaged it stays on disk, where its sound parts can be seen."""
        source, backend = self.scan._source, self.scan._backend
        if self.opening and not self.scan._resident and source.size <= available_memory() * _SHARE_OF_MEMORY:
            with suppress(QemError):
                self.scan = Scan(source, backend, load_scans([source], backend, [])[0])

    def release(self) -> None:
        self._kept = {}
        if self.opening:  # not closed, since another tab may be in the middle of a product
            self.scan = Scan(self.scan._source, self.scan._backend)

    def description(self) -> tuple[Json, HostArray]:
        """For the front end, with a map of the pixels that are flagged or hot."""
        scan, survey = self.scan, self.survey
        notes = [*scan._source.warnings, *filter(None, [survey.problem])]
        facts = [("path", scan._source.name), *fact_rows(describe(scan._source))]
        return {
            "shape": scan.shape,
            "dtype": scan.dtype.name,
            "location": scan.location,
            "scales": [{"step": step, "unit": unit} for _, step, unit in axis_scales(scan.calibration)],
            "facts": [(label, harmless(value)) for label, value in facts if label != "bytes"],
            "notes": [harmless(note.replace(scan._source.name, scan.path.name)) for note in notes],
            "disk": {"center": survey.center, "radius": survey.radius},
            "hot": int(survey.hot.sum()),
        }, (_FLAGGED * ~scan.valid + _HOT * survey.hot).astype(np.uint8)


def _survey(scan: Scan) -> Survey:
    """From a sample, so that the first view does not wait for a pass over a large file."""
    rows, columns = scan.shape[2:]
    middle, radius = ((rows - 1) / 2, (columns - 1) / 2), min(rows, columns) / 4
    hot = np.zeros((rows, columns), bool)
    try:
        hot = scan.find_hot_pixels()
        return Survey(hot, *scan.find_disk())
    except NoBeamError:
        return Survey(hot, middle, radius, "No bright disk was found, so the detector starts in the middle.")
    except QemError:
        return Survey(
            hot, middle, radius, "Too little could be read to look for the bright disk and hot pixels."
        )


class Series:
    """Of the scans that it opened itself, only the one that was last shown is held in memory."""

    def __init__(self, subjects: Sequence[Subject]) -> None:
        self._subjects, self._switching = subjects, threading.Lock()

    @property
    def names(self) -> list[str]:
        """With as many of their folders as it takes to tell them apart."""
        paths = [Path(subject.scan._source.name) for subject in self._subjects]
        parts = next(n for n in count(1) if len({path.parts[-n:] for path in paths}) == len(set(paths)))
        return [harmless("/".join(path.parts[-parts:])) for path in paths]

    def __getitem__(self, index: object) -> Subject:
        if type(index) is not int or not 0 <= index < len(self._subjects):
            raise UsageError(f"The viewer was given no scan number {index!r}.")
        return self._subjects[index]

    def switch_to(self, index: object) -> Subject:
        chosen = self[index]
        with self._switching:
            for subject in self._subjects:
                if subject is not chosen:
                    subject.release()
            chosen.hold()
        return chosen
