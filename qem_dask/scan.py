"""The images and patterns that are computed from a scan."""

import math
from collections.abc import Callable
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qem_dask.analysis import images, patterns
from qem_dask.analysis.access import Subject
from qem_dask.analysis.frame_array import FrameArray
from qem_dask.analysis.history import remaining_descan
from qem_dask.analysis.mapping import mapped
from qem_dask.analysis.masks import Point, given_center, given_mask, given_region, given_weights, ring_mask
from qem_dask.analysis.phase import dark_field_mask, fit_orientation, gives_radians, integrated_phase
from qem_dask.errors import UsageError
from qem_dask.util.memory import HostArray, as_range
from qem_dask.util.text import warn_user


class BaseScan(FrameArray):
    """The frames of a scan, and the images and patterns that are computed from them.

    The viewer builds on this class. Users get its subclass `qem_dask.Scan`, which can call the viewer.
    """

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

    @property
    def _subject(self) -> Subject:
        return Subject(self._access, self._usable, *self._exclusions)

    def _center(self, given: Any) -> Point:
        return self.find_disk()[0] if given is None else given_center(given)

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


def _only(results: HostArray) -> HostArray:
    """Return the one scan's result, of a product that was computed as for a series."""
    return results.reshape(results.shape[1:])
