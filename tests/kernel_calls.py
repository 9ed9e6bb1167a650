"""NumPy arrays into and out of any device's kernels. Call these inside `working`."""

from importlib import import_module
from pathlib import Path

import numpy as np

import qem_dask.backends
from qem_dask.backends.choice import get_backend
from qem_dask.codecs.kernels import DeviceMatrix, RaggedArray, blocks_of

qem_dask.backends.__path__.append(str(Path(__file__).parent / "plugins" / "backends"))
oracle = import_module("qem_dask.backends.oracle.kernels")
ORACLE = get_backend("oracle")._kernels


def matrix_of(kernels, array):
    return DeviceMatrix(kernels.upload(array), *array.shape, array.itemsize)


def on_host(kernels, item, dtype=np.uint8):
    if isinstance(item, DeviceMatrix):
        return on_host(kernels, item.data, f"u{item.itemsize}").reshape(item.rows, item.columns)
    if isinstance(item, RaggedArray):
        return RaggedArray(*(on_host(kernels, each) for each in item))
    return (item if isinstance(item, np.ndarray) else kernels.download(item)).view(dtype).copy()


def uploaded_blocks(kernels, ragged, count, frames):
    return blocks_of(RaggedArray(*map(kernels.upload, ragged)), count, range(frames), 512)


def encoded_streams(kernels, values):
    (streams,), maxima = kernels.encode_streams(matrix_of(kernels, values), None)
    return on_host(kernels, streams), maxima.copy()


def decoded(kernels, blocks, lanes=None, step="decode_streams"):
    values = kernels.new_matrix(
        sum(block.frames for block in blocks), blocks[0].stream_count if lanes is None else lanes.size
    )
    getattr(kernels, step)(blocks, lanes, values)
    return on_host(kernels, values)
