"""What the viewer answers, without a browser."""

import gc
import io
import itertools
import queue
import sys
import threading
import weakref
from contextlib import closing

import faults
import numpy as np
import pytest
import viewing
from file_server import FileServer
from messages import assert_names, raises_naming, unnamed
from qem_files import body_offset, flip_bit
from viewing import (
    CENTER,
    DEADLINE,
    RADIUS,
    centers,
    counts,
    highest,
    mean,
    run_python,
    total,
    variance,
    within,
    write_scan,
)

import qem_dask

pytestmark = pytest.mark.slow

DATA = counts()
RING = {"shape": "ring", "row": 12.5, "column": 20.2, "inner": 3, "outer": 9.5}
IN_RING = within((12.5, 20.2), 3, 9.5)
IMAGE = {"panel": "image", "product": "custom", "detector": RING, "withoutHot": True, "orientation": None}
REGION = {"row": 2, "column": 7, "rows": 20, "columns": 3}
ALL = {"detector": {"shape": "all"}}


def pattern(shape, statistic="mean", **place):
    selection = {"shape": shape, **place}
    return {"panel": "pattern", "selection": selection, "statistic": statistic, "withoutHot": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("viewer") / "it's a scan.qem", DATA)


PICTURES = {
    "ring": (IMAGE, total(DATA, IN_RING)),
    "disk": (IMAGE | {"detector": RING | {"shape": "disk"}}, total(DATA, within((12.5, 20.2), 0, 9.5))),
    "point": (IMAGE | {"detector": {"shape": "point", "row": 11, "column": 22}}, DATA[..., 11, 22]),
    "all": (IMAGE | {"detector": {"shape": "all"}}, total(DATA, True)),
    "hot too": (IMAGE | {"detector": {"shape": "all"}, "withoutHot": False}, DATA.sum(axis=(2, 3))),
    "com": (IMAGE | {"product": "com", "component": "both", "detector": {"shape": "all"}}, centers(DATA)),
    "com column": (IMAGE | {"product": "com", "component": "column"}, centers(DATA, IN_RING)[1]),
    "position": (pattern("position", row=5, column=40), DATA[5, 40]),
    "region": (pattern("region", **REGION), mean(DATA[2:22, 7:10])),
    "mean": (pattern("all"), mean(DATA)),
    "max": (pattern("all", "max"), highest(DATA)),
    "max, hot too": (pattern("all", "max") | {"withoutHot": False}, DATA.max(axis=(0, 1))),
    "max of a region": (pattern("region", "max", **REGION), highest(DATA[2:22, 7:10])),
    "variance": (pattern("all", "variance"), variance(DATA)),
    "variance of a region": (pattern("region", "variance", **REGION), variance(DATA[2:22, 7:10])),
}
STATISTICS = {"mean": mean, "max": highest, "variance": variance}


def assert_patterns_are_of(tab, frames):
    for name, statistic in STATISTICS.items():
        np.testing.assert_allclose(tab.picture(**pattern("all", name)), statistic(frames), err_msg=name)


@pytest.mark.parametrize("is_loaded", [True, False], ids=["loaded", "on disk"])
def test_pictures_are_numpys(view, path, backend_name, is_loaded):
    tab = view(path, backend=backend_name)
    if is_loaded:
        assert tab.ask("scan")[0]["location"] != "file"
    for name, (request, expected) in PICTURES.items():
        np.testing.assert_allclose(tab.picture(**request), expected, rtol=1e-13, err_msg=name)


def test_the_python_gives_what_is_shown(view, path):
    turned = {"orientation": {"rotation": 30, "mirrored": True}}
    requests = [request for request, _ in PICTURES.values()]
    requests += [IMAGE | {"product": "dpc"}, IMAGE | {"product": "dpc"} | turned]
    tab = view(path)
    tab.ask("scan")
    for request in requests:
        code = tab.python(**request)
        np.testing.assert_array_equal(run_python(code), tab.picture(**request), err_msg=code)


