"""Lossless conversion of 4D-STEM scans to .qem, on GPUs and CPUs, with Dask."""
