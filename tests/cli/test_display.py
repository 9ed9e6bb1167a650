"""What people see: previews, the notebook's card and progress bars, whatever text a file holds."""

import io
import os
import re
import subprocess
import sys
from contextlib import suppress
from html.parser import HTMLParser

import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from command_line import run
from matplotlib import image
from matplotlib.figure import Figure
from qem_files import join, split

import qem_dask
from qem_dask.util.progress import Progress

HOSTILE = "<img src=x>[red]$\\bad{$\x1b[2J\x9b\u202e\r漢"
CONTROL_CHARACTER = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202e]")
needs_any_file_name = pytest.mark.skipif(os.name == "nt", reason="Windows allows no such names")


def crystal(rows, columns):
    """A disk that an atom at (0, 0) darkens, by scattering out of it."""
    atoms = np.prod(np.cos(np.pi * np.indices((rows, columns)) / 13), axis=0)[..., None, None] ** 2
    is_in_disk = np.hypot(*np.indices((32, 32)) - 15.5) <= 7
    means = np.where(is_in_disk, 10 - 2 * atoms, 0.3 + 0.3 * atoms)
    return np.random.default_rng(0).poisson(means).astype(np.uint16)


@pytest.fixture
def preview(tmp_path, monkeypatch):
    """Previews an array, and returns the figure's panels."""
    figures, save = [], Figure.savefig
    monkeypatch.setattr(Figure, "savefig", lambda *a, **k: (figures.append(a[0]), save(*a, **k)))

    def draw(data, name="scan", **options):
        qem = qem_dask.convert(data, tmp_path / f"{name}.qem", **options).output
        assert image.imread(qem_dask.preview(qem, tmp_path / "scan.png")).shape == (375, 1300, 4)
        return figures[0].axes

    return draw


@pytest.fixture
def hostile_qem(tmp_path):
    header, body = split(qem_dask.convert(write_acquisition(tmp_path, poisson((2, 2, 4, 4)))).output)
    header["scientific_metadata"]["source_format"] = f"{HOSTILE}\n  complete       forged"
    header["scientific_metadata"]["extensions"]["qem_dask"] |= {"left_out": [HOSTILE], "must_keep": [HOSTILE]}
    header["metadata"]["source_master_file"]["name"] = HOSTILE
    return join(tmp_path / f"{HOSTILE}.qem", header, body)


@pytest.mark.filterwarnings("error::RuntimeWarning", "error:Glyph")
class TestPreview:
    def test_panels_and_scale_bars(self, preview):
        data = crystal(10, 30)
        panels = preview(data, scan_sampling_a=(1.5, 1), detector_sampling_mrad=0.8)

        titles = ["Mean pattern", "Bright field", "Dark field", "Centre of mass"]
        assert [panel.get_title() for panel in panels] == titles
        pattern, bright, dark = (panel.images[0].get_array() for panel in panels[:3])
        assert np.allclose(pattern, data.mean((0, 1)))
        assert bright[0, 0] < bright[6, 6]  # on an atom, and between atoms
        assert dark[0, 0] > dark[6, 6]
        assert [panel.texts[0].get_text() for panel in panels] == ["5 mrad", "1 nm", "1 nm", "1 nm"]
        bar, panel = panels[1].lines[0], panels[1].get_window_extent()
        ends = bar.get_transform().transform(bar.get_xydata())
        assert np.ptp(ends[:, 0]) / panel.width == pytest.approx(10 / 30)
        assert panel.height / panel.width == pytest.approx(15 / 30)

    @pytest.mark.parametrize(
        "data",
        [np.ones((1, 1, 1, 1), "u1"), np.zeros((4, 3, 8, 5), "u4"), np.full((3, 3, 4, 4), np.nan, "f4")],
        ids=["tiny", "empty", "nan"],
    )
    def test_nothing_to_see_and_no_calibration(self, preview, data):
        assert [(len(panel.images), len(panel.texts)) for panel in preview(data)] == [(1, 0)] * 4

    def test_a_line_scan_stays_visible(self, preview):
        assert preview(crystal(1, 200))[1].get_window_extent().height > 50

    def test_a_frame_of_nan_does_not_blank_the_pattern(self, preview):
        data = crystal(3, 3).astype(np.float32)
        data[0, 0] = np.nan
        assert np.allclose(preview(data)[0].images[0].get_array().filled(-1), np.nanmean(data, (0, 1)))

    def test_hot_pixels_do_not_black_out_the_pattern(self, preview):
        data = crystal(3, 3)
        data[..., ::9, 0] = 60_000
        assert preview(data)[0].images[0].norm.vmax < 1000

    @needs_any_file_name
    def test_a_name_is_never_typeset(self, preview):
        assert "$\\bad{$\\x1b" in preview(crystal(2, 2), HOSTILE)[0].figure.get_suptitle()


@needs_any_file_name
def test_the_card_holds_only_its_own_markup(hostile_qem):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    scan = qem_dask.open(hostile_qem)

    parser.feed(scan._repr_html_())

    assert tags == {"div", "strong", "table", "tr", "th", "td", "span"}
    assert "".join(texts).count("<img src=x>[red]$\\bad{$") == 5
    assert all(text.count("$") < 2 for text in texts)
    assert not CONTROL_CHARACTER.search("".join(texts) + repr(scan))


@needs_any_file_name
@pytest.mark.parametrize("words", [["info"], ["info", "--json"], ["validate"], ["verify", f"{HOSTILE}.h5"]])
def test_a_file_cannot_steer_the_terminal(hostile_qem, words):
    output = run(words[0], hostile_qem, *words[1:], status=1 if words[0] == "verify" else 0).output
    assert "<img src=x>[red]" in output
    assert not CONTROL_CHARACTER.search(output)
    assert "\n  complete       forged" not in output


@pytest.mark.slow
@needs_any_file_name
def test_on_a_terminal_the_bar_has_a_rate_and_the_time_left(tmp_path):
    master = write_acquisition(tmp_path, poisson((8, 8, 4, 4)), stem="[red]\x1b[2J")
    ours, theirs = os.openpty()
    command = [sys.executable, "-m", "qem_dask", "convert", master, "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "80"}
    ) as process:
        os.close(theirs)
        screen = b""
        with suppress(OSError), open(ours, "rb", buffering=0) as terminal:
            while more := terminal.read(4096):
                screen += more
        assert process.stdout.read().startswith(b"{")
    assert process.returncode == 0
    assert b"Converting [red]\\x1b[2J_master.h5" in screen
    assert b"\x1b[2J" not in screen
    assert screen.rfind(b"\x1b[?25h") > screen.rfind(b"\x1b[?25l")  # the cursor is shown again


def test_the_rate_and_the_time_left_fit_beside_a_long_name(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "80")
    clock = [0.0]
    with Progress() as progress:
        progress._bars.get_time = lambda: clock[0]
        with progress.task("Converting", f"{'long_' * 30}07", np.empty((10, 10, 1000, 1), "u1")) as advance:
            for clock[0] in (1, 2):
                advance(10)
            progress._bars.refresh()
    text = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", terminal.getvalue())
    assert re.search(r"long_07 [^\r]+ 20% 10.0 kB/s 0:00:08", text)
