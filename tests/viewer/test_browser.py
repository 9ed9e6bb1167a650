"""The viewer in a real browser, driven by the mouse and the keys. What it shows is compared with NumPy."""

import os
import re
import secrets
import shutil
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import faults
import numpy as np
import pytest
from matplotlib import colormaps
from matplotlib.image import imread
from qem_files import body_offset, flip_bit
from viewing import (
    CENTER,
    DEADLINE,
    HOT_PIXEL,
    centers,
    command,
    cool,
    counts,
    highest,
    mean,
    redirect_of,
    run_python,
    served,
    total,
    variance,
    within,
    write_scan,
)

import qem_dask

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("chromium"), reason="there is no chromium on PATH"),
]
DATA, SECOND = counts(), counts(seed=1)


class Panel:
    def __init__(self, page, name):
        self.page, self.element = page, page.locator(f"[data-panel={name}]")
        self.canvas = self.element.locator(".qem-picture")

    def settle(self):
        expect(self.element).to_have_attribute("aria-busy", "false")
        self.page.evaluate("new Promise(requestAnimationFrame)")

    def click(self, name):
        self.element.get_by_role("button", name=name, exact=True).click()

    def type(self, label, value):
        field = self.element.get_by_label(label, exact=True)
        field.fill(str(value))
        field.press("Enter")

    def type_from(self, label, *values):
        """Into one field after another, as with Tab."""
        self.element.get_by_label(label, exact=True).select_text()
        for value in values:
            self.page.keyboard.type(str(value), delay=20)
            self.page.keyboard.press("Tab")
        self.settle()

    def numbers(self, *labels):
        return [float(self.element.get_by_label(label, exact=True).input_value()) for label in labels]

    def point_at(self, row, column, steps=1):
        x, y, width, height = self.canvas.evaluate(
            """canvas => { const box = canvas.getBoundingClientRect();
                           return [box.x, box.y, box.width / canvas.width, box.height / canvas.height] }"""
        )
        self.page.mouse.move(x + (column + 0.5) * width, y + (row + 0.5) * height, steps=steps)

    def drag(self, start, end, steps=3):
        self.point_at(*start)
        self.page.mouse.down()
        self.point_at(*end, steps)
        self.page.mouse.up()

    def readout(self, row, column):
        self.settle()
        self.point_at(row, column)
        return self.element.locator("output").inner_text()

    def colours(self):
        self.settle()
        rows, pixels = self.canvas.evaluate(
            "it => [it.height, it.getContext('2d').getImageData(0, 0, it.width, it.height).data.join()]"
        )
        return np.array(pixels.split(","), int).reshape(rows, -1, 4)[..., :3]

    def saved(self, kind):
        self.settle()
        with self.page.expect_download() as download:
            self.click(kind)
        return download.value

    def assert_shows(self, expected):
        """The value under the pointer, and every pixel's colour, which must rise with its value."""
        row, column = expected.shape[0] // 3, expected.shape[1] - 9
        text = re.search(rf"row {row}, col {column} ([\d,.e-]+)", self.readout(row, column))[1]
        assert float(text.replace(",", "")) == pytest.approx(expected[row, column], rel=1e-5)
        shown = cool() if expected.shape == cool().shape else ...
        name = self.element.get_by_label("Colour map").input_value()
        table = colormaps[name](np.arange(256), bytes=True)[:, :3]
        levels = np.abs(self.colours()[shown].reshape(-1, 1, 3) - table).sum(axis=2).argmin(axis=1)
        rising = levels[np.argsort(expected[shown], axis=None)]
        assert (np.diff(rising) >= 0).all()
        assert (rising[0], rising[-1]) == (0, 255)


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=1000 * DEADLINE)
    with playwright.sync_playwright() as driver:
        flags = ["--disable-gpu", "--disable-quic"]
        yield driver.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture(scope="module")
def context(browser):
    permissions = ["clipboard-read", "clipboard-write"]
    return browser.new_context(viewport={"width": 1270, "height": 720}, permissions=permissions)


@pytest.fixture
def page(context):
    page, errors = context.new_page(), []
    page.on("pageerror", lambda error: errors.append(error))
    yield page
    page.close()
    assert errors == []


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    scans = {"first": DATA, "second": SECOND, "smaller": DATA[:2, :3, 4:24, 8:30]}
    return [write_scan(folder / f"{name}.qem", data) for name, data in scans.items()]


