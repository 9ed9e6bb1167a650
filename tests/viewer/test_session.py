"""What the viewer answers, without a browser."""

import gc
import io
import queue
import sys
import threading
import weakref
from functools import partial

import numpy as np
import pytest
import viewing
from file_server import FileServer
from qem_files import body_offset, flip_bit
from viewing import CENTER, DEADLINE, RADIUS, centers, counts, mean, run_python, total, within, write_scan

import qem_dask
from qem_dask.codecs.base import LONGEST_CHUNK
from qem_dask.scan import BaseScan
from qem_dask.util.callbacks import report_share, reporting_to
from qem_dask.util.threads import in_parallel, usable_cores
from qem_dask.viewer.pictures import in_javascript_type
from qem_dask.viewer.scans import ViewedFile, ViewedScan, ViewedSeries
from qem_dask.viewer.session import Session

DATA = counts()
RING = {"shape": "ring", "row": 12.5, "column": 20.2, "inner": 3, "outer": 9.5}
IN_RING = within((12.5, 20.2), 3, 9.5)
IMAGE = {"panel": "image", "product": "custom", "detector": RING, "withoutHot": True, "orientation": None}
ALL = {"detector": {"shape": "all"}}
SALVAGED = pytest.mark.filterwarnings("ignore:.*what is salvaged is NOT complete")


class Client:
    """A front end. With `series`, it is another tab of an earlier one."""

    opened = []  # noqa: RUF012

    def __init__(self, *scans, backend="cpu", series=None, **choices):
        def viewed(scan):
            if isinstance(scan, qem_dask.Scan):
                return ViewedScan(scan)
            return ViewedFile(qem_dask.open, scan, choices, backend)

        self.series = series or ViewedSeries(list(map(viewed, scans)))
        self.opened.append(self)
        self.messages, self.sent = queue.Queue(), 0
        self.session = Session(self.series, lambda *message: self.messages.put(message))

    def send(self, lane, **request):
        self.sent += 1
        self.session.receive({"lane": lane, "id": self.sent, "scan": 0, **request})

    def reply(self):
        while {"progress", "changed"} & (message := self.messages.get(timeout=DEADLINE))[0].keys():
            pass
        return message

    def ask(self, lane, **request):
        self.send(lane, **request)
        return self.reply()

    def picture(self, **request):
        reply, data = self.ask(request["panel"], **request)
        assert "error" not in reply, reply["error"]
        return np.frombuffer(data, reply["dtype"], np.prod(reply["shape"])).reshape(reply["shape"])

    def python(self, **request):
        return self.ask("python", **request)[0]["code"]

    def hears_of_a_change(self):
        return self.messages.get(timeout=DEADLINE)[0] == {"changed": True}


@pytest.fixture(autouse=True)
def _closing_clients(monkeypatch):
    monkeypatch.setattr("qem_dask.viewer.session._SECONDS_BETWEEN_POLLS", 0.02)
    yield
    while Client.opened:
        Client.opened.pop().session.close()


def pattern(shape, **place):
    return {"panel": "pattern", "selection": {"shape": shape, **place}, "withoutHot": True}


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
    "region": (pattern("region", row=2, column=7, rows=20, columns=3), mean(DATA[2:22, 7:10])),
    "mean": (pattern("all"), mean(DATA)),
}


@pytest.mark.parametrize("is_loaded", [True, False], ids=["loaded", "on disk"])
def test_pictures_are_numpys(path, backend_name, is_loaded):
    client = Client(path, backend=backend_name)
    if is_loaded:
        assert client.ask("scan")[0]["location"] != "file"
    for name, (request, expected) in PICTURES.items():
        np.testing.assert_allclose(client.picture(**request), expected, rtol=1e-13, err_msg=name)


def test_the_python_gives_what_is_shown(path):
    turned = {"orientation": {"rotation": 30, "mirrored": True}}
    requests = [request for request, _ in PICTURES.values()]
    requests += [IMAGE | {"product": "dpc"}, IMAGE | {"product": "dpc"} | turned]
    client = Client(path)
    client.ask("scan")
    for request in requests:
        code = client.python(**request)
        np.testing.assert_array_equal(run_python(code), client.picture(**request), err_msg=code)


