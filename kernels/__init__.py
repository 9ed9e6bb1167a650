"""The kernels' C, CUDA and WGSL sources.

The headers in this folder have the logic that C and CUDA share. constants.h has the numbers that all three
share with Python.
"""
