"""Convert every scan below a folder on a running cluster: python scheduler.py ADDRESS FOLDER OUT"""

import sys

from distributed import Client

import qem_dask

address, folder, out = sys.argv[1:]
with Client(address) as client:
    client.wait_for_workers(1, timeout=300)
    batch = qem_dask.convert([folder], out, verify=True, client=client)
print(batch)
sys.exit(1 if batch.failures else 0)
