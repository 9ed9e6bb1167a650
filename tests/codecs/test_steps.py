"""The compact codec in other types than unsigned counts: every bit, equal bytes, and small files."""

import ctypes
import platform
from contextlib import contextmanager

import h5py
import hdf5plugin
import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from messages import raises_naming
from qem_files import body_of, header_of, rehash, split
from streams import every_kind_of_value

import qem_dask
from qem_dask.backends.cpu.kernels import CpuKernels
from qem_dask.codecs.kernels import DeviceMatrix
from qem_dask.codecs.steps import Steps, ValueType

TYPES = ["int8", "int16", "int32", "int64", "uint64", "float16", "float32", "float64"]
FLOAT8_TYPES = [f"float8_{kind}" for kind in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz", "e8m0fnu")]


@pytest.fixture(scope="module")
def bright(tmp_path_factory):
    """A twelfth of the preset's pixels, for a whole chunk."""
    master = qem_dask.simulate(tmp_path_factory.mktemp("bright"), preset="bright", scan_shape=(32, 64))
    return qem_dask.open(master)[..., ::4, ::3]


def compact(values, path, **options):
    return qem_dask.convert(values, path, codec="compact", overwrite=True, **options).output


def bits_a_count(values, tmp_path):
    return 8 * header_of(compact(values, tmp_path / "scan.qem", verify=True))["bytes"] / values.size


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("dtype", TYPES)
def test_every_bit_is_kept_and_every_backend_writes_the_same(tmp_path, backend_name, dtype):
    values = every_kind_of_value(dtype, (4, 400))
    values[1:3, :, 3] = 1  # so that chunks differ in their steps
    path = compact(values, tmp_path / "scan.qem", verify=True, backend=backend_name)
    assert header_of(path)["codec"] == f"qem-dask-compact-v{3 if dtype in ('float32', 'float64') else 2}"
    assert body_of(path) == body_of(compact(values, tmp_path / "cpu.qem", backend="cpu"))
    for scan in (qem_dask.open(path, backend=backend_name), qem_dask.load(path, backend=backend_name)):
        for index in (np.s_[...], np.s_[:, ::7, ::-1, 1::2], np.s_[3, 399], np.s_[1:, 5, 3, 2]):
            assert scan[index].tobytes() == values[index].tobytes()


@pytest.mark.parametrize("dtype", ["int8", "int16", "float16", *FLOAT8_TYPES])
def test_every_pattern_of_a_small_type_is_kept(tmp_path, backend_name, dtype):
    dtype = np.dtype(getattr(pytest.importorskip("ml_dtypes"), dtype) if dtype in FLOAT8_TYPES else dtype)
    # One frame, so that each value takes the first step that fits it.
    values = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype).reshape(1, 1, -1, 256)
    path = compact(values, tmp_path / "scan.qem", backend=backend_name)
    assert qem_dask.open(path, backend=backend_name)[...].tobytes() == values.tobytes()


@pytest.mark.usefixtures("short_chunks")
@pytest.mark.parametrize("dtype", ["int8", "int32", "float32"])
def test_products_are_those_of_the_values(tmp_path, backend_name, dtype):
    values = (poisson((3, 400, 5, 9), np.int64) - 2).astype(dtype)
    values[1, 200, 2] = np.array(-70_000).astype(dtype)
    exact, mask = values.astype(np.float64), np.tri(5, 9, dtype=bool)
    scan = qem_dask.load(compact(values, tmp_path / "a.qem"), backend=backend_name, keep_hot_pixels=True)
    assert np.array_equal(scan.virtual_image(mask), exact[..., mask].sum(axis=-1))
    assert not scan.virtual_image(np.zeros_like(mask)).any()
    assert np.allclose(scan.mean_pattern(), exact.mean(axis=(0, 1)))
    assert np.array_equal(scan.max_pattern(), exact.max(axis=(0, 1)))


