"""The `Scan` that users hold."""

from qem_dask.scan import Scan as Scan  # FORWARD