@pytest.fixture(scope="module")
def address(paths):
    with command(*paths) as (_, address):
        yield address


def panels_of(page):
    expect(page.locator(".qem-summary")).to_contain_text("positions")
    panels = Panel(page, "pattern"), Panel(page, "image")
    for panel in panels:
        panel.settle()
    return panels


@pytest.fixture
def panels(page, address):
    page.goto(address)
    return panels_of(page)


@contextmanager
def showing(page, path):
    """From a server in this process, and through the private page that a browser is given."""
    with served(path, backend="cpu") as argument:
        page.goto(argument)
        yield redirect_of(argument)[1]


def detector_of(pattern, *radii):
    row, column, *radii = pattern.numbers("Detector row", "Detector column", *radii)
    return within((row, column), *[0, *radii][-2:])


def choose(page, name, within="body"):
    page.locator(within).get_by_role("button", name=name, exact=True).click()


def type_rotation(page, degrees):
    page.get_by_label("Rotation in degrees").fill(str(degrees))
    page.keyboard.press("Enter")


def overlap(one, other):
    a, b = one.bounding_box(), other.bounding_box()
    return all(
        a[at] < b[at] + b[size] and b[at] < a[at] + a[size] for at, size in (("x", "width"), ("y", "height"))
    )


def test_the_first_view_is_right_and_needs_no_other_host(page, address):
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    page.goto(address)
    pattern, image = panels_of(page)
    assert pattern.numbers("Detector row", "Detector column") == list(CENTER)
    image.assert_shows(total(DATA, detector_of(pattern, "Radius")))
    pattern.assert_shows(mean(DATA))
    assert pattern.numbers("Upper limit")[0] < 50
    assert pattern.readout(*HOT_PIXEL) == "row 4, col 30 0 hot, left out"
    assert pattern.readout(CENTER[0] + 3, CENTER[1] - 4).endswith("at 10 mrad")
    assert {url.split("/")[2] for url in urls} == {address.split("/")[2]}

    pattern.click("All")
    image.assert_shows(total(DATA, True))
    page.get_by_label("Leave out 1 hot pixel").uncheck()
    image.assert_shows(DATA.sum(axis=(2, 3)))
    assert pattern.readout(*HOT_PIXEL) == "row 4, col 30 60,000 hot"


def test_the_image_follows_the_detector(page, panels):
    pattern, image = panels
    pattern.drag((12, 18), (15, 25))
    assert pattern.numbers("Detector row", "Detector column") == pytest.approx([16, 26], abs=0.11)
    pattern.drag((16, 26 - pattern.numbers("Radius")[0]), (16, 17))
    assert pattern.numbers("Radius") == pytest.approx([9], abs=0.21)
    image.assert_shows(total(DATA, detector_of(pattern, "Radius")))

    pattern.click("Ring")
    pattern.drag((16, 26 - pattern.numbers("Inner radius")[0]), (16, 20))
    assert pattern.numbers("Inner radius", "Outer radius") == pytest.approx([6, 9], abs=0.21)
    image.assert_shows(total(DATA, detector_of(pattern, "Inner radius", "Outer radius")))

    pattern.click("Point")
    pattern.drag((3, 3), (11, 21))
    image.assert_shows(DATA[..., 11, 21])
    choose(page, "Dark field")
    choose(page, "Custom")
    assert image.readout(5, 6) == f"row 5, col 6 {DATA[5, 6, 11, 21]}"


def test_the_pattern_follows_the_position_the_keys_and_the_region(page, panels):
    pattern, image = panels
    image.drag((20, 5), (3, 30))
    pattern.assert_shows(DATA[3, 30])
    for key in ("ArrowDown", "ArrowLeft", "Shift+ArrowRight", "Shift+ArrowRight"):
        page.keyboard.press(key)
    pattern.assert_shows(DATA[4, 47])

    image.click("Region")
    image.drag((15, 12), (9, 3))
    pattern.assert_shows(DATA[9:16, 3:13].mean(axis=(0, 1)))
    image.drag((12, 8), (14, 28))
    image.drag((17.5, 32.5), (20.5, 30.5))  # its lower right corner
    pattern.assert_shows(DATA[11:21, 23:31].mean(axis=(0, 1)))