def test_the_python_opens_a_source_as_the_viewer_did(view, tmp_path):
    np.save(tmp_path / "stack.npy", DATA[:2].reshape(96, 28, 36))
    tab = view(tmp_path / "stack.npy", scan_shape="8x12")
    np.testing.assert_array_equal(tab.picture(**IMAGE), total(DATA[:2], IN_RING).reshape(8, 12))
    np.testing.assert_array_equal(run_python(tab.python(**IMAGE)), tab.picture(**IMAGE))


def test_the_python_runs_on_the_scan_that_is_shown_whatever_it_is_called(view, path, monkeypatch):
    shown, unrelated = qem_dask.load(path, backend="cpu"), qem_dask.open(path).derive(crop=np.s_[:2])
    tab = view(shown)
    for start, names in {
        "mask = other.ring": {"other": shown, "scan": unrelated},
        "mask = scans[1].ring": {"scans": [unrelated, shown], "_": shown},
        "import qem_dask": {"scan": unrelated},
    }.items():
        with monkeypatch.context() as notebook:
            for name, value in names.items():
                notebook.setattr(sys.modules["__main__"], name, value, raising=False)
            code = tab.python(**IMAGE)
        assert code.startswith(start)
        assert "scan =" not in code
        np.testing.assert_array_equal(run_python(code, **names), total(DATA, IN_RING))
    for not_the_file in (unrelated, qem_dask.open(path, mask=within(CENTER, 0, 1))):
        assert "shown = ..." in view(not_the_file).python(**IMAGE)


def test_the_first_view_finds_the_disk_despite_a_hot_pixel(view, path):
    scan, marks = view(path).ask("scan")
    assert scan["disk"]["center"] == pytest.approx(CENTER, abs=0.1)
    assert scan["disk"]["radius"] == pytest.approx(RADIUS, abs=0.3)
    np.testing.assert_array_equal(np.frombuffer(marks, np.uint8).reshape(28, 36), 2 * ~viewing.cool())


def test_the_real_scan_with_hot_pixels_has_a_centre_of_mass_that_moves(view, shared):
    tab = view(shared / "real/arina-binned/test_arina_master.h5")
    assert tab.ask("scan")[0]["hot"] == 4
    assert np.ptp(tab.picture(**PICTURES["com"][0]), axis=(1, 2)).min() > 0.01


def test_an_empty_scan_says_that_it_has_no_beam_and_still_gives_pictures(view, tmp_path):
    tab = view(write_scan(tmp_path / "empty.qem", np.zeros((2, 3, 9, 11), np.uint8)))
    scan, _ = tab.ask("scan")
    assert scan["disk"] is None
    assert_names(scan["notes"][0], "beam")
    assert not tab.picture(**IMAGE | ALL).any()
    assert np.isnan(tab.picture(**PICTURES["com"][0])).all()
    assert tab.picture(**IMAGE | ALL | {"product": "dpc"}).shape == (2, 3)


def test_a_frame_of_nan_does_not_blank_a_pattern(view, tmp_path):
    data = DATA[:2, :4].astype(np.float32)
    data[0, 0] = np.nan
    np.save(tmp_path / "floats.npy", data)
    tab = view(tmp_path / "floats.npy", axes="y,x,ky,kx")
    assert tab.ask("scan")[0]["disk"]["center"] == pytest.approx(CENTER, abs=0.3)
    assert_patterns_are_of(tab, DATA[:2, :4].reshape(1, 8, 28, 36)[:, 1:])


@pytest.mark.parametrize(
    "values",
    [
        [0, 65535],
        [0, 65536],
        [-1, 5],
        [0, 2**32],
        [-(2**31) - 1, 0],
        np.uint64([2**64 - 1]),
        np.float16([0.1]),
    ],
    ids=str,
)
def test_no_value_changes_on_its_way_to_the_page(view, tmp_path, values):
    np.save(tmp_path / "scan.npy", data := np.reshape(values, (1, 1, 1, -1)))
    shown = view(tmp_path / "scan.npy").picture(**pattern("position", row=0, column=0))
    assert shown.tolist() == data[0, 0].tolist()


