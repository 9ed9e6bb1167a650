"""Convert and verify one scan on this machine: python local.py MASTER OUT"""

import sys

import qem_dask

master, out = sys.argv[1:]
print(qem_dask.convert(master, out, verify=True))
