"""Reading the frames of a scan, from its file or from an encoded copy in memory."""

import weakref
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qem_dask.analysis import patterns
from qem_dask.analysis.access import ScanAccess
from qem_dask.analysis.batches import check_batching, decoded_ahead, in_batches, plan_pools
from qem_dask.analysis.derivation import CropLike
from qem_dask.analysis.derived import DerivedSource, aligned, derive
from qem_dask.analysis.filling import Filler, check_fill
from qem_dask.analysis.history import lost_positions
from qem_dask.analysis.indexing import fetch, parse_key, parse_positions
from qem_dask.analysis.inspection import Inspector
from qem_dask.analysis.loading import Resident
from qem_dask.analysis.recent import RecentBlocks
from qem_dask.analysis.summary import scan_card
from qem_dask.backends.choice import on_backend, release_backends
from qem_dask.format.calibration import Calibration, read_calibration
from qem_dask.sources.source import Source
from qem_dask.util.fields import read_only
from qem_dask.util.memory import Indices, Mask
from qem_dask.util.text import shape_text, warn_user


class FrameArray:
    """A scan as an array of frames, with its calibration and its bad pixels. `BaseScan` adds the products."""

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

    @cached_property
    def _exclusions(self) -> tuple[bytes, Mask | None]:
        """The usable pixels, packed, and the lost positions. They take some time to find and never change."""
        return np.packbits(self._usable).tobytes(), self._lost if self._lost.any() else None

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
