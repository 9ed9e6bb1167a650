"""The master and companions of an exported acquisition: the embedded ones, where there are any."""

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from qem_dask.errors import DamagedFileError
from qem_dask.format.calibration import read_calibration
from qem_dask.format.document import Description
from qem_dask.format.embedded import embedded_files
from qem_dask.format.encoding import Mask, Shape
from qem_dask.format.fields import FormatError
from qem_dask.sink import dectris
from qem_dask.sources.companions import NXEM_LINK
from qem_dask.sources.hdf5 import HDF5_ERRORS
from qem_dask.sources.inventory import walk
from qem_dask.sources.layouts import DETECTOR
from qem_dask.sources.names import NXEM_ENDING, stem_of


class Restored:
    def __init__(self, description: Description, name: str, master: Path) -> None:
        self._scientific, self._master_name, stem = (description.scientific, master.name, stem_of(master))
        self._nxem_name, self._stem_name = stem + NXEM_ENDING, f"{stem}.h5"
        self._master: bytes | None = None
        self._companions: dict[str, bytes] = {}
        try:
            for file in embedded_files(description.metadata):
                if file.role == "companion":
                    self._companions[
                        self._nxem_name if file.name.endswith(NXEM_ENDING) else self._stem_name
                    ] = file.content()
                elif self._scientific.get("source_format") != "hdf5":  # a generic file is no master
                    self._master = file.content()
        except FormatError as error:
            raise DamagedFileError(f"{name} is damaged: {error}. Restore it from a copy.") from None

    @property
    def companion_names(self) -> list[str]:
        return list(self._companions) or [self._stem_name]

    @property
    def is_serpentine(self) -> bool:
        operations = [record["operation"] for record in self._scientific["processing"]]
        return "serpentine_to_raster" in operations and self._nxem_name in self._companions

    def write(
        self, folder: Path, shards: Sequence[str], shape: Shape, dtype: np.dtype[Any], valid: Mask
    ) -> None:
        calibration = read_calibration(self._scientific)
        buffer = self._emptied_master()
        with h5py.File(buffer, "r+" if buffer.getvalue() else "w") as file:
            dectris.describe_detector(file, shape, dtype, valid)
            dectris.link_shards(file, shards)
            file.attrs["scan_shape"] = shape[:2]
            if self._nxem_name in self._companions:
                file[NXEM_LINK] = h5py.ExternalLink(self._nxem_name, "/electron_microscope")
            if calibration.dwell_time_us and f"{DETECTOR}/count_time" not in file:
                file[f"{DETECTOR}/count_time"] = calibration.dwell_time_us / 1e6
        (folder / self._master_name).write_bytes(buffer.getvalue())

        for name, content in self._companions.items():
            (folder / name).write_bytes(content)
        if not self._companions:
            step = calibration.scan_sampling_a
            settings = {
                "High Tension": calibration.voltage_kv and calibration.voltage_kv * 1e3,
                "Camera Length": calibration.camera_length_mm and calibration.camera_length_mm / 1e3,
                "Pixel Size": step[0] / 10 if step and step[0] == step[1] else None,
            }
            dectris.write_companion(
                folder / self._stem_name, shape[:2], {key: value for key, value in settings.items() if value}
            )

    def _emptied_master(self) -> io.BytesIO:
        """The embedded master without its frames and its links to the old files, or nothing."""
        buffer = io.BytesIO(self._master or b"")
        try:
            with h5py.File(buffer, "r+") as file:
                links = [path for path, item in walk(file) if isinstance(item, h5py.ExternalLink)]
                for path in links:
                    del file[path]
                file.pop("entry/data", None)
        except HDF5_ERRORS:
            return io.BytesIO()
        return buffer
