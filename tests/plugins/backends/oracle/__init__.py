"""The format in plain Python and NumPy: slow, and the oracle for the other backends."""

from qem_dask.backends import Kind

from .kernels import OracleKernels

KIND = Kind(("oracle",), 1000, lambda asked: ["oracle"] if asked == "oracle" else [], OracleKernels)