def test_the_python_opens_a_source_as_the_viewer_did(tmp_path):
    np.save(tmp_path / "stack.npy", DATA[:2].reshape(96, 28, 36))
    client = Client(tmp_path / "stack.npy", scan_shape="8x12")
    np.testing.assert_array_equal(client.picture(**IMAGE), total(DATA[:2], IN_RING).reshape(8, 12))
    np.testing.assert_array_equal(run_python(client.python(**IMAGE)), client.picture(**IMAGE))


def test_the_python_runs_on_the_scan_that_is_shown_whatever_it_is_called(path, monkeypatch):
    shown, unrelated = qem_dask.load(path, backend="cpu"), qem_dask.open(path).derive(crop=np.s_[:2])
    client = Client(shown)
    for start, names in {
        "mask = other.ring": {"other": shown, "scan": unrelated},
        "mask = scans[1].ring": {"scans": [unrelated, shown], "_": shown},
        "import qem_dask": {"scan": unrelated},
    }.items():
        with monkeypatch.context() as notebook:
            for name, value in names.items():
                notebook.setattr(sys.modules["__main__"], name, value, raising=False)
            code = client.python(**IMAGE)
        assert code.startswith(start)
        assert "scan =" not in code
        np.testing.assert_array_equal(run_python(code, **names), total(DATA, IN_RING))
    for not_the_file in (unrelated, qem_dask.open(path, mask=within(CENTER, 0, 1))):
        assert "shown = ...  # put the Scan" in Client(not_the_file).python(**IMAGE)


def test_the_first_view_finds_the_disk_despite_a_hot_pixel(path):
    scan, marks = Client(path).ask("scan")
    assert scan["disk"]["center"] == pytest.approx(CENTER, abs=0.1)
    assert scan["disk"]["radius"] == pytest.approx(RADIUS, abs=0.3)
    np.testing.assert_array_equal(np.frombuffer(marks, np.uint8).reshape(28, 36), 2 * ~viewing.cool())


def test_the_real_scan_with_hot_pixels_has_a_centre_of_mass_that_moves(shared):
    client = Client(shared / "real/arina-binned/test_arina_master.h5")
    assert client.ask("scan")[0]["hot"] == 4
    assert np.ptp(client.picture(**PICTURES["com"][0]), axis=(1, 2)).min() > 0.01


def test_an_empty_scan_says_that_it_has_no_beam_and_still_gives_pictures(tmp_path):
    client = Client(write_scan(tmp_path / "empty.qem", np.zeros((2, 3, 9, 11), np.uint8)))
    scan, _ = client.ask("scan")
    assert scan["disk"] is None
    assert "no direct beam" in scan["notes"][0]
    assert not client.picture(**IMAGE | ALL).any()
    assert np.isnan(client.picture(**PICTURES["com"][0])).all()
    assert client.picture(**IMAGE | ALL | {"product": "dpc"}).shape == (2, 3)


def test_a_frame_of_nan_does_not_blank_the_mean(tmp_path):
    data = DATA[:2, :4].astype(np.float32)
    data[0, 0] = np.nan
    np.save(tmp_path / "floats.npy", data)
    client = Client(tmp_path / "floats.npy", axes="y,x,ky,kx")
    assert client.ask("scan")[0]["disk"]["center"] == pytest.approx(CENTER, abs=0.3)
    np.testing.assert_allclose(
        client.picture(**pattern("all")), mean(DATA[:2, :4].reshape(1, 8, 28, 36)[:, 1:])
    )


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
def test_no_value_changes_on_its_way_to_the_page(values):
    assert in_javascript_type(np.asarray(values)).tolist() == np.asarray(values).tolist()


