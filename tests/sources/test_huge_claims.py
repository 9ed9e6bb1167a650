"""Small files that claim huge sizes are refused at once. One process tries them all, under a cap."""

import base64
import io
import json
import struct
import subprocess
import sys
import zipfile
import zlib

import h5py
import numpy as np
import pytest
from acquisitions import SPECIFIC, write_acquisition
from detectors import write_blockfile, write_dm, write_empad, write_merlin, write_mrc
from layouts import counts, edit
from qem_files import join, split

import qem_dask

zarr = pytest.importorskip("zarr", "3")
pytest.importorskip("rsciio.blockfile")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps the memory of a process")
SCAN = counts(4, 4, detector=(8, 8))
# The limit on processor time is the kernel's, so it also ends a loop within a library.
TRY_EACH = """
import os, resource, signal, sys
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its buffers for each core would count against the limit
import qem_dask
resource.setrlimit(resource.RLIMIT_DATA, (1536 * 2**20,) * 2)
for path in sys.argv[1:]:
    for allowed in (False, True):
        print(path, end="\\t", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 10)
        try:
            if path.endswith(".qem"):
                qem_dask.restore(path, path + ".back", backend="cpu", progress=False)
            else:
                qem_dask.convert(path, allow_incomplete=allowed, backend="cpu", progress=False)
            print("accepted")
        except qem_dask.QemError as error:
            print("out of memory" if "MemoryError" in str(error) or "allocate" in str(error) else "refused")
"""


def patched(path, offset, layout, *values):
    content = bytearray(path.read_bytes())
    struct.pack_into(layout, content, offset, *values)
    path.write_bytes(content)
    return path


def npy(path, shape):
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<u2", "fortran_order": False, "shape": shape})
        file.write(bytes(4096))
    return path


def store(path, shape, chunks, **layout):
    """It has its first chunk and its last."""
    array = zarr.create_array(path, shape=shape, chunks=chunks, dtype="u1", **layout)
    array[(0,) * len(shape)] = array[(-1,) * len(shape)] = 1
    return path


def store_with(path, name, changes):
    group = zarr.open_group(path)
    group.create_array("scan", data=SCAN, chunks=(2, 2, 8, 8), dimension_names=["y", "x", "ky", "kx"])
    group.create_array("y", data=np.arange(4.0))
    metadata = path / name / "zarr.json"
    metadata.write_text(json.dumps(json.loads(metadata.read_text()) | changes))
    return path


def grid(*lengths):
    return {"chunk_grid": {"name": "regular", "configuration": {"chunk_shape": lengths}}}


def hdf5(path, shape, chunks):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("scan", shape, "u1", chunks=chunks)
        if chunks:
            dataset[(-1,) * len(shape)] = 1
    return path


def dm_with_tag(path, *words):
    tag = b"\x15\0\0%%%%" + struct.pack(f">{len(words)}i", *words)
    path.write_bytes(struct.pack(">IIIHI", 3, len(tag) + 6, 1, 0, 2**31 - 1) + tag + bytes(64))
    return path


def empad(folder, side):
    folder.mkdir()
    path = write_empad(folder / "scan.xml", counts(1, 2, detector=(128, 128), dtype=np.float32))
    path.write_text(path.read_text().replace("_x>2<", f"_x>{side}<").replace("_y>1<", f"_y>{side}<"))
    return path