@pytest.mark.parametrize("dtype", ["int8", "uint64", "float32"])
def test_export_changes_the_codec_both_ways(tmp_path, backend_name, dtype):
    master = write_acquisition(tmp_path, every_kind_of_value(dtype, (3, 200)), 250)
    direct = {
        codec: qem_dask.convert(master, tmp_path / f"{codec}.qem", codec=codec, backend=backend_name)
        for codec in ("standard", "compact")
    }
    assert direct["compact"].saturated_counts == direct["standard"].saturated_counts
    for start, goal in (("standard", "compact"), ("compact", "standard")):
        path = tmp_path / f"to-{goal}.qem"
        qem_dask.export(direct[start].output, path, codec=goal, verify=True, backend=backend_name)
        assert body_of(path) == body_of(direct[goal].output)


@pytest.mark.parametrize("dtype", TYPES)
def test_whole_counts_take_no_more_room_than_in_uint16(tmp_path, dtype):
    counts = poisson((32, 64, 12, 12))
    values = counts.astype(dtype)
    if values.dtype.kind == "f":  # flagged pixels
        values[..., 0, :3] = np.nan, -0.0, np.inf
    assert bits_a_count(values, tmp_path) < bits_a_count(counts, tmp_path) + 0.02


def test_a_lost_frame_of_nans_costs_little(tmp_path):
    values = poisson((32, 64, 12, 12), np.float32)
    whole = bits_a_count(values, tmp_path)
    values[5, 7] = np.nan
    assert bits_a_count(values, tmp_path) < whole + 0.15


@pytest.mark.parametrize(
    ("kind", "most_bits"), [("whole", 2.9), ("read noise", 3.9), ("analogue noise", 26.8)]
)
def test_the_bright_preset_in_other_types(tmp_path, bright, kind, most_bits):
    values = bright + np.random.default_rng(0).normal(0, 0 if kind == "whole" else 2, bright.shape)
    values = np.rint(values).astype(np.int16) if kind == "read noise" else values.astype(np.float32)
    assert bits_a_count(values, tmp_path) <= most_bits


