"""Computing Dask graphs: on this process's threads, or on the workers of a cluster.

Dask places the tasks and repeats them. We check each worker first, and leave out one that fails.
A run on one machine never imports `distributed`.
"""

# Whether this process is the command's own. Only then may a GPU still be starting when a call returns.
is_command = False
