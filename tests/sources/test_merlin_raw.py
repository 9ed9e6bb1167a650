"""Merlin's raw mode. `make interop` runs these tests where LiberTEM is installed."""

import numpy as np
import pytest
from layouts import assert_converts
from merlins import assert_restores, counts_of, files_in, records_of, write_recording
from messages import raises_naming

import qem_dask

pytest.importorskip("rsciio.quantumdetector")
MODES = [(1, 1), (6, 1), (12, 1), (24, 1), (1, 4), (6, 4), (12, 4)]


def write_raw(folder, depth, chips, side=64, per_file=None):
    frames = counts_of(6, depth, (side, side) if chips == 1 else (2 * side, 2 * side))
    records = records_of(frames, depth=depth, chips=chips, raw=True)
    source = write_recording(folder, "scan", records, per_file, ScanX=3, ScanY=2)
    return source, frames.reshape(2, 3, *frames.shape[1:])


@pytest.mark.parametrize("per_file", [None, 4])
@pytest.mark.parametrize(("depth", "chips"), MODES)
def test_each_mode_converts_and_comes_back(tmp_path, depth, chips, per_file):
    source, expected = write_raw(tmp_path / "night", depth, chips, per_file=per_file)
    assert_restores(
        assert_converts(source, expected, restores=False).output, source.parent, tmp_path / "back"
    )


@pytest.mark.parametrize(("depth", "chips"), MODES)
def test_libertem_reads_the_same_counts(tmp_path, depth, chips):
    libertem = pytest.importorskip("libertem.api")
    from libertem.io.dataset.base import BufferedBackend
    from libertem.udf.raw import PickUDF

    # LiberTEM 0.16 steps from one 24-bit frame of a file to the next by only half a frame's bytes.
    source, _ = write_raw(tmp_path, depth, chips, side=256, per_file=1 if depth == 24 else 4)
    with libertem.Context.make_with("inline") as context:
        # Its default backend cannot map a small file of 1 or 24 bits.
        dataset = context.load("mib", path=str(source), io_backend=BufferedBackend())
        # LiberTEM's own type for 24 bits has 16.
        picking = type("Picking", (PickUDF,), {"get_preferred_input_dtype": lambda self: np.uint32})
        result = context.run_udf(dataset, picking(), roi=np.ones((2, 3), bool))
    ours = qem_dask.open(qem_dask.convert(source, verify=True).output)[...]
    assert ours.max() > 0.9 * (2**depth - 1)
    # LiberTEM leaves the rows as they are stored, the bottom one first.
    assert np.array_equal(result["intensity"].raw_data.reshape(ours.shape)[:, :, ::-1], ours)


def test_with_the_detector_transposed(tmp_path):
    source, expected = write_raw(tmp_path / "night", 6, 4, side=8)
    report = assert_converts(source, expected.swapaxes(2, 3), restores=False, axes="frame,kx,ky")
    assert_restores(report.output, source.parent, tmp_path / "back")


@pytest.mark.parametrize(
    ("old", "new", "fact"),
    [(b"ns,12,", b"ns,24,", "24"), (b"2x2", b"Nx1", "Nx1"), (b"ns,12,", b"ns,14,", "14")],
)
def test_an_unknown_layout_is_named_and_not_called_damage(tmp_path, old, new, fact):
    write_raw(tmp_path, 12, 4, side=8)
    (tmp_path / "scan.mib").write_bytes(files_in(tmp_path)["scan.mib"].replace(old, new))
    with raises_naming(qem_dask.SourceError, "scan.mib", fact) as raised:
        qem_dask.convert(tmp_path / "scan.mib")
    assert not isinstance(raised.value, qem_dask.IncompleteSourceError)


def test_a_24_bit_frame_that_could_not_be_restored_is_refused(tmp_path):
    source, _ = write_raw(tmp_path, 24, 1, side=8)
    (tmp_path / "scan.mib").write_bytes(files_in(tmp_path)["scan.mib"][:-2] + b"\x10\0")
    with raises_naming(qem_dask.SourceError, "scan.mib", "12"):
        qem_dask.convert(source)
