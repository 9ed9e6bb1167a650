"""Moved."""

from qem_dask.conversion.plan import conversion_report as conversion_report  # FORWARD