def sources(folder):
    yield npy(folder / "negative.npy", (-1, 8, 16, 16))
    yield npy(folder / "twice_negative.npy", (-2, -2, 16, 16))
    yield npy(folder / "vast.npy", (2**40, 2**40, 16, 16))
    yield patched(npy(folder / "long_header.npy", (1, 1, 8, 8)), 6, "<BBI", 2, 0, 2**32 - 1)
    yield store(folder / "tiny_chunks.zarr", (128,) * 4, (1,) * 4)
    yield store(folder / "many_frames.zarr", (16000, 16000, 8, 8), (1, 1, 8, 8))
    yield store(folder / "most_frames.zarr", (4096, 4096, 64, 64), (1, 1, 64, 64))
    yield store(folder / "by_pixel.zarr", (512, 512, 4096, 4096), (512, 512, 1, 1))
    yield store(folder / "shards.zarr", (128,) * 4, (1,) * 4, shards=(8,) * 4)
    yield store_with(folder / "vast_chunk.zarr", "scan", grid(*[2**20] * 4))
    yield store_with(folder / "no_chunk.zarr", "scan", grid(0, 0, 0, 0))
    yield store_with(folder / "vast.zarr", "scan", {"shape": [2**70, 2**70, 8, 8]})
    yield hdf5(folder / "tiny_chunks.h5", (128,) * 4, (1,) * 4)
    yield hdf5(folder / "most_frames.h5", (4096, 4096, 64, 64), (1, 1, 64, 64))
    yield hdf5(folder / "contiguous.h5", (4096, 4096, 512, 512), None)
    master = write_acquisition(folder, SCAN.reshape(16, 8, 8))
    yield edit(master, {f"{SPECIFIC}/ntrigger": 2**23 + 1, f"{SPECIFIC}/nimages": 2**23 + 3})
    yield patched(write_mrc(folder / "vast.mrc", SCAN), 0, "<3i", *[2**31 - 1] * 3)
    yield patched(write_mrc(folder / "negative.mrc", SCAN), 0, "<3i", 8, -8, -16)
    yield patched(write_mrc(folder / "early.mrc", SCAN), 92, "<i", -2048)
    yield patched(write_blockfile(folder / "vast.blo", SCAN.astype("u1")), 20, "<4H", 4000, 0, 65535, 65535)
    yield patched(write_blockfile(folder / "long_note.blo", SCAN.astype("u1")), 8, "<I", 2**32 - 1)
    yield write_merlin(folder / "planned.mib", SCAN, header={"Frames in Acquisition (Number)": 10**30 + 1})
    yield empad(folder / "empad", 10**9)
    yield dm_with_tag(folder / "empty_strings.dm3", 4, 20, 18, 0, 2**31 - 1)
    yield dm_with_tag(folder / "empty_structs.dm3", 5, 20, 15, 0, 0, 2**31 - 1)
    vast = write_dm(folder / "vast.dm4", SCAN)
    vast.write_bytes(
        vast.read_bytes().replace(struct.pack(">QQ", 1, 5) + b"\4\0\0\0", struct.pack(">QQI", 1, 5, 127))
    )
    yield vast


def record(content, **keys):
    return {"name": "x", "encoding": "zlib+base64", "data": base64.b64encode(content).decode()} | keys


def with_embedded(copy, path, change):
    """`change` makes the new content of the last file in the extension from the old."""
    header, body = split(copy)
    files = header["scientific_metadata"]["extensions"]["qem_dask"]["embedded"]
    content = change(zlib.decompress(base64.b64decode(files[-1]["data"])))
    files[-1] = record(zlib.compress(content, 1), name=files[-1]["name"], role=files[-1]["role"])
    return join(path, header, body)


def remainder_with(**changes):
    def change(content):
        first, _, rest = content.partition(b"\n")
        return json.dumps(json.loads(first) | changes).encode() + b"\n" + rest + bytes(2**22)

    return change


def overlapping_zip(content):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("large", bytes(2**22))
        archive.filelist *= 2000
    return buffer.getvalue()


def copies(folder):
    acquisition = qem_dask.convert(write_acquisition(folder, SCAN, stem="whole")).output
    zeros = zlib.compress(bytes(2**27), 1)
    header, body = split(acquisition)
    yield join(folder / "shape.qem", header | {"shape": [2**24 - 1] * 4}, body)
    yield join(folder / "body.qem", header | {"bytes": 2**62}, body)
    yield patched(join(folder / "header.qem", header, body), 8, "<QQ", 2**40, 2**40 + 56)
    header["metadata"]["source_companion_files"] = [record(zeros, name=str(number)) for number in range(14)]
    yield join(folder / "companions.qem", header, body)
    yield with_embedded(acquisition, folder / "shards.qem", lambda old: b"[" + b"[]," * 2**25 + b"0]")
    np.save(folder / "whole.npy", SCAN)
    plain = qem_dask.convert(folder / "whole.npy", folder / "plain.qem").output
    yield with_embedded(plain, folder / "bytes.qem", remainder_with(bytes=2**42))
    gaps = remainder_with(shape=[2**20, 8, 8], strides=[2**21, 16, 2], bytes=2**41 - 2**21 + 256)
    yield with_embedded(plain, folder / "gaps.qem", gaps)
    zarr.create_array(folder / "whole.zarr", data=SCAN)
    stored = qem_dask.convert(folder / "whole.zarr", folder / "stored.qem").output
    yield with_embedded(stored, folder / "zip.qem", overlapping_zip)


@pytest.mark.parametrize("inputs", [sources, pytest.param(copies, marks=pytest.mark.slow)])
def test_they_are_refused_within_seconds_and_little_memory(tmp_path, inputs):
    paths = list(map(str, inputs(tmp_path)))
    run = subprocess.run(
        [sys.executable, "-c", TRY_EACH, *paths], capture_output=True, text=True, timeout=300
    )
    verdicts = [line.split("\t") for line in run.stdout.splitlines()]
    assert [each for each in verdicts if each[1] != "refused"] == [], run.stderr[-3000:]
    assert len(verdicts) == 2 * len(paths)
