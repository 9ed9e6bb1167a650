"""Finding the direct beam, in real patterns and in those that mislead a threshold."""

from functools import partial

import numpy as np
import pytest
from patterns import CENTER, COLUMNS, ROWS, disk, distance, lattice, noisy, scan_of, spot

import qem_dask
from qem_dask import NoBeamError

SMALL, HALO = partial(disk, 4), np.exp(-distance() / 15)
STOP = (distance() > 7) & ((np.abs(ROWS - CENTER[0]) > 4) | (CENTER[1] < COLUMNS))


def grains():
    """Reflections at any angle on three rings. Two of them coincide, and so outshine the beam."""
    random = np.random.default_rng(3)
    places = np.repeat([18, 28, 38], 5) * np.exp(1j * (1.25 * np.arange(15) + random.uniform(0, 0.8, 15)))
    heights = [180, *random.uniform(30, 100, 14)]
    return sum(
        height * disk(3, np.add(CENTER, (at.real, at.imag)))
        for at, height in zip(places, heights, strict=True)
    )


BEAMS = {
    "two beams": (lattice(SMALL, lambda i, j: {(0, 0): 100, (0, 1): 70}.get((i, j), 5)), 4),
    "a brighter reflection": (lattice(SMALL, lambda i, j: {(0, 0): 90, (1, 0): 110}.get((i, j), 5)), 4),
    "equal reflections": (lattice(SMALL, lambda i, j: 100), 4),
    "a dim beam": (lattice(SMALL, lambda i, j: 100 / (i * i + j * j) if i or j else 50), 4),
    "overlapping disks": (lattice(partial(disk, 14), lambda i, j: 40 if i or j else 100, 21, 1), 14),
    "a bright halo": (100 * HALO + 40 * disk(6), 6),
    "saturated": ((20 + ROWS / 6 + 70 * HALO + 900 * disk(4)).clip(max=255), 4.3),
    "powder rings": (100 * disk(3) + 60 * np.exp(-((distance() - 25) ** 2) / 6), 3.3),
    "an aperture": (50 * disk(42) + 200 * disk(5), 5),
    "half in shadow": (disk(25) * np.where(COLUMNS > 50, 50, 10), 25),
    "a bright detail": (50 * disk(25) + 70 * disk(4, CENTER + 9), 25),
    "a patch seven times as bright": (8 * disk(32) + 48 * disk(9, CENTER + 7), 32),
    "a bright middle": (8 * disk(30) + 48 * disk(9), 30),
    "a soft bright middle": (disk(30) * (6 + 60 * np.exp(-((distance() / 10) ** 2))), 30),
    "a dark middle": (50 * disk(30) - 48 * disk(14), 30),
    "a dark band": (disk(30) * np.where(np.abs(ROWS - 48) < 9, 2, 50), 30),
    "one bright fringe": (disk(30) * (3 + 60 * np.sinc((COLUMNS - 56) / 12) ** 2), 30),
    "round fringes": (disk(30) * (6 + 50 * np.cos(distance() / 3.5) ** 2), 30),
    "a halo that an aperture cuts off": (20 * HALO * disk(34) + 60 * disk(6), 6),
    "an oval": (30 * (np.hypot((ROWS - CENTER[0]) * 1.08, (COLUMNS - CENTER[1]) / 1.08) < 25), 25),
    "a hollow cone": (50 * (disk(25) - disk(15)), 25),
    "wider than the detector": (20 * disk(55), 55),
    "a seam between chips": ((30 * disk(20) + 1) * (np.abs(COLUMNS - 47.5) > 2) - 0.2, 20),
    "a hot column": (30 * disk(20) + 500 * (COLUMNS == 9), 20),
    "a bright fault": (30 * disk(9) + 3000 * (distance((20, 30)) < 1.5), 9),
    "a reflection three times as bright": (
        4 * HALO + lattice(SMALL, lambda i, j: {(0, 0): 40, (0, 1): 120}.get((i, j), 2)),
        4,
    ),
    "a very dim beam": (lattice(SMALL, lambda i, j: 100 / (i * i + j * j) if i or j else 15), 4),
    "a tilted crystal": (
        5 * HALO + lattice(SMALL, lambda i, j: 90 * np.exp(-((i - 1) ** 2 + j * j) / 2) if i or j else 100),
        4,
    ),
    "many grains": (90 * disk(3) + grains(), 3.3),
    "low dose": (0.1 * disk(25) - 0.195, 25),
}


@pytest.mark.parametrize("name", BEAMS)
def test_the_direct_beam_is_found(tmp_path, name):
    mean, radius = BEAMS[name]
    center, found = scan_of(tmp_path, noisy((mean + 0.2).clip(min=0))).find_disk()
    assert (*center, found) == pytest.approx((*CENTER, radius), abs=0.7)


@pytest.mark.parametrize("sigma", [0.3, 0.8, 3])
def test_a_spot_lies_inside_its_disk(tmp_path, sigma):
    scan = scan_of(
        tmp_path, noisy(lattice(partial(spot, sigma), lambda i, j: 3000 if i or j else 5000) + HALO)
    )
    center, radius = scan.find_disk()
    assert center == pytest.approx(CENTER, abs=0.4)
    assert spot(sigma)[scan.disk(center, radius)].sum() > (0.9 if sigma < 1 else 0.45)


