"""Convert a scan and add up its counts in one Dask graph: python compose.py MASTER OUT"""

import sys

import dask

import qem_dask

master, out = sys.argv[1:]
converted = qem_dask.conversion_graph(master, out)
total = qem_dask.open(master).to_dask().sum()
report, counts = dask.compute(converted, total)

# The verification graph is planned from the file's header, so the file must exist first.
print(qem_dask.verification_graph(report.output, master).compute())
print(f"{counts:,} counts in all")
