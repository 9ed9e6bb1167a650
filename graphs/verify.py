"""Decide whether a source is still needed: python verify.py QEM MASTER

The exit status is 0 only if every count is equal and the .qem holds all that the source does.
"""

import sys

import qem_dask

qem, master = sys.argv[1:]
try:
    report = qem_dask.verify(qem, master, via_hdf5=True)
except qem_dask.QemError as error:
    sys.exit(str(error))
print(report)
sys.exit(0 if report.verified and report.complete else 1)
