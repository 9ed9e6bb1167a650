"""Files that this project wrote must open for ever. Never change or remove one: add another."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from acquisitions import names_in
from merlins import files_in, in_rows, records_of, write_recording
from qem_files import body_of, flip_bit

import qem_dask

FOLDER = Path(__file__).parent / "frozen"
CASES = [
    (codec, dtype) for codec in ("standard", "compact") for dtype in ("uint8", "uint16", "uint32", "wide")
]


def counts(dtype):
    """By arithmetic alone, since a random generator may change. Pixel 0 is flagged."""
    frame, pixel = np.indices((2100, 10), np.uint64)
    noise = (frame * frame * 2654435761 + pixel * frame * 40503) >> 9
    draws = [
        0,
        7,
        noise % 251 == 0,
        noise % 2 & noise % 3,
        noise % 13,
        40 + noise % 9,
        noise % 97 * (noise % 11 == 0),
    ]
    large = (
        [noise % 5 * 40, 200 + noise % 50]
        if dtype == "uint8"
        else [30000 + noise % 200, noise % 65536 * (noise % 7 == 0)]
    )
    data = np.choose(pixel.astype(int), [np.uint64(draw) for draw in [*draws, *large, noise % 3]])
    data = data.astype(np.uint32 if dtype == "wide" else dtype)
    data[:, 0] = np.iinfo(data.dtype).max
    if dtype == "wide":
        data[-1, -1] = 2**31
    return data.reshape(30, 70, 2, 5)


def typed_values(dtype):
    """Negative numbers, and in a float type fractions, a NaN and a negative zero."""
    values = (counts("uint16")[:9].astype(np.int64) - 3).astype(dtype)
    if values.dtype.kind == "f":
        values /= 8
        values[0, :2, 1, 1] = np.nan, -0.0
    return values


def stepped_values(dtype):
    """Pixels that take every step of the compact codec that their type has."""
    values = counts("uint16")[:9].astype(np.int64)
    values[..., 0, 4] -= 3
    values[..., 1, 2] *= -5
    values[..., 1, 3] *= 2**40 if dtype == "int64" else 1
    values = values.astype(dtype)
    if values.dtype.kind == "f":
        values[..., 0, 0] = np.nan
        values[..., 1, 0] /= 8
        values[..., 1, 3] /= -7
        values[0, :2, 0, 2:4] = np.nan, -0.0
    return values


def multiple_values(dtype):
    """Pixels that take every step of version 3, which adds multiples of a unit."""
    values = stepped_values(dtype)
    values[..., 1, 1] *= 0.37
    values[..., 1, 4] = np.sqrt(values[..., 1, 4] + 2)
    values[..., 0, 1] = values[..., 1, 4].astype(np.float16)
    values[1, :2, 1, 1] = np.nan, -0.0
    return values


def expected_in(name):
    """Give the values of a frozen file."""
    codec, _, kind = name.removesuffix(".qem").rpartition("-")
    first_frames = counts("uint16")[:4, :6]
    if codec in ("dectris", "amended"):
        return first_frames if codec == "dectris" else first_frames.reshape(6, 4, 2, 5)
    if codec == "merlin":  # the last flyback was never recorded
        return np.pad(counts("uint8")[0, :27], ((0, 1), (0, 0), (0, 0))).reshape(4, 7, 2, 5)
    if codec.startswith("compact-v"):
        return stepped_values(kind) if codec == "compact-v2" else multiple_values(kind)
    return typed_values(kind) if codec.endswith("lanes") else counts(kind)


def write(path, codec, dtype, **options):
    flags = np.arange(10).reshape(2, 5) == 0
    return qem_dask.convert(counts(dtype), path, codec=codec, mask=flags, voltage_kv=80, **options).output


@pytest.mark.parametrize(("codec", "dtype"), CASES)
def test_a_frozen_file_opens_whole(codec, dtype, backend_name):
    path, expected = FOLDER / f"{codec}-{dtype}.qem", counts(dtype)
    assert qem_dask.verify(path, expected, backend=backend_name).counts_compared == expected.size
    scan = qem_dask.load(path, backend=backend_name)
    assert (scan.dtype, scan.calibration.voltage_kv, scan.valid.sum()) == (expected.dtype, 80, 9)
    assert np.array_equal(scan[...], expected)


@pytest.mark.parametrize(("codec", "dtype"), CASES)
def test_the_same_counts_still_give_the_same_body(codec, dtype, backend_name, tmp_path):
    written = write(tmp_path / "again.qem", codec, dtype, backend=backend_name)
    assert body_of(written) == body_of(FOLDER / f"{codec}-{dtype}.qem")


@pytest.mark.parametrize(
    "name",
    [
        "typed-lanes-int8",
        "typed-lanes-float32",
        "wide-lanes-float64",
        "compact-v2-float32",
        "compact-v2-float64",
    ],
)
def test_a_frozen_file_of_another_type_opens_whole(name, backend_name):
    scan, expected = qem_dask.load(FOLDER / f"{name}.qem", backend=backend_name), expected_in(name)
    assert (scan.dtype, scan[...].tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize("kind", ["v2-int16", "v2-int64", "v3-float32", "v3-float64"])
def test_a_frozen_file_with_steps_opens_whole_and_is_written_again(kind, backend_name, tmp_path):
    path = FOLDER / f"compact-{kind}.qem"
    expected = expected_in(path.name)
    scan = qem_dask.load(path, backend=backend_name)
    assert (scan.dtype, scan[...].tobytes()) == (expected.dtype, expected.tobytes())
    written = qem_dask.convert(expected, tmp_path / "again.qem", codec="compact", backend=backend_name).output
    assert body_of(written) == body_of(path)


def test_an_acquisition_that_the_first_release_converted_can_be_looked_after(tmp_path):
    path, expected = Path(shutil.copy(FOLDER / "dectris-0.1.0.qem", tmp_path)), counts("uint16")[:4, :6]
    facts = qem_dask.info(path)
    assert (facts["complete"], facts["verified_earlier"], facts["flagged_pixels"]) == (True, None, 1)

    whole = path.read_bytes()
    qem_dask.protect(path)
    flip_bit(path, -10)
    qem_dask.repair(path)
    assert path.read_bytes() == whole

    assert qem_dask.amend(path, voltage_kv=80).changes["voltage_kv"] == {"earlier": 300, "now": 80}
    master = qem_dask.restore(path, tmp_path / "back").output
    assert {"scan_master.h5", "scan.h5"} < set(names_in(master.parent))
    for each in (path, master):
        assert np.array_equal(qem_dask.open(each)[...], expected)


def write_merlin(folder):
    records = records_of(counts("uint8")[0, :27], in_rows(7, 7, 7, 7)[:-1], depth=6)
    return write_recording(folder, "scan", records, ScanX=6, ScanY=4)


@pytest.mark.filterwarnings("ignore::qem_dask.QemWarning")
def test_a_merlin_scan_without_its_last_flyback_verifies_and_is_restored(tmp_path):
    pytest.importorskip("rsciio.quantumdetector")
    path, source = shutil.copy(FOLDER / "merlin-flyback.qem", tmp_path), write_merlin(tmp_path / "night")
    assert qem_dask.verify(path, source).complete
    assert qem_dask.restore(path, tmp_path / "back").verified
    assert files_in(tmp_path / "back") == files_in(source.parent)


def test_an_amended_file_keeps_its_counts_and_its_earlier_values():
    path = FOLDER / "amended-0.2.0.qem"
    facts = qem_dask.info(path)
    assert (facts["calibration"]["voltage_kv"], facts["amendments"][0]["earlier"]["voltage_kv"]) == (80, 300)
    assert [note["text"] for note in facts["notes"]] == ["Grid 3"]
    assert np.array_equal(qem_dask.open(path)[...], counts("uint16")[:4, :6].reshape(6, 4, 2, 5))
