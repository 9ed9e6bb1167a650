"""Moved."""

from qem_dask.storage.files import PathLike as PathLike  # FORWARD
from qem_dask.storage.files import as_location as as_location  # FORWARD
from qem_dask.storage.files import as_path as as_path  # FORWARD
