"""Indexing and products equal NumPy's on the dense data, however the scan is held."""

import pickle
import shutil
import weakref

import faults
import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays
from messages import raises_naming
from qem_files import body_of, body_offset, flip_bit, header_of, join, split

import qem_dask
from qem_dask import DamagedFileError, SourceError, UsageError

SHAPE = (23, 50, 37, 43)
FLAGGED = ([0, 9, 20, 36], [0, 17, 21, 42])
WAYS = ["open .qem", "load .qem", "open master", "load master"]


def make_data(dtype):
    data = poisson(SHAPE, dtype)
    if data.dtype.kind != "u":
        data = (data - 3).astype(dtype) * (dtype(0.37) if data.dtype.kind == "f" else 1)
    data[..., *FLAGGED] = np.nan if data.dtype.kind == "f" else np.iinfo(dtype).max
    if data.dtype.kind == "u":
        data[5, 5][~flagged()] = 0
    return data


def flagged():
    mask = np.zeros(SHAPE[2:], bool)
    mask[FLAGGED] = True
    return mask


@pytest.fixture(
    scope="module", params=["uint16", "uint32", "int16", "float32", "uint16 compact", "uint32 compact wide"]
)
def converted(request, tmp_path_factory):
    dtype, *traits = request.param.split()
    data = make_data(np.dtype(dtype).type)
    if "wide" in traits:
        data[-1, -1, 5, 5] = 2**31
    master = write_acquisition(tmp_path_factory.mktemp("scan"), data, 400, mask=flagged().astype(np.uint32))
    with pytest.MonkeyPatch.context() as patch:
        faults.swap(patch.setattr, "chunk frames", 1024)
        return data, master, qem_dask.convert(master, codec="compact" if traits else "standard").output


@pytest.fixture(scope="module", params=WAYS)
def held(request, converted, backend_name):
    data, master, copy = converted
    verb, kind = request.param.split()
    return getattr(qem_dask, verb)(master if kind == "master" else copy, backend=backend_name), data


def assert_equal(found, expected):
    assert (np.shape(found), found.dtype) == (np.shape(expected), expected.dtype)
    assert np.array_equal(found, expected, equal_nan=True)


def usable(data):
    wide = {"u": np.uint64, "i": np.int64, "f": np.float64}[data.dtype.kind]
    return np.where(flagged(), 0, data).astype(wide)


@pytest.fixture(scope="module")
def counts(converted):
    return usable(converted[0])


def summed(counts, weights):
    return np.einsum("...ij,ij", counts, weights.astype(counts.dtype))


def assert_close(found, expected, data):
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, rtol=1e-9 if data.dtype.kind == "f" else 0, atol=0)


def test_indexing(held):
    scan, data = held
    some = np.random.default_rng(0).random(SHAPE[:2]) < 0.02
    for key in [
        np.s_[3, 7],
        np.s_[-1, -1, -1, -1],
        np.s_[10:20:3, ::-7, 5:30:4, ::-1],
        np.s_[..., 9, 17],
        np.s_[4:4],
        np.s_[...],
        np.s_[:, :, 5],
        np.s_[None, 22, ..., None, 3:5],
        np.s_[[22, 0, 22], [1, -1, 1]],
        np.s_[[22, 0], :, 3],
        np.s_[:, [4, 1], :, 3],
        np.s_[2:4, :2, flagged()],
        np.s_[[1, 20], [2, 3], [9, 0], [17, 5]],
        np.s_[some],
        np.s_[[3, 1], None, [2, 3], None],
        np.s_[[3, 1], [2, 3], :, :, ...],
        np.s_[:2, :3, [1, 2], ..., [4, 5]],
        np.s_[:2, :3, True, :, [1, 2]],
        np.s_[[]],
    ]:
        assert_equal(scan[key], data[key])
    assert_equal(scan.frames([(22, 49), (0, 1), (-1, 3), (0, 1)]), data[[22, 0, -1, 0], [49, 1, 3, 1]])


