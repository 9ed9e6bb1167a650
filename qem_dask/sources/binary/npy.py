"""NumPy's .npy."""

from pathlib import Path

import numpy as np

from qem_dask.metadata.axes import Labels
from qem_dask.sources.binary.layout import FileLayout, check_size
from qem_dask.sources.stored import dense_strides
from qem_dask.storage.files import SourceFile


def read_npy(path: Path) -> FileLayout:
    """Read the layout of a .npy file, in C or Fortran order."""
    file, library = SourceFile.at(path), np.lib.format
    with path.open("rb") as stream:
        if library.MAGIC_PREFIX.startswith(stream.read(len(library.MAGIC_PREFIX))):
            check_size(file, library.MAGIC_LEN)
        stream.seek(0)
        is_version_1 = library.read_magic(stream) == (1, 0)
        header_bytes = int.from_bytes(stream.read(2 if is_version_1 else 4), "little")
        check_size(file, stream.tell() + header_bytes)
        stream.seek(library.MAGIC_LEN)
        read_header = library.read_array_header_1_0 if is_version_1 else library.read_array_header_2_0
        shape, is_fortran, dtype = read_header(stream)
        offset = stream.tell()
    strides = (
        dense_strides(shape[::-1], dtype.itemsize)[::-1]
        if is_fortran
        else dense_strides(shape, dtype.itemsize)
    )
    return FileLayout("npy", file, offset, shape, strides, dtype, Labels(), {})
