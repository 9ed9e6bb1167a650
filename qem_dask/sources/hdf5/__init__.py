"""Dectris acquisitions, and any other HDF5 file that holds frames."""

from qem_dask.sources import Family
from qem_dask.sources.hdf5.layouts import stem_of
from qem_dask.sources.hdf5.preflight import find_scans, open_guarded, preflight

# It comes last and claims everything, since it has the words for a file that is missing or unknown.
FAMILY = Family(100, lambda path: True, open_guarded, find_scans, stem_of, preflight)
