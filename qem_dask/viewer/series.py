from qem_dask.viewer.scans import ViewedScan as Subject  # noqa: F401  # FORWARD
from qem_dask.viewer.scans import ViewedSeries as Series  # noqa: F401  # FORWARD
