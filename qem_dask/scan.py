"""A scan, read as needed or held encoded in memory."""

import math
import weakref
from collections.abc import Iterator
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qem_dask.analysis.batches import check_batching, decoded_ahead, in_batches, plan_pools
from qem_dask.analysis.hot_pixels import Sample, take_sample
from qem_dask.analysis.indexing import fetch, parse_key, parse_positions
from qem_dask.analysis.loading import Resident
from qem_dask.analysis.phase import gives_radians, integrated_phase
from qem_dask.analysis.products import (
    MaskedSum,
    Moments,
    PixelTotals,
    Product,
    WeightedSum,
    fit_disk,
    ring_mask,
)
from qem_dask.analysis.recent import RecentBlocks
from qem_dask.analysis.summary import scan_card
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import array_backend, get_backend, on_backend, release_backends
from qem_dask.errors import UsageError
from qem_dask.exports import handoffs
from qem_dask.format.calibration import Calibration, read_calibration
from qem_dask.sources.derivation import CropLike
from qem_dask.sources.derived import DerivedSource, derive, reader_over, rebased
from qem_dask.sources.options import PathLike, as_path
from qem_dask.sources.reader import Reader
from qem_dask.sources.source import Source
from qem_dask.support.fields import read_only
from qem_dask.support.following import followed
from qem_dask.support.memory import Indices, Mask, as_range
from qem_dask.support.text import counted, shape_text, warn_user
from qem_dask.support.threads import side_by_side