SCALINGS = {
    "times a fraction": lambda counts, random: counts * counts.dtype.type(0.37),
    "over the highest": lambda counts, random: counts / counts.max(),
    "times a gain map": lambda counts, random: counts * random.normal(1, 0.05, counts.shape[2:]),
    "of either sign": lambda counts, random: (counts - 2) * -1e-9,
    "with a lost frame": lambda counts, random: np.insert(counts[:, 1:] / 3, 7, np.nan, axis=1),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("scaling", SCALINGS)
def test_scaled_counts_come_out_smaller_than_their_hdf5(tmp_path, bright, scaling, dtype):
    values = SCALINGS[scaling](bright[:16, :, 8:16].astype(dtype), np.random.default_rng(0)).astype(dtype)
    for filters in (hdf5plugin.Bitshuffle(), {"compression": "gzip"}):
        with h5py.File(tmp_path / "scan.h5", "w") as file:
            file.create_dataset("scan", data=values, chunks=(1, 8, *values.shape[2:]), **filters)
        report = qem_dask.convert(tmp_path / "scan.h5", overwrite=True)
        assert report.output_bytes < report.source_bytes
    assert 8 * header_of(report.output)["bytes"] / values.size < 6
    assert qem_dask.open(report.output)[...].tobytes() == values.tobytes()


def edges_of_multiples(dtype):
    """Make pixels that have 0 and a unit, and then one of its products that is some last places off."""
    limits, counts = np.finfo(dtype), np.array([0, 1, 2, 3, 1000, 65534, 65535, 65536], dtype)
    least_size = limits.tiny * 2.0 ** (limits.bits - 1)
    small = [limits.smallest_subnormal, limits.tiny, least_size / 3, least_size]
    with np.errstate(over="ignore"):
        products = counts[:, None] * np.array(
            [0.37, -0.1, *small, limits.max / 1000, limits.max / 65535], dtype
        )
    values = np.zeros((1, 3, products.size, 13), dtype)
    values[0, 1] = np.tile(products[1], len(counts))[:, None]
    bits = products.view(f"i{limits.bits // 8}").reshape(-1, 1) + np.arange(-6, 7, dtype="i1")
    values[0, 2] = bits.view(dtype)
    return values


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_at_the_edges_of_a_multiple_are_kept(tmp_path, backend_name, dtype):
    values = edges_of_multiples(dtype)
    path = compact(values, tmp_path / "scan.qem", backend=backend_name)
    assert qem_dask.open(path, backend=backend_name)[...].tobytes() == values.tobytes()
    assert body_of(path) == body_of(compact(values, tmp_path / "oracle.qem", backend="oracle"))


@contextmanager
def flushing_subnormals():
    """Set this thread's FTZ and DAZ flags, as a library built with -ffast-math does."""
    libm, usual = ctypes.CDLL("libm.so.6"), (ctypes.c_uint32 * 8)()
    libm.fegetenv(usual)
    libm.fesetenv((ctypes.c_uint32 * 8)(*usual[:7], usual[7] | 0x8040))  # the last word is MXCSR
    try:
        assert not np.finfo("float32").tiny / np.float32(2)
        yield
    finally:
        libm.fesetenv(usual)


@pytest.mark.skipif(
    (platform.machine(), platform.libc_ver()[0]) != ("x86_64", "glibc"),
    reason="It sets x86 flags through glibc.",
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_steps_are_the_same_where_subnormal_numbers_are_flushed(dtype):
    def lanes_and_values():
        steps = Steps.first_to_fit(value_type, kernels.find_misfits(matrix, value_type))
        units = kernels.find_units(matrix, steps)
        steps, back = steps.with_multiples(units), kernels.new_matrix(matrix.rows, matrix.columns)
        lanes = kernels.take_steps(matrix, steps, units)
        kernels.undo_steps(lanes, steps, back)
        return lanes.data.tobytes(), back.data.tobytes()

    kernels, value_type, limits = CpuKernels("cpu"), ValueType.of(np.dtype(dtype)), np.finfo(dtype)
    gains = np.ldexp(1.37, np.arange(-limits.nmant, 100) + limits.minexp)
    scaled = (np.array([[0], [60_000], [60_001], [1]]) * gains).astype(dtype)
    for values in (edges_of_multiples(dtype)[0], scaled, scaled[1:3]):
        matrix = DeviceMatrix(kernels.upload(values), len(values), values[0].nbytes // 2)
        with flushing_subnormals():
            flushed = lanes_and_values()
        assert flushed == (lanes_and_values()[0], values.tobytes())


def test_a_float_that_differs_only_in_its_bits_fails_verification(tmp_path, backend_name):
    values = poisson((4, 5, 3, 3), np.float32)
    values[0, 0, 0, :2] = 0, np.nan
    path = compact(values, tmp_path / "scan.qem")
    for pixel, bit in ((0, 31), (1, 0)):
        other = values.copy()
        other.view(np.uint32)[0, 0, 0, pixel] ^= np.uint32(1 << bit)
        with raises_naming(qem_dask.MismatchError, (0, 0, 0, pixel)):
            qem_dask.verify(path, other, backend=backend_name)


@pytest.mark.parametrize("step", [2, 5, 6, 255])
def test_a_step_that_does_not_suit_the_streams_is_damage(tmp_path, step):
    path = compact(poisson((4, 5, 3, 3), np.float32), tmp_path / "scan.qem")
    header, body = split(path)
    body[header["chunks"][0]["step_offset"]] = step
    rehash(path, header, body)
    with raises_naming(qem_dask.DamagedFileError, path.name):
        qem_dask.validate(path)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
def test_damaged_chunks_get_the_same_verdict_on_every_backend(tmp_path, backend_name, dtype):
    def read(name):
        try:
            return qem_dask.open(path, backend=name)[...].tobytes()
        except qem_dask.DamagedFileError:
            return None

    path = compact(every_kind_of_value(dtype, (2, 9)), tmp_path / "scan.qem")
    (header, intact), rng, refused = split(path), np.random.default_rng(0), 0
    for _ in range(30):
        body, array = intact.copy(), rng.choice(["payload", "length", "choice", "step", "step"])
        start, size = (header["chunks"][0][f"{array}_{key}"] for key in ("offset", "bytes"))
        one, other = start + rng.integers(size, size=2)
        body[one], body[other] = body[other], body[one]
        rehash(path, header, body)
        expected = read("oracle")
        assert read(backend_name) == expected
        refused += expected is None
    assert 3 < refused < 27
