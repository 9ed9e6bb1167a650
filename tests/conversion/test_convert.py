"""Conversion from end to end."""

import base64
import hashlib
import subprocess
import sys
import zlib

import faults
import h5py
import numpy as np
import pytest
from acquisitions import names_in, poisson, shard_of, write_acquisition
from hypothesis import given, settings
from hypothesis import strategies as st
from qem_files import body_of, body_offset, header_of
from systems import IS_WINDOWS, lists_sockets, literal, needs_symlinks, posix_only

import qem_dask
from qem_dask import OutputError, QemWarning, SourceError

MARKER = 2**32 - 1


@pytest.mark.parametrize("name", ["arina-binned/test_arina", "arina-empty/test_00"])
def test_real_acquisitions_convert_and_verify(shared, backend_name, name, tmp_path):
    master = shared / "real" / f"{name}_master.h5"
    report = qem_dask.convert(master, tmp_path / "real.qem", verify=True, backend=backend_name)
    with h5py.File(shard_of(master, 1)) as file:
        expected = file["entry/data/data"][...]
    assert (report.verified, report.complete, report.counts_compared) == (True, True, expected.size)
    scan = qem_dask.open(report.output)
    assert scan.dtype == np.uint32
    assert np.array_equal(scan[...].reshape(expected.shape), expected)


@settings(max_examples=12)
@given(
    seed=st.integers(0, 999),
    dtype=st.sampled_from([np.uint8, np.uint16, np.uint32, np.int16, np.float32]),
    frames=st.sampled_from([1, 511, 512, 513, 1100]),
    detector=st.sampled_from([(1, 1), (3, 5), (9, 7)]),
    shard_frames=st.sampled_from([97, 512, 700]),
)
def test_every_backend_writes_the_reference_body(
    backend_name, tmp_path_factory, seed, dtype, frames, detector, shard_frames
):
    folder, data = tmp_path_factory.mktemp("scan"), poisson((1, frames, *detector), dtype, seed)
    master = write_acquisition(folder, data, shard_frames)
    with pytest.MonkeyPatch.context() as patch:
        faults.swap(patch.setattr, "chunk frames", 1024)
        report = qem_dask.convert(master, verify=True, backend=backend_name)
        expected = qem_dask.convert(data, folder / "reference.qem", backend="oracle")
    assert body_of(report.output) == body_of(expected.output)
    assert np.array_equal(qem_dask.open(report.output, backend=backend_name)[...], data)


@pytest.mark.parametrize(
    "dtype", ["int8", "int16", "int32", "int64", "uint64", "float16", "float32", "float64"]
)
def test_typed_lanes_keep_every_bit(tmp_path, backend_name, dtype):
    data = np.frombuffer(np.random.default_rng(0).bytes(600 * 12 * np.dtype(dtype).itemsize), dtype)
    data = data.reshape(20, 30, 3, 4)
    report = qem_dask.convert(
        data, tmp_path / "typed.qem", codec="standard", verify=True, backend=backend_name
    )
    found = qem_dask.open(report.output, backend=backend_name)[...]
    assert (report.codec, found.dtype, found.tobytes()) == ("typed-lanes", data.dtype, data.tobytes())


def test_an_empty_typed_payload_gets_its_one_byte(tmp_path, backend_name):
    report = qem_dask.convert(
        np.zeros((2, 2, 3, 3), "f4"), tmp_path / "z.qem", verify=True, backend=backend_name
    )
    assert header_of(report.output)["chunks"][0]["payload_bytes"] == 1


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize(
    ("pixel", "last_value", "codec"),
    [
        ((0, 0), 65535, "standard"),
        ((0, 0), 65536, "typed-lanes"),
        ((0, 0), MARKER, "typed-lanes"),
        ((1, 2), 7, "typed-lanes"),
        ((2, 3), MARKER, "typed-lanes"),
    ],
)
def test_uint32_is_narrowed_unless_one_value_does_not_fit(tmp_path, backend_name, pixel, last_value, codec):
    data, mask = poisson((30, 50, 4, 5), np.uint32), np.zeros((4, 5), np.uint32)
    mask[1, 2] = mask[2, 3] = 16
    data[..., 1, 2] = MARKER
    data[-1, -1, *pixel] = last_value
    report = qem_dask.convert(
        write_acquisition(tmp_path, data, 400, mask=mask), verify=True, backend=backend_name
    )
    scan, header = qem_dask.open(report.output, backend=backend_name), header_of(report.output)
    assert (report.codec, scan.dtype) == (codec, np.uint32)
    assert np.array_equal(scan[...], data)
    assert np.array_equal(scan[..., 1, :], data[..., 1, :])
    assert np.array_equal(scan.valid, mask == 0)
    assert report.saturated_counts == (pixel == (0, 0) and last_value == MARKER)
    narrowing = ["exact_integer_narrowing", "flagged_marker_zeroing"] if codec == "standard" else []
    assert [record["operation"] for record in scan.metadata["processing"]] == ["lossless_storage", *narrowing]
    assert header["metadata"]["flagged_markers_stored_as_zero"] == (1500 if narrowing else 0)
    assert header["metadata"]["file_counts_exact"] == (not narrowing)
    assert not [name for name in names_in(tmp_path) if "partial" in name or "journal" in name]


