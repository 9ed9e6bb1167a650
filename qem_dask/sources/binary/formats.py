from qem_dask.sources.binary import READERS as READERS  # noqa: F401  # FORWARD