def test_virtual_images(held, counts):
    scan, data = held
    noise = np.random.default_rng(0).random(SHAPE[2:])
    masks = [
        noise < 0,
        noise < 0.1,
        noise < 0.6,
        noise < 1,
        flagged(),
        scan.disk((17.5, 20), 14.2),
        scan.ring((9, 40), 4, 39),
    ]
    for mask in masks:
        assert_close(scan.virtual_image(mask), summed(counts, mask), data)


def test_weighted_images(held):
    scan, data = held
    noise, counts = np.random.default_rng(0).normal(size=SHAPE[2:]), usable(data[:3]).astype(np.float64)
    found = scan.virtual_image(np.where(flagged(), np.nan, noise))[:3]
    np.testing.assert_allclose(found, (counts * noise).sum(axis=(2, 3)), rtol=1e-9)


def test_mean_patterns(held, counts):
    scan, _ = held
    some = np.random.default_rng(0).random(SHAPE[:2]) < 0.3
    for region in [None, np.s_[20:, 3:9], some, np.s_[::22, 0]]:
        frames = counts[... if region is None else region].reshape(-1, *SHAPE[2:])
        np.testing.assert_allclose(
            scan.mean_pattern(region), frames.sum(axis=0) / len(frames), rtol=1e-12, atol=1e-12
        )


def test_centre_of_mass(held, counts):
    scan, data = held
    for mask in (None, scan.disk((30, 20), 9)):
        inside = np.ones(SHAPE[2:], bool) if mask is None else mask
        with np.errstate(invalid="ignore", divide="ignore"):
            total = summed(counts, inside)
            expected = [summed(counts, inside * axis) / total for axis in np.indices(SHAPE[2:])]
        assert_close(scan.center_of_mass(mask), np.where(total == 0, np.nan, expected), data)


def test_saving_keeps_the_counts_and_the_mask(held, converted, tmp_path):
    scan, data = held
    saved = scan.save(tmp_path / "saved.qem")
    assert qem_dask.verify(saved, converted[1]).complete
    assert_equal(qem_dask.open(saved)[11], data[11])


def test_results_can_stay_on_the_gpu(gpu, converted):
    data, master, copy = converted
    for scan in (
        qem_dask.load(copy),
        qem_dask.open(copy),
        qem_dask.open(master),
        qem_dask.load(copy, backend="cpu"),
    ):
        frames = scan.frames([(22, 1), (0, 3), (9, 9)], device=True)
        assert type(frames).__module__.startswith("cupy")
        assert_equal(frames.get(), data[[22, 0, 9], [1, 3, 9]])
        for key in (..., np.s_[3:20:4, ::-9, 8:10], np.s_[:, [4, 1], :, 3]):
            assert_equal(scan.read(key, device=True).get(), data[key])


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    data = np.arange(3 * 4 * 5 * 6, dtype=np.uint16).reshape(3, 4, 5, 6)
    return qem_dask.load(qem_dask.convert(data, tmp_path_factory.mktemp("tiny") / "t.qem").output), data


@settings(max_examples=300)
@given(
    key=arrays.basic_indices((3, 4, 5, 6), allow_newaxis=True) | arrays.integer_array_indices((3, 4, 5, 6))
)
def test_any_index_equals_numpys(tiny, key):
    scan, data = tiny
    assert_equal(scan[key], data[key])


@pytest.mark.parametrize("key", [3, (0, -5), (0, 0, 5), (0,) * 5, 1.5, (..., ...), [0, 3], np.ones(2, bool)])
def test_a_bad_index_raises_as_in_numpy(tiny, key):
    with pytest.raises(IndexError):
        tiny[0][key]