@pytest.mark.parametrize(("highest", "stored"), [(255, "uint8"), (256, "uint16")])
def test_narrow_stores_uint8_when_the_maximum_allows(tmp_path, backend_name, highest, stored):
    data = poisson((4, 4, 5, 5))
    data[-1, -1, -1, -1] = highest
    report = qem_dask.convert(
        write_acquisition(tmp_path, data), narrow=True, verify=True, backend=backend_name
    )
    scan = qem_dask.open(report.output)
    assert (header_of(report.output)["dtype"], scan.dtype) == (stored, np.uint16)
    assert (scan.metadata["processing"][-1]["operation"] == "exact_integer_narrowing") == (stored == "uint8")
    assert np.array_equal(scan[...], data)


def test_the_header_carries_the_master_and_the_source_hashes(tmp_path, backend_name, short_chunks):
    master = write_acquisition(tmp_path, poisson((30, 50, 4, 4)), 400)
    report = qem_dask.convert(master, source_hashes=True, backend=backend_name)
    assert report.output == tmp_path / "scan.qem"
    metadata = header_of(report.output)["metadata"]
    assert zlib.decompress(base64.b64decode(metadata["source_master_file"]["data"])) == master.read_bytes()
    files = [master, *(shard_of(master, number) for number in range(1, 5))]
    listed = [{key: each[key] for key in ("name", "bytes", "sha256")} for each in metadata["source_files"]]
    assert listed == [
        {
            "name": file.name,
            "bytes": file.stat().st_size,
            "sha256": hashlib.sha256(file.read_bytes()).hexdigest(),
        }
        for file in files
    ]
    assert body_offset(report.output) <= 8192


def test_a_dry_run_gives_the_exact_size_and_writes_nothing(tmp_path, small_segments, short_chunks):
    master = write_acquisition(tmp_path, poisson((30, 50, 9, 9)), 400)
    before = names_in(tmp_path)
    dry = qem_dask.convert(master, dry=True)
    assert names_in(tmp_path) == before
    output = qem_dask.convert(master).output
    body = body_of(output)
    digests = [
        hashlib.sha256(body[at : at + small_segments]).hexdigest()
        for at in range(0, len(body), small_segments)
    ]
    assert len(digests) > 2
    assert (dry.output_bytes, list(dry.body_sha256)) == (output.stat().st_size, digests)


def test_a_larger_result_is_kept_with_a_warning_or_declined(tmp_path):
    master = write_acquisition(tmp_path, np.random.default_rng(0).poisson(50, (16, 16, 32, 32)).astype("u2"))
    with pytest.warns(QemWarning, match="--codec compact"):
        declined = qem_dask.convert(master, codec="standard", skip_larger=True)
    assert (declined.status, declined.complete) == ("declined", False)
    assert names_in(tmp_path) == ["scan_data_000001.h5", "scan_master.h5"]
    with pytest.warns(QemWarning, match="--skip-larger"):
        assert qem_dask.convert(master, codec="standard").output.stat().st_size > declined.source_bytes


def test_an_output_is_replaced_only_on_request_and_only_by_a_whole_file(tmp_path):
    data, output = poisson((4, 4, 5, 5)), tmp_path / "scan.qem"
    master = write_acquisition(tmp_path, data, 8)
    output.write_bytes(b"old")
    with pytest.raises(OutputError, match=r"scan\.qem.*--overwrite"):
        qem_dask.convert(master)
    intact = shard_of(master, 2).read_bytes()
    with h5py.File(shard_of(master, 2), "r+") as file:
        chunk = file["entry/data/data"].id.read_direct_chunk((3, 0, 0))[1]
        file["entry/data/data"].id.write_direct_chunk((3, 0, 0), chunk[:16] + b"\xff" * (len(chunk) - 16))
    with pytest.raises(SourceError, match=r"scan_data_000002\.h5\D+3\D+11\b"):
        qem_dask.convert(master, overwrite=True)
    assert output.read_bytes() == b"old"
    assert len(names_in(tmp_path)) == 4
    shard_of(master, 2).write_bytes(intact)
    qem_dask.convert(master, overwrite=True)
    assert np.array_equal(qem_dask.open(output)[...], data)


