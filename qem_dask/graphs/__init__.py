"""Plans, Dask tasks, and the driver that runs them on a cluster."""
