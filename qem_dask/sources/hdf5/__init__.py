"""Read Dectris acquisitions, and any other HDF5 file that holds frames."""

from qem_dask.sources import Family
from qem_dask.sources.hdf5.acquisition import claims, open_guarded
from qem_dask.sources.hdf5.dectris import stem_of
from qem_dask.sources.hdf5.folders import find_scans, preflight

FAMILY = Family(100, claims, open_guarded, find_scans, stem_of, preflight)
