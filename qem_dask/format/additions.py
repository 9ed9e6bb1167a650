from qem_dask.format.envelope import additions as additions  # noqa: F401  # FORWARD
from qem_dask.format.envelope import with_additions as with_additions  # noqa: F401  # FORWARD
