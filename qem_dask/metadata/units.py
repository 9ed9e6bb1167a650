from qem_dask.format.calibration import measured as measured  # noqa: F401  # FORWARD