def test_a_tiff_has_the_values_and_the_size_of_a_pixel(tmp_path):
    tifffile = pytest.importorskip("tifffile")
    client = Client(write_scan(tmp_path / "scan.qem", DATA, scan_sampling_a=(0.5, 0.25)))
    for name, unit, per_unit in (
        ("ring", "nm", (40, 20)),
        ("com", "nm", (40, 20)),
        ("mean", "mrad", (0.5, 0.5)),
    ):
        request, expected = PICTURES[name]
        with tifffile.TiffFile(io.BytesIO(client.ask("tiff", **request)[1])) as file:
            np.testing.assert_allclose(file.asarray(), expected, rtol=1e-13)
            assert (file.imagej_metadata["unit"], file.pages[0].resolution) == (unit, per_unit)


@pytest.mark.parametrize(("count", "dtype"), [(2**32 + 1, np.float64), (2**53 + 1, np.int64)])
def test_a_tiff_of_large_counts_is_one_that_imagej_reads_unless_that_would_round_them(tmp_path, count, dtype):
    tifffile = pytest.importorskip("tifffile")
    client = Client(write_scan(tmp_path / "scan.qem", np.full((1, 2, 3, 4), count, np.uint64)))
    values = tifffile.imread(io.BytesIO(client.ask("tiff", **pattern("position", row=0, column=1))[1]))
    assert (values.dtype, int(values[2, 3])) == (dtype, count)


def test_only_the_newest_request_is_answered_and_the_other_panel_goes_on(path, monkeypatch):
    client, begun, go_on, masks = Client(path), threading.Event(), threading.Event(), []
    client.ask("scan")
    virtual_image = BaseScan.virtual_image

    def slow(scan, mask):
        masks.append(mask)
        begun.set()
        assert all(in_parallel([partial(go_on.wait, DEADLINE)] * 2 * usable_cores()))  # every core is taken
        return virtual_image(scan, mask)

    monkeypatch.setattr(BaseScan, "virtual_image", slow)
    for outer in range(4, 30):
        client.send("image", **IMAGE | {"detector": RING | {"outer": outer}})
        assert begun.wait(DEADLINE)
    client.send("image", **IMAGE)
    newest = client.sent
    np.testing.assert_allclose(client.picture(**PICTURES["mean"][0]), mean(DATA))
    go_on.set()
    assert (client.reply()[0]["id"], len(masks)) == (newest, 2)  # the first was begun, and given up


@pytest.mark.parametrize("work", ["load", "loaded", "opened"])
def test_long_work_reports_its_progress_and_can_be_given_up(tmp_path, short_chunks, work):
    path, shares = write_scan(tmp_path / "scan.qem", DATA), []
    scan = (qem_dask.open if work == "opened" else qem_dask.load)(path, backend="cpu")
    do = (lambda: qem_dask.load(path, backend="cpu")) if work == "load" else scan.mean_pattern
    with reporting_to(shares.append):
        do()
    assert max(shares) == 1
    assert any(0 < share < 1 for share in shares)

    def give_up(share):
        raise InterruptedError

    with reporting_to(give_up), pytest.raises(InterruptedError):
        do()
    report_share(0.5)  # there is no callback any more
    np.testing.assert_allclose(scan.mean_pattern(), mean(DATA))