def test_a_tiff_has_the_values_and_the_size_of_a_pixel(view, tmp_path):
    tifffile = pytest.importorskip("tifffile")
    tab = view(write_scan(tmp_path / "scan.qem", DATA, scan_sampling_a=(0.5, 0.25)))
    for name, unit, per_unit in (
        ("ring", "nm", (40, 20)),
        ("com", "nm", (40, 20)),
        ("mean", "mrad", (0.5, 0.5)),
    ):
        request, expected = PICTURES[name]
        with tifffile.TiffFile(io.BytesIO(tab.ask("tiff", **request)[1])) as file:
            np.testing.assert_allclose(file.asarray(), expected, rtol=1e-13)
            assert (file.imagej_metadata["unit"], file.pages[0].resolution) == (unit, per_unit)


@pytest.mark.parametrize(("count", "dtype"), [(2**32 + 1, np.float64), (2**53 + 1, np.int64)])
def test_a_tiff_of_large_counts_is_one_that_imagej_reads_unless_that_would_round_them(
    view, tmp_path, count, dtype
):
    tifffile = pytest.importorskip("tifffile")
    tab = view(write_scan(tmp_path / "scan.qem", np.full((1, 2, 3, 4), count, np.uint64)))
    values = tifffile.imread(io.BytesIO(tab.ask("tiff", **pattern("position", row=0, column=1))[1]))
    assert (values.dtype, int(values[2, 3])) == (dtype, count)


def test_only_the_newest_request_is_answered_and_the_other_panel_goes_on(view, path, monkeypatch):
    tab, begun, go_on, masks = view(path), threading.Event(), threading.Event(), []
    tab.ask("scan")

    def slow(virtual_image, scan, mask):
        masks.append(mask)
        begun.set()
        faults.take_every_core(until=go_on)
        return virtual_image(scan, mask)

    faults.wrap(monkeypatch.setattr, "virtual image", slow)
    for outer in range(4, 30):
        tab.send("image", **IMAGE | {"detector": RING | {"outer": outer}})
        assert begun.wait(DEADLINE)
    newest = tab.send("image", **IMAGE)
    np.testing.assert_allclose(tab.picture(**PICTURES["mean"][0]), mean(DATA))
    go_on.set()
    assert (tab.reply()[0]["id"], len(masks)) == (newest, 2)  # the first was begun, and given up


def cancel_and_ask_again(tab, monkeypatch, lane, **request):
    """Ask twice, the second time while the first is under way. Return the second's shares, and its reply."""
    is_under_way, go_on, first = threading.Event(), threading.Event(), tab.sent + 1
    reports = itertools.count()

    def held_up(reply, session, asked, *message):
        if asked["id"] == first and next(reports) >= 2:  # two come before the work begins
            is_under_way.set()
            assert go_on.wait(DEADLINE)
        reply(session, asked, *message)

    faults.swap(monkeypatch.setattr, "viewer's progress seconds", -1)
    faults.wrap(monkeypatch.setattr, "viewer replies", held_up)
    tab.send(lane, **request)
    assert is_under_way.wait(DEADLINE)
    second = tab.send(lane, **request)
    tab.ask("series")  # so the second has arrived
    go_on.set()
    shares = []
    while "progress" in (message := tab.read())[0]:
        if message[0]["id"] == second:
            shares.append(message[0]["progress"])
    assert message[0]["id"] == second
    return shares, message


@pytest.mark.parametrize(
    ("work", "statistic"), [("load", None), *itertools.product(["loaded", "opened"], STATISTICS)]
)
def test_long_work_reports_its_progress_and_can_be_given_up(
    view, tmp_path, short_chunks, monkeypatch, work, statistic
):
    path = write_scan(tmp_path / "scan.qem", DATA)
    tab = view(qem_dask.open(path, backend="cpu") if work == "opened" else path)
    if work != "load":
        tab.ask("scan")
    lane, request = ("scan", {}) if work == "load" else ("pattern", pattern("all", statistic))
    shares, (reply, _) = cancel_and_ask_again(tab, monkeypatch, lane, **request)
    assert (max(shares), any(0 < share < 1 for share in shares), "error" in reply) == (1, True, False)
    assert_patterns_are_of(tab, DATA)


