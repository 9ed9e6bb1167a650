"""A series gives each product of all its scans in one call, and the same as each scan by itself."""

import os

import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from messages import raises_naming
from qem_files import body_of, header_of, rehash

import qem_dask

SHAPE = (5, 120, 16, 24)
MASK = np.hypot(*np.indices(SHAPE[2:]) - 8.0) < 6
PRODUCTS = {
    "image": lambda scans: scans.virtual_image(MASK),
    "moved image": lambda scans: scans.virtual_image(np.roll(MASK, 1)),
    "stack": lambda scans: scans.virtual_image(np.stack([MASK * 0.3, MASK * 1j])),
    "mean": lambda scans: scans.mean_pattern(),
    "max": lambda scans: scans.max_pattern(np.s_[1:3]),
    "variance": lambda scans: scans.variance_pattern(),
    "centres": lambda scans: scans.center_of_mass(MASK),
    "phase": lambda scans: scans.integrated_dpc(30, mirrored=False),
    "profile": lambda scans: scans.radial_profile((8, 8)),
    "map": lambda scans: scans.map(lambda frames: frames[:, 4, 4:7]),
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    """Two scans that are stored alike, and then others: with a hot pixel, compact, signed and an original."""
    folder = tmp_path_factory.mktemp("series")
    data = [poisson(SHAPE, seed=seed) for seed in range(6)]
    data[2][..., 4, 5] = 60_000
    data[4] = data[4].astype(np.int16) - 2
    codecs = ["standard", "standard", "standard", "compact", "standard"]
    copies = [
        qem_dask.convert(data[at], folder / f"{at}.qem", codec=codec).output
        for at, codec in enumerate(codecs)
    ]
    return [*copies, write_acquisition(folder, data[5])]


@pytest.mark.parametrize("opener", [qem_dask.open, qem_dask.load])
def test_each_product_stacks_those_of_the_scans(paths, opener, backend_name):
    series = opener(paths, backend=backend_name)
    singles = [qem_dask.open(path, backend="cpu") for path in paths]
    assert [scan.find_hot_pixels().sum() for scan in series] == [0, 0, 1, 0, 0, 0]
    for name, product in PRODUCTS.items():
        assert np.array_equal(product(series), [product(scan) for scan in singles], equal_nan=True), name
    assert series.virtual_image(MASK).dtype == np.int64
    assert series[:4].virtual_image(MASK).dtype == np.uint64


def test_a_series_is_a_list_of_any_scans(paths):
    with qem_dask.load(paths[:3]) as series:
        series[1].close()
        series.append(series[0].derive(crop=np.s_[::-1]))
        images = series.virtual_image(MASK)
        assert np.array_equal(images[:2], [qem_dask.open(path).virtual_image(MASK) for path in paths[:2]])
        assert np.array_equal(images[3], images[0, ::-1])
    assert [scan.location for scan in series] == ["file"] * 4


def test_scans_of_other_shapes_share_only_their_patterns(paths):
    first, second = qem_dask.open(paths[:2])
    series = qem_dask.Series([first, second.derive(crop=np.s_[:2])])
    assert np.array_equal(series.max_pattern(), [first.max_pattern(), second.max_pattern(np.s_[:2])])
    with raises_naming(qem_dask.UsageError, "0.qem", "1.qem", "5x120x16x24", "2x120x16x24"):
        series.virtual_image(MASK)
    with pytest.raises(qem_dask.UsageError):
        qem_dask.open([]).mean_pattern()


def test_a_malformed_stream_is_blamed_on_its_own_file(paths, tmp_path, backend_name):
    header, body = header_of(paths[1]), bytearray(body_of(paths[1]))
    models = header["chunks"][0]["arrays"][2]
    body[models["offset"] : models["offset"] + models["count"]] = bytes([200]) * models["count"]
    header["scientific_metadata"].pop("extensions")
    rehash(tmp_path / "malformed.qem", header, bytes(body))
    series = qem_dask.load([paths[0], tmp_path / "malformed.qem"], keep_hot_pixels=True, backend=backend_name)
    with raises_naming(qem_dask.DamagedFileError, "malformed.qem"):
        series.virtual_image(MASK)


def test_paths_in_no_fixed_order_are_refused(paths):
    with raises_naming(qem_dask.UsageError, "sorted(paths)"):
        qem_dask.open(paths[0].parent.glob("*.qem"))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_an_image_stays_right_on_both_sides_of_a_fork(tmp_path, gpu):
    """The GPU writes images straight into memory that is used again."""
    data = poisson((256, 256, 4, 4))
    scan = qem_dask.load(qem_dask.convert(data, tmp_path / "scan.qem").output, keep_hot_pixels=True)
    first, second = np.eye(4, dtype=bool), np.tri(4, dtype=bool)
    image, (wait, wake) = scan.virtual_image(first), os.pipe()
    if not (child := os.fork()):
        os.read(wait, 1)
        os._exit(not np.array_equal(image, data[..., first].sum(axis=-1)))
    image[...] = 1
    del image
    found = scan.virtual_image(second)
    os.write(wake, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert np.array_equal(found, data[..., second].sum(axis=-1))
