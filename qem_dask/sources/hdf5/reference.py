"""Read an acquisition a second way, which takes nothing from the converter's planning.

The reference reader goes in through the master, and lets HDF5 follow the links and virtual data sets. Given
only what the user chose, it finds the order of the shards, the channel, the rows' direction and the axes for
itself.
"""

import math
import ntpath
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import pairwise
from pathlib import Path, PureWindowsPath
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import numpy as np

from qem_dask.errors import SourceError, SourceUnreadableError
from qem_dask.execution.isolation import isolated
from qem_dask.metadata.selection import Selection
from qem_dask.sources.hdf5.opening import HDF5_ERRORS, open_hdf5
from qem_dask.sources.source import ReferenceReader, counts_type
from qem_dask.util.memory import MIB, HostArray, Indices, split_range
from qem_dask.util.threads import in_parallel, usable_cores

_Key = tuple[int | slice, ...]
_COSTLY_BYTES = 400 * MIB  # of chunks, which take one core longer to decode than helpers take to start
_FRAMES = "entry/data/data"
_SCAN = "electron_microscope/scan_controller"


def reference_of(master: Path, selection: Selection, shape: tuple[int, int]) -> ReferenceReader:
    """Open the reference reader of an acquisition. `shape` is the scan shape that was meant for the copy."""
    columns = shape[1]
    with open_hdf5(master) as file, ExitStack() as stack:
        names: list[str] = []
        shapes = []
        rasters = [file.attrs.get("scan_shape")]  # what may be the scan shape, the most reliable first
        for name in _frame_names(file, selection.dataset):
            with _opened(file, name) as dataset:
                if dataset is None:  # an aborted run ends here; any other is then found short
                    break
                if not names:
                    dtype, first_file = counts_type(dataset.dtype), Path(dataset.file.filename)
                    if "entry/data" in file:
                        rasters.append(file["entry/data"].attrs.get("scan_shape"))
                    rasters += [
                        dataset.attrs.get("scan_shape"),
                        np.flip(dataset.attrs.get("scan_dimensions", ())),
                    ]
                names.append(name)
                shapes.append(dataset.shape)
        if not names:
            raise SourceError(f"HDF5 itself finds no frames in {master}. Check its links with h5ls.")
        channel = None
        if selection.channel is not None and len(shapes[0]) >= 4:
            channel = _channel_index(file, selection.channel)
        if channel is None and len(shapes[0]) == 4 and shapes[0][1] > 1:
            rasters.insert(0, shapes[0][:2])
        is_serpentine = False
        companions = _companions(file, first_file, stack) if names[0].startswith("entry/") else ()
        for number, companion in enumerate(companions):
            rasters.append(_companion_raster(companion))
            if number == 0 and _says_serpentine(companion, shape[0]):
                raster = _as_raster(rasters[-1])
                is_serpentine = raster is None or raster[1] == columns
    lengths = [shape[0] if channel is not None else math.prod(shape[:-2]) for shape in shapes]
    read = partial(_read, master, names, np.cumsum([0, *lengths]), channel, columns if is_serpentine else 0)
    return ReferenceReader(
        sum(lengths), shapes[0][-2:], dtype, next(filter(None, map(_as_raster, rasters)), None), read
    )


@contextmanager
def opened_by_hdf5(master: Path, name: str) -> Iterator["_OnAllCores"]:
    """Open a data set, letting HDF5 follow its links and mappings."""
    with open_hdf5(master) as file, _opened(file, name) as dataset:
        yield _OnAllCores(master, name, file[name] if dataset is None else dataset)