@SALVAGED
@pytest.mark.parametrize(
    ("where", "chunks"), [("loaded", 1), ("loaded", 2), ("on disk", 2), ("by the user", 1)]
)
def test_a_damaged_file_shows_its_valid_frames(tmp_path, monkeypatch, where, chunks):
    data = DATA if chunks == 1 else np.tile(DATA, (LONGEST_CHUNK // (24 * 48) + 1, 1, 1, 1))
    if where == "on disk":
        monkeypatch.setattr("qem_dask.viewer.scans.available_memory", lambda: 0)
    monkeypatch.chdir(tmp_path)
    path = write_scan(tmp_path / "broken.qem", data, codec="standard")
    assert qem_dask.info(path)["chunks"] == chunks
    flip_bit(path, body_offset(path) + 100)
    client = Client(qem_dask.open(path, backend="cpu") if where == "by the user" else path)
    client.ask("scan")
    expected = total(data, IN_RING).astype(float)
    expected.flat[:512] = np.nan
    np.testing.assert_array_equal(client.picture(**IMAGE), expected)
    scan, _ = client.ask("scan")
    assert (scan["hot"], scan["disk"]["center"]) == (1, pytest.approx(CENTER, abs=0.1))
    assert "broken.qem is damaged" in scan["notes"][0]
    assert "(0, 0) to (10, 31)" in scan["notes"][0]
    assert "lost to damage" in client.ask("pattern", **pattern("position", row=10, column=31))[0]["error"]
    np.testing.assert_array_equal(client.picture(**pattern("position", row=10, column=32)), DATA[10, 32])
    np.testing.assert_allclose(client.picture(**pattern("all")), mean(data.reshape(1, -1, 28, 36)[:, 512:]))
    if (where, chunks) == ("loaded", 1):
        (earlier := tmp_path / "broken_salvaged.qem").write_bytes(b"saved before more was lost")
        for _ in range(2):
            np.testing.assert_array_equal(run_python(client.python(**IMAGE)), expected)
        assert earlier.read_bytes() == b"saved before more was lost"
    assert not [value for _, value in scan["facts"] if "zeros" in value]  # the viewer shows NaN


@SALVAGED
def test_salvaging_reports_its_progress_and_begins_again_if_it_is_cancelled(tmp_path, short_chunks):
    whole = (path := write_scan(tmp_path / "scan.qem", DATA)).read_bytes()
    series = Client(path).series
    path.write_bytes(whole[:-5000])

    def cancel_half_way(share):
        if 0 < share < 1:
            raise InterruptedError

    with reporting_to(cancel_half_way), pytest.raises(InterruptedError):
        series.show("a tab", 0)
    assert series[0].is_outdated()
    assert series.show("a tab", 0).is_salvaged


@SALVAGED
def test_a_copy_that_is_cut_short_shows_its_start_and_then_the_whole(tmp_path, short_chunks):
    whole = (path := write_scan(tmp_path / "scan.qem", DATA)).read_bytes()
    path.write_bytes(whole[:-5000])
    client = Client(path)
    assert "(21, 16) to (23, 47)" in client.ask("scan")[0]["notes"][0]
    np.testing.assert_array_equal(client.picture(**IMAGE)[:21], total(DATA, IN_RING)[:21])
    (tmp_path / "whole").write_bytes(whole)
    (tmp_path / "whole").replace(path)
    assert client.hears_of_a_change()
    assert client.ask("scan")[0]["notes"] == []
    np.testing.assert_array_equal(client.picture(**IMAGE), total(DATA, IN_RING))


def test_every_tab_hears_of_an_amended_or_replaced_file_and_a_tiff_never_lags(tmp_path):
    tifffile = pytest.importorskip("tifffile")
    path = write_scan(tmp_path / "scan.qem", DATA[:2])
    first, users = Client(path), Client(qem_dask.load(path, backend="cpu"))
    second = Client(series=first.series)
    for client in (first, second, users):
        client.ask("scan")
    qem_dask.amend(path, scan_sampling_a=0.25)
    with tifffile.TiffFile(io.BytesIO(first.ask("tiff", **IMAGE)[1])) as file:
        assert file.pages[0].resolution == (40, 40)
    assert second.hears_of_a_change()
    assert second.ask("scan")[0]["scales"][0]["step"] == 0.25
    assert users.hears_of_a_change()
    scan, _ = users.ask("scan")
    assert (scan["scales"][0]["step"], scan["location"], scan["notes"]) == (0.25, "host", [])

    write_scan(tmp_path / "other.qem", DATA[5:8]).replace(path)
    assert second.ask("scan")[0]["shape"] == (3, *DATA.shape[1:])
    assert "has changed or gone since this Scan was opened" in users.ask("scan")[0]["notes"][0]
    np.testing.assert_array_equal(users.picture(**IMAGE), total(DATA[:2], IN_RING))
    path.write_bytes(b"no header")  # its error has two lines
    (note,) = second.ask("scan")[0]["notes"]
    assert ("scan.qem is damaged" in note, "--from" in note, "\\n" in note) == (True, True, False)
    path.unlink()
    assert "as it was before" in second.ask("scan")[0]["notes"][0]
    np.testing.assert_array_equal(second.picture(**IMAGE), total(DATA[5:8], IN_RING))


def test_a_reload_follows_a_file_on_a_server(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    path = write_scan(tmp_path / "scan.qem", DATA[:2])
    with FileServer() as server:
        server.reset(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            client = Client(f"http://{server.host}/scan.qem")
            client.ask("scan")
            loaded = client.series[0].scan
            client.ask("scan")
            assert client.series[0].scan is loaded
            qem_dask.amend(path, scan_sampling_a=0.25)
            assert client.ask("scan")[0]["scales"][0]["step"] == 0.25
        finally:
            server.shutdown()


def test_an_original_follows_its_dataset_yaml(tmp_path):
    np.save(tmp_path / "scan.npy", DATA[:2])
    client = Client(tmp_path / "scan.npy")
    assert client.ask("scan")[0]["scales"][0]["step"] is None
    text = "schema: quantem.dataset/2\ncalibrations: {default: {scan_sampling_A: [0.3, 0.3]}}"
    (tmp_path / "dataset.yaml").write_text(text)
    assert client.ask("scan")[0]["scales"][0]["step"] == pytest.approx(0.3)


def test_a_file_that_has_gone_is_named(tmp_path):
    client = Client(path := write_scan(tmp_path / "gone.qem", DATA[:1, :2]))
    path.unlink()
    assert "Too little could be read" in client.ask("scan")[0]["notes"][-1]
    assert "gone.qem" in client.ask("image", **IMAGE)[0]["error"]


def test_a_detector_on_a_hot_pixel_says_so_instead_of_giving_zeros(path):
    row, column = viewing.HOT_PIXEL
    client, request = Client(path), IMAGE | {"detector": {"shape": "point", "row": row, "column": column}}
    assert "only hot and flagged" in client.ask("image", **request)[0]["error"]
    assert (client.picture(**request | {"withoutHot": False}) == 60_000).all()


def test_a_series_holds_one_scan_at_a_time_and_leaves_the_users_own_alone(path):
    own = qem_dask.load(path, backend="cpu")
    client = Client(path, path, own)
    for index, expected in enumerate((["host", "file"], ["file", "host"], ["file", "file"])):
        client.ask("scan", scan=index)
        assert [client.series[each].scan.location for each in range(3)] == [*expected, "host"]
    other_tab = Client(series=client.series)
    other_tab.ask("scan", scan=0)
    client.ask("scan", scan=1)
    assert [client.series[each].scan.location for each in range(2)] == ["host", "host"]
    other_tab.session.close()
    client.ask("scan", scan=1)
    assert client.series[0].scan.location == "file"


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
        shell.user_ns["first"]._receive(None, {"view": "only", "gone": True}, [])
        assert in_memory() == [False, False, False, True]
    finally:
        shell.restore_sys_module_state()
        shell.clear_instance()


def test_a_scan_that_would_crowd_the_memory_stays_on_disk(path, monkeypatch):
    monkeypatch.setattr("qem_dask.viewer.scans.available_memory", lambda: path.stat().st_size)
    assert Client(path).ask("scan")[0]["location"] == "file"


def test_scans_of_one_name_are_told_apart_by_their_folders(tmp_path):
    paths = [tmp_path / day / "raw" / "scan.npy" for day in ("monday", "tuesday")]
    for path in paths:
        path.parent.mkdir(parents=True)
        np.save(path, DATA[:1, :2])
    assert Client(*paths).series.names == ["monday/raw/scan.npy", "tuesday/raw/scan.npy"]


@pytest.mark.parametrize("scan", [1, -1, "other.qem", None])
def test_only_the_given_scans_can_be_asked_for(path, scan):
    assert "was given no scan" in Client(path).ask("image", **IMAGE, scan=scan)[0]["error"]


def test_a_scan_too_long_to_draw_is_refused_at_once(tmp_path):
    scan = qem_dask.open(write_scan(tmp_path / "line.qem", np.zeros((1, 16385, 2, 2), np.uint8)))
    with pytest.raises(qem_dask.UsageError, match=r"line\.qem is 1x16385x2x2.*--crop"):
        ViewedScan(scan)
