"""Reading and analysing a scan, from its file or from an encoded copy in memory."""

import math
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qem_dask.analysis import images, patterns
from qem_dask.analysis.access import ScanAccess, Subject
from qem_dask.analysis.batches import check_batching, decoded_ahead, in_batches, plan_pools
from qem_dask.analysis.derivation import CropLike
from qem_dask.analysis.derived import DerivedSource, aligned, derive
from qem_dask.analysis.filling import Filler, check_fill
from qem_dask.analysis.history import lost_positions, remaining_descan
from qem_dask.analysis.indexing import fetch, parse_key, parse_positions
from qem_dask.analysis.inspection import Inspector
from qem_dask.analysis.loading import Resident
from qem_dask.analysis.mapping import mapped
from qem_dask.analysis.masks import Point, given_center, given_mask, given_region, given_weights, ring_mask
from qem_dask.analysis.phase import dark_field_mask, fit_orientation, gives_radians, integrated_phase
from qem_dask.analysis.recent import RecentBlocks
from qem_dask.analysis.summary import scan_card
from qem_dask.backends.choice import on_backend, release_backends
from qem_dask.errors import UsageError
from qem_dask.format.calibration import Calibration, read_calibration
from qem_dask.sources.source import Source
from qem_dask.util.fields import read_only
from qem_dask.util.memory import HostArray, Indices, Mask, as_range
from qem_dask.util.text import shape_text, warn_user