@pytest.mark.parametrize(
    ("where", "chunks"), [("loaded", 1), ("loaded", 2), ("on disk", 2), ("by the user", 1)]
)
def test_a_damaged_file_shows_its_valid_frames(view, tmp_path, monkeypatch, where, chunks):
    data = DATA if chunks == 1 else np.tile(DATA, (faults.current("chunk frames") // (24 * 48) + 1, 1, 1, 1))
    if where == "on disk":
        faults.swap(monkeypatch.setattr, "viewer's free memory", lambda: 0)
    monkeypatch.chdir(tmp_path)
    path = write_scan(tmp_path / "broken.qem", data, codec="standard")
    assert qem_dask.info(path)["chunks"] == chunks
    flip_bit(path, body_offset(path) + 100)
    tab = view(qem_dask.open(path, backend="cpu") if where == "by the user" else path)
    tab.ask("scan")
    expected = total(data, IN_RING).astype(float)
    expected.flat[:512] = np.nan
    np.testing.assert_array_equal(tab.picture(**IMAGE), expected)
    scan, _ = tab.ask("scan")
    assert (scan["hot"], scan["disk"]["center"]) == (1, pytest.approx(CENTER, abs=0.1))
    assert_names(scan["notes"][0], "broken.qem", "damaged", "(0, 0)", "(10, 31)")
    refusal, _ = tab.ask("pattern", **pattern("position", row=10, column=31))
    assert_names(refusal["error"], 10, 31, "lost")
    np.testing.assert_array_equal(tab.picture(**pattern("position", row=10, column=32)), DATA[10, 32])
    assert_patterns_are_of(tab, data.reshape(1, -1, 28, 36)[:, 512:])
    if (where, chunks) == ("loaded", 1):
        (earlier := tmp_path / "broken_salvaged.qem").write_bytes(b"saved before more was lost")
        for _ in range(2):
            np.testing.assert_array_equal(run_python(tab.python(**IMAGE)), expected)
        assert earlier.read_bytes() == b"saved before more was lost"
    assert not [value for _, value in scan["facts"] if "zeros" in value]  # the viewer shows NaN


def test_salvaging_reports_its_progress_and_begins_again_if_it_is_cancelled(
    view, tmp_path, short_chunks, monkeypatch
):
    whole = (path := write_scan(tmp_path / "scan.qem", DATA)).read_bytes()
    tab = view(path)
    path.write_bytes(whole[:-5000])
    shares, (scan, _) = cancel_and_ask_again(tab, monkeypatch, "scan")
    assert any(0 < share < 1 for share in shares)
    assert_names(scan["notes"][0], "(21, 16)", "(23, 47)")


def test_a_copy_that_is_cut_short_shows_its_start_and_then_the_whole(view, tmp_path, short_chunks):
    whole = (path := write_scan(tmp_path / "scan.qem", DATA)).read_bytes()
    path.write_bytes(whole[:-5000])
    tab = view(path)
    assert_names(tab.ask("scan")[0]["notes"][0], "(21, 16)", "(23, 47)")
    np.testing.assert_array_equal(tab.picture(**IMAGE)[:21], total(DATA, IN_RING)[:21])
    (tmp_path / "whole").write_bytes(whole)
    (tmp_path / "whole").replace(path)
    assert tab.hears_of_a_change()
    assert tab.ask("scan")[0]["notes"] == []
    np.testing.assert_array_equal(tab.picture(**IMAGE), total(DATA, IN_RING))


def test_every_tab_hears_of_an_amended_or_replaced_file_and_a_tiff_never_lags(view, tmp_path):
    tifffile = pytest.importorskip("tifffile")
    path = write_scan(tmp_path / "scan.qem", DATA[:2])
    first, users = view(path), view(qem_dask.load(path, backend="cpu"))
    second = view(beside=first)
    for tab in (first, second, users):
        tab.ask("scan")
    qem_dask.amend(path, scan_sampling_a=0.25)
    with tifffile.TiffFile(io.BytesIO(first.ask("tiff", **IMAGE)[1])) as file:
        assert file.pages[0].resolution == (40, 40)
    assert second.hears_of_a_change()
    assert second.ask("scan")[0]["scales"][0]["step"] == 0.25
    assert users.hears_of_a_change()
    scan, _ = users.ask("scan")
    assert (scan["scales"][0]["step"], scan["location"], scan["notes"]) == (0.25, "host", [])

    write_scan(tmp_path / "other.qem", DATA[5:8]).replace(path)
    assert second.ask("scan")[0]["shape"] == [3, *DATA.shape[1:]]
    assert_names(users.ask("scan")[0]["notes"][0], "scan.qem", "changed")
    np.testing.assert_array_equal(users.picture(**IMAGE), total(DATA[:2], IN_RING))
    path.write_bytes(b"no header")  # its error has two lines
    (note,) = second.ask("scan")[0]["notes"]
    assert_names(note, "scan.qem", "damaged", "--from")
    assert "\\n" not in note
    path.unlink()
    (later_note,) = second.ask("scan")[0]["notes"]
    assert unnamed(later_note, "scan.qem", "damaged") == ["damaged"]
    np.testing.assert_array_equal(second.picture(**IMAGE), total(DATA[5:8], IN_RING))


def test_a_reload_follows_a_file_on_a_server(view, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    path = write_scan(tmp_path / "scan.qem", DATA[:2])
    with FileServer() as server:
        server.reset(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            tab = view(f"http://{server.host}/scan.qem")
            loads = faults.calls_to(monkeypatch.setattr, "viewer loads")
            tab.ask("scan")
            tab.ask("scan")
            assert len(loads) == 1
            qem_dask.amend(path, scan_sampling_a=0.25)
            assert tab.ask("scan")[0]["scales"][0]["step"] == 0.25
        finally:
            server.shutdown()


def test_an_original_follows_its_dataset_yaml(view, tmp_path):
    np.save(tmp_path / "scan.npy", DATA[:2])
    tab = view(tmp_path / "scan.npy")
    assert tab.ask("scan")[0]["scales"][0]["step"] is None
    text = "schema: quantem.dataset/2\ncalibrations: {default: {scan_sampling_A: [0.3, 0.3]}}"
    (tmp_path / "dataset.yaml").write_text(text)
    assert tab.ask("scan")[0]["scales"][0]["step"] == pytest.approx(0.3)


def test_a_file_that_has_gone_is_named(view, tmp_path):
    tab = view(path := write_scan(tmp_path / "gone.qem", DATA[:1, :2]))
    path.unlink()
    scan, _ = tab.ask("scan")
    assert scan["disk"] is None
    assert_names(scan["notes"][-1], "read", "beam")
    assert "gone.qem" in tab.ask("image", **IMAGE)[0]["error"]


def test_a_detector_on_a_hot_pixel_says_so_instead_of_giving_zeros(view, path):
    row, column = viewing.HOT_PIXEL
    tab, request = view(path), IMAGE | {"detector": {"shape": "point", "row": row, "column": column}}
    assert_names(tab.ask("image", **request)[0]["error"], "hot", "flagged")
    assert (tab.picture(**request | {"withoutHot": False}) == 60_000).all()


def test_a_series_holds_one_scan_at_a_time_and_leaves_the_users_own_alone(view, path, monkeypatch):
    loaded = []

    def load(original, *arguments):
        loaded.append(weakref.ref((scans := original(*arguments))[0]))
        return scans

    def in_memory_after(tab, scan):
        """Tell of each load so far whether its memory is still held."""
        assert tab.ask("scan", scan=scan)[0]["location"] == "host"
        gc.collect()
        return [each() is not None for each in loaded]

    faults.wrap(monkeypatch.setattr, "viewer loads", load)
    tab = view(path, path, own := qem_dask.load(path, backend="cpu"))
    assert [in_memory_after(tab, scan) for scan in range(3)] == [[True], [False, True], [False, False]]
    other_tab = view(beside=tab)
    in_memory_after(other_tab, 0)
    assert in_memory_after(tab, 1)[2:] == [True, True]
    other_tab.close()
    faults.wait_until(lambda: in_memory_after(tab, 1)[2:] == [False, True])
    assert own.location == "host"


def tell(widget, **request):
    """Send a message to a widget, as its front end does."""
    widget.comm.handle_msg({"content": {"data": {"method": "custom", "content": request}}, "buffers": []})


def test_a_widget_answers_the_view_that_asked(path, monkeypatch):
    pytest.importorskip("anywidget")
    messages = queue.Queue()
    with closing(qem_dask.open(path, backend="cpu").show()) as widget:
        monkeypatch.setattr(widget, "send", lambda *message: messages.put(message))
        tell(widget, view="second", lane="image", id=1, scan=0, **IMAGE)
        while "progress" in (message := messages.get(timeout=DEADLINE))[0]:
            pass
    reply, (data,) = message
    assert reply["view"] == "second"
    np.testing.assert_array_equal(np.frombuffer(data, reply["dtype"]), total(DATA, IN_RING).ravel())


@pytest.mark.parametrize("cell_id", ["a cell", None])
def test_a_notebook_frees_a_scan_when_its_cell_is_rerun_or_its_view_is_removed(path, cell_id, monkeypatch):
    pytest.importorskip("anywidget")
    interactive = pytest.importorskip("IPython.core.interactiveshell")
    monkeypatch.setenv("IPYTHONDIR", str(path.parent / "ipython"))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # a shell puts its own there
    shell, loaded = interactive.InteractiveShell.instance(), []

    def load():
        loaded.append(weakref.ref((scan := qem_dask.load(path, backend="cpu"))._resident))
        return scan

    def in_memory():
        gc.collect()
        return [each() is not None for each in loaded]

    try:
        shell.user_ns["load"] = load
        shell.run_cell("first = load().show()", cell_id=cell_id and "another").raise_error()
        for _ in range(3):
            shell.run_cell("scan = load()\nscan.show()", store_history=True, cell_id=cell_id).raise_error()
        assert in_memory() == [True, False, False, True]
        tell(shell.user_ns["first"], view="only", gone=True)
        assert in_memory() == [False, False, False, True]
    finally:
        shell.restore_sys_module_state()
        shell.clear_instance()


def test_a_scan_that_would_crowd_the_memory_stays_on_disk(view, path, monkeypatch):
    faults.swap(monkeypatch.setattr, "viewer's free memory", lambda: path.stat().st_size)
    assert view(path).ask("scan")[0]["location"] == "file"


def test_scans_of_one_name_are_told_apart_by_their_folders(view, tmp_path):
    paths = [tmp_path / day / "raw" / "scan.npy" for day in ("monday", "tuesday")]
    for path in paths:
        path.parent.mkdir(parents=True)
        np.save(path, DATA[:1, :2])
    assert view(*paths).ask("series")[0]["names"] == ["monday/raw/scan.npy", "tuesday/raw/scan.npy"]


@pytest.mark.parametrize("scan", [1, -1, "other.qem", None])
def test_only_the_given_scans_can_be_asked_for(view, path, scan):
    assert_names(view(path).ask("image", **IMAGE, scan=scan)[0]["error"], "scan", repr(scan))


def test_a_scan_too_long_to_draw_is_refused_at_once(view, tmp_path):
    scan = qem_dask.open(write_scan(tmp_path / "line.qem", np.zeros((1, 16385, 2, 2), np.uint8)))
    with raises_naming(qem_dask.UsageError, "line.qem", "1x16385x2x2", "--crop"):
        view(scan)
