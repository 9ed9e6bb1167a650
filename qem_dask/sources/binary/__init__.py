"""Files whose frames lie uncompressed at fixed offsets: EMPAD, DM, MRC, blockfile and .npy.

RosettaSciIO and mrcfile read their headers. We read the frames, and keep every other byte.
"""

import mmap
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from qem_dask.errors import IncompleteSourceError, SourceError
from qem_dask.metadata.axes import could_be_patterns, order_of, says_it_is_a_scan
from qem_dask.metadata.provenance import Attachment, Omission
from qem_dask.metadata.selection import Selection, check_type
from qem_dask.sources import Family, Found
from qem_dask.sources.arrays import array_source
from qem_dask.sources.binary.blockfile import read_blockfile
from qem_dask.sources.binary.empad import empad_metadata_of, read_empad
from qem_dask.sources.binary.gatan import read_gatan
from qem_dask.sources.binary.layout import FileLayout, NoScanError, read_layout
from qem_dask.sources.binary.mrc import read_mrc
from qem_dask.sources.binary.npy import read_npy
from qem_dask.sources.binary.remainder import Remainder
from qem_dask.sources.raw import RawSource
from qem_dask.sources.stored import StridedArray
from qem_dask.storage.files import HDF5_SIGNATURE, SourceFile, starts_with
from qem_dask.util.memory import HostArray
from qem_dask.util.text import shape_text

READERS: dict[str, Callable[[Path], FileLayout]] = {
    ".xml": read_empad,
    ".raw": read_empad,
    ".dm3": read_gatan,
    ".dm4": read_gatan,
    ".mrc": read_mrc,
    ".mrcs": read_mrc,
    ".blo": read_blockfile,
    ".npy": read_npy,
}


def claims(path: Path) -> bool:
    """Tell whether a file has the suffix of one of these formats, and is not HDF5 under that name."""
    return path.suffix.lower() in READERS and os.path.isfile(path) and not starts_with(path, HDF5_SIGNATURE)


def open_strided(path: Path, selection: Selection) -> RawSource:
    """Open a file as a source. The bytes besides its frames become an attachment."""
    if selection.dataset is not None:
        raise SourceError(f"{path} has no data sets to choose from. Leave out --dataset.")
    layout = read_layout(READERS[path.suffix.lower()], path)
    check_type(path, layout.dtype)
    array, gap = layout.whole_frames()
    if gap and not (selection.allow_incomplete and layout.can_be_cut and array.shape[0]):
        advice = "If the run was aborted, convert --allow-incomplete keeps its whole scan rows."
        raise IncompleteSourceError(
            f"{gap} Copy it again from where it was recorded.",
            advice=advice if layout.can_be_cut and array.shape[0] else "",
        )
    source = array_source(
        path, array, layout.labels, selection, partial(_mapped, array), planned=layout.planned, gap=gap
    )
    files = sorted([layout.file, *map(SourceFile.at, layout.sidecars)], key=lambda file: file.path != path)
    attachments = [Attachment("sidecar", file) for file in files if file != layout.file]
    if source.omissions:  # without all its frames, the file could not be put together again
        source.omissions.append(Omission(f"the rest of {layout.file.path.name}", [layout.file.path]))
    else:
        attachments.append(Remainder("remainder", layout.file, array))
    return replace(
        source,
        format=layout.format,
        storage="uncompressed",
        files=files,
        fields={"sourceFormat": layout.format} | layout.fields,
        attachments=attachments,
    )


@contextmanager
def _mapped(array: StridedArray) -> Iterator[HostArray]:
    """Map the file into memory, so that NumPy finds each value by itself for the reference reader."""
    with array.file.opened() as descriptor:
        mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
    yield np.ndarray(array.shape, array.dtype, mapping, array.offset, array.strides)


def find_scans(paths: list[Path]) -> Iterator[Found]:
    """Yield the files among `paths` that are scans, or may be. Images and spectra are skipped silently."""
    for path in filter(claims, paths):
        if path.suffix.lower() == ".raw" and empad_metadata_of(path):
            continue
        try:
            if found := _classify(path, read_layout(READERS[path.suffix.lower()], path)):
                yield found
        except NoScanError:
            continue
        except SourceError as error:
            yield Found(
                path, str(error), is_scan=False, is_incomplete=isinstance(error, IncompleteSourceError)
            )


def _classify(path: Path, layout: FileLayout) -> Found | None:
    """Tell whether a file is a scan, may be one without saying so, or is none (None)."""
    if sum(size > 1 for size in layout.shape) < 3 and not layout.labels.scan:
        return None
    check_type(path, layout.dtype)
    arrangement = order_of(str(path), layout.shape, layout.labels)
    # Only its name says what a raw file without its .xml is.
    is_misnamed = path.suffix.lower() == ".raw" and (
        layout.whole_frames()[1] or arrangement.frames != (layout.labels.scan or arrangement).frames
    )
    if says_it_is_a_scan(arrangement, layout.labels) and not is_misnamed:
        return Found(path, gives_way=True)
    problem = f"It is {shape_text(layout.shape)}, and does not say that it is one scan. Convert it by name."
    return Found(path, problem, is_scan=False) if could_be_patterns(arrangement, layout.labels) else None


FAMILY = Family(10, claims, open_strided, find_scans, suffixes=READERS)
