"""Moved."""

from qem_dask.execution.workers import chunks_per_span as chunks_per_span  # FORWARD
from qem_dask.execution.workers import cut_spans as cut_spans  # FORWARD
from qem_dask.execution.workers import joined as joined  # FORWARD
