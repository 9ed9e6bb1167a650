"""Dectris acquisitions, and any other HDF5 file that holds frames."""

from qem_dask.sources import Family
from qem_dask.sources.hdf5.acquisition import open_acquisition
from qem_dask.sources.hdf5.layouts import find_masters, stem_of

# It comes last and claims everything, since it has the words for a file that is missing or unknown.
FAMILY = Family(100, lambda path: True, open_acquisition, find_masters, stem_of)