def test_bad_masks_and_regions_are_refused(tiny):
    scan, _ = tiny
    for mask in (np.ones((6, 5), bool), np.full((5, 6), "x")):
        with pytest.raises(UsageError, match="5x6"):
            scan.virtual_image(mask)
    with pytest.raises(UsageError, match="region"):
        scan.mean_pattern(np.s_[2:2])


def test_mask_edges_are_inclusive(tiny):
    assert np.argwhere(tiny[0].ring((0, 0), 5, 5)).tolist() == [[0, 5], [3, 4], [4, 3]]
    assert tiny[0].disk((2, 2), 1).sum() == 5


def test_totals_of_64_bit_counts_are_exact(tmp_path):
    data = np.full((1, 2, 2, 2), 2**63 + 1, np.uint64)
    scan = qem_dask.load(qem_dask.convert(data, tmp_path / "wide.qem").output)
    assert scan.virtual_image([[True, False], [False, False]]).tolist() == [[2**63 + 1] * 2]
    assert scan.virtual_image(scan.valid).tolist() == [[4 * (2**63 + 1)] * 2]


def test_the_disk_is_found_despite_a_hot_pixel(tmp_path):
    rows, columns = np.indices((60, 70))
    means = np.where(np.hypot(rows - 24.3, columns - 41.6) <= 11, 20, 1.0)
    data = np.random.default_rng(0).poisson(means, (4, 4, 60, 70)).astype(np.uint16)
    data[..., 50, 3] = 60_000
    center, radius = qem_dask.open(qem_dask.convert(data, tmp_path / "disk.qem").output).find_disk()
    assert (*center, radius) == pytest.approx((24.3, 41.6, 11), abs=0.2)
    with pytest.raises(qem_dask.NoBeamError):
        qem_dask.open(qem_dask.convert(0 * data, tmp_path / "empty.qem").output).find_disk()


@pytest.fixture
def several_segments(tmp_path, short_chunks, small_segments):
    data = poisson((40, 64, 9, 9))
    return qem_dask.convert(data, tmp_path / "scan.qem").output, data


def without_our_extension(path):
    header, body = split(path)
    del header["scientific_metadata"]["extensions"]
    return join(path, header, body)


@pytest.mark.parametrize("foreign", [False, True])
def test_open_checks_what_it_reads_and_only_that(several_segments, foreign):
    path, data = several_segments
    scan = qem_dask.open(without_our_extension(path) if foreign else path)
    assert_equal(scan[-1, -1], data[-1, -1])
    flip_bit(path, -50)
    assert_equal(scan[0], data[0])
    for read in (lambda: scan[-1, -1], scan.mean_pattern):
        with raises_naming(DamagedFileError, "scan.qem", "(39, 63)"):
            read()


def test_a_truncated_file_names_the_positions(several_segments, small_segments):
    path, _ = several_segments
    scan = qem_dask.open(path)
    path.write_bytes(path.read_bytes()[: body_offset(path) + 2 * small_segments + 5])
    for read in (lambda: qem_dask.open(path), lambda: qem_dask.load(path), lambda: scan[...]):
        with pytest.raises(
            DamagedFileError, match=r"scan\.qem.*(truncated, and scan positions|scan positions.*truncated)"
        ):
            read()


def test_mirrors_share_the_chunks_that_are_not_cached(
    several_segments, tmp_path, monkeypatch, small_segments, backend_name
):
    path, data = several_segments
    mirror, chunks = shutil.copy(path, tmp_path / "mirror.qem"), header_of(path)["chunks"]
    cached = (mirror, chunks[2]["first"])
    faults.swap(monkeypatch.setattr, "is cached", lambda copy, _, chunk: (copy.path, chunk.first) == cached)
    faults.swap(monkeypatch.setattr, "loading threads", lambda jobs, _: [job() for job in jobs])
    calls = faults.calls_to(monkeypatch.setattr, "read chunk")
    assert_equal(qem_dask.load(path, mirrors=[mirror], backend=backend_name)[...], data)
    reads = [(copy.path.stem, index) for _, (copy, index, _) in calls]
    assert reads[:4] == [("mirror", 2), ("scan", 0), ("mirror", 1), ("scan", 3)]
    flip_bit(mirror, body_offset(mirror) + chunks[1]["arrays"][0]["offset"])
    with raises_naming(DamagedFileError, "mirror.qem", str(divmod(chunks[1]["first"], data.shape[1]))):
        qem_dask.load(path, mirrors=[mirror], backend=backend_name)
    with pytest.raises(SourceError, match="mirrors"):
        qem_dask.load(path, mirrors=[qem_dask.convert(data[1:], tmp_path / "other.qem").output])