class Scan:
    """A 4D-STEM scan, from `qem_dask.open` or `qem_dask.load`.

    Axes are (scan row, scan column, detector row, detector column), and every pair is (row, column).
    Frames hold the source's values, flagged pixels included. Products leave flagged pixels out,
    and subtract a dark frame that the file records.
    """

    ndim = 4

    def __init__(self, source: Source, backend: str, resident: Resident | None = None) -> None:
        self._source, self._backend, self._loaded = source, backend, resident
        self._recent = RecentBlocks()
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
        self, size: int, *, shuffle: bool = False, seed: int | None = None, device: bool = False
    ) -> Iterator[tuple[NDArray[np.int64], Any]]:
        """One pass over the scan: `size` (row, column) positions at a time, and their frames.

        Each position comes once, and `seed` fixes a shuffled order. With `device`, frames are CuPy arrays.
        A batch shares its memory with those around it, so copy one that you keep.
        """
        check_batching(size, seed)
        backend = self._frame_backend(device)
        pools = plan_pools(self._source.encodings(None)[0], shuffle, seed)
        decoded = decoded_ahead(pools, self._reader_for(backend), backend, device=device)
        return (
            (np.stack(np.divmod(numbers, self.shape[1]), axis=1), frames.reshape(-1, *self.shape[2:]))
            for numbers, frames in in_batches(decoded, int(size))
        )

    def virtual_image(self, mask: ArrayLike) -> NDArray[Any]:
        """Each position's total over a boolean detector mask, or with a weight for each pixel.

        Whole counts and weights give uint64, or int64 if either can be negative. Floats give float64.
        """
        weights = _weights(mask, self._source.valid)
        product = MaskedSum(weights) if weights.dtype == bool else WeightedSum(weights, self.dtype)
        totals = self._less_dark(self._reduce(product), weights)
        is_whole = self.dtype.kind in "ui" and weights.dtype.kind != "f"
        kind = is_whole and (np.int64 if self.dtype.kind == "i" or weights.min() < 0 else np.uint64)
        # Totals of 64-bit counts that no NumPy integer holds stay Python integers.
        if kind and (
            totals.dtype != object or np.iinfo(kind).min <= totals.min() <= totals.max() <= np.iinfo(kind).max
        ):
            totals = totals.view(kind) if totals.dtype == np.int64 else totals.astype(kind)
        return totals.reshape(self.shape[:2])

    def mean_pattern(self, region: Any = None) -> NDArray[np.float64]:
        """The mean frame, with 0 for flagged pixels.

        `region` is any index of the two scan axes, such as `np.s_[10:20, :]` or a boolean mask.
        """
        positions: Indices | range = range(self._source.frames)
        if region is not None:
            if not isinstance(region, tuple) and np.ndim(region) == 2:  # NumPy would take it for whole rows
                region = _boolean(region, self.shape[:2], "region")
            chosen = np.zeros(self.shape[:2], bool)
            chosen[region] = True
            if not chosen.any():
                raise UsageError("The region holds no scan position.")
            positions = as_range(np.flatnonzero(chosen))
        return self._mean_at(positions)

    def center_of_mass(self, mask: ArrayLike | None = None) -> NDArray[np.float64]:
        """Two images: each frame's centre in detector rows, and in columns. NaN for an empty frame."""
        valid = self._source.valid
        used = valid if mask is None else valid & _boolean(mask, valid.shape, "mask")
        moments = Moments(used)
        total, *first = self._less_dark(self._reduce(moments), moments.weights).astype(np.float64).T
        with np.errstate(invalid="ignore", divide="ignore"):
            centers = np.where(total == 0, np.nan, np.stack(first) / total)
        if hot := self._sample.weighty_hot_pixels(used):
            warn_user(
                f"The centre of mass of {self._source.name} is held back by "
                f"{counted(hot, 'hot pixel')}. Pass mask=~scan.find_hot_pixels(), or flag "
                "them for every product with qem_dask.open(path, mask=scan.find_hot_pixels())."
            )
        return centers.reshape(2, *self.shape[:2])

    def integrated_dpc(self, rotation_deg: float = 0, mask: ArrayLike | None = None) -> NDArray[np.float64]:
        """The phase whose gradient moves the centre of mass, with a mean of 0. In radians, if calibrated.

        `rotation_deg` turns the detector's shifts onto the scan's axes: anticlockwise, with row 0 on top.
        `mask` is that of `center_of_mass`.
        """
        if not (isinstance(rotation_deg, Real) and math.isfinite(rotation_deg)):
            raise UsageError(f"rotation_deg must be a number of degrees, not {rotation_deg!r}.")
        if not gives_radians(calibration := self.calibration):
            warn_user(
                f"The phase of {self._source.name} is in arbitrary units. For radians, record its scan step, "
                "detector step and voltage, with convert or amend."
            )
        return integrated_phase(self.center_of_mass(mask), calibration, rotation_deg)

    def find_hot_pixels(self) -> NDArray[np.bool_]:
        """True for each unflagged pixel that stands far above its surroundings all through the scan.

        Pass it as `mask` to `open`, `load` or `convert`. It reads at most 4,096 frames.
        """
        return self._sample.hot.copy()

    def find_disk(self) -> tuple[tuple[float, float], float]:
        """The centre and the radius of the bright-field disk in the mean pattern, in pixels."""
        return fit_disk(self.mean_pattern(), self._source.name)

    def disk(self, center: tuple[float, float], radius: float) -> NDArray[np.bool_]:
        """A mask of the pixels at most `radius` from `center`."""
        return self.ring(center, 0, radius)

    def ring(self, center: tuple[float, float], inner: float, outer: float) -> NDArray[np.bool_]:
        """A mask of the pixels from `inner` to `outer` away from `center`, both included."""
        return ring_mask(self.shape[2:], center, inner, outer)

    def derive(self, *, crop: CropLike | None = None, bin: int = 1, fill: str | None = None) -> "Scan":
        """A lazy scan that is computed from this one, with the calibration to match.

        `fill` ("median" or "zero") replaces flagged pixels. `crop` is up to four slices, as
        `np.s_[:64, :, 32:160, 32:160]`. `bin` then sums squares of detector pixels, in a wider type.
        """
        return Scan(derive(self._source, crop, bin, fill), self._backend, self._loaded)

    def show(self) -> Any:
        """The viewer, as a Jupyter widget. It needs the extra `viewer`. Outside a notebook, use `view`."""
        from qem_dask.viewer.front_end import require
        from qem_dask.viewer.series import Series, Subject

        require("anywidget")
        from qem_dask.viewer.widget import Viewer

        return Viewer(Series([Subject(self)]))

    def to_dask(self, chunks: Any = None) -> Any:
        """A Dask array, by default in chunks of whole frames and at most 160 MiB."""
        from qem_dask.analysis.array import dask_array

        twin = Scan(self._source, self._backend, self._loaded)  # so that the array outlives `close`
        return dask_array(self._source, twin._nearest_reader, chunks)

    def to_xarray(self) -> Any:
        """A lazy `xarray.DataArray`. Calibrated axes have coordinates from 0, with their units."""
        return handoffs.labelled_array(handoffs.needed("xarray", "to_xarray"), self._source, self.to_dask())

    def to_hyperspy(self) -> Any:
        """A lazy signal, pyxem's if that is installed. The detector's origin is at the bright-field disk."""
        hyperspy = handoffs.needed("hyperspy.api", "to_hyperspy")
        handoffs.warn_of_flagged_values(self._source, self[0, 0])
        pattern = self._sample.pattern
        if (np.nan_to_num(pattern, posinf=0) > 0).any():
            origin, _ = fit_disk(pattern, self._source.name)
        else:
            origin = (self.shape[2] - 1) / 2, (self.shape[3] - 1) / 2
            warn_user(
                f"{self._source.name} shows no bright-field disk, so the origin is the detector's centre."
            )
        return handoffs.hyperspy_signal(hyperspy, self._source, self.to_dask(), origin)

    def to_py4dstem(self) -> Any:
        """A `DataCube` with both pixel sizes. It holds every count in memory, so `derive` a large scan."""
        handoffs.check_fits_in_memory(self._source)
        py4dstem, counts = handoffs.needed("py4DSTEM", "to_py4dstem"), self[...]
        handoffs.warn_of_flagged_values(self._source, counts[0, 0])
        return handoffs.py4dstem_cube(py4dstem, self._source, counts)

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
        from qem_dask.cluster.run import start_run
        from qem_dask.pipeline.convert import save_source
        from qem_dask.pipeline.plan import Options

        source = rebased(self._source, self._resident.source) if self._resident else self._source
        target = as_path(path)
        protected = [file.path for file in self._source.files]
        options = Options(overwrite=overwrite, verify=verify, protected=protected)
        with start_run(backend=self._backend, local=source.reader.is_local) as run:
            save_source(run, source, target, options)
        return target

    def close(self) -> None:
        """Free the memory of a loaded scan. It then reads from its file, as if opened."""
        self._loaded, self._recent = None, RecentBlocks()

    def __enter__(self) -> "Scan":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[object, tuple[Source, str]]:
        return Scan, (self._source, self._backend)

    def __repr__(self) -> str:
        name = "derived from " * isinstance(self._source, DerivedSource) + repr(self._source.name)
        return f"<Scan {name} {shape_text(self.shape)} {self.dtype}, in {self.location}>"

    def _repr_html_(self) -> str:
        return scan_card(self._source, self.location)

    @property
    def _resident(self) -> Resident | None:
        return self._loaded if self._loaded and self._loaded.is_usable else None

    @cached_property
    def _sample(self) -> Sample:
        return take_sample(self._mean_at, self._source.frames, self._source.valid)

    def _with_flags(self, mask: Mask) -> "Scan":
        """The same counts, in the same memory, with more pixels flagged. It reads nothing."""
        return Scan(self._source.with_added_flags(mask), self._backend, self._loaded)

    def _mean_at(self, positions: Indices | range) -> NDArray[np.float64]:
        totals = self._reduce(PixelTotals(positions)).reshape(self.shape[2:])
        mean, dark = (totals / len(positions)).astype(np.float64), self._source.dark_frame
        return np.where(self._source.valid, mean if dark is None else mean - dark, 0.0)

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
        def reduce_here(backend: Backend) -> NDArray[Any]:
            reader = self._reader_for(backend)
            jobs = product.jobs(backend, reader, product.shares(reader, self._source.frames))
            return product.join(side_by_side(followed(jobs)))

        if self._resident:
            if isinstance(product, MaskedSum) and not isinstance(self._source, DerivedSource):
                self._resident.make_sums()
            return on_backend(self._resident.backend, self._backend, reduce_here, warn_user)
        from qem_dask.analysis.array import reduce_lazily

        return reduce_lazily(self._source, self._backend, product)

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


def _on_host(given: Any) -> NDArray[Any]:
    """What a masked array hides counts as 0."""
    return np.asarray(given.get() if hasattr(given, "__cuda_array_interface__") else np.ma.filled(given, 0))


def _weights(given: Any, valid: Mask) -> NDArray[Any]:
    """With 0 for flagged pixels. Nothing but 0 and 1 is boolean, and the rest int64 or float64."""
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


def _boolean(given: Any, shape: tuple[int, ...], name: str) -> NDArray[np.bool_]:
    mask = _on_host(given)
    if mask.shape != shape or not (mask.dtype == bool or np.isin(mask, (0, 1)).all()):
        raise UsageError(
            f"The {name} must be a {shape_text(shape)} boolean array, "
            f"not {shape_text(mask.shape)} {mask.dtype}."
        )
    return mask.astype(bool)
