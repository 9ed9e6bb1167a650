"""The backend that `xarray.open_dataarray("scan.qem")` calls. xarray always imports it, so it is light."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray
from xarray.backends import BackendArray, BackendEntrypoint
from xarray.core import indexing  # xarray's guide to backends names this module

if TYPE_CHECKING:
    from qem_dask.api.scan import Scan


class _Counts(BackendArray):  # type: ignore[misc]
    def __init__(self, scan: "Scan", fill: str | None) -> None:
        self._scan = scan
        self._fill = fill
        self.shape, self.dtype = scan.shape, scan.dtype

    def __getitem__(self, key: Any) -> Any:
        return indexing.explicit_indexing_adapter(key, self.shape, indexing.IndexingSupport.OUTER, self._read)

    def _read(self, key: tuple[Any, ...]) -> Any:
        """Read the counts that `key` picks. Each item picks along its own axis, whatever the others are."""
        picked = [np.arange(size)[item] for size, item in zip(self.shape, key, strict=True)]
        positions = np.add.outer(picked[0] * self.shape[1], picked[1])
        pixels = np.add.outer(picked[2] * self.shape[3], picked[3])
        is_whole = np.array_equal(pixels.ravel(), np.arange(self.shape[2] * self.shape[3]))
        counts = self._scan._filled(positions.ravel(), None if is_whole else pixels.ravel(), self._fill)
        return counts.reshape(positions.shape + pixels.shape)


def _is_export(metadata: dict[str, Any]) -> bool:
    return {"axes", "flagged_pixels"}.issubset(metadata.get("attributes", metadata))


class QemBackend(BackendEntrypoint):  # type: ignore[misc]
    description = "Open 4D-STEM scans in .qem files, with qem_dask"

    def guess_can_open(self, filename_or_obj: object) -> bool:
        """Claim .qem files and our Zarr exports, which are single arrays: xarray's reader needs a group."""
        if not isinstance(filename_or_obj, str | os.PathLike):
            return False
        path = Path(filename_or_obj)
        metadata = [path / name for name in ("zarr.json", ".zattrs")] if path.suffix == ".zarr" else []
        return path.suffix == ".qem" or any(
            each.is_file() and _is_export(json.loads(each.read_bytes())) for each in metadata
        )

    def open_dataset(
        self,
        filename_or_obj: Any,
        *,
        drop_variables: str | Iterable[str] | None = None,
        mask: Any = None,
        keep_hot_pixels: bool = False,
        fill: str | None = "zero",
    ) -> Any:
        """Open a scan lazily. The last three keywords are those of `open` and `Scan.to_xarray`."""
        from qem_dask.analysis.array import default_chunks
        from qem_dask.analysis.filling import check_fill
        from qem_dask.api import opening
        from qem_dask.exports.handoffs import labelled_array
        from qem_dask.metadata.selection import Selection

        scan = opening.open_one(filename_or_obj, Selection(mask=mask), "auto", keep_hot_pixels)
        check_fill(fill, scan.valid, scan._source.name)
        counts = labelled_array(xarray, scan._source, indexing.LazilyIndexedArray(_Counts(scan, fill)))
        chunks = default_chunks(scan._source)
        counts.encoding["preferred_chunks"] = dict(zip(counts.dims, chunks, strict=True))
        return counts.to_dataset().drop_vars(drop_variables or (), errors="ignore")
