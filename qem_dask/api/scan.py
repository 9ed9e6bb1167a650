"""The public `Scan`, which adds the ways to pass a scan on: to the viewer, to other packages, to a file."""

from pathlib import Path
from typing import Any

import numpy as np

from qem_dask.analysis.derived import rebased
from qem_dask.analysis.masks import Point
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import get_backend
from qem_dask.errors import NoBeamError
from qem_dask.exports import handoffs
from qem_dask.scan import BaseScan
from qem_dask.sources.source import Reader
from qem_dask.storage.files import PathLike, as_path
from qem_dask.util.memory import Indices
from qem_dask.util.text import warn_user


class Scan(BaseScan):
    """A 4D-STEM scan, as `qem_dask.open` and `qem_dask.load` return it.

    The axes are (scan row, scan column, detector row, detector column), and every pair is (row, column).
    Indexing works as in NumPy, and gives the recorded values. Images, patterns, batches and hand-offs leave
    out the bad pixels, which are the flagged ones and those of `find_hot_pixels`. They also subtract the dark
    frame, if the file records one.

    Parameters
    ----------
    source
        The opened file. Only `open`, `load` and `derive` make scans, and they pass all four parameters.
    backend
        The name of the backend that decodes the counts.
    resident
        The copy in memory, if the scan is loaded.
    keep_hot_pixels
        Do not search for hot pixels.

    Examples
    --------
    >>> scan = qem_dask.open("scans/standard.qem")
    >>> scan[3, 7].shape
    (192, 192)
    >>> bright_field = scan.virtual_image(scan.disk(*scan.find_disk()))
    """

    def show(self) -> Any:
        """Show the scan in a notebook. Outside a notebook, use `qem_dask.view`.

        Returns
        -------
        The viewer, as a Jupyter widget. It needs the extra `viewer`.

        Examples
        --------
        >>> qem_dask.load("scans/standard.qem").show()  # doctest: +SKIP
        """
        from qem_dask.viewer import notebook_widget

        return notebook_widget([self])

    def to_dask(self, chunks: Any = None, *, fill: str | None = "zero") -> Any:
        """Hand the scan to Dask.

        Parameters
        ----------
        chunks
            The chunk sizes, as Dask takes them. By default, whole frames and at most 160 MiB.
        fill
            What bad pixels hold: "zero", or the "median" of their neighbours in each frame. With either, a
            recorded dark frame is subtracted, and lost and flyback frames hold 0, or NaN if they are floats.
            With "zero", sums equal this scan's own images. None gives the recorded values.

        Returns
        -------
        A lazy Dask array of the scan's shape and type.

        Examples
        --------
        >>> scan = qem_dask.open("scans/standard.qem")
        >>> totals = scan.to_dask().sum(axis=(2, 3)).compute()
        """
        from qem_dask.analysis.array import dask_array

        twin = self._like(self._source)  # keeps a loaded scan in memory for the array, even after `close`
        return dask_array(self._source, twin._nearest_reader, chunks, self._filler_factory(fill))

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
        >>> scan = qem_dask.open("scans/standard.qem")
        >>> image = scan.to_xarray().sum(["detector_row", "detector_column"])  # doctest: +SKIP
        """
        xarray = handoffs.import_package("xarray", "to_xarray")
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
        >>> signal = qem_dask.open("scans/standard.qem").to_hyperspy()  # doctest: +SKIP
        """
        hyperspy = handoffs.import_package("hyperspy.api", "to_hyperspy")
        origin = self._origin("the origin is the detector's centre") or handoffs.middle_of(self._source)
        return handoffs.hyperspy_signal(hyperspy, self._source, self.to_dask(fill=fill), origin)

    def to_py4dstem(self, *, fill: str | None = "zero") -> Any:
        """Hand the scan to py4DSTEM, which holds every count in memory. `derive` a large scan first.

        Parameters
        ----------
        fill
            What bad pixels hold, as in `to_dask`.

        Returns
        -------
        A `DataCube` with both pixel sizes, the origin at the direct beam, and any recorded rotation as
        `QR_rotation` and `QR_flip`. The detector step is in 1/angstrom, which from mrad needs the voltage.
        A step that differs between rows and columns stays in pixels, with a warning.

        Examples
        --------
        >>> scan = qem_dask.open("scans/standard.qem")
        >>> cube = scan.derive(bin=2).to_py4dstem()  # doctest: +SKIP
        """
        handoffs.check_fits_in_memory(self._source)
        py4dstem = handoffs.import_package("py4DSTEM", "to_py4dstem")
        counts = self._all_filled(fill)
        return handoffs.py4dstem_cube(py4dstem, self._source, counts, self._origin("the cube has no origin"))

    def save(
        self, path: PathLike, *, overwrite: bool = False, verify: bool = False, codec: str = "auto"
    ) -> Path:
        """Write the scan as a .qem.

        Parameters
        ----------
        path
            The file to write.
        overwrite
            Replace a file of that name, unless the scan is read from it.
        verify
            Read the file back and compare every count with this scan's, before it gets its name.
        codec
            "standard", which opens in other .qem readers, or "compact", which is smaller. "auto" keeps the
            codec of a .qem, and otherwise takes standard unless that would be larger than the source.

        Returns
        -------
        The path of the file.

        Examples
        --------
        >>> qem_dask.open("scans/standard_master.h5").save("copy.qem", verify=True).name
        'copy.qem'
        """
        from qem_dask.conversion.graph import save_source
        from qem_dask.conversion.plan import Options
        from qem_dask.execution.run import start_run
        from qem_dask.reports.converting import auto_codec_text

        original = self._source_to_save()
        source = rebased(original, self._resident.source) if self._resident else original
        target = as_path(path)
        protected = [file.path for file in self._source.files]
        options = Options(codec=codec, overwrite=overwrite, verify=verify, protected=protected)
        with start_run(backend=self._backend, local=source.reader.is_local) as run:
            if larger := save_source(run, source, target, options, original).standard_bytes:
                run.warn(f"{target} is {auto_codec_text(larger)}")
        return target

    def _origin(self, otherwise: str) -> Point | None:
        """Return the direct beam's centre for a hand-off, or warn of what happens `otherwise`."""
        try:
            return self.find_disk()[0]
        except NoBeamError:
            warn_user(f"{self._source.name} shows no bright-field disk, so {otherwise}.")
            return None

    def _filled(self, positions: Indices, pixels: Indices | None, fill: str | None) -> Any:
        """Read positions x pixels, corrected as for a hand-off."""
        filler = self._filler_factory(fill)(pixels)
        return filler.at(positions, self._fetch(positions, filler.needed, device=False))

    def _all_filled(self, fill: str | None) -> Any:
        return self._filled(np.arange(self._source.frames), None, fill).reshape(self.shape)

    def _nearest_reader(self) -> tuple[Reader, Backend]:
        """Return the quickest reader of the counts in this process, and the backend that decodes them."""
        backend = self._resident.backend if self._resident else get_backend("cpu")
        return self._access.reader_for(backend), backend
