"""A scan, read as needed or held encoded in memory."""

import math
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qem_dask.analysis.batches import check_batching, decoded_ahead, in_batches, plan_pools
from qem_dask.analysis.derivation import CropLike
from qem_dask.analysis.derived import DerivedSource, aligned, derive, reader_over, rebased
from qem_dask.analysis.filling import Filler, check_fill
from qem_dask.analysis.history import descan_left, lost_positions
from qem_dask.analysis.indexing import fetch, parse_key, parse_positions
from qem_dask.analysis.inspection import Inspector
from qem_dask.analysis.loading import Resident
from qem_dask.analysis.phase import fit_orientation, gives_radians, integrated_phase, orientation
from qem_dask.analysis.products import (
    FiniteTotals,
    MaskedSum,
    Moments,
    PixelTotals,
    Point,
    Product,
    WeightedSum,
    ring_mask,
)
from qem_dask.analysis.recent import RecentBlocks
from qem_dask.analysis.summary import scan_card
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import array_backend, get_backend, on_backend, release_backends
from qem_dask.errors import NoBeamError, UsageError
from qem_dask.exports import handoffs
from qem_dask.format.calibration import Calibration, read_calibration
from qem_dask.sources.reader import Reader
from qem_dask.sources.source import Source
from qem_dask.storage.paths import PathLike, as_path
from qem_dask.util.callbacks import with_progress
from qem_dask.util.fields import read_only
from qem_dask.util.memory import HostArray, Indices, Mask, as_range
from qem_dask.util.text import shape_text, warn_user
from qem_dask.util.threads import in_parallel