def test_the_max_and_the_variance_are_offered_wherever_the_mean_is(page, panels):
    tifffile = pytest.importorskip("tifffile")
    pattern, image = panels
    menu = page.get_by_label("Statistic")
    pattern.type_from("Lower limit", 1, 2)
    menu.select_option("Max")
    pattern.assert_shows(highest(DATA))  # so the limits are automatic again
    assert pattern.numbers("Upper limit")[0] < 100
    tiff = pattern.saved("TIFF")
    assert tiff.suggested_filename == "first_max_of_the_scan.tif"
    np.testing.assert_array_equal(tifffile.imread(tiff.path()), highest(DATA))

    image.click("Region")
    image.type_from("Scan row", 9, 3, 7, 10)
    pattern.assert_shows(highest(DATA[9:16, 3:13]))
    menu.select_option("Variance")
    pattern.assert_shows(variance(DATA[9:16, 3:13]))
    pattern.type_from("Lower limit", 1, 2)
    image.type_from("Scan row", 10)
    pattern.settle()
    assert pattern.numbers("Lower limit", "Upper limit") == [1, 2]
    pattern.click("Python")
    expect(page.get_by_text("Python copied")).to_be_visible()
    code = page.evaluate("navigator.clipboard.readText()")
    np.testing.assert_allclose(run_python(code), variance(DATA[10:17, 3:13]))

    image.click("Position")
    expect(menu).to_be_hidden()
    pattern.assert_shows(DATA[10, 3])
    image.click("All")
    choose(page, "The next scan")
    page.reload()
    panels_of(page)
    expect(menu).to_have_value("variance")
    pattern.assert_shows(variance(SECOND))


def test_each_product_is_one_click_and_can_be_exported(page, panels, paths):
    tifffile = pytest.importorskip("tifffile")
    pattern, image = panels
    choose(page, "Dark field")
    dark = total(DATA, detector_of(pattern, "Inner radius", "Outer radius"))
    image.assert_shows(dark)
    tiff = image.saved("TIFF")
    assert tiff.suggested_filename == "first_dark_field.tif"
    np.testing.assert_array_equal(tifffile.imread(tiff.path()), dark)
    with open(image.saved("PNG").path(), "rb") as file:
        png = np.round(255 * imread(file)[8::16, 8::16, :3])
    np.testing.assert_array_equal(png[:18], image.colours()[:18])  # above its scale bar
    image.type_from("Lower limit", -2, -1)  # all white
    with open(image.saved("PNG").path(), "rb") as file:
        corner = imread(file)[-60:, :200, 0]
    bar = corner[np.flatnonzero(corner[:, 12] == 0)[-1] - 13]  # a row through the bar, on its dark plate
    assert np.diff(np.flatnonzero(np.diff(bar > 0.5)))[1] == pytest.approx(10 * 16, abs=1)

    choose(page, "Centre of mass")
    image.settle()
    choose(page, "Auto", ".qem-header")
    type_rotation(page, 0)
    if page.get_by_role("button", name="Mirrored").get_attribute("aria-pressed") == "true":
        choose(page, "Mirrored")
    shifts = centers(DATA) - centers(DATA).mean(axis=(1, 2), keepdims=True)
    assert image.readout(7, 31) == "row 7, col 31 {:.6g}, {:.6g} px".format(*centers(DATA)[:, 7, 31])
    red, green, blue = np.moveaxis(image.colours(), 2, 0)
    assert (red > green + blue)[shifts[1] > 0.02 + 3 * abs(shifts[0])].all()  # as the wheel has it
    assert (green > blue)[shifts[0] > 0.02].all()
    page.get_by_label("Component").select_option("Row")
    image.assert_shows(centers(DATA)[0])

    choose(page, "DPC")
    type_rotation(page, 90)
    image.settle()
    image.click("Python")
    expect(page.get_by_text("Python copied")).to_be_visible()
    code = page.evaluate("navigator.clipboard.readText()")
    assert "rotation_deg=90.0, mirrored=False" in code
    image.assert_shows(run_python(code))
    image.element.get_by_label("Colour map").select_option("Blue-red")
    image.settle()
    assert sum(image.numbers("Lower limit", "Upper limit")) == 0
    choose(page, "Auto", ".qem-header")
    image.settle()
    fitted, _ = qem_dask.open(paths[0]).find_rotation()
    assert float(page.get_by_label("Rotation in degrees").input_value()) == pytest.approx(fitted, abs=0.06)


