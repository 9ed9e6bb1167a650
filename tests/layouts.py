"""Sources in layouts other than the legacy sharded one, and the checks that their tests share."""

from tempfile import TemporaryDirectory

import h5py
import hdf5plugin
import numpy as np
import pytest
from acquisitions import DETECTOR, SPECIFIC, poisson, write_frames
from messages import assert_names
from qem_files import header_of

import qem_dask

BSLZ4 = dict(hdf5plugin.Bitshuffle(cname="lz4"))
DATA = "entry/data/data"
REGULAR = "scan_controller/regular_scan"


def counts(*leading, detector=(6, 8), dtype=np.uint16, seed=0):
    """Frames that all differ, so that one out of place shows."""
    data = poisson((*leading, *detector), dtype, seed)
    data[..., 0, 0] = np.arange(1, np.prod(leading) + 1).reshape(leading)
    return data


def flat(data):
    return data.reshape(-1, *data.shape[-2:])


def by_frame(data):
    return {"chunks": (1,) * (data.ndim - 2) + data.shape[-2:], **BSLZ4}


def write_file(path, arrays, libver=None, **storage):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "a", libver=libver) as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **storage)
    return path


def edit(path, changes):
    """Set data sets and links, or attributes given as path@name. None deletes."""
    with h5py.File(path, "a") as file:
        for key, value in changes.items():
            name, _, attribute = key.partition("@")
            if attribute:
                holder = file[name or "/"] if (name or "/") in file else file.create_group(name)
                holder, name = holder.attrs, attribute
            else:
                holder = file
            if name in holder:
                del holder[name]
            if value is not None:
                holder[name] = value
    return path


def write_virtual(path, name, shape, parts, dtype=np.uint16):
    """`parts` pair an index into the virtual data set with an h5py.VirtualSource."""
    layout = h5py.VirtualLayout(shape, dtype)
    for index, source in parts:
        layout[index] = source
    with h5py.File(path, "a") as file:
        file.create_virtual_dataset(name, layout, fillvalue=0)
    return path


def write_nxmx(folder, data, shard_frames=None, channels=("threshold_1",), **storage):
    """`data` is frames x channels x rows x columns. Without `shard_frames` it lies in the master."""
    master, storage = folder / "scan_master.h5", storage or by_frame(data)
    if shard_frames is None:
        write_file(master, {DATA: data}, **storage)
    else:
        parts = []
        for number, start in enumerate(range(0, len(data), shard_frames), 1):
            frames, name = data[start : start + shard_frames], f"scan_data_{number:06}.h5"
            write_frames(folder / name, frames, start + 1, **storage)
            parts.append((slice(start, start + len(frames)), h5py.VirtualSource(name, DATA, frames.shape)))
        write_virtual(master, DATA, data.shape, parts, data.dtype)
    masks = {
        f"{DETECTOR}/{name}_channel/pixel_mask": np.eye(*data.shape[2:], index, np.uint32)
        for index, name in enumerate(channels)
    }
    fields = {
        "entry/definition": "NXmx",
        "entry/data/channel": list(channels),
        "entry/data/image_id": np.arange(1, len(data) + 1),
        f"{DETECTOR}/data": h5py.SoftLink(f"/{DATA}"),
        f"{SPECIFIC}/ntrigger": len(data),
    }
    return edit(master, masks | fields)


def write_stem_companion(master, rows, columns, **attributes):
    attributes = {"NumPixelsY": rows, "NumPixelsX": columns, **attributes}
    return edit(master.with_name("scan.h5"), {f"STEM Metadata@{k}": [v] for k, v in attributes.items()})


def write_nxem_companion(master, rows, columns, fields=()):
    fields = {f"{REGULAR}/n_pixels_y": rows, f"{REGULAR}/n_pixels_x": columns, **dict(fields)}
    path = master.with_name("scan_em_metadata.h5")
    edit(
        master, {"entry/instrument/electron_microscope": h5py.ExternalLink(path.name, "/electron_microscope")}
    )
    return edit(path, {f"electron_microscope/{key}": value for key, value in fields.items()})


def assert_converts(source, expected, *, keep=(), out=None, backend="cpu", restores=True, **options):
    """The copy holds `expected` bit for bit, and `convert`, `verify` and the header name the same files.

    It also gives its source back.
    """
    report = qem_dask.convert(source, out, verify=True, overwrite=True, backend=backend, **options)
    scan = qem_dask.open(report.output, backend="cpu")
    assert (scan.shape, scan.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    assert scan[...].tobytes() == expected.astype(scan.dtype).tobytes()
    for verdict in (report, qem_dask.verify(report.output, source, via_hdf5=True, backend=backend)):
        assert (verdict.verified, verdict.counts_compared) == (True, expected.size)
        assert sorted(path.name for path in verdict.must_keep) == sorted(keep), verdict.left_out
        assert verdict.complete == (not keep)
    assert qem_dask.info(report.output)["complete"] == (not keep)
    if restores and backend == "cpu" and report.source:
        with TemporaryDirectory() as folder:
            restored = qem_dask.restore(report.output, folder)
            assert (restored.output.name, restored.counts_compared) == (source.name, expected.size)
            assert restored.lacks == report.left_out
    return report


def assert_refused(source, *facts, **options):
    """One error that names all these facts, and nothing left in the folder."""
    message = str(_refusal(source, **options))
    assert [fact for fact in facts if fact not in message] == [], message
    return message


def assert_damaged(source, *facts, **options):
    """The source is refused for good: waiting for more of it would not help."""
    return _assert_refused_as(qem_dask.SourceError, source, facts, options)


def assert_incomplete(source, *facts, **options):
    """The source is refused for lacking something that may yet arrive."""
    return _assert_refused_as(qem_dask.IncompleteSourceError, source, facts, options)


def _assert_refused_as(kind, source, facts, options):
    error = _refusal(source, **options)
    assert type(error) is kind, error
    assert_names(error, *facts)
    return str(error)


def _refusal(source, backend="cpu", **options):
    before = set(source.parent.iterdir())
    with pytest.raises(qem_dask.SourceError) as caught:
        qem_dask.convert(source, verify=True, backend=backend, **options)
    assert set(source.parent.iterdir()) == before
    return caught.value


def processing_of(report):
    return {each["operation"]: each for each in header_of(report.output)["scientific_metadata"]["processing"]}
