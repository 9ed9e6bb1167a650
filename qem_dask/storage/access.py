"""Moved."""

from qem_dask.storage.output import Access as Access  # FORWARD
from qem_dask.storage.output import make_folders as make_folders  # FORWARD
from qem_dask.storage.system import PRIVATE_FILE as PRIVATE_FILE  # FORWARD
from qem_dask.storage.system import PRIVATE_FOLDER as PRIVATE_FOLDER  # FORWARD
