from qem_dask.metadata.provenance import FileAttributes as FileAttributes  # FORWARD
from qem_dask.metadata.provenance import folder_access as folder_access  # FORWARD
from qem_dask.metadata.provenance import read_listing as read_listing  # FORWARD
