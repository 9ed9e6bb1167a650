"""The public `Series`: several scans whose products are computed together."""

from collections.abc import Callable, Iterable
from typing import Any, Self, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qem_dask.analysis import images, patterns
from qem_dask.analysis.access import Subject
from qem_dask.analysis.mapping import mapped
from qem_dask.analysis.masks import given_mask, given_region, given_weights
from qem_dask.api.scan import Scan
from qem_dask.errors import UsageError
from qem_dask.util.text import shape_text


class Series(list[Scan]):
    """A list of scans, as `qem_dask.open` and `qem_dask.load` return it for a list of paths, or a series.

    Its products are those of `Scan`, with a first axis for the scans. They need scans of one shape, or for a
    pattern of one detector. Each scan keeps its own bad pixels. A slice of a series is a series.

    Parameters
    ----------
    scans
        Any scans, derived ones too.

    Examples
    --------
    >>> series = qem_dask.open(["scans/standard.qem", "scans/standard_master.h5"])
    >>> series.virtual_image(series[0].disk((95.5, 95.5), 40)).shape
    (2, 64, 64)
    >>> binned = qem_dask.Series(scan.derive(bin=2) for scan in series)
    """

    def __init__(self, scans: Iterable[Scan] = ()) -> None:
        super().__init__(scans)

    @property
    def coordinates(self) -> NDArray[np.float64]:
        """The time or angle of each scan, as its source gave it, or NaN. `qem_dask.info` gives the unit.

        Examples
        --------
        >>> qem_dask.open(["scans/standard.qem"] * 2).coordinates
        array([nan, nan])
        """
        parts = (scan._source.facts()["series"] for scan in self)
        return np.array([part and part["value"] for part in parts], np.float64)

    def virtual_image(self, mask: ArrayLike) -> NDArray[Any]:
        """Add up a part of each frame of every scan.

        Parameters
        ----------
        mask
            A mask, weights or a stack of either, as in `Scan.virtual_image`.

        Returns
        -------
        Scans x scan rows x scan columns, or scans x masks x scan rows x scan columns.

        Examples
        --------
        >>> series = qem_dask.open(["scans/standard.qem"] * 2)
        >>> doses = series.virtual_image(np.ones((192, 192), bool)).sum(axis=(1, 2))
        """
        subjects = self._subjects()
        return images.virtual_images(subjects, given_weights(mask, self[0].shape[2:]))

    def mean_pattern(self, region: Any = None) -> NDArray[np.float64]:
        """Average the frames of each scan.

        Parameters
        ----------
        region
            The positions to take of each scan, as in `Scan.mean_pattern`.

        Returns
        -------
        Scans x detector rows x detector columns.

        Examples
        --------
        >>> qem_dask.open(["scans/standard.qem"] * 2).mean_pattern().shape
        (2, 192, 192)
        """
        return self._patterns(patterns.mean_patterns, region)

    def max_pattern(self, region: Any = None) -> NDArray[Any]:
        """Find the highest value of each pixel in each scan.

        Parameters
        ----------
        region
            The positions to take of each scan, as in `Scan.mean_pattern`.

        Returns
        -------
        Scans x detector rows x detector columns.

        Examples
        --------
        >>> highest = qem_dask.open(["scans/standard.qem"] * 2).max_pattern().max(axis=0)
        """
        return self._patterns(patterns.max_patterns, region)

    def variance_pattern(self, region: Any = None) -> NDArray[np.float64]:
        """Find how much each pixel varies within each scan.

        Parameters
        ----------
        region
            The positions to take of each scan, as in `Scan.mean_pattern`.

        Returns
        -------
        Scans x detector rows x detector columns.

        Examples
        --------
        >>> variances = qem_dask.open(["scans/standard.qem"] * 2).variance_pattern(np.s_[:8])
        """
        return self._patterns(patterns.variance_patterns, region)

    def center_of_mass(self, mask: ArrayLike | None = None) -> NDArray[np.float64]:
        """Find the centre of mass of each frame of every scan.

        Parameters
        ----------
        mask
            True for each detector pixel to use. By default, all.

        Returns
        -------
        Scans x 2 x scan rows x scan columns: the detector rows, and then the detector columns.

        Examples
        --------
        >>> qem_dask.open(["scans/standard.qem"] * 2).center_of_mass().shape
        (2, 2, 64, 64)
        """
        subjects = self._subjects()
        return images.moments(subjects, given_mask(mask, self[0].shape[2:], "mask"))[:, 1:]

    def integrated_dpc(self, *arguments: Any, **options: Any) -> NDArray[np.float64]:
        """Integrate the centre of mass of each scan into its phase.

        Parameters
        ----------
        arguments
            Those of `Scan.integrated_dpc`. Without a rotation, each scan uses its own.
        options
            Its keywords.

        Returns
        -------
        Scans x scan rows x scan columns.

        Examples
        --------
        >>> path = qem_dask.simulate("demo", preset="phase", scan_shape=(32, 32))
        >>> phases = qem_dask.open([path, path]).integrated_dpc(60)
        """
        self._subjects()
        return np.stack([scan.integrated_dpc(*arguments, **options) for scan in self])

    def radial_profile(self, center: tuple[float, float] | None = None) -> NDArray[np.float64]:
        """Average each frame of every scan over rings, as `Scan.radial_profile` does.

        Parameters
        ----------
        center
            The (row, column) centre, in detector pixels. By default, each scan's own direct beam.

        Returns
        -------
        Scans x scan rows x scan columns x rings. A ring that lies beyond a scan's detector is NaN.

        Examples
        --------
        >>> profiles = qem_dask.open(["scans/standard.qem"] * 2).radial_profile().mean(axis=(1, 2))
        """
        return images.radial_profiles(self._subjects(), [scan._center(center) for scan in self])

    def map(
        self, function: Callable[[Any], Any], *, device: bool = False, fill: str | None = "zero"
    ) -> NDArray[Any]:
        """Apply your own function to every frame of every scan, as `Scan.map` does.

        Parameters
        ----------
        function
            Takes a batch of frames, and returns an array with a row for each.
        device
            Give the function CuPy arrays.
        fill
            What bad pixels hold, as in `Scan.to_dask`.

        Returns
        -------
        Scans x scan rows x scan columns x the shape of one frame's result.

        Examples
        --------
        >>> qem_dask.open(["scans/standard.qem"] * 2).map(lambda frames: frames.max(axis=(1, 2))).shape
        (2, 64, 64)
        """
        return mapped(self._subjects(), [scan._filler_factory(fill)(None) for scan in self], function, device)

    def show(self) -> Any:
        """Show the scans in a notebook, one at a time. Outside a notebook, use `qem_dask.view`.

        Returns
        -------
        The viewer, as a Jupyter widget. It needs the extra `viewer`.

        Examples
        --------
        >>> qem_dask.load(["scans/standard.qem"] * 2).show()  # doctest: +SKIP
        """
        from qem_dask.viewer import notebook_widget

        self._check_not_empty()
        return notebook_widget(self)

    def close(self) -> None:
        """Free the memory of every loaded scan. A `with` block does the same.

        Examples
        --------
        >>> with qem_dask.load(["scans/standard.qem"] * 2) as series:
        ...     patterns = series.mean_pattern()
        """
        for scan in self:
            scan.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @overload
    def __getitem__(self, index: SupportsIndex, /) -> Scan: ...
    @overload
    def __getitem__(self, index: slice, /) -> "Series": ...
    def __getitem__(self, index: SupportsIndex | slice, /) -> "Scan | Series":
        return Series(super().__getitem__(index)) if isinstance(index, slice) else super().__getitem__(index)

    def _patterns(self, compute: Callable[..., NDArray[Any]], region: Any) -> NDArray[Any]:
        subjects = self._subjects(only_detector=region is None)
        return compute(subjects, given_region(region, self[0].shape[:2]))

    def _check_not_empty(self) -> None:
        if not self:
            raise UsageError("The series has no scan. Check the list of paths.")

    def _subjects(self, *, only_detector: bool = False) -> list[Subject]:
        """Check that the scans have one shape, or `only_detector`, and return them as products take them."""
        self._check_not_empty()
        first, compared = self[0], slice(2 if only_detector else 0, 4)
        for scan in self:
            if scan.shape[compared] != first.shape[compared]:
                raise UsageError(
                    f"{scan._source.name} is {shape_text(scan.shape)}, and {first._source.name} is "
                    f"{shape_text(first.shape)}, so their results cannot form one array. Call each scan by "
                    "itself, or make a qem_dask.Series of scans that derive has cropped alike."
                )
        return [scan._subject for scan in self]
