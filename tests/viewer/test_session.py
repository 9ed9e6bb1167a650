"""What the viewer answers, without a browser."""

import io
import queue
import threading
from functools import partial

import numpy as np
import pytest
import viewing
from qem_files import body_offset, flip_bit
from viewing import CENTER, DEADLINE, RADIUS, centers, counts, run_python, total, within, write_scan

import qem_dask
from qem_dask.api.viewing import _subject
from qem_dask.support.following import following, report_share
from qem_dask.support.threads import side_by_side, usable_cores
from qem_dask.viewer.pictures import narrowed
from qem_dask.viewer.series import Series, Subject
from qem_dask.viewer.session import Session

DATA = counts()
RING = {"shape": "ring", "row": 12.5, "column": 20.2, "inner": 3, "outer": 9.5}
IN_RING = within((12.5, 20.2), 3, 9.5)
IMAGE = {"panel": "image", "product": "sum", "detector": RING, "withoutHot": True}


class Client:
    def __init__(self, *scans, backend="cpu", **choices):
        self.series = Series([_subject(scan, choices, backend) for scan in scans])
        self.messages, self.sent = queue.Queue(), 0
        self.session = Session(self.series, lambda *message: self.messages.put(message))

    def send(self, lane, **request):
        self.sent += 1
        self.session.receive({"lane": lane, "id": self.sent, "scan": 0, **request})

    def reply(self):
        while "progress" in (message := self.messages.get(timeout=DEADLINE))[0]:
            pass
        return message

    def ask(self, lane, **request):
        self.send(lane, **request)
        return self.reply()

    def picture(self, **request):
        reply, data = self.ask(request["panel"], **request)
        assert "error" not in reply, reply["error"]
        return np.frombuffer(data, reply["dtype"]).reshape(reply["shape"]), reply["python"]


def pattern(shape, **place):
    return {"panel": "pattern", "selection": {"shape": shape, **place}}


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
    "region": (pattern("region", row=2, column=7, rows=20, columns=3), DATA[2:22, 7:10].mean(axis=(0, 1))),
    "mean": (pattern("all"), DATA.mean(axis=(0, 1))),
}


@pytest.mark.parametrize("is_held", [True, False], ids=["held", "on disk"])
def test_pictures_are_numpys(path, backend_name, is_held):
    client = Client(path, backend=backend_name)
    if is_held:
        assert client.ask("scan")[0]["location"] != "file"
    for name, (request, expected) in PICTURES.items():
        np.testing.assert_allclose(client.picture(**request)[0], expected, rtol=1e-13, err_msg=name)


def test_the_python_gives_what_is_shown(path):
    scan = qem_dask.load(path, backend="cpu")
    requests = [request for request, _ in PICTURES.values()] + [IMAGE | {"product": "dpc", "rotation": 30}]
    for client, given in ((Client(path), {}), (Client(scan), {"scan": scan})):
        client.ask("scan")
        for request in requests:
            values, code = client.picture(**request)
            np.testing.assert_array_equal(run_python(code, **given), values, err_msg=code)


def test_the_python_opens_a_source_as_the_viewer_did(tmp_path):
    np.save(tmp_path / "stack.npy", DATA[:2].reshape(96, 28, 36))
    values, code = Client(tmp_path / "stack.npy", scan_shape="8x12").picture(**IMAGE)
    np.testing.assert_array_equal(values, total(DATA[:2], IN_RING).reshape(8, 12))
    np.testing.assert_array_equal(run_python(code), values)


def test_the_first_view_finds_the_disk_despite_a_hot_pixel(path):
    scan, marks = Client(path).ask("scan")
    assert scan["disk"]["center"] == pytest.approx(CENTER, abs=0.1)
    assert scan["disk"]["radius"] == pytest.approx(RADIUS, abs=0.3)
    np.testing.assert_array_equal(np.frombuffer(marks, np.uint8).reshape(28, 36), 2 * ~viewing.cool())


def test_the_real_scan_with_hot_pixels_has_a_centre_of_mass_that_moves(shared):
    client = Client(shared / "real/arina-binned/test_arina_master.h5")
    assert client.ask("scan")[0]["hot"] == 4
    assert np.ptp(client.picture(**PICTURES["com"][0])[0], axis=(1, 2)).min() > 0.01


def test_an_empty_scan_opens_and_says_that_it_has_no_disk(tmp_path):
    scan, _ = Client(write_scan(tmp_path / "empty.qem", np.zeros((2, 3, 9, 11), np.uint8))).ask("scan")
    assert scan["disk"]["center"] == (4, 5)
    assert "No bright disk" in scan["notes"][0]


