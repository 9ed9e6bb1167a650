"""CUDA's code for cards with little shared memory or older tensor cores, run on whichever card is here."""

import numpy as np
import pytest
from test_reductions import check_every_sum, lanes_of

from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import get_backend
from qem_dask.backends.self_test import compare_with_cpu


@pytest.mark.parametrize(("kibibytes", "architecture"), [(48, 700), (64, 750), (99, 860)])
def test_every_step_and_sum_is_right(gpu, monkeypatch, kibibytes, architecture):
    from qem_dask.backends.cuda import device
    from qem_dask.backends.cuda.kernels import CudaKernels

    launch, most = CudaKernels.launch, 1024 * kibibytes

    def launch_within_limit(self, name, *arguments, shared=0, **options):
        assert shared + self._kernel(name).shared_size_bytes <= most
        launch(self, name, *arguments, shared=shared, **options)

    monkeypatch.setattr(
        device, "COMPILER_OPTIONS", (*device.COMPILER_OPTIONS, f"-DTENSOR_ARCH={architecture}")
    )
    monkeypatch.setattr(CudaKernels, "most_shared_bytes", lambda self: most)
    monkeypatch.setattr(CudaKernels, "launch", launch_within_limit)
    kernels = CudaKernels(0)
    assert bool(kernels._shared_table_bytes) == (kibibytes == 99)
    compare_with_cpu(Backend(kernels), get_backend("cpu"))
    for dtype, sets in [("u2", 3), ("u2", 70), ("i4", 2), ("f4", 5)]:
        check_every_sum(kernels, "standard", (dtype, lanes_of(dtype, 515, 70), np.arange(70)), 70, sets)