def test_a_scan_that_will_not_fit_is_refused_with_both_sizes(converted, backend, backend_name, monkeypatch):
    monkeypatch.setattr(backend, "measure_memory", lambda reserved=0: 1000)
    faults.swap(monkeypatch.setattr, "room to work", 0)
    for path in converted[1:]:
        with raises_naming(MemoryError, path.name, "1 kB", "qem_dask.open"):
            qem_dask.load(path, backend=backend_name)


@pytest.mark.parametrize("kind", [".qem", "master"])
@pytest.mark.parametrize("failure", [KeyboardInterrupt, SourceError])
def test_a_failed_load_frees_its_memory_and_a_retry_works(
    several_segments, tmp_path, backend, backend_name, monkeypatch, kind, failure
):
    path, data = several_segments
    path = path if kind == ".qem" else write_acquisition(tmp_path / "source", data)
    hold, allocate, kept, calls = backend.load, backend._kernels.persistent_buffer, [], iter(range(99))

    def failing(*arguments, **options):
        held = hold(*arguments, **options)
        if backend_name == "cpu":  # there a file's bytes stay where they were read to
            kept.append(weakref.ref(held.data if held.data.base is None else held.data.base))
        if next(calls) == 2:
            raise failure
        return held

    def tracked(size):
        buffer = allocate(size)
        if backend_name == "cuda":  # CuPy's own object takes no weak reference
            buffer._owner = np.array([buffer._owner], object)
        owner = {"cuda": "_owner", "boxed": "_content", "webgpu": "memory"}.get(backend_name)
        kept.append(weakref.ref(getattr(buffer, owner) if owner else buffer))
        return buffer

    with monkeypatch.context() as patch:
        patch.setitem(vars(backend), "load", failing)  # setattr would leave the old method there
        patch.setattr(backend._kernels, "persistent_buffer", tracked)
        with pytest.raises(failure) as kept_as_in_a_notebook:
            qem_dask.load(path, backend=backend_name)
    assert kept_as_in_a_notebook.tb
    assert kept
    assert all(memory() is None for memory in kept)
    assert_equal(qem_dask.load(path, backend=backend_name)[39], data[39])


def test_a_loaded_scan_needs_its_file_no_more_until_closed(several_segments, tmp_path, backend_name):
    path, data = several_segments
    with qem_dask.load(path, backend=backend_name) as scan:
        moved = path.rename(tmp_path / "moved.qem")
        assert scan.location == ("host" if backend_name == "cpu" else "gpu")
        assert_equal(scan.to_dask()[3].compute(scheduler="threads"), data[3])
        assert body_of(scan.save(tmp_path / "saved.qem")) == body_of(moved)
        moved.rename(path)
        assert_equal(pickle.loads(pickle.dumps(scan))[5], data[5])
    assert scan.location == "file"
    assert_equal(scan[7], data[7])


def test_a_table_of_numbers_is_a_mask_or_no_region_at_all(tiny):
    (scan, data), mask = tiny, np.eye(3, 4, dtype=int)
    assert np.array_equal(scan.mean_pattern(mask), data[mask == 1].mean(axis=0))
    with pytest.raises(UsageError, match=r"region.*boolean"):
        scan.mean_pattern([(0, 1), (2, 3)])