class Scan:
    """A 4D-STEM scan, from `qem_dask.open` or `qem_dask.load`.

    Axes are (scan row, scan column, detector row, detector column), and every pair is (row, column).
    Indexing gives the source's own values. Images, patterns and hand-offs leave out the bad pixels: those
    that are flagged, and those of `find_hot_pixels`. Images and patterns subtract a recorded dark frame.
    """

    ndim = 4

    def __init__(
        self, source: Source, backend: str, resident: Resident | None = None, keep_hot_pixels: bool = False
    ) -> None:
        self._source, self._backend, self._loaded = source, backend, resident
        self._keeps_hot_pixels, self._recent = keep_hot_pixels, RecentBlocks()
        if resident:
            weakref.finalize(resident, release_backends, host=False).atexit = False

    @property
    def path(self) -> Path:
        return Path(self._source.name)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self._source.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._source.dtype

    @property
    def valid(self) -> NDArray[np.bool_]:
        """True for each detector pixel that is not flagged."""
        return self._source.valid.copy()

    @property
    def calibration(self) -> Calibration:
        return read_calibration(self._source.scientific)

    @property
    def metadata(self) -> dict[str, Any]:
        """The header's `scientific_metadata`, read-only. The source's fields are under `source_metadata`."""
        metadata: dict[str, Any] = read_only(self._source.scientific)
        return metadata

    @property
    def location(self) -> str:
        """Where the counts are: "file", "host" or "gpu"."""
        return "file" if not self._resident else "gpu" if self._resident.backend.is_gpu else "host"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        return self.read(key)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("A scan is encoded, so it cannot be viewed without a copy.")
        return np.asarray(self.read(...), dtype)

    def read(self, key: Any, *, device: bool = False) -> Any:
        """`scan[key]`, as a CuPy array if `device` is true. Build a key with `np.s_`."""
        positions, pixels, arrange = parse_key(key, self.shape)
        return arrange(self._fetch(positions, pixels, device))

    def frames(self, positions: ArrayLike, *, device: bool = False) -> Any:
        """The frames at any (row, column) positions, as a CuPy array if `device` is true."""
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

        Parameters
        ----------
        size
            How many frames a batch has. Only the last may have fewer.
        shuffle, seed
            Mix the positions, in an order that a seed fixes.
        device
            Give CuPy arrays.
        fill
            What bad pixels hold, as in `to_dask`.

        Returns
        -------
        Pairs of (row, column) positions and their frames. A batch shares its memory with those around it,
        so copy one that you keep.

        Examples
        --------
        >>> for positions, frames in scan.batches(256, shuffle=True, seed=0):
        ...     train(positions, frames)
        """
        check_batching(size, seed)
        backend, filler = self._frame_backend(device), Filler(self._kept_by(fill), fill, None)
        pools = plan_pools(self._source.encodings(None)[0], shuffle, seed)
        decoded = decoded_ahead(pools, self._reader_for(backend), backend, device=device)
        return (
            (np.stack(np.divmod(numbers, self.shape[1]), axis=1), frames.reshape(-1, *self.shape[2:]))
            for numbers, frames in in_batches(((at, filler(pool)) for at, pool in decoded), int(size))
        )

    def virtual_image(self, mask: ArrayLike) -> NDArray[Any]:
        """Add up a part of each frame, without its bad pixels.

        Parameters
        ----------
        mask
            True for each detector pixel to add, or a weight for each.

        Returns
        -------
        An image of the scan. Whole counts and weights give uint64, or int64 if either can be negative.
        Floats give float64, with NaN where a frame is lost or not a number.

        Examples
        --------
        >>> center, radius = scan.find_disk()
        >>> dark_field = scan.virtual_image(scan.ring(center, 1.2 * radius, 4 * radius))
        """
        weights = _weights(mask, self._usable)
        product = MaskedSum(weights) if weights.dtype == bool else WeightedSum(weights, self.dtype)
        totals = self._less_dark(self._reduce(product), weights)
        is_whole = self.dtype.kind in "ui" and weights.dtype.kind != "f"
        kind = is_whole and (np.int64 if self.dtype.kind == "i" or weights.min() < 0 else np.uint64)
        # Totals of 64-bit counts that no NumPy integer holds stay Python integers.
        if kind and (
            totals.dtype != object or np.iinfo(kind).min <= totals.min() <= totals.max() <= np.iinfo(kind).max
        ):
            totals = totals.view(kind) if totals.dtype == np.int64 else totals.astype(kind)
        image = totals.reshape(self.shape[:2])
        return np.where(self._lost, np.nan, image) if image.dtype.kind == "f" and self._lost.any() else image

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
        >>> pattern = scan.mean_pattern(np.s_[10:20, :])
        """
        positions: Indices | range = range(self._source.frames)
        if region is not None or self._lost.any():
            positions = as_range(np.flatnonzero(_chosen(region, self.shape[:2]) & ~self._lost))
        return np.where(self._usable, self._mean_at(positions, self._reduce), 0.0)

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
        >>> rows, columns = scan.center_of_mass()
        """
        return self._moments(mask)[1]

    def find_rotation(self, mask: ArrayLike | None = None) -> tuple[float, bool]:
        """Fit how the detector is turned against the scan, whatever the file records.

        The beam's shifts are the gradient of a phase, so the right orientation leaves them the least curl.
        Of the two that do, half a turn apart, it takes the one that makes atoms bright.

        Parameters
        ----------
        mask
            As in `center_of_mass`.

        Returns
        -------
        `rotation_deg`, from -180 to 180, and `mirrored`, as `integrated_dpc` and `amend` take them.

        Examples
        --------
        >>> degrees, mirrored = scan.find_rotation()
        >>> qem_dask.amend("scan.qem", rotation_deg=degrees, mirrored=mirrored)
        """
        return fit_orientation(self.center_of_mass(mask) - descan_left(self._source), self.calibration, None)

    def integrated_dpc(
        self,
        rotation_deg: float | None = None,
        mask: ArrayLike | None = None,
        *,
        mirrored: bool | None = None,
        descan: bool = True,
    ) -> NDArray[np.float64]:
        """Integrate the centre of mass into the phase of a thin specimen.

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

        It reads at most 4,096 frames, once. Unless the scan was opened with `keep_hot_pixels`, every image,
        pattern and hand-off leaves these pixels out by itself.

        Returns
        -------
        A detector mask that is true for each. `convert` and `amend` record it if given it as `mask`.

        Examples
        --------
        >>> np.argwhere(scan.find_hot_pixels())
        """
        return self._hot.copy()

    def find_disk(self) -> tuple[tuple[float, float], float]:
        """Find the direct beam, in the mean of at most 4,096 frames.

        A recorded semi-angle tells which size of disk to look for. If there is no beam to see, as in a blank
        scan or behind a beam stop, it raises `NoBeamError`.

        Returns
        -------
        The (row, column) centre and the radius of the bright-field disk, in pixels.

        Examples
        --------
        >>> bright_field = scan.virtual_image(scan.disk(*scan.find_disk()))
        """
        return self._inspector.disk(self._usable)

    def disk(self, center: tuple[float, float], radius: float) -> NDArray[np.bool_]:
        """A mask of the pixels at most `radius` from `center`."""
        return self.ring(center, 0, radius)

    def ring(self, center: tuple[float, float], inner: float, outer: float) -> NDArray[np.bool_]:
        """A mask of the pixels from `inner` to `outer` away from `center`, both included."""
        return ring_mask(self.shape[2:], center, inner, outer)

    def derive(
        self, *, crop: CropLike | None = None, bin: int = 1, fill: str | None = None, align: bool = False
    ) -> "Scan":
        """Make a lazy scan from this one: filled, aligned, cropped and binned, in that order.

        Parameters
        ----------
        crop
            Up to four slices, one for each axis. A negative step flips its axis.
        bin
            Sums squares of so many detector pixels a side, in a wider type.
        fill
            Replaces bad pixels with "zero", or with the "median" of their neighbours.
        align
            Takes out descan, by moving each frame by whole pixels. Bad pixels are filled, by default with 0.

        Returns
        -------
        A `Scan`, with the calibration to match.

        Examples
        --------
        >>> small = scan.derive(align=True, crop=np.s_[:64, :, 32:160, 32:160], bin=2)
        """
        source = self._source
        if (fill or align) and (hot := source.valid & ~self._usable).any():
            source = source.with_added_flags(hot)
        if align:
            source, fill = aligned(source, self._inspector.descan(self._usable), fill), None
        return self._like(derive(source, crop, bin, fill))

    def show(self) -> Any:
        """The viewer, as a Jupyter widget. It needs the extra `viewer`. Outside a notebook, use `view`."""
        from qem_dask.viewer.front_end import require
        from qem_dask.viewer.series import Series, Subject

        require("anywidget")
        from qem_dask.viewer.widget import Viewer

        return Viewer(Series([Subject(self)]))

    def to_dask(self, chunks: Any = None, *, fill: str | None = "zero") -> Any:
        """Hand the scan to Dask.

        Parameters
        ----------
        chunks
            As Dask takes them. By default, whole frames and at most 160 MiB.
        fill
            What bad pixels hold. With "zero", sums equal this scan's own images. "median" gives that of
            their neighbours in each frame, and None the source's values.

        Returns
        -------
        A lazy Dask array of the scan's shape and type.

        Examples
        --------
        >>> totals = scan.to_dask().sum(axis=(2, 3)).compute()
        """
        from qem_dask.analysis.array import dask_array

        twin = self._like(self._source)  # so that the array outlives `close`
        return dask_array(self._source, twin._nearest_reader, chunks, self._kept_by(fill), fill)

    def to_xarray(self, *, fill: str | None = "zero") -> Any:
        """Hand the scan to xarray.

        Parameters
        ----------
        fill
            What bad pixels hold, as in `to_dask`.

        Returns
        -------
        A lazy `DataArray`. Calibrated axes have coordinates from 0, and the coordinate `valid` has the flags.

        Examples
        --------
        >>> image = scan.to_xarray().sum(["detector_row", "detector_column"])
        """
        xarray = handoffs.needed("xarray", "to_xarray")
        return handoffs.labelled_array(xarray, self._source, self.to_dask(fill=fill))

    def to_hyperspy(self, *, fill: str | None = "zero") -> Any:
        """Hand the scan to HyperSpy, or to pyxem if that is installed.

        Parameters
        ----------
        fill
            What bad pixels hold, as in `to_dask`.

        Returns
        -------
        A lazy, calibrated signal. The detector's origin is at the direct beam.

        Examples
        --------
        >>> image = scan.to_hyperspy().get_integrated_intensity(hs.roi.CircleROI(cx=0, cy=0, r=24))
        """
        hyperspy = handoffs.needed("hyperspy.api", "to_hyperspy")
        middle = (self.shape[2] - 1) / 2, (self.shape[3] - 1) / 2
        origin = self._origin("the origin is the detector's centre") or middle
        return handoffs.hyperspy_signal(hyperspy, self._source, self.to_dask(fill=fill), origin)

    def to_py4dstem(self, *, fill: str | None = "zero") -> Any:
        """Hand the scan to py4DSTEM. That holds every count in memory, so `derive` a large scan first.

        Parameters
        ----------
        fill
            What bad pixels hold, as in `to_dask`.

        Returns
        -------
        A `DataCube` with both pixel sizes, the origin at the direct beam, and any recorded rotation.

        Examples
        --------
        >>> cube = scan.derive(bin=2).to_py4dstem()
        """
        handoffs.check_fits_in_memory(self._source)
        py4dstem, counts = handoffs.needed("py4DSTEM", "to_py4dstem"), self._all_filled(fill)
        return handoffs.py4dstem_cube(py4dstem, self._source, counts, self._origin("the cube has no origin"))

    def save(self, path: PathLike, *, overwrite: bool = False, verify: bool = False) -> Path:
        """Write the scan as a .qem.

        Parameters
        ----------
        path
            The file to write.
        overwrite
            Replace a file of that name, unless the scan is read from it.
        verify
            Read the file back and compare every count with this scan's, before it gets its name.

        Returns
        -------
        The path of the file.

        Examples
        --------
        >>> scan.derive(bin=2).save("binned.qem", verify=True)
        """
        from qem_dask.conversion.graph import save_source
        from qem_dask.conversion.plan import Options
        from qem_dask.execution.run import start_run

        source = rebased(self._source, self._resident.source) if self._resident else self._source
        target = as_path(path)
        protected = [file.path for file in self._source.files]
        options = Options(overwrite=overwrite, verify=verify, protected=protected)
        with start_run(backend=self._backend, local=source.reader.is_local) as run:
            save_source(run, source, target, options, self._source)
        return target

    def close(self) -> None:
        """Free the memory of a loaded scan. It then reads from its file, as if opened."""
        self._loaded, self._recent = None, RecentBlocks()

    def __enter__(self) -> "Scan":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, ...]:
        return Scan, (self._source, self._backend, None, self._keeps_hot_pixels)

    def __repr__(self) -> str:
        name = "derived from " * isinstance(self._source, DerivedSource) + repr(self._source.name)
        return f"<Scan {name} {shape_text(self.shape)} {self.dtype}, in {self.location}>"

    def _repr_html_(self) -> str:
        return scan_card(self._source, self.location)

    @property
    def _resident(self) -> Resident | None:
        return self._loaded if self._loaded and self._loaded.is_usable else None

    def _like(self, source: Source) -> "Scan":
        """Return a scan of `source` that shares this one's memory and settings."""
        return Scan(source, self._backend, self._loaded, self._keeps_hot_pixels)

    @cached_property
    def _lost(self) -> Mask:
        return lost_positions(self._source)

    @property
    def _inspector(self) -> Inspector:
        mean_at = partial(self._mean_at, reduce=self._reduce_here)
        return Inspector(self._source, self._lost, mean_at, partial(self._fetch, device=False))

    @property
    def _hot(self) -> Mask:
        source = self._source
        if not isinstance(source, DerivedSource):
            return self._inspector.hot_pixels()
        if source.derivation.descan:  # which has filled them
            return np.zeros_like(source.valid)
        # They are found in the original, since binning would make a spot look hot, or hide a hot pixel.
        return source.valid & ~source.derivation.mask_after(~self._like(source.original)._hot)

    @property
    def _usable(self) -> Mask:
        """The pixels that products use."""
        return self._source.valid if self._keeps_hot_pixels else self._source.valid & ~self._hot

    def _mean_at(self, positions: Indices | range, reduce: Callable[[Product], HostArray]) -> HostArray:
        """Return the mean of each pixel's finite values, bad pixels included."""
        if not len(positions):
            return np.full(self.shape[2:], np.nan)
        if self.dtype.kind == "f":
            totals, terms = reduce(FiniteTotals(positions))
        else:
            totals, terms = reduce(PixelTotals(positions)), len(positions)
        with np.errstate(invalid="ignore"):
            mean: HostArray = (totals / terms).astype(np.float64).reshape(self.shape[2:])
            return mean if (dark := self._source.dark_frame) is None else mean - dark

    def _moments(self, mask: ArrayLike | None) -> tuple[HostArray, HostArray]:
        """Return each frame's total and its centre of mass, with NaN for a lost frame."""
        used = self._usable if mask is None else _boolean(mask, self.shape[2:], "mask") & self._usable
        moments = Moments(used)
        sums = self._less_dark(self._reduce(moments), moments.weights).astype(np.float64)
        if self._lost.any():
            sums[self._lost.ravel()] = np.nan
        total, *first = sums.T.reshape(3, *self.shape[:2])
        with np.errstate(invalid="ignore", divide="ignore"):
            return total, np.where(total == 0, np.nan, np.stack(first) / total)

    def _phase(
        self,
        moments: tuple[HostArray, HostArray],
        rotation_deg: float | None,
        mirrored: bool | None,
        descan: bool = True,
    ) -> tuple[HostArray, tuple[float, bool]]:
        """Integrate the result of `_moments`. Return the phase, and the rotation and mirroring it used."""
        (total, centers), calibration = moments, self.calibration
        centers, known = centers - descan_left(self._source), np.isfinite(total)
        used = orientation(centers, calibration, rotation_deg, mirrored)
        phase = integrated_phase(centers, calibration, *used, descan)
        return np.where(known, phase - (phase[known].mean() if known.any() else 0), np.nan), used

    def _origin(self, otherwise: str) -> Point | None:
        """Return the direct beam's centre for a hand-off, or say what happens without one."""
        try:
            return self.find_disk()[0]
        except NoBeamError:
            warn_user(f"{self._source.name} shows no bright-field disk, so {otherwise}.")
            return None

    def _kept_by(self, fill: str | None) -> Mask:
        """Check a hand-off's `fill`, and return the pixels that it leaves as they are."""
        check_fill(fill, self._source.valid, self._source.name)
        return self._usable if fill else self._source.valid

    def _filled(self, positions: Indices, pixels: Indices | None, fill: str | None) -> Any:
        filler = Filler(self._kept_by(fill), fill, pixels)
        return filler(self._fetch(positions, filler.needed, device=False))

    def _all_filled(self, fill: str | None) -> Any:
        return self._filled(np.arange(self._source.frames), None, fill).reshape(self.shape)

    def _frame_backend(self, device: bool) -> Backend:
        holder = self._resident.backend if self._resident else None
        if device:
            return array_backend(holder)
        # Starting a GPU takes longer than decoding a few frames, so only a request starts one.
        return holder or get_backend("cpu" if self._backend == "auto" else self._backend)

    def _fetch(self, positions: Indices, pixels: Indices | None, device: bool) -> Any:
        backend = self._frame_backend(device)
        if device:
            return fetch(self._reader_for(backend), backend, positions, pixels, device=True)
        return on_backend(
            backend,
            self._backend,
            lambda on: self._recent.fetch(self._reader_for(on), on, positions, pixels),
            warn_user,
        )

    def _reduce(self, product: Product) -> NDArray[Any]:
        if self._resident:
            if isinstance(product, MaskedSum) and not isinstance(self._source, DerivedSource):
                self._resident.make_sums()
            return self._reduce_here(product)
        from qem_dask.analysis.array import reduce_lazily

        return reduce_lazily(self._source, self._backend, product)

    def _reduce_here(self, product: Product) -> NDArray[Any]:
        """Reduce in this process: a scan that is loaded, or too few frames to start Dask or a GPU for."""

        def reduce_on(backend: Backend) -> NDArray[Any]:
            reader = self._reader_for(backend)
            jobs = product.jobs(backend, reader, product.shares(reader, self._source.frames))
            result = product.join(in_parallel(with_progress(jobs)))
            reader.check_unchanged()
            return result

        return on_backend(self._frame_backend(device=False), self._backend, reduce_on, warn_user)

    def _less_dark(self, totals: NDArray[Any], weights: NDArray[Any]) -> NDArray[Any]:
        dark = self._source.dark_frame
        return totals if dark is None else totals - (weights * dark).sum(axis=(-2, -1))

    def _reader_for(self, backend: Backend) -> Reader:
        if not (resident := self._resident):
            return self._source.reader
        held = resident if backend is resident.backend else resident.source.reader
        return reader_over(self._source.reader, held, backend)

    def _nearest_reader(self) -> tuple[Reader, Backend]:
        backend = self._resident.backend if self._resident else get_backend("cpu")
        return self._reader_for(backend), backend


