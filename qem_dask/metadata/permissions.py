from qem_dask.metadata.provenance import FileAttributes as FileAttributes  # noqa: F401  # FORWARD
from qem_dask.metadata.provenance import folder_access as folder_access  # noqa: F401  # FORWARD
from qem_dask.metadata.provenance import read_listing as read_listing  # noqa: F401  # FORWARD
