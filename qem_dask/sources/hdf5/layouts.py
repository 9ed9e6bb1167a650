from qem_dask.sources.hdf5.dectris import DATA as DATA  # noqa: F401  # FORWARD
from qem_dask.sources.hdf5.dectris import DETECTOR as DETECTOR  # noqa: F401  # FORWARD
from qem_dask.sources.hdf5.dectris import MASTER_ENDING as MASTER_ENDING  # noqa: F401  # FORWARD
from qem_dask.sources.hdf5.dectris import NXEM_ENDING as NXEM_ENDING  # noqa: F401  # FORWARD
from qem_dask.sources.hdf5.dectris import SPECIFIC as SPECIFIC  # noqa: F401  # FORWARD
from qem_dask.sources.hdf5.dectris import files_named_in as files_named_in  # noqa: F401  # FORWARD
from qem_dask.sources.hdf5.dectris import shard_stem as shard_stem  # noqa: F401  # FORWARD
from qem_dask.sources.hdf5.dectris import stem_of as stem_of  # noqa: F401  # FORWARD