def test_contrast_colours_zoom_and_scale_bars(page, panels):
    pattern, image = panels
    values = total(DATA, detector_of(pattern, "Radius"))
    image.type("Lower limit", 4400)
    image.type("Upper limit", 4600)
    share = np.clip((values - 4400) / 200, 0, 1)
    np.testing.assert_allclose(image.colours()[..., 0], 255 * share, atol=2)
    image.click("Log")
    np.testing.assert_allclose(image.colours()[..., 0], 255 * np.log1p(1000 * share) / np.log1p(1000), atol=3)
    image.element.get_by_label("Colour map").select_option("viridis")
    assert image.colours()[values <= 4400][0].tolist() == list(colormaps["viridis"](0, bytes=True)[:3])
    image.element.locator(".qem-histogram").click(position={"x": 1, "y": 9})
    image.settle()
    assert image.numbers("Lower limit")[0] == pytest.approx(values.min(), abs=10)
    image.click("Auto")
    image.assert_shows(values)

    def bar(panel, columns):
        """Its text, and its length in pixels of the data."""
        element = panel.element.locator(".qem-scale-bar")
        length = element.evaluate("bar => parseFloat(getComputedStyle(bar, '::after').width)")
        return element.inner_text(), round(length * columns / panel.canvas.bounding_box()["width"], 2)

    assert [bar(pattern, 36), bar(image, 48)] == [("10 mrad", 5), ("5 Å", 10)]
    image.point_at(8, 39)
    page.mouse.wheel(0, -100)
    expect(image.element.locator(".qem-scale-bar")).to_have_text("2 Å")
    assert bar(image, 48) == ("2 Å", 4)
    image.drag((9, 36), (10, 38))
    pattern.assert_shows(DATA[10, 38])


