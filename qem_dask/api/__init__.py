"""The public functions. Import them from `qem_dask`."""
