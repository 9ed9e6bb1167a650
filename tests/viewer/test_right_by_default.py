"""The viewer and the preview, with no choices made, against the simulator's truth."""

import numpy as np
import pytest
from matplotlib import colors
from matplotlib.figure import Figure
from matplotlib.image import imread
from qem_files import body_offset, flip_bit
from viewing import counts, write_scan

import qem_dask
from qem_dask.exports.specimens import PhaseObject

RASTER = (48, 48)
TRUTH = PhaseObject().phase(*np.indices(RASTER).reshape(2, -1), RASTER).reshape(RASTER)
SLOPES = np.stack(np.gradient(TRUTH))


def correlation(one, other):
    return np.corrcoef(np.ravel(one), np.ravel(other))[0, 1]


@pytest.fixture(scope="module")
def phase_object(tmp_path_factory):
    """It has descan, a hot pixel and a turned detector."""
    return qem_dask.simulate(tmp_path_factory.mktemp("phase"), preset="phase", scan_shape=RASTER)


@pytest.fixture
def preview(tmp_path, monkeypatch):
    """Gives the title of a file's preview, and each panel's values by its own title."""

    def draw(path):
        figures = []
        monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
        qem_dask.preview(path, tmp_path / "preview.png", backend="cpu")
        panels = {panel.get_title(): np.asarray(panel.images[0].get_array()) for panel in figures[0].axes}
        return figures[0].get_suptitle(), panels

    return draw


def test_the_viewer_shows_the_phase_and_its_slopes(view, phase_object):
    tab = view(phase_object)
    request = {"panel": "image", "detector": {"shape": "all"}, "withoutHot": True, "orientation": None}
    assert correlation(tab.picture(**request, product="dpc"), TRUTH) > 0.95
    reply, data = tab.ask("image", **request, product="com", component="both")
    assert reply["orientation"] == [pytest.approx(PhaseObject.rotation_deg, abs=2), False]
    assert tab.ask("image", **request, product="dpc")[0]["orientation"] == reply["orientation"]
    shifts = np.frombuffer(data, np.float32)[-SLOPES.size :]  # they follow the centres
    assert correlation(shifts, SLOPES) > 0.9


def test_the_preview_colours_the_slopes_on_the_scans_axes(phase_object, preview):
    title, panels = preview(phase_object)
    assert "1 hot pixel left out    fitted rotation" in title
    hue, _, length = np.moveaxis(colors.rgb_to_hsv(panels["Centre of mass"]), 2, 0)
    assert correlation(length * [np.sin(2 * np.pi * hue), np.cos(2 * np.pi * hue)], SLOPES) > 0.9


def test_the_previews_circle_shows_all_round_a_bright_disk(phase_object, tmp_path):
    png = imread(qem_dask.preview(phase_object, tmp_path / "preview.png", backend="cpu"))
    red, green, blue, _ = np.moveaxis(png[:, : png.shape[1] // 4], 2, 0)  # the first panel
    rows, columns = np.nonzero((red < 0.2) & (green > 0.6) & (blue > 0.6))
    angles = np.arctan2(rows - rows.mean(), columns - columns.mean())
    assert np.histogram(angles, 90, (-np.pi, np.pi))[0].all()


def test_the_preview_claims_no_bright_field_without_a_beam(tmp_path, preview):
    flat = np.random.default_rng(0).poisson(3, (6, 7, 32, 32)).astype(np.uint8)
    title, panels = preview(write_scan(tmp_path / "flat.qem", flat))
    assert "no direct beam" in title
    assert list(panels) == ["Mean pattern", "Inside the circle", "Outside the circle", "Centre of mass"]


def test_the_preview_leaves_lost_positions_blank(tmp_path, preview):
    path = write_scan(tmp_path / "broken.qem", counts(), codec="standard")
    flip_bit(path, body_offset(path) + 100)
    _, panels = preview(qem_dask.export(path, tmp_path / "saved.qem", salvage=True, backend="cpu").output)
    np.testing.assert_array_equal(np.flatnonzero(np.isnan(panels["Bright field"])), np.arange(512))
