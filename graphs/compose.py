"""Convert a scan, verify it and add up its counts in one Dask graph: python compose.py MASTER OUT"""

import sys

import dask

import qem_dask

master, out = sys.argv[1:]
verified = qem_dask.verification_graph(qem_dask.conversion_graph(master, out), master)
total = qem_dask.open(master).to_dask().sum()
report, counts = dask.compute(verified, total)
print(report)
print(f"{counts:,} counts in all")
