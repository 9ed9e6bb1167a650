from qem_dask.sources.hdf5.dectris import NXEM_GROUP as NXEM_GROUP  # noqa: F401  # FORWARD
from qem_dask.sources.hdf5.dectris import NXEM_SIZES as NXEM_SIZES  # noqa: F401  # FORWARD