def test_a_frame_of_nan_does_not_blank_the_mean(tmp_path):
    data = DATA[:2, :4].astype(np.float32)
    data[0, 0] = np.nan
    np.save(tmp_path / "floats.npy", data)
    client = Client(tmp_path / "floats.npy", axes="y,x,ky,kx")
    assert client.ask("scan")[0]["disk"]["center"] == pytest.approx(CENTER, abs=0.3)
    values, code = client.picture(**pattern("all"))
    np.testing.assert_allclose(values, np.nanmean(data.astype(float), axis=(0, 1)))
    np.testing.assert_array_equal(run_python(code), values)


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
    assert narrowed(np.asarray(values)).tolist() == np.asarray(values).tolist()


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
    virtual_image = qem_dask.Scan.virtual_image

    def slow(scan, mask):
        masks.append(mask)
        begun.set()
        assert all(side_by_side([partial(go_on.wait, DEADLINE)] * 2 * usable_cores()))  # every core is taken
        return virtual_image(scan, mask)

    monkeypatch.setattr(qem_dask.Scan, "virtual_image", slow)
    for outer in range(4, 30):
        client.send("image", **IMAGE | {"detector": RING | {"outer": outer}})
        assert begun.wait(DEADLINE)
    client.send("image", **IMAGE)
    newest = client.sent
    np.testing.assert_allclose(client.picture(**PICTURES["mean"][0])[0], DATA.mean(axis=(0, 1)))
    go_on.set()
    assert (client.reply()[0]["id"], len(masks)) == (newest, 2)  # the first was begun, and given up


@pytest.mark.parametrize("work", ["load", "loaded", "opened"])
def test_long_work_reports_its_progress_and_can_be_given_up(tmp_path, short_chunks, work):
    path, shares = write_scan(tmp_path / "scan.qem", DATA), []
    scan = (qem_dask.open if work == "opened" else qem_dask.load)(path, backend="cpu")
    do = (lambda: qem_dask.load(path, backend="cpu")) if work == "load" else scan.mean_pattern
    with following(shares.append):
        do()
    assert max(shares) == 1
    assert any(0 < share < 1 for share in shares)

    def give_up(share):
        raise InterruptedError

    with following(give_up), pytest.raises(InterruptedError):
        do()
    report_share(0.5)  # nobody follows any more
    np.testing.assert_allclose(scan.mean_pattern(), DATA.mean(axis=(0, 1)))


def test_a_damaged_part_is_named_and_the_rest_can_be_seen(tmp_path, short_chunks, small_segments):
    path = write_scan(tmp_path / "broken.qem", DATA)
    flip_bit(path, body_offset(path) + 100)
    client = Client(path)
    scan, _ = client.ask("scan")
    assert (scan["hot"], scan["disk"]["center"]) == (1, pytest.approx(CENTER, abs=0.1))  # from a sound part
    assert "broken.qem is damaged" in client.ask("image", **IMAGE)[0]["error"]
    assert (
        "broken.qem is damaged" in client.ask("pattern", **pattern("position", row=0, column=0))[0]["error"]
    )
    np.testing.assert_array_equal(client.picture(**pattern("position", row=23, column=47))[0], DATA[23, 47])


def test_a_file_that_has_gone_is_named(tmp_path):
    client = Client(path := write_scan(tmp_path / "gone.qem", DATA[:1, :2]))
    path.unlink()
    assert "Too little could be read" in client.ask("scan")[0]["notes"][0]
    assert "gone.qem" in client.ask("image", **IMAGE)[0]["error"]


def test_a_detector_on_a_hot_pixel_says_so_instead_of_giving_zeros(path):
    row, column = viewing.HOT_PIXEL
    client, request = Client(path), IMAGE | {"detector": {"shape": "point", "row": row, "column": column}}
    assert "only hot and flagged" in client.ask("image", **request)[0]["error"]
    assert (client.picture(**request | {"withoutHot": False})[0] == 60_000).all()


def test_a_series_holds_one_scan_at_a_time_and_leaves_the_users_own_alone(path):
    own = qem_dask.load(path, backend="cpu")
    client = Client(path, path, own)
    for index, expected in enumerate((["host", "file"], ["file", "host"], ["file", "file"])):
        client.ask("scan", scan=index)
        assert [client.series[each].scan.location for each in range(3)] == [*expected, "host"]


def test_a_scan_that_would_crowd_the_memory_stays_on_disk(path, monkeypatch):
    monkeypatch.setattr("qem_dask.viewer.series.available_memory", lambda: path.stat().st_size)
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
        Subject(scan)
