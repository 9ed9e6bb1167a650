"""Computing Dask graphs: on this process's threads, or on the workers of a cluster.

Dask places the tasks and repeats them. We check each worker first, and leave out one that fails.
A run on one machine never imports `distributed`.
"""