class BaseScan:
    """The frames of a scan, and the images and patterns that are computed from them.

    The viewer builds on this class. Users get its subclass `qem_dask.Scan`, which can call the viewer.
    """

    ndim = 4

    def __init__(
        self, source: Source, backend: str, resident: Resident | None = None, keep_hot_pixels: bool = False
    ) -> None:
        self._source = source
        self._backend = backend
        self._loaded = resident
        self._keeps_hot_pixels = keep_hot_pixels
        self._recent = RecentBlocks()
        if resident:
            weakref.finalize(resident, release_backends, host=False).atexit = False

    @property
    def path(self) -> Path:
        """The file that the scan was opened from.

        Examples
        --------
        >>> qem_dask.open("scans/standard.qem").path.name
        'standard.qem'
        """
        return Path(self._source.name)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The numbers of scan rows, scan columns, detector rows and detector columns.

        Examples
        --------
        >>> qem_dask.open("scans/standard.qem").shape[2:]
        (192, 192)
        """
        return self._source.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the recorded values.

        Examples
        --------
        >>> qem_dask.open("scans/standard.qem").dtype
        dtype('uint16')
        """
        return self._source.dtype

    @property
    def valid(self) -> NDArray[np.bool_]:
        """A detector mask that is true for each pixel that is not flagged.

        Examples
        --------
        >>> flagged = np.argwhere(~qem_dask.open("scans/standard.qem").valid)
        """
        return self._source.valid.copy()

    @property
    def calibration(self) -> Calibration:
        """The recorded steps, voltage and angles. A field is None if the file does not record it.

        Examples
        --------
        >>> qem_dask.open("scans/standard.qem").calibration.voltage_kv
        200.0
        """
        return read_calibration(self._source.scientific)

    @property
    def metadata(self) -> dict[str, Any]:
        """The header's `scientific_metadata`, read-only.

        Examples
        --------
        >>> microscope_fields = qem_dask.open("scans/standard.qem").metadata["source_metadata"]
        """
        metadata: dict[str, Any] = read_only(self._source.scientific)
        return metadata

    @property
    def location(self) -> str:
        """Where the counts are: "file", "host" (main memory) or "gpu".

        Examples
        --------
        >>> qem_dask.open("scans/standard.qem").location
        'file'
        """
        if not self._resident:
            return "file"
        return "gpu" if self._resident.backend.is_gpu else "host"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        return self.read(key)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A scan is encoded, so it cannot be viewed without a copy.")
        return np.asarray(self.read(...), dtype)

    def read(self, key: Any, *, device: bool = False) -> Any:
        """Read counts as `scan[key]` does, with the choice of keeping them on the GPU.

        Parameters
        ----------
        key
            Any NumPy index of the four axes. `np.s_` builds one.
        device
            Give a CuPy array.

        Returns
        -------
        The recorded values, bad pixels included.

        Examples
        --------
        >>> scan = qem_dask.open("scans/standard.qem")
        >>> scan.read(np.s_[0, :4, :10, :10]).shape
        (4, 10, 10)
        """
        positions, pixels, arrange = parse_key(key, self.shape)
        return arrange(self._fetch(positions, pixels, device))

    def frames(self, positions: ArrayLike, *, device: bool = False) -> Any:
        """Read the frames at any scan positions.

        Parameters
        ----------
        positions
            (row, column) pairs, in any order.
        device
            Give a CuPy array.

        Returns
        -------
        One frame for each pair, with the recorded values.

        Examples
        --------
        >>> scan = qem_dask.open("scans/standard.qem")
        >>> scan.frames([(3, 7), (0, 2)]).shape
        (2, 192, 192)
        """
        numbers = parse_positions(positions, self.shape)
        return self._fetch(numbers.ravel(), None, device).reshape(numbers.shape + self.shape[2:])

    def batches(
        self,
        size: int,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        device: bool = False,
        fill: str | None = "zero",
    ) -> Iterator[tuple[NDArray[np.int64], Any]]:
        """Pass once over the scan, some frames at a time.

        Shuffling draws blocks from all over the scan into a pool, and mixes the pool's frames. Three pools
        are held. Each takes at most 320 MiB, or about 1 GiB with a large detector, the compact codec, or a
        large GPU in scan order.

        Parameters
        ----------
        size
            How many frames a batch has. Only the last may have fewer.
        shuffle
            Mix the positions. By default they come in scan order.
        seed
            Fixes the shuffled order, on any machine and with any `size`. By default each pass has a new one.
        device
            Give CuPy arrays. A CUDA stream that CuPy does not know must finish with a batch before you drop
            that batch.
        fill
            What bad pixels hold, as in `to_dask`.

        Returns
        -------
        Pairs of (row, column) positions and their frames. A batch shares its memory with those around it,
        so copy one that you keep.

        Examples
        --------
        >>> scan = qem_dask.open("scans/standard.qem")
        >>> for positions, frames in scan.batches(256, shuffle=True, seed=0):
        ...     totals = frames.sum(axis=(1, 2))
        """
        check_batching(size, seed)
        backend = self._access.backend_for(device)
        filler = self._filler_factory(fill)(None)
        pools = plan_pools(self._source.encodings()[0], shuffle, seed, backend if device else None)
        decoded = decoded_ahead(pools, self._access.reader_for(backend), backend, device=device)
        filled = (
            (
                np.stack(np.divmod(numbers, self.shape[1]), axis=1),
                filler.at(numbers, pool).reshape(-1, *self.shape[2:]),
            )
            for numbers, pool in decoded
        )
        return in_batches(filled, int(size))

    def virtual_image(self, mask: ArrayLike) -> NDArray[Any]:
        """Add up a part of each frame, without its bad pixels.

        Parameters
        ----------
        mask
            True for each detector pixel to add, or a real or complex weight for each. A stack of masks gives
            a stack of images, in one pass. Weights that are not whole are rounded to 13 digits of their
            mask's largest, alike on every backend.

        Returns
        -------
        An image of the scan, or one for each mask. Whole counts and weights give uint64, or int64 if either
        can be negative. Floats give float64 or complex128, with NaN where a frame is lost or not a number.

        Examples
        --------
        >>> scan = qem_dask.open("scans/standard.qem")
        >>> center, radius = scan.find_disk()
        >>> dark_field = scan.virtual_image(scan.ring(center, 1.2 * radius, 4 * radius))
        >>> scan.virtual_image([scan.disk(center, each) for each in (10, 20, 30)]).shape
        (3, 64, 64)
        """
        weights = given_weights(mask, self.shape[2:])
        return _only(images.virtual_images([self._subject], weights))

    def mean_pattern(self, region: Any = None) -> NDArray[np.float64]:
        """Average the frames, without lost positions and values that are not numbers.

        Parameters
        ----------
        region
            Any index of the two scan axes, such as a boolean mask. By default, the whole scan.

        Returns
        -------
        The mean frame, with 0 for bad pixels, and NaN where there is nothing to average.

        Examples
        --------
        >>> scan = qem_dask.open("scans/standard.qem")
        >>> pattern = scan.mean_pattern(np.s_[:8, :8])
        """
        chosen = given_region(region, self.shape[:2])
        return _only(patterns.mean_patterns([self._subject], chosen))

    def max_pattern(self, region: Any = None) -> NDArray[Any]:
        """Find the highest value of each pixel, which shows reflections that only a few positions have.

        Parameters
        ----------
        region
            As in `mean_pattern`, which also leaves out the same values.

        Returns
        -------
        A frame of the scan's type, with 0 for bad pixels. It is float64 if a dark frame is subtracted.

        Examples
        --------
        >>> qem_dask.open("scans/standard.qem").max_pattern().dtype
        dtype('uint16')
        """
        chosen = given_region(region, self.shape[:2])
        return _only(patterns.max_patterns([self._subject], chosen))

    def variance_pattern(self, region: Any = None) -> NDArray[np.float64]:
        """Find how much each pixel varies from frame to frame, as the mean square distance from its mean.

        Parameters
        ----------
        region
            As in `mean_pattern`, which also leaves out the same values.

        Returns
        -------
        The variance of each pixel, with 0 for bad pixels, and NaN where there is nothing to average.

        Examples
        --------
        >>> scan = qem_dask.open("scans/standard.qem")
        >>> beyond_shot_noise = scan.variance_pattern() - scan.mean_pattern()
        """
        chosen = given_region(region, self.shape[:2])
        return _only(patterns.variance_patterns([self._subject], chosen))

    def radial_profile(self, center: tuple[float, float] | None = None) -> NDArray[np.float64]:
        """Average each frame over rings that are one pixel wide, without its bad pixels.

        Parameters
        ----------
        center
            The (row, column) centre, in detector pixels. By default, that of `find_disk`.

        Returns
        -------
        Scan rows x scan columns x rings, out to the furthest corner. Ring `r` has the pixels that are at
        least `r` from the centre, and less than `r + 1`, so plot it at `r + 0.5`. A ring without a good
        pixel is NaN, as is a lost frame.

        Examples
        --------
        >>> qem_dask.open("scans/standard.qem").radial_profile((95.5, 95.5)).shape
        (64, 64, 136)
        """
        return _only(images.radial_profiles([self._subject], [self._center(center)]))

    def map(
        self, function: Callable[[Any], Any], *, device: bool = False, fill: str | None = "zero"
    ) -> NDArray[Any]:
        """Apply your own function to every frame, a batch at a time.

        Batches are worked on in several threads at once, or on the active Dask cluster if the scan is only
        opened. An error in the function ends the pass, and is raised here.

        Parameters
        ----------
        function
            Takes an array of frames x detector rows x detector columns, in the scan's type, which it may
            change. It returns an array with a row for each frame. Pad rows of varying length, or use
            `dtype=object`. The function gets no lost position, and the result is blank there.
        device
            Give the function CuPy arrays. It may return CuPy's or PyTorch's.
        fill
            What bad pixels hold, as in `to_dask`.

        Returns
        -------
        A NumPy array of scan rows x scan columns x the shape of one frame's result.

        Examples
        --------
        >>> scan = qem_dask.open("scans/standard.qem")
        >>> scan.map(lambda frames: (frames > 0).sum(axis=(1, 2))).shape
        (64, 64)
        """
        return _only(mapped([self._subject], [self._filler_factory(fill)(None)], function, device))

    def center_of_mass(self, mask: ArrayLike | None = None) -> NDArray[np.float64]:
        """Find the centre of mass of each frame, without its bad pixels.

        Parameters
        ----------
        mask
            True for each detector pixel to use. By default, all.

        Returns
        -------
        Two images, of detector rows and of detector columns. They are NaN for an empty or lost frame.

        Examples
        --------
        >>> scan = qem_dask.open("scans/standard.qem")
        >>> rows, columns = scan.center_of_mass()
        """
        return self._moments(mask)[1]

    def find_rotation(self, mask: ArrayLike | None = None) -> tuple[float, bool]:
        """Fit how the detector is turned against the scan, ignoring any recorded rotation.

        The beam's shifts are the gradient of a phase, so the right orientation leaves them the least curl.
        Two orientations, half a turn apart, have the same curl. The fit takes the one whose phase is high
        where the specimen scatters most or, if the scattering does not tell, the one that makes atoms bright.

        Parameters
        ----------
        mask
            As in `center_of_mass`.

        Returns
        -------
        `rotation_deg`, from -180 to 180, and `mirrored`, as `integrated_dpc` and `amend` take them.

        Examples
        --------
        >>> scan = qem_dask.open(qem_dask.simulate("demo", preset="phase", scan_shape=(32, 32)))
        >>> degrees, mirrored = scan.find_rotation()
        >>> round(degrees), mirrored
        (60, False)
        """
        centers = self.center_of_mass(mask) - remaining_descan(self._source)
        return fit_orientation(centers, self.calibration, None, self._scattering)

    def integrated_dpc(
        self,
        rotation_deg: float | None = None,
        mask: ArrayLike | None = None,
        *,
        mirrored: bool | None = None,
        descan: bool = True,
    ) -> NDArray[np.float64]:
        """Integrate the centre of mass into the phase of a thin specimen.

        An even slope of the phase cannot be told from the beam's offset, nor an even curvature from descan.

        Parameters
        ----------
        rotation_deg
            Turns the detector's shifts onto the scan's axes: anticlockwise, with row 0 on top.
            By default it is the recorded angle, or else that of `find_rotation`.
        mask
            As in `center_of_mass`.
        mirrored
            Whether to reverse the detector's rows before turning. By default, as recorded or fitted.
        descan
            Take out the beam's even drift across the scan. If false, only its mean shift is taken out.

        Returns
        -------
        The phase, with a mean of 0, and NaN where a frame is lost or not a number. It is in radians if the
        scan step, the detector step and the voltage are known.

        Examples
        --------
        >>> scan = qem_dask.open(qem_dask.simulate("demo", preset="phase", scan_shape=(32, 32)))
        >>> phase = scan.integrated_dpc()
        """
        if not (rotation_deg is None or (isinstance(rotation_deg, Real) and math.isfinite(rotation_deg))):
            raise UsageError(f"rotation_deg must be a number of degrees, not {rotation_deg!r}.")
        if mirrored not in (None, False, True):
            raise UsageError(f"mirrored must be True or False, not {mirrored!r}.")
        if not gives_radians(self.calibration):
            warn_user(
                f"The phase of {self._source.name} is in arbitrary units. For radians, record its scan step, "
                "detector step and voltage, with convert or amend."
            )
        return self._phase(self._moments(mask), rotation_deg, mirrored, descan)[0]

    def find_hot_pixels(self) -> NDArray[np.bool_]:
        """Find the unflagged pixels that are hot, stuck at the largest value, or never a number.

        The search reads at most 4,096 frames, once. Unless the scan was opened with `keep_hot_pixels`,
        every image, pattern and hand-off leaves these pixels out by itself.

        It finds a pixel, a pair or a clump of four that stands far above its neighbours all through the scan.
        It also finds patches and lines that always hold the largest value of the type, or of a 12-, 16- or
        24-bit counter. A derived scan has the bad pixels of its original.

        Returns
        -------
        A detector mask that is true for each such pixel. `convert` and `amend` take it as `mask`.

        Examples
        --------
        >>> scan = qem_dask.open(qem_dask.simulate("demo", preset="phase", scan_shape=(8, 8)))
        >>> np.argwhere(scan.find_hot_pixels()).tolist()
        [[9, 52]]
        """
        return self._hot.copy()

    def find_disk(self) -> tuple[tuple[float, float], float]:
        """Find the direct beam, in the mean of at most 4,096 frames.

        The disk's edge is the outermost sharp circle. A recorded semi-angle and detector step tell which size
        of disk to look for. Without them a dark fringe along the whole rim, overlapping disks, or a sharp
        speck in the middle of a disk that fills the detector can give the wrong size.

        Returns
        -------
        The (row, column) centre and the radius of the bright-field disk, in pixels. The radius is that of the
        edge's half height, and at least 1.65, which takes in the whole of a sharp spot.

        Raises
        ------
        NoBeamError
            If there is no beam to see, as in a blank scan or behind a beam stop, or if its edge is in doubt.

        Examples
        --------
        >>> center, radius = qem_dask.open("scans/standard.qem").find_disk()
        >>> round(radius)
        40
        """
        return self._inspector.disk(self._usable)

    def disk(self, center: tuple[float, float], radius: float) -> NDArray[np.bool_]:
        """Make a round virtual detector.

        Parameters
        ----------
        center
            The (row, column) centre, in detector pixels.
        radius
            The radius, in detector pixels.

        Returns
        -------
        A detector mask that is true for the pixels at most `radius` from `center`.

        Examples
        --------
        >>> scan = qem_dask.open("scans/standard.qem")
        >>> bright_field = scan.virtual_image(scan.disk((95.5, 95.5), 40))
        """
        return self.ring(center, 0, radius)

    def ring(self, center: tuple[float, float], inner: float, outer: float) -> NDArray[np.bool_]:
        """Make an annular virtual detector.

        Parameters
        ----------
        center
            The (row, column) centre, in detector pixels.
        inner
            The inner radius, in detector pixels.
        outer
            The outer radius, in detector pixels.

        Returns
        -------
        A detector mask that is true for the pixels from `inner` to `outer` away from `center`, both included.

        Examples
        --------
        >>> scan = qem_dask.open("scans/standard.qem")
        >>> dark_field = scan.virtual_image(scan.ring((95.5, 95.5), 48, 90))
        """
        return ring_mask(self.shape[2:], center, inner, outer)

    def derive(
        self, *, crop: CropLike | None = None, bin: int = 1, fill: str | None = None, align: bool = False
    ) -> Self:
        """Make a lazy scan from this one: filled, aligned, cropped and binned, in that order.

        Each of its images works through all its frames. A saved copy with a binned or cropped detector flags
        the hot pixels of its original, which a later search might miss.

        Parameters
        ----------
        crop
            Up to four slices, one for each axis. A negative step flips its axis.
        bin
            Sums squares of so many detector pixels a side, exactly, in a wider type. It must divide the
            cropped detector. A bin with a bad pixel is bad. Flagged pixels often hold huge values, so fill
            them: with any sum above 65,535, quantem.gpu opens a saved file only from Python.
        fill
            Replaces bad pixels with "zero", or with the "median" of their neighbours. They are then no longer
            flagged.
        align
            Takes out descan, by moving each frame by whole pixels. Bad pixels are filled, by default with 0.
            Zeros come in at the rim.

        Returns
        -------
        A `Scan`, with the calibration to match.

        Examples
        --------
        >>> scan = qem_dask.open("scans/standard.qem")
        >>> scan.derive(crop=np.s_[:4, :6, 32:160, 32:160], bin=2).shape
        (4, 6, 64, 64)
        """
        source = self._source
        if (fill or align) and (hot := source.valid & ~self._usable).any():
            source = source.with_added_flags(hot)
        if align:
            source = aligned(source, self._inspector.descan(self._usable), fill)
            fill = None  # aligning has filled the bad pixels
        return self._like(derive(source, crop, bin, fill))

    def close(self) -> None:
        """Free the memory of a loaded scan, which then reads from its file. A `with` block does the same.

        Examples
        --------
        >>> scan = qem_dask.load("scans/standard.qem")
        >>> scan.close()
        >>> scan.location
        'file'
        """
        self._loaded = None
        self._recent = RecentBlocks()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._source, self._backend, None, self._keeps_hot_pixels)

    def __repr__(self) -> str:
        name = repr(self._source.name)
        if isinstance(self._source, DerivedSource):
            name = f"derived from {name}"
        return f"<Scan {name} {shape_text(self.shape)} {self.dtype}, in {self.location}>"

    def _repr_html_(self) -> str:
        return scan_card(self._source, self.location)

    @property
    def _resident(self) -> Resident | None:
        """The copy in memory, if there is one that this process can use."""
        return self._loaded if self._loaded and self._loaded.is_usable else None

    def _like(self, source: Source) -> Self:
        """Return a scan of `source` that shares this one's memory and settings."""
        return type(self)(source, self._backend, self._loaded, self._keeps_hot_pixels)

    @cached_property
    def _lost(self) -> Mask:
        """The scan positions that a salvaged file has lost, and those of flyback frames."""
        return lost_positions(self._source)

    @property
    def _inspector(self) -> Inspector:
        mean_at = partial(patterns.mean_of, self._access)
        return Inspector(self._source, self._lost, mean_at, partial(self._fetch, device=False))

    @property
    def _hot(self) -> Mask:
        """The unflagged bad pixels."""
        source = self._source
        if not isinstance(source, DerivedSource):
            return self._inspector.hot_pixels()
        if source.derivation.descan:  # aligning has filled the bad pixels
            return np.zeros_like(source.valid)
        # Search the original, since binning would make a spot look hot, or hide a hot pixel.
        return source.valid & ~source.derivation.mask_after(~self._like(source.original)._hot)

    @cached_property
    def _usable(self) -> Mask:
        """The pixels that products use."""
        return self._source.valid if self._keeps_hot_pixels else self._source.valid & ~self._hot

    @property
    def _access(self) -> ScanAccess:
        return ScanAccess(self._source, self._backend, self._resident)

    @property
    def _subject(self) -> Subject:
        return Subject(self._access, self._usable, *self._exclusions)

    @cached_property
    def _exclusions(self) -> tuple[bytes, Mask | None]:
        """The last two fields of `_subject`, which take some time to find and never change."""
        return np.packbits(self._usable).tobytes(), self._lost if self._lost.any() else None

    def _center(self, given: Any) -> Point:
        return self.find_disk()[0] if given is None else given_center(given)

    def _source_to_save(self) -> Source:
        """Return the source, with its hot pixels flagged if binning or cropping could hide them."""
        original = source = self._source
        while isinstance(original, DerivedSource):
            original = original.original
        if source.shape[2:] != original.shape[2:] and (hot := source.valid & ~self._usable).any():
            return source.with_added_flags(hot)
        return source

    def _filler_factory(self, fill: str | None) -> Callable[[Indices | None], Filler]:
        """Check a hand-off's `fill`, and return a function that makes its `Filler` for some pixels."""
        check_fill(fill, self._source.valid, self._source.name)
        if fill is None:
            return partial(Filler, self._source.valid, None)
        return partial(
            Filler, self._usable, fill, dark_frame=self._source.dark_frame, lost=self._exclusions[1]
        )

    def _moments(self, mask: ArrayLike | None) -> tuple[HostArray, HostArray]:
        """Return each frame's total and its centre of mass, with NaN for a lost frame."""
        (moments,) = images.moments([self._subject], given_mask(mask, self.shape[2:], "mask"))
        return moments[0], moments[1:]

    def _phase(
        self,
        moments: tuple[HostArray, HostArray],
        rotation_deg: float | None,
        mirrored: bool | None,
        descan: bool = True,
    ) -> tuple[HostArray, tuple[float, bool]]:
        """Integrate the result of `_moments`. Return the phase, and the rotation and mirroring it used."""
        total, centers = moments
        centers = centers - remaining_descan(self._source)
        used = self._orientation(centers, rotation_deg, mirrored)
        phase = integrated_phase(centers, self.calibration, *used, descan)
        known = np.isfinite(total)
        return np.where(known, phase - (phase[known].mean() if known.any() else 0), np.nan), used

    def _orientation(
        self, centers: HostArray, rotation_deg: float | None, mirrored: bool | None
    ) -> tuple[float, bool]:
        """Return the rotation and the mirroring: each as given, or else as recorded, or else fitted."""
        if rotation_deg is None:
            rotation_deg = self.calibration.rotation_deg
        if mirrored is None:
            mirrored = self.calibration.mirrored
        if rotation_deg is None:
            return fit_orientation(centers, self.calibration, mirrored, self._scattering)
        if mirrored is None:
            _, mirrored = fit_orientation(centers, self.calibration, None, None)
        return rotation_deg, bool(mirrored)

    @cached_property
    def _scattering(self) -> HostArray:
        """The share of each frame's counts that lies well outside the beam. Only the sample's are known."""
        sample = self._inspector.sample()
        masks = np.stack([dark_field_mask(sample.mean, self._usable), self._usable])
        outside, total = images.sampled_sums(self._subject, masks, as_range(sample.positions))
        shares = np.full(self.shape[:2], np.nan)
        with np.errstate(invalid="ignore", divide="ignore"):
            shares.flat[sample.positions] = outside / total
        return shares

    def _fetch(self, positions: Indices, pixels: Indices | None, device: bool) -> Any:
        """Read positions x pixels. None stands for all pixels."""
        access = self._access
        backend = access.backend_for(device)
        if device:
            return fetch(access.reader_for(backend), backend, positions, pixels, device=True)
        return on_backend(
            backend,
            self._backend,
            lambda on: self._recent.fetch(access.reader_for(on), on, positions, pixels),
            warn_user,
        )


def _only(results: HostArray) -> HostArray:
    """Return the one scan's result, of a product that was computed as for a series."""
    return results.reshape(results.shape[1:])
