"""Whom the viewer's server answers, and the command that starts it."""

import http.client
import re
import sys
from contextlib import closing
from urllib.parse import urlsplit

import h5py
import numpy as np
import psutil
import pytest
from messages import assert_names, messages_of, raises_naming, warns_naming
from systems import lists_sockets, posix_only
from tornado.httpclient import HTTPClientError
from viewing import DEADLINE, Tab, command, counts, interrupt, redirect_of, served, write_scan

import qem_dask


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_scan(tmp_path_factory.mktemp("server") / "scan.qem", counts()[:2, :3])


@pytest.fixture(scope="module")
def address(path):
    with served(qem_dask.open(path)) as argument:
        yield redirect_of(argument)[1]


def get(address, target):
    with closing(http.client.HTTPConnection(address.netloc, timeout=DEADLINE)) as connection:
        connection.request("GET", target)
        response = connection.getresponse()
        return response.status, response.read().decode()


@lists_sockets
def test_it_listens_on_loopback_alone(address):
    listening = [each.laddr for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    assert [each.ip for each in listening if each.port == address.port] == ["127.0.0.1"]


@pytest.mark.parametrize("target", ["/", "/viewer.js", "/viewer.css"])
def test_every_file_needs_the_token_and_names_no_other_host(address, target):
    for query in ("", "token=", address.query[:-1], "token=%C3%A9"):
        status, text = get(address, f"{target}?{query}")
        assert (status, "token" in text, len(text.splitlines())) == (403, True, 1)
        assert address.query.removeprefix("token=") not in text
    status, text = get(address, f"{target}?{address.query}")
    assert status == 200
    assert set(re.findall(r"https?://[^/]+", text)) <= {"http://www.w3.org"}  # the name of SVG


def test_it_serves_no_file_by_its_path(address, path):
    for target in (urlsplit(path.as_uri()).path, "/scan.qem", "/../server.py"):
        assert get(address, f"{target}?{address.query}")[0] == 404


def test_the_socket_needs_the_token_and_the_pages_own_origin(address):
    with closing(Tab(address)) as tab:
        assert tab.ask("scan")[0]["id"] == tab.sent
    with pytest.raises(HTTPClientError, match="403"):
        Tab(address._replace(query="token=wrong"))
    with pytest.raises(HTTPClientError, match="403"):
        Tab(address, Origin="http://other.invalid")


@pytest.mark.parametrize("text", ["nonsense", "[]", '{"lane": "files", "id": 1}'])
def test_what_is_no_request_closes_its_socket_alone(address, text):
    with closing(Tab(address)) as tab:
        tab.write(text)
        assert tab.read() is None
    assert get(address, f"/?{address.query}")[0] == 200


def test_bad_arguments_are_refused_before_it_serves(address, path):
    with raises_naming(qem_dask.UsageError, address.port, "--port"):
        qem_dask.view(path, port=address.port)
    with pytest.raises(qem_dask.UsageError, match="70000"):
        qem_dask.view(path, port=70000)
    with pytest.raises(qem_dask.UsageError):
        qem_dask.view([])
    with pytest.raises(qem_dask.SourceError, match=r"absent\.qem"):
        qem_dask.view([path, path.with_name("absent.qem")])


def test_the_browser_gets_the_token_from_a_private_file_and_not_from_its_command_line(
    path, monkeypatch, capsys
):
    seen = {}

    def browse(argument):
        page, address = redirect_of(argument)
        seen.update(argument=argument, page=page, address=address)
        assert get(address, f"/?{address.query}")[0] == 200
        if sys.platform != "win32":
            assert [each.stat().st_mode & 0o777 for each in (page, page.parent)] == [0o600, 0o700]
        raise KeyboardInterrupt

    monkeypatch.setattr("webbrowser.open", browse)
    qem_dask.view([path, qem_dask.open(path)])
    assert_names(capsys.readouterr().out, "2 scans", seen["address"].geturl())
    assert seen["address"].query.removeprefix("token=") not in seen["argument"]
    assert not seen["page"].parent.exists()


def test_a_source_with_several_scans_is_a_series_and_a_missing_part_is_named(view, tmp_path):
    np.save(tmp_path / "tilts.npy", np.ones((3, 2, 3, 8, 8), np.uint8))
    assert view(tmp_path).ask("series")[0]["names"] == [f"tilts.npy: {index}" for index in range(3)]
    qem_dask.convert(tmp_path / "tilts.npy").outputs[1].unlink()
    with pytest.warns(qem_dask.QemWarning, match="tilts_0001.qem"):
        assert view(tmp_path).ask("series")[0]["names"] == ["tilts_0000.qem", "tilts_0002.qem"]


def test_the_parts_of_a_series_are_shown_together_and_in_order(view, tmp_path):
    qem_dask.convert(np.ones((2, 2, 3, 8, 8), np.uint8), tmp_path / "heat.qem")
    (tmp_path / "heat_0000.qem").rename(tmp_path / "start.qem")
    qem_dask.convert(np.ones((2, 3, 8, 8), np.uint8), tmp_path / "other.qem")
    assert view(tmp_path).ask("series")[0]["names"] == ["start.qem", "heat_0001.qem", "other.qem"]


def test_a_folder_is_the_series_of_its_copies_or_else_of_its_acquisitions(view, tmp_path):
    def shown(**options):
        return view(tmp_path, **options).ask("series")[0]["names"]

    with raises_naming(qem_dask.UsageError, tmp_path, ".qem"):
        shown()
    data = np.ones((2, 3, 8, 8), np.uint8)
    for name in ("scan10", "Scan9", "scan2"):
        np.save(tmp_path / f"{name}.npy", data)
    assert shown() == ["scan2.npy", "Scan9.npy", "scan10.npy"]

    np.save(tmp_path / "stack.npy", np.ones((6, 32, 32), np.uint8))
    with h5py.File(tmp_path / "two.h5", "w") as file:
        file["one"] = file["other"] = np.ones((2, 3, 32, 32), np.uint8)
    with pytest.warns(qem_dask.QemWarning) as caught:
        assert len(shown()) == 3
    first, second = messages_of(caught, qem_dask.QemWarning)
    assert_names(first, "stack.npy")
    assert_names(second, "two.h5")
    with warns_naming(qem_dask.QemWarning, "two.h5"):
        assert shown(scan_shape="2x3")[-1] == "stack.npy"

    for name in ("b10", "b2"):
        write_scan(tmp_path / f"{name}.qem", data)
    assert shown() == ["b2.qem", "b10.qem"]
    (tmp_path / "b2.qem").write_bytes(b"no header")
    with warns_naming(qem_dask.QemWarning, "b2.qem", "damaged"):
        assert shown() == ["b10.qem"]
    (tmp_path / "b10.qem").unlink()
    with pytest.raises(qem_dask.DamagedFileError, match=r"b2\.qem"):
        shown()


def test_show_without_the_extra_says_how_to_get_it(path, monkeypatch):
    monkeypatch.setitem(sys.modules, "anywidget", None)
    with raises_naming(qem_dask.UsageError, "pip install", "anywidget>="):
        qem_dask.open(path).show()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGINT")
@posix_only("way to send Ctrl-C to one process")
def test_the_command_ends_quietly_on_ctrl_c(path):
    with command(path) as (process, address), closing(Tab(urlsplit(address))) as tab:
        assert tab.ask("scan")[0]["shape"]
        assert (interrupt(process), process.stderr.read()) == (0, "")