def test_a_large_detector_gives_the_same_disk(tmp_path):
    mean = np.clip(60.5 - np.hypot(*np.ogrid[-300:300, -251:349]), 0, 1)
    center, radius = scan_of(tmp_path, noisy(9 * mean, (1, 2))).find_disk()
    assert (*center, radius) == pytest.approx((300, 251, 60), abs=0.3)


def test_a_small_beam_that_the_rim_cuts_is_found(tmp_path):
    mean = lattice(partial(disk, 5), lambda i, j: 30 / (i * i + j * j) if i or j else 100, center=(2, 40))
    center, radius = scan_of(tmp_path, noisy(mean + 0.2)).find_disk()
    assert (*center, radius) == pytest.approx((2, 40, 5), abs=0.7)


def test_a_beam_in_a_corner_is_found_across_a_flagged_gap(tmp_path):
    gap, corner = np.abs(COLUMNS - 88) < 2, np.array([13, 85])
    mean = lattice(partial(disk, 9), lambda i, j: 30 if i or j else 100, 24, center=corner)
    center, radius = scan_of(tmp_path, noisy(np.where(gap, 65_535, mean)), mask=gap).find_disk()
    assert (*center, radius) == pytest.approx((*corner, 9), abs=0.5)


@pytest.mark.parametrize(
    "mean",
    [
        0 * HALO,
        np.full(HALO.shape, 0.001),
        np.full(HALO.shape, 30),
        10 + COLUMNS / 3,
        8.0 * (distance((20, 20)) == 0),
        STOP * (0.2 + lattice(SMALL, lambda i, j: 60 / max(i * i + j * j, 0.1))),
        STOP * 100 * HALO,
        STOP * (20 * HALO + grains()),
    ],
    ids=[
        "blank",
        "stray counts",
        "even",
        "a slope",
        "a noisy pixel",
        "stopped crystal",
        "stopped halo",
        "stopped grains",
    ],
)
def test_no_beam_is_an_error(tmp_path, mean):
    with pytest.raises(NoBeamError, match=r"scan\.npy"):
        scan_of(tmp_path, noisy(mean)).find_disk()


def test_a_speck_in_an_even_disk_needs_the_semiangle(tmp_path):
    """The speck could be the beam inside an aperture, or a detail of a wide beam."""
    data = noisy(10 * disk(30) + 70 * disk(3))
    with pytest.raises(NoBeamError, match=r"scan\.npy"):
        scan_of(tmp_path, data).find_disk()
    for radius in (3, 30):
        steps = {"semiangle_mrad": 2 * radius, "detector_sampling_mrad": 2}
        scan = qem_dask.open(qem_dask.convert(data, tmp_path / f"{radius}.qem", **steps).output)
        assert scan.find_disk()[1] == pytest.approx(radius, abs=0.6)


def test_a_dim_beam_is_found_between_uneven_disks_that_touch_it(tmp_path):
    """A thick crystal lights its reflections on the side that faces the beam."""
    reflections = lattice(partial(disk, 10), lambda i, j: i * i + j * j == 1, 21, 1)
    mean = 12 * disk(10) + reflections * (3 + 80 * np.exp(-(((distance() - 11) / 8) ** 2)))
    center, radius = scan_of(tmp_path, noisy(mean + 0.2)).find_disk()
    assert (*center, radius) == pytest.approx((*CENTER, 10), abs=0.7)


@pytest.mark.parametrize("detector", [(1, 1), (1, 9), (2, 2), (3, 40)])
def test_a_detector_too_small_for_a_disk_has_no_beam(tmp_path, detector):
    with pytest.raises(NoBeamError):
        scan_of(tmp_path, noisy(np.full(detector, 9))).find_disk()


@pytest.mark.parametrize(("semiangle", "radius"), [(None, 24), (12, 6), (48, 24), (2, 24)])
def test_the_recorded_semiangle_picks_between_disks_that_are_there(tmp_path, semiangle, radius):
    data = noisy(50 * disk(24) + 80 * disk(6))
    steps = {"semiangle_mrad": semiangle, "detector_sampling_mrad": 2}
    scan = qem_dask.open(qem_dask.convert(data, tmp_path / "scan.qem", **steps).output)
    assert scan.find_disk()[1] == pytest.approx(radius, abs=0.4)


@pytest.mark.parametrize(
    ("name", "center", "radii", "hot"),
    [
        ("others/test1.blo", (72, 73), (4, 10), 0),
        ("others/FPD_HDF5.hdf5", (125, 127), (2, 4), 0),
        ("merlin-patterns/200kV_CL_160mm.mib", (137, 126), (49, 51), 1),
        ("merlin-patterns/200kV_CL_380mm_Si110.mib", (131, 121), (16, 18), 0),
    ],
)
def test_real_patterns(shared, name, center, radii, hot):
    """The positions are model-labelled, from pictures."""
    if name.endswith(".blo"):
        pytest.importorskip("rsciio.blockfile")
    scan = qem_dask.open(shared / "real" / name, scan_shape=(1, 1) if name.endswith(".mib") else None)
    found, radius = scan.find_disk()
    assert found == pytest.approx(center, abs=1)
    assert radii[0] < radius < radii[1]
    assert scan.find_hot_pixels().sum() == hot


def test_a_real_beam_of_nine_pixels_lies_inside_its_disk(shared):
    scan = qem_dask.open(shared / "real/arina-binned/test_arina_master.h5")
    mask = scan.disk(*scan.find_disk())
    assert mask[10:13, 10:13].all()
    assert mask.sum() < 16