def test_typed_numbers_are_kept_the_view_follows_and_nothing_covers_the_data(page, panels):
    pattern, image = panels
    page.set_viewport_size({"width": 1280, "height": 720})
    image.type_from("Lower limit", 9000, 9500)
    assert image.numbers("Lower limit", "Upper limit") == [9000, 9500]
    image.click("Region")
    image.type_from("Scan row", 0, 0, 20, 40)
    image.type_from("Scan row", 18, 41, 5, 6)
    pattern.assert_shows(mean(DATA[18:23, 41:47]))

    pattern.drag((13, 19 + pattern.numbers("Radius")[0]), (13, 19))
    assert pattern.numbers("Radius")[0] < 0.2
    pattern.drag((13, 19), (13, 24))
    assert pattern.numbers("Detector column", "Radius") == pytest.approx([19, 5], abs=0.3)

    def assert_readout_is_current():
        image.settle()
        box, size = image.canvas.bounding_box(), image.canvas.bounding_box()["width"] / 48
        row, column = int((pointer[1] - box["y"]) // size), int((pointer[0] - box["x"]) // size)
        expect(image.element.locator("output")).to_contain_text(f"row {row}, col {column} ", timeout=2000)

    image.click("Position")
    image.drag((12, 24), (12, 24))
    stage = image.element.locator(".qem-stage")
    box = stage.bounding_box()
    pointer = box["x"] + 101, box["y"] + 41  # beside the picture, until that is zoomed
    page.mouse.move(*pointer)
    for _ in range(4):
        page.mouse.wheel(0, -100)
    expect(image.element.locator(".qem-scale-bar")).to_have_text("1 Å")
    assert_readout_is_current()
    for key in ("Shift+ArrowRight", "Shift+ArrowRight", "Shift+ArrowDown"):
        page.keyboard.press(key)
    assert_readout_is_current()
    cross = image.element.locator(".qem-line").bounding_box()
    assert box["x"] < cross["x"] + cross["width"] / 2 < box["x"] + box["width"]
    assert box["y"] < cross["y"] + cross["height"] / 2 < box["y"] + box["height"]

    choose(page, "The scan's facts")
    for width in (1280, 900):
        page.set_viewport_size({"width": width, "height": 720})
        for other in (".qem-facts", "[data-panel=image] output", "[data-panel=image] .qem-zoom"):
            assert not overlap(stage, page.locator(other))


def test_the_users_detector_outlives_other_products_other_scans_and_a_reload(page, panels):
    pattern, image = panels
    pattern.drag((13, 19), (10, 15))
    image.drag((2, 2), (6, 9))
    mask = detector_of(pattern, "Radius")
    choose(page, "The next scan")
    image.assert_shows(total(SECOND, mask))
    pattern.assert_shows(SECOND[6, 9])

    choose(page, "Centre of mass")
    page.get_by_label("Component").select_option("Row")
    pattern.click("Ring")
    ring = detector_of(pattern, "Inner radius", "Outer radius")
    page.keyboard.press("PageDown")
    expect(page.locator(".qem-summary")).to_contain_text("20 × 22 pixels")
    expect(image.element.locator(".qem-caption")).to_have_text("Centre of mass, row")  # of the whole detector
    choose(page, "Bright field")
    assert pattern.numbers("Detector row", "Detector column") == pytest.approx([9, 11], abs=0.11)
    page.get_by_label("Scan", exact=True).select_option("second.qem")
    expect(page.locator(".qem-summary")).to_contain_text("28 × 36 pixels")
    expect(image.element.locator(".qem-caption")).to_contain_text("Bright field")
    assert pattern.numbers("Detector row", "Detector column") == pytest.approx(CENTER, abs=0.11)
    pattern.click("All")
    choose(page, "Centre of mass")
    image.assert_shows(centers(SECOND, ring)[0])

    choose(page, "Custom")
    choose(page, "Light or dark")
    image.element.get_by_label("Colour map").select_option("viridis")
    pattern.click("Log")
    page.reload()
    panels_of(page)
    expect(page.locator(".qem")).to_have_css("color-scheme", "dark")
    expect(image.element.get_by_label("Colour map")).to_have_value("viridis", timeout=2000)
    assert pattern.element.get_by_role("button", name="Log").get_attribute("aria-pressed") == "false"
    image.assert_shows(total(SECOND, mask))
    pattern.assert_shows(SECOND[6, 9])


def test_slow_work_shows_progress_builds_no_queue_and_leaves_the_page_usable(page, paths, monkeypatch):
    go_on, asked = threading.Event(), []

    def slow(virtual_image, scan, mask):
        asked.append(mask)
        while not go_on.wait(0.02):
            faults.current("report progress")(0.999)  # nearly done, so it is not given up
        return virtual_image(scan, mask)

    with showing(page, paths[0]):
        pattern, image = panels_of(page)
        faults.wrap(monkeypatch.setattr, "virtual image", slow)
        try:
            pattern.type("Radius", 7)
            expect(image.element.get_by_role("progressbar")).to_have_text("Computing 99%")
            expect(image.canvas).not_to_have_css("opacity", "1")  # it is not what was asked for
            pattern.drag((13, 19), (16, 10), steps=8)
            image.drag((2, 2), (6, 9))
            pattern.assert_shows(DATA[6, 9])
        finally:
            go_on.set()
        image.assert_shows(total(DATA, detector_of(pattern, "Radius")))
        expect(image.canvas).to_have_css("opacity", "1")
    assert len(asked) == 2


def test_the_page_follows_damage_repair_amending_and_a_lost_server(page, tmp_path, monkeypatch):
    """The scan is one chunk, of the usual size."""
    path = write_scan(tmp_path / "broken.qem", DATA, codec="standard")
    shutil.copy(path, tmp_path / "copy.qem")
    flip_bit(path, body_offset(path) + 100)
    token = secrets.token_urlsafe()
    monkeypatch.setattr(secrets, "token_urlsafe", lambda size: token)  # as if only a tunnel had been down
    with showing(page, path) as address:
        pattern, image = panels_of(page)
        expect(page.locator(".qem-notes")).to_contain_text("broken.qem is damaged")
        bright = total(DATA, detector_of(pattern, "Radius"))
        assert image.readout(2, 3) == "row 2, col 3 NaN"
        assert image.readout(20, 3) == f"row 20, col 3 {bright[20, 3]:,}"
        image.drag((2, 2), (2, 3))
        expect(pattern.element.get_by_role("alert")).to_contain_text("lost")
        image.drag((20, 40), (23, 47))
        pattern.assert_shows(DATA[23, 47])

        qem_dask.repair(path, copies=[tmp_path / "copy.qem"])
        expect(page.locator(".qem-notes")).to_be_empty()
        image.assert_shows(total(DATA, detector_of(pattern, "Radius")))
        qem_dask.amend(path, scan_sampling_a=5)
        expect(image.element.locator(".qem-scale-bar")).to_have_text("5 nm")
    expect(page.get_by_text("The server is not answering")).to_be_visible()
    page.keyboard.press("ArrowUp")
    with served(qem_dask.open(path), port=address.port):
        expect(page.get_by_text("The server is not answering")).to_be_hidden()
        pattern.assert_shows(DATA[22, 47])


@pytest.mark.skipif(sys.platform == "win32", reason="no file can have such a name")
def test_text_from_a_file_stays_text_and_large_counts_stay_exact(page, tmp_path):
    name = "<img src=x onerror=alert(1)> $x$ &amp;"
    data = DATA[:2, :3].astype(np.uint64) + np.uint64(2**62 + 1)
    with showing(page, write_scan(tmp_path / f"{name}.qem", data)):
        pattern, image = panels_of(page)
        assert page.locator(".qem-title").inner_text() == f"{name}.qem"
        choose(page, "The scan's facts")
        expect(page.get_by_label("Facts", exact=True)).to_contain_text(name)
        assert page.locator("img").count() == 0
        choose(page, "The scan's facts")
        image.drag((0, 0), (1, 2))
        assert f" {int(data[1, 2, 13, 19]):,} " in pattern.readout(13, 19) + " "


@contextmanager
def jupyter_lab(folder):
    """Yields its address, and its token."""
    token, homes = (
        secrets.token_hex(),
        ("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"),
    )
    flags = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={token}"),
        # Or it would ask the internet for news, updates and extensions.
        *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    environment = os.environ | dict.fromkeys(homes, str(folder / ".jupyter"))
    with subprocess.Popen([sys.executable, "-m", "jupyterlab", *flags], cwd=folder, env=environment) as lab:
        try:
            deadline = time.monotonic() + DEADLINE
            while not (found := list(folder.glob(".jupyter/jpserver-*-open.html"))):
                assert time.monotonic() < deadline
                time.sleep(0.1)
            yield (
                re.search(
                    r"http://127.0.0.1:\d+", found[0].with_name(f"jpserver-{lab.pid}.json").read_text()
                )[0],
                token,
            )
        finally:
            lab.terminate()


def test_show_works_in_jupyterlab(page, paths, tmp_path):
    pytest.importorskip("anywidget")
    pytest.importorskip("jupyterlab")
    nbformat = pytest.importorskip("nbformat")
    cell = nbformat.v4.new_code_cell(
        f"import gc, qem_dask\nother = qem_dask.load({str(paths[0])!r})\ngc.collect()\n"
        "loaded = sum(type(each) is qem_dask.Scan and each.location != 'file' for each in gc.get_objects())\n"
        "print(f'run {len(In) - 1} holds {loaded}')\nother.show()"
    )
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata=kernel), tmp_path / "look.ipynb")
    with jupyter_lab(tmp_path) as (address, token):
        page.goto(f"{address}/lab/tree/look.ipynb?token={token}")
        expect(page.get_by_text("| Idle")).to_be_visible()
        page.locator(".jp-Cell .cm-content").click()
        page.keyboard.press("Control+Enter")
        pattern, image = panels_of(page)
        viewer, window = page.locator(".qem"), page.locator(".jp-WindowedPanel-outer")
        assert viewer.bounding_box()["height"] <= window.bounding_box()["height"]
        pattern.drag((13, 19), (10, 15))
        image.assert_shows(total(DATA, detector_of(pattern, "Radius")))
        image.drag((2, 2), (6, 9))
        for key in ("ArrowDown", "x", "Control+s"):  # only the last is for the notebook; x would cut the cell
            page.keyboard.press(key)
        expect(page.get_by_text("Saving completed")).to_be_visible()
        pattern.assert_shows(DATA[7, 9])
        pattern.click("Python")
        expect(page.get_by_text("Python copied")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()") == "pattern = other[7, 9]\n"
        page.locator(".jp-Cell .cm-content").first.click()
        page.keyboard.press("Control+Enter")
        expect(page.get_by_text("run 2 holds")).to_have_text("run 2 holds 1")
