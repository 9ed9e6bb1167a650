from qem_dask.cli import main

main()
