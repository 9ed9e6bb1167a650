"""The packages and the C extension. Everything else is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, find_packages, setup

setup(
    packages=[*find_packages(include=["qem_dask*"]), "qem_dask.kernels"],
    ext_modules=[
        Extension(
            "qem_dask._native",
            sources=sorted(glob("kernels/cpu/*.c")),
            depends=sorted(glob("kernels/*.h") + glob("kernels/cpu/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            # The portable loops rely on the vectoriser, which Python's own flags would hold back.
            extra_compile_args=["/std:c11"] if sys.platform == "win32" else ["-O3", "-fno-wrapv"],
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
