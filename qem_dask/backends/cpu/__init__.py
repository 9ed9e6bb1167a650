"""The CPU backend: AVX2, AVX-512 or NEON where the processor has them, and portable C elsewhere."""

from typing import TYPE_CHECKING

from qem_dask.backends import Kind

if TYPE_CHECKING:
    from qem_dask.codecs.kernels import Kernels


def _find(asked: str) -> list[str]:
    return ["cpu" if asked == "auto" else asked]


def _start(name: str) -> "Kernels":
    from qem_dask.backends.cpu.kernels import CpuKernels

    return CpuKernels(name)


def _describe() -> list[str]:
    import platform

    from qem_dask import _native
    from qem_dask.util.text import counted
    from qem_dask.util.threads import usable_cores

    is_arm = platform.machine().lower() in ("arm64", "aarch64")
    kernels = ["portable", "NEON" if is_arm else "AVX2", "AVX-512"][: _native.best_vectors() + 1]
    return [f"{counted(usable_cores(), 'core')}; kernels: {', '.join(kernels)} (in use)"]


# The other names leave out the vector code, for tests and second opinions.
KIND = Kind(("cpu", "portable", "reference"), 100, _find, _start, describe=_describe)
