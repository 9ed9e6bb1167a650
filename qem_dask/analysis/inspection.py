"""Finding a scan's hot pixels, its direct beam and its descan from a few of its frames."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from qem_dask.analysis.derivation import Descan
from qem_dask.analysis.descan import measured_descan
from qem_dask.analysis.hot_pixels import find_bad_pixels
from qem_dask.analysis.masks import Point, ring_mask
from qem_dask.analysis.phase import radius_of_semiangle
from qem_dask.analysis.sample import Sample, one_count, take_sample
from qem_dask.errors import NoBeamError
from qem_dask.format.calibration import read_calibration
from qem_dask.sources.source import Source
from qem_dask.util.memory import HostArray, Indices, Mask, as_range

_FAINTEST_POINT = 30  # counts a frame. A lone pixel with fewer, and nothing around it, is only noisy

# Every scan of a source shares these results, which are freed with the source.
_samples: WeakKeyDictionary[Source, Sample] = WeakKeyDictionary()
_hot_pixels: WeakKeyDictionary[Source, Mask] = WeakKeyDictionary()


@dataclass(frozen=True)
class Inspector:
    """Feeds the searches with frames of one source, and remembers their results."""

    source: Source
    lost: Mask  # scan positions
    mean_at: Callable[[Indices | range], HostArray]
    read: Callable[[Indices, Indices], HostArray]  # gives positions x pixels

    def hot_pixels(self) -> Mask:
        """Return the unflagged pixels that are hot, stuck or never a number."""
        if self.source not in _hot_pixels:
            sample, valid = self.sample(), self.source.valid
            found = find_bad_pixels(sample, valid, self.source.dtype, partial(self.read, sample.positions))
            _hot_pixels[self.source] = found
        return _hot_pixels[self.source]

    def disk(self, usable: Mask) -> tuple[Point, float]:
        """Return the centre and radius of the direct beam, or raise `NoBeamError`."""
        sample = self.sample()
        if not (disk := self._disk_in(sample.mean, len(sample.positions), usable)):
            raise NoBeamError(
                f"{self.source.name} shows no direct beam with a clear edge: it may be blank, or have a beam "
                "stop or strong contrast in the disk. Give the centre and radius yourself."
            )
        return disk

    def descan(self, usable: Mask) -> Descan:
        """Measure how the direct beam drifts across the scan, or raise `NoBeamError`."""

        def beam_in(rows: slice, columns: slice) -> Point | None:
            tile = np.zeros_like(self.lost)
            tile[rows, columns] = True
            positions = as_range(np.flatnonzero(tile & ~self.lost))
            disk = self._disk_in(self.mean_at(positions), max(len(positions), 1), usable)
            return disk[0] if disk else None

        if not (descan := measured_descan(self.source.shape[:2], beam_in)):
            raise NoBeamError(
                f"Cannot align {self.source.name}: most of it shows no direct beam. Leave out align."
            )
        return descan

    def sample(self) -> Sample:
        """Return the scan's fixed sample, which is read once."""
        if self.source not in _samples:
            # A part of a salvaged scan may be lost altogether. Its zeros then show nothing.
            positions = as_range(np.flatnonzero(~self.lost | self.lost.all()))
            _samples[self.source] = take_sample(positions, self.mean_at)
        return _samples[self.source]

    def _disk_in(self, mean: HostArray, frames: int, usable: Mask) -> tuple[Point, float] | None:
        from qem_dask.analysis.disk import find_beam

        expected = radius_of_semiangle(read_calibration(self.source.scientific))
        if not (beam := find_beam(mean, usable, one_count(mean[usable], frames), expected)):
            return None
        if self.source.dtype.kind in "ui":
            inside = mean[usable & ring_mask(mean.shape, beam.center, 0, beam.radius)]
            if 0.99 * inside.sum() <= inside.max(initial=0) < _FAINTEST_POINT:
                return None
        return beam.center, beam.radius
