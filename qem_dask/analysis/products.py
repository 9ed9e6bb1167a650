from qem_dask.analysis.masks import Point as Point  # FORWARD