@pytest.mark.parametrize(
    "way",
    ["master", "shard", pytest.param("symlink", marks=needs_symlinks), "hard link", "mask", "another scan"],
)
def test_no_flag_lets_an_output_take_a_sources_place(tmp_path, way):
    master, mask = write_acquisition(tmp_path, poisson((2, 2, 3, 3))), tmp_path / "mask.npy"
    np.save(mask, np.zeros((3, 3)))
    if way == "symlink":
        (tmp_path / "symlink").symlink_to(shard_of(master, 1))
    (tmp_path / "hard link").hardlink_to(master)
    other = write_acquisition(tmp_path, poisson((2, 2, 3, 3)), stem="other")
    out = {"master": master, "shard": shard_of(master, 1), "mask": mask, "another scan": other}.get(
        way, tmp_path / way
    )
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(OutputError, match=literal(out.name)):
        qem_dask.convert(master, out, mask=mask, overwrite=True)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


ON_ONE_MACHINE = """
import sys, psutil, qem_dask
assert qem_dask.convert(sys.argv[1], verify=True).verified
print(psutil.Process().net_connections(), "distributed" in sys.modules)
"""


@pytest.mark.slow
@lists_sockets
def test_one_machine_opens_no_port_and_does_not_import_distributed(tmp_path):
    master = write_acquisition(tmp_path, poisson((2, 2, 3, 3)))
    printed = subprocess.check_output([sys.executable, "-c", ON_ONE_MACHINE, master], text=True)
    assert printed.split() == ["[]", "False"]


def test_an_unusable_gpu_is_explained(monkeypatch, fresh_backends):
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setitem(sys.modules, "wgpu", None)
    with pytest.warns(QemWarning, match="CuPy"):
        assert qem_dask.convert(poisson((40, 40, 3, 3)), dry=True).backend == "cpu"
    with pytest.raises(qem_dask.WorkerError, match="CuPy"):
        qem_dask.convert(poisson((2, 2, 3, 3)), dry=True, backend="cuda")


def test_auto_takes_a_gpu_that_works(gpu):
    assert qem_dask.convert(poisson((2, 2, 3, 3)), dry=True).backend == "cuda"


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("last_value", [1, 70_000])
def test_the_graphs_give_the_same_results_as_convert_and_verify(tmp_path, last_value):
    data = poisson((30, 50, 4, 5), np.uint32)
    data[-1, -1, 0, 0] = last_value
    master = write_acquisition(tmp_path, data, 400)
    graph = qem_dask.conversion_graph(master, tmp_path / "plain.qem")
    assert not (tmp_path / "plain.qem").exists()
    assert (
        graph.compute(scheduler="threads").output.read_bytes() == qem_dask.convert(master).output.read_bytes()
    )
    verdict = qem_dask.verification_graph(tmp_path / "plain.qem", master).compute(scheduler="threads")
    assert verdict.counts_compared == data.size


@posix_only("such meaning: it drops `link/..` unread")
def test_a_path_that_steps_out_of_a_link_means_what_it_means_to_the_system(tmp_path):
    write_acquisition(tmp_path, poisson((2, 2, 4, 4)))
    master = write_acquisition(tmp_path / "far", poisson((3, 3, 4, 4)))
    (master.parent / "inner").mkdir()
    (tmp_path / "link").symlink_to(master.parent / "inner")
    report = qem_dask.convert(tmp_path / "link" / ".." / master.name)
    assert (report.shape[:2], report.output) == ((3, 3), master.with_name("scan.qem"))


def test_a_mask_may_lie_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if IS_WINDOWS else "HOME", str(tmp_path))
    np.save(tmp_path / "mask.npy", np.eye(4))
    report = qem_dask.convert(poisson((2, 2, 4, 4)), "~/scan.qem", mask="~/mask.npy")
    assert np.array_equal(qem_dask.open(report.output).valid, np.eye(4) == 0)


def test_an_array_is_not_offered_what_only_a_file_can_use():
    with pytest.raises(SourceError, match="3x3") as refusal:
        qem_dask.convert(poisson((8, 4, 4)), dry=True, scan_shape="3x3")
    assert "--allow-incomplete" not in str(refusal.value)
