"""Asking wgpu for a GPU."""

import os
from contextlib import suppress

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from qem_dask.errors import WorkerError
from qem_dask.util.threads import per_process

_FIRST_PROCESS = os.getpid()


@per_process
def best_adapter() -> wgpu.GPUAdapter | None:
    """Return the fastest adapter that is not OpenGL's, or None."""
    if os.getpid() != _FIRST_PROCESS:  # the driver would wait for threads that a fork leaves behind
        raise WorkerError("a forked process cannot use the GPU that its parent has started")
    if "XDG_RUNTIME_DIR" not in os.environ:  # Mesa would complain as it looks for a display's GPU
        os.environ.setdefault("NODEVICE_SELECT", "1")
    with suppress(RuntimeError):  # the user's own code has started wgpu already
        set_instance_extras(backends=["Primary"])  # not OpenGL
    try:
        adapter = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
    except RuntimeError:
        return None
    return None if adapter.info["backend_type"].startswith("OpenGL") else adapter
