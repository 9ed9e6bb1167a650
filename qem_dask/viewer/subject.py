from qem_dask.viewer.scans import ViewedFile as FileSubject  # noqa: F401  # FORWARD
from qem_dask.viewer.scans import ViewedScan as Subject  # noqa: F401  # FORWARD
