"""Compile the CUDA sources as CuPy will, which needs no GPU. Warnings fail it too."""

import sys

from cuda.bindings import nvrtc

from qem_dask.backends.cuda import cuda_source

# The oldest that CUDA 13 supports, and the one that the benchmarks run on.
for architecture in ("sm_75", "sm_90"):
    _, program = nvrtc.nvrtcCreateProgram(cuda_source().encode(), b"kernels.cu", 0, [], [])
    options = [b"--std=c++17", f"--gpu-architecture={architecture}".encode()]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS or log.strip(b"\0 \n"):
        sys.exit(f"{architecture}: {status.name}\n{log.decode()}")
    print(f"The CUDA sources compile for {architecture}.")