class _OnAllCores:
    """A data set that shares a costly read among helper processes, since h5py decodes on one core."""

    def __init__(self, master: Path, name: str, dataset: h5py.Dataset) -> None:
        self._master, self._name, self._dataset = master, name, dataset
        self.shape, self.dtype, self.ndim = dataset.shape, dataset.dtype, dataset.ndim

    def __getitem__(self, key: _Key) -> HostArray:
        chunks = self._dataset.chunks or self.shape
        padded = (*key, *[slice(None)] * (self.ndim - len(key)))
        parts = (part if isinstance(part, slice) else slice(part, part + 1) for part in padded)
        box = [slice(*part.indices(size)) for part, size in zip(parts, self.shape, strict=True)]
        touched = [range(part.start // n, -(-part.stop // n)) for part, n in zip(box, chunks, strict=True)]
        cost = math.prod(map(len, touched)) * math.prod(chunks) * self.dtype.itemsize
        axis = max(range(self.ndim), key=lambda axis: len(touched[axis]))
        if cost <= _COSTLY_BYTES or len(touched[axis]) == 1:
            return np.asarray(self._dataset[key])
        jobs = []
        for share in split_range(touched[axis], -(-len(touched[axis]) // usable_cores())):
            start, stop = share.start * chunks[axis], share.stop * chunks[axis]
            own = slice(max(start, box[axis].start), min(stop, box[axis].stop))
            read = partial(_read_box, self._master, self._name, (*box[:axis], own, *box[axis + 1 :]))
            jobs.append(partial(isolated, self._master, read, cost / _COSTLY_BYTES))
        values = np.concatenate(in_parallel(jobs), axis)
        return values[tuple(slice(None) if isinstance(part, slice) else 0 for part in padded)]


def _read_box(master: Path, name: str, box: _Key) -> HostArray:
    with open_hdf5(master) as file, _opened(file, name) as dataset:
        return np.asarray((file[name] if dataset is None else dataset)[box])


def _read(
    master: Path, names: list[str], firsts: Indices, channel: int | None, serpentine: int, positions: Indices
) -> HostArray:
    """Read frames by raster position. `serpentine` is the row length if rows alternate, and else 0."""
    recorded = positions
    if serpentine:
        rows, columns = np.divmod(positions, serpentine)
        recorded = np.where(rows % 2, (rows + 1) * serpentine - 1 - columns, positions)
    order, parts = np.argsort(recorded), list[HostArray]()
    with open_hdf5(master) as file:
        for name, (first, stop) in zip(names, pairwise(firsts.tolist()), strict=True):
            if (own := np.sort(recorded[(first <= recorded) & (recorded < stop)]) - first).size:
                with _opened(file, name) as dataset:
                    if dataset is None:
                        raise SourceUnreadableError(
                            f"HDF5 cannot follow /{name} in {master}. Check its disk."
                        )
                    parts += _frames_of(_OnAllCores(master, name, dataset), own, channel)
    frames = np.concatenate(parts)
    return frames[np.argsort(order)].astype(counts_type(frames.dtype), copy=False)


def _frames_of(dataset: _OnAllCores, numbers: Indices, channel: int | None) -> Iterator[HostArray]:
    """Yield the frames with these rising numbers. Consecutive frames are read in few boxes."""
    width = dataset.shape[1] if dataset.ndim == 4 and channel is None else 1
    for run in np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1):
        first, stop = int(run[0]), int(run[-1]) + 1
        while first < stop:
            row, column = divmod(first, width)
            rows = 0 if column else (stop - first) // width
            count = rows * width or min(width - column, stop - first)
            columns = slice(column, column + min(count, width)) if channel is None else channel
            key = (slice(row, row + max(rows, 1)), columns)
            yield dataset[key[: dataset.ndim - 2]].reshape(count, -1)
            first += count


def _frame_names(file: h5py.File, chosen: str | None) -> list[str]:
    """Name the data sets that hold the frames, in order."""
    if chosen is not None:
        return [chosen.strip("/")]
    links = []
    if isinstance(group := file.get("entry/data"), h5py.Group):
        links = [name for name in group if re.fullmatch(r"data_\d{6,}", str(name))]
    whole = file.get(_FRAMES)
    is_here = isinstance(whole, h5py.Dataset) and whole.ndim in (3, 4) and whole.file == file
    if links and not is_here:
        return [f"entry/data/{name}" for name in sorted(links, key=lambda name: int(name[5:]))]
    if is_here:
        return [_FRAMES]
    arrays: list[str] = []
    file.visititems(lambda name, item: arrays.append(name) if _could_be_a_scan(item) else None)
    return [_FRAMES] if _could_be_a_scan(whole) or len(arrays) != 1 else arrays


def _could_be_a_scan(item: object) -> bool:
    return isinstance(item, h5py.Dataset) and item.ndim in (3, 4) and item.dtype.kind in "buifc"


@contextmanager
def _opened(file: h5py.File, name: str) -> Iterator[h5py.Dataset | None]:
    """Open an array of frames. Gives None if HDF5 finds none under this name."""
    with ExitStack() as stack:
        dataset = None
        with suppress(SourceError, *HDF5_ERRORS):
            dataset = file.get(name)
            # HDF5 cannot follow a link that was made on Windows, nor open a file that its writer has marked.
            if dataset is None and isinstance(link := file.get(name, getlink=True), h5py.ExternalLink):
                beside = Path(file.filename).with_name(PureWindowsPath(link.filename).name)
                dataset = stack.enter_context(open_hdf5(beside)).get(link.path)
            if isinstance(dataset, h5py.Dataset) and dataset.is_virtual:
                dataset = _without_windows_names(dataset, stack)
        yield dataset if isinstance(dataset, h5py.Dataset) and dataset.ndim > 2 else None


def _without_windows_names(dataset: h5py.Dataset, stack: ExitStack) -> h5py.Dataset:
    """Make a virtual data set readable if it names its sources by Windows paths.

    The same mappings go into a scratch file, with the files beside the master in place of those paths.
    """
    own = dataset.id.get_create_plist()
    names = map(own.get_virtual_filename, range(own.get_virtual_count()))
    if not any(ntpath.splitdrive(name)[0] and not os.path.isabs(name) for name in names):
        return dataset
    sources, holder = dataset.virtual_sources(), Path(dataset.file.filename)
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_fill_value(np.array(dataset.fillvalue, dataset.dtype))
    for target, name, inner, selected in sources:
        beside = holder.parent / (PureWindowsPath(name).name if PureWindowsPath(name).drive else name)
        if selected.get_select_type() == h5py.h5s.SEL_ALL:  # it has no shape until its file is opened
            selected = h5py.h5s.create_simple((target.get_select_npoints(),))
        settings.set_virtual(target, os.fsencode(holder if name == "." else beside), inner.encode(), selected)
    stand_in = Path(stack.enter_context(TemporaryDirectory())) / "virtual.h5"
    with h5py.File(stand_in, "w", locking=False) as file:
        h5py.h5d.create(file.id, b"frames", dataset.id.get_type(), dataset.id.get_space(), settings)
    return stack.enter_context(open_hdf5(stand_in))["frames"]


def _channel_index(file: h5py.File, channel: str | int) -> int:
    names = []
    if "entry/data/channel" in file:
        names = [_text(name) for name in np.ravel(file["entry/data/channel"][()])]
    return names.index(str(channel)) if str(channel) in names else int(channel)


def _companions(file: h5py.File, first_file: Path, stack: ExitStack) -> Iterator[h5py.File]:
    """Yield a master's companions, open, the one that takes precedence first."""
    master = Path(file.filename)
    with suppress(*HDF5_ERRORS):
        yield file["entry/instrument/electron_microscope"].file
    stems = [master.with_name(re.sub(r"(_master)?\.[^.]*$", "", master.name))]
    if found := re.fullmatch(r"(.+)_data_\d{6,}\.h5", first_file.name):
        stems.append(first_file.with_name(found[1]))
    for path in (Path(f"{stem}{ending}") for ending in ("_em_metadata.h5", ".h5") for stem in stems):
        if path != master and path.is_file():
            with suppress(SourceError):
                yield stack.enter_context(open_hdf5(path))


def _companion_raster(companion: h5py.File) -> list[Any]:
    if isinstance(stem := companion.get("STEM Metadata"), h5py.Group) and _SCAN not in companion:
        return [stem.attrs.get(f"NumPixels{axis}") for axis in "YX"]
    return [_value(companion, f"regular_scan/n_pixels_{axis}") for axis in "yx"]


def _says_serpentine(companion: h5py.File, rows: int) -> bool:
    kind, pattern = (
        _text(_value(companion, name)).lower() for name in ("scan_type", "regular_scan/scan_pattern")
    )
    repeats = _value(companion, "regular_scan/n_frames")
    is_repeated = isinstance(repeats, np.number) and repeats > 1
    if is_repeated and (rows % 2 or rows != _value(companion, "regular_scan/n_pixels_y")):
        return False
    return pattern == "serpentine" and kind in ("", "regular")


def _value(companion: h5py.File, name: str) -> Any:
    item = companion.get(f"{_SCAN}/{name}")
    return np.ravel(item[()])[0] if isinstance(item, h5py.Dataset) and item.size == 1 else None


def _text(value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return value.strip() if isinstance(value, str) else ""


def _as_raster(given: Any) -> tuple[int, int] | None:
    with suppress(TypeError, ValueError, OverflowError):
        rows, columns = (np.asarray(size).item() for size in given)
        if min(rows, columns) >= 1 and rows % 1 == columns % 1 == 0:
            return int(rows), int(columns)
    return None
