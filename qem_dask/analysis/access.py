"""Reaching a scan's counts, in its file or in memory, and knowing which of them products use."""

from typing import NamedTuple

from qem_dask.analysis.derived import DerivedSource, reader_over
from qem_dask.analysis.filling import blank_value
from qem_dask.analysis.loading import Resident
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import array_backend, get_backend
from qem_dask.sources.source import Reader, Source
from qem_dask.util.memory import HostArray, Mask


class ScanAccess(NamedTuple):
    """The ways to a scan's counts."""

    source: Source
    backend: str  # the name that the user asked for
    resident: Resident | None  # the copy in memory, of this scan or of the one that it is derived from

    @property
    def own_resident(self) -> Resident | None:
        """The copy in memory, unless this scan is only derived from that."""
        return None if isinstance(self.source, DerivedSource) else self.resident

    def backend_for(self, device: bool) -> Backend:
        """Return the backend that decodes frames: for CuPy arrays if `device`, and else for NumPy's."""
        loaded_on = self.resident.backend if self.resident else None
        if device:
            return array_backend(loaded_on)
        # Starting a GPU takes longer than decoding a few frames, so only a request starts one.
        return loaded_on or get_backend("cpu" if self.backend == "auto" else self.backend)

    def reader_for(self, backend: Backend) -> Reader:
        """Return the reader whose frames `backend` can decode, from memory if the scan is loaded."""
        if not (resident := self.resident):
            return self.source.reader.decoded_by(backend, bit_for_bit=False)
        in_memory = resident if backend is resident.backend else resident.source.reader
        return reader_over(self.source.reader, in_memory).decoded_by(backend, bit_for_bit=False)


class Subject(NamedTuple):
    """A scan that products are computed of."""

    scan: ScanAccess
    usable: Mask  # the pixels that are not bad
    usable_key: bytes  # equal for equal `usable`
    lost: Mask | None  # the scan positions without a frame, if there are any

    @property
    def source(self) -> Source:
        return self.scan.source

    def blank_lost(self, results: HostArray) -> None:
        """Blank the rows of frames x results that are lost: with NaN, or with 0 in a type that has none."""
        if self.lost is not None:
            results[self.lost.ravel()] = blank_value(results.dtype)
