"""Moved."""

from qem_dask.storage.output import PartialFile as PartialFile  # FORWARD
from qem_dask.storage.output import whole_folios as whole_folios  # FORWARD
from qem_dask.storage.output import write_whole as write_whole  # FORWARD