BaseScan = Scan  # FORWARD


def _on_host(given: Any) -> NDArray[Any]:
    """What a masked array hides counts as 0."""
    return np.asarray(given.get() if hasattr(given, "__cuda_array_interface__") else np.ma.filled(given, 0))


def _weights(given: Any, valid: Mask) -> NDArray[Any]:
    """With 0 for bad pixels. Nothing but 0 and 1 is boolean, and the rest int64 or float64."""
    weights = _on_host(given)
    if weights.shape != valid.shape or weights.dtype.kind not in "buif":
        raise UsageError(
            f"The mask must be a {shape_text(valid.shape)} boolean array, or one of real weights, "
            f"not {shape_text(weights.shape)} {weights.dtype}."
        )
    if weights.dtype == bool or np.isin(weights, (0, 1)).all():
        return np.asarray((weights != 0) & valid)
    weights = np.where(valid, weights, 0)
    if not np.isfinite(weights).all():
        raise UsageError("The weights must be finite. Give 0 to a pixel that is to be left out.")
    return weights.astype(np.float64 if weights.dtype.kind == "f" or weights.max() >= 2**63 else np.int64)


def _chosen(region: Any, shape: tuple[int, int]) -> Mask:
    """Return the scan positions that an index picks. None picks all."""
    if not isinstance(region, tuple) and np.ndim(region) == 2:  # NumPy would take it for whole rows
        region = _boolean(region, shape, "region")
    chosen = np.zeros(shape, bool)
    chosen[... if region is None else region] = True
    if not chosen.any():
        raise UsageError("The region holds no scan position.")
    return chosen


def _boolean(given: Any, shape: tuple[int, ...], name: str) -> NDArray[np.bool_]:
    mask = _on_host(given)
    if mask.shape != shape or not (mask.dtype == bool or np.isin(mask, (0, 1)).all()):
        raise UsageError(
            f"The {name} must be a {shape_text(shape)} boolean array, "
            f"not {shape_text(mask.shape)} {mask.dtype}."
        )
    return mask.astype(bool)
