"""The backend for GPUs under Metal, Vulkan or Direct3D 12. It uses wgpu, which is imported only if needed."""

import os
import sys
from glob import glob
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from qem_dask.backends import Kind
from qem_dask.errors import WorkerError
from qem_dask.util.extras import extra_line

if TYPE_CHECKING:
    from qem_dask.codecs.kernels import Kernels

_LINUX_DEVICES = ("/dev/dri/renderD*", "/dev/nvidiactl", "/dev/dxg")
_NVIDIA = 0x10DE


def _find(asked: str) -> list[Any]:
    """List the adapter to use, if there is one."""
    # Asking wgpu takes most of a second, which `auto` spends only where there may be a GPU.
    if asked == "auto" and not (find_spec("wgpu") and _may_have_a_gpu()):
        return []
    if not find_spec("wgpu"):
        raise WorkerError(f"wgpu is not installed ({extra_line('webgpu')})")
    from qem_dask.backends.webgpu.adapter import best_adapter

    adapter = best_adapter()
    if asked == "auto":
        return [adapter] if adapter and _suits_auto(adapter.info) else []
    if not adapter and sys.platform == "linux":
        raise WorkerError("no GPU with a Vulkan driver was found")
    return [adapter] if adapter else []


def _may_have_a_gpu() -> bool:
    return sys.platform != "linux" or any(map(glob, _LINUX_DEVICES))


def _suits_auto(info: Any) -> bool:
    """Return True for a hardware GPU that this process is sure to be allowed to use."""
    # WebGPU cannot tell which of a host's NVIDIA GPUs a job was given, if any.
    is_withheld = info["vendor_id"] == _NVIDIA and "CUDA_VISIBLE_DEVICES" in os.environ
    return info["adapter_type"] in ("DiscreteGPU", "IntegratedGPU") and not is_withheld


def _start(adapter: Any) -> "Kernels":
    from qem_dask.backends.webgpu.kernels import WebGpuKernels

    return WebGpuKernels(adapter.request_device_sync())  # with the adapter's own limits


def _describe() -> list[str]:
    adapters = _find("webgpu") if find_spec("wgpu") else []
    if not adapters:
        return []
    info = adapters[0].info
    remark = "" if _suits_auto(info) else "; used only with --backend webgpu"
    return [f"{info['device']}, through {info['backend_type']}{remark}"]


KIND = Kind(("webgpu",), 20, _find, _start, has_many_drivers=True, describe=_describe, extra=lambda: "webgpu")
