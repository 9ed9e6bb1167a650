"""Reading a .qem over HTTP and from S3. Both are the tests' own server, on loopback."""

import os
import shutil
import threading
import time
import traceback
from contextlib import closing, contextmanager
from email.utils import formatdate
from itertools import count
from types import SimpleNamespace
from urllib.parse import quote, unquote

import faults
import fsspec.config
import numpy as np
import pytest
from acquisitions import poisson, write_acquisition
from command_line import run, run_json
from damage import overwrite, parity_of
from file_server import PASSWORD, USER, FileServer, Reply
from messages import assert_names, raises_naming, unnamed
from numpy.testing import assert_equal
from qem_files import body_offset, header_of
from systems import needs_symlinks
from viewing import Tab, redirect_of, served

import qem_dask
from qem_dask import DamagedFileError, SourceError, UsageError

pytestmark = pytest.mark.slow

LOGIN = f"{USER}:{quote(PASSWORD, safe='')}@"
TOKEN = "signature=dummy%2Btoken"


@contextmanager
def running_server():
    with FileServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture(scope="module")
def listening():
    with running_server() as server:
        yield server


@pytest.fixture(autouse=True)
def server(listening, tmp_path, monkeypatch):
    """No S3 client can turn anywhere else, or take the keys of whoever runs the tests."""
    for name in [name for name in os.environ if name.upper().startswith("AWS_") or "PROXY" in name.upper()]:
        monkeypatch.delenv(name)
    environment = {
        "AWS_ENDPOINT_URL": f"http://{listening.host}",
        "AWS_ACCESS_KEY_ID": "dummy-stranger",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "1",
        "NETRC": os.devnull,
    }
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": environment["AWS_ENDPOINT_URL"]})
    faults.swap(monkeypatch.setattr, "pauses between retries", (0, 0))
    listening.reset(tmp_path)
    return listening


@pytest.fixture
def stored(protected):
    (folder := protected.with_name("bucket")).mkdir()
    for path in protected.parent.glob("scan.qem*"):
        path.rename(folder / path.name)
    return folder / "scan.qem"


@pytest.fixture(params=["http", "s3"])
def bucket(request, server, stored, monkeypatch):
    if request.param == "http":
        return f"http://{server.host}/bucket"
    monkeypatch.setattr(pytest.importorskip("s3fs").S3FileSystem, "retries", 1)  # it sleeps between them
    return "s3://bucket"


@pytest.fixture
def url(bucket):
    return f"{bucket}/scan.qem"


def logged_in(url, login=LOGIN):
    return url.replace("://", f"://{login}")


def test_each_reader_gives_what_the_file_does(url, stored, counts, tmp_path):
    assert_equal(qem_dask.open(url, backend="cpu")[...], counts)
    assert_equal(qem_dask.load(url, backend="cpu")[5], counts[5])
    assert qem_dask.info(url) == qem_dask.info(stored) | {"path": url}
    report = qem_dask.validate(url)
    assert (report.path, report.counts_decoded, report.protected) == (url, counts.size, True)
    assert qem_dask.export(url, tmp_path / "out.npy", verify=True).source == url
    assert_equal(np.load(tmp_path / "out.npy"), counts)
    assert qem_dask.verify(qem_dask.export(url, tmp_path / "out.qem").output, stored).verified


def test_an_upload_is_verified_and_restored_and_nothing_is_written_beside_it(
    bucket, stored, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    master = write_acquisition(tmp_path / "raw", poisson((4, 4, 8, 8)))
    path = qem_dask.convert(master, stored.with_name("up load.qem"), backend="cpu").output
    url, before = f"{bucket}/{path.name}", set(tmp_path.rglob("*"))
    report = run_json("verify", url, master)
    assert (report["verified"], report["complete"], report["output"]) == (True, True, url)
    assert qem_dask.verify(path, url).source == url
    assert qem_dask.verification_graph(url, master).compute().verified
    assert set(tmp_path.rglob("*")) == before
    restored = qem_dask.restore(url, tmp_path / "back")
    assert (restored.verified, restored.output.read_bytes()) == (True, master.read_bytes())
    with raises_naming(UsageError, url):
        qem_dask.verify(url, url)
    with raises_naming(qem_dask.MismatchError, url):
        qem_dask.verify(url, poisson((4, 4, 8, 8), seed=1))
    overwrite(path, path.stat().st_size - 100, 1)
    with raises_naming(DamagedFileError, url):
        qem_dask.verify(url, master)


@pytest.mark.parametrize(
    ("bucket", "name"),
    [("http", "series"), ("http", "series/tilt.qem"), ("s3", "series/")],
    indirect=["bucket"],
)
def test_a_series_is_named_by_its_folder_or_its_name(bucket, stored, tmp_path, name):
    stack, url = poisson((2, 2, 2, 8, 8)), f"{bucket}/{name}"
    stored.with_name("series").mkdir()
    qem_dask.convert(stack, stored.with_name("series") / "tilt.qem", backend="cpu")
    assert_equal([scan[...] for scan in qem_dask.load(url, backend="cpu")], list(stack))
    assert qem_dask.info(url)["complete"]
    assert qem_dask.export(url, tmp_path / "out.npy").scans == 2
    assert_equal(np.load(tmp_path / "out_0001.npy"), stack[1])
    report = qem_dask.verify(url, stack)
    assert (report.verified, report.counts_compared) == (True, stack.size)
    assert_names(report, "tilt_0000.qem", "tilt_0001.qem")


def test_a_folder_on_a_server_is_verified_exported_viewed_and_repaired_from(bucket, server, stored, tmp_path):
    for seed, day in enumerate(("mon day", "tuesday")):
        write_acquisition(tmp_path / "raw" / day, poisson((2, 2, 8, 8), seed=seed))
    copy = qem_dask.convert(tmp_path / "raw", tmp_path / "local", backend="cpu").reports[0].output
    shutil.copytree(tmp_path / "local", stored.with_name("week"))
    server.needs_login, url = True, logged_in(f"{bucket}/week")
    report = run_json("verify", url, tmp_path / "raw")
    assert [each["verified"] for each in report["reports"]] == [True, True]
    assert_no_secret(report)
    run("export", url, tmp_path / "again")
    assert qem_dask.verify(tmp_path / "again" / "mon day" / "scan.qem", copy).verified
    with served([url], backend="cpu") as page, closing(Tab(redirect_of(page)[1])) as tab:
        assert list(map(unquote, tab.ask("series")[0]["names"])) == ["mon day/scan.qem", "tuesday/scan.qem"]
    whole = copy.read_bytes()
    overwrite(copy, len(whole) - 100, 50)
    run("repair", tmp_path / "local", "--from", url)
    assert copy.read_bytes() == whole


def test_a_mirror_may_be_at_a_url(url, stored, counts):
    assert_equal(qem_dask.load(stored, mirrors=url, backend="cpu")[...], counts)


@pytest.mark.parametrize("bucket", ["http"], indirect=True)
@pytest.mark.parametrize("theirs", ["whole", "cut short", "damaged alike, with parity"])
def test_a_copy_at_a_url_repairs(url, stored, whole, tmp_path, theirs):
    (path := tmp_path / "ours.qem").write_bytes(whole)
    overwrite(path, 10, 3000)
    overwrite(path, 20_000, 3000)
    if theirs == "damaged alike, with parity":
        overwrite(stored, 20_000, 3000)
    else:
        parity_of(stored).unlink()
        os.truncate(stored, len(whole) if theirs == "whole" else len(whole) - 5000)
    run("repair", path, "--from", url)
    assert path.read_bytes() == whole


def test_a_damaged_upload_is_judged_and_salvaged(url, stored, counts, tmp_path):
    overwrite(stored, stored.stat().st_size - 100, 1)
    assert [each.repairable for each in qem_dask.validate([url]).failures] == [True]
    assert qem_dask.export(url, tmp_path / "out.npy", salvage=True).lost_positions == ()
    assert_equal(np.load(tmp_path / "out.npy"), counts)
    parity_of(stored).unlink()
    assert [each.repairable for each in qem_dask.validate([url]).failures] == [False]


def test_an_upload_is_audited_with_the_catalog_of_its_folder_and_the_reverse(bucket, stored, tmp_path):
    (odd := stored.parent / "a b" / "größe 5%.qem").parent.mkdir()
    qem_dask.convert(poisson((2, 2, 4, 4)), odd, backend="cpu")
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw" / "my notes.txt").write_text("copied as it is")
    write_acquisition(tmp_path / "raw", poisson((2, 2, 4, 4)), stem="more")
    qem_dask.convert(tmp_path / "raw", stored.parent, copy_other_files=True, backend="cpu")
    directions = {stored.parent: bucket, bucket: stored.parent}
    for index, listed in enumerate(directions):
        (tmp_path / f"{index}.json").write_text(run("catalog", listed, "--json").stdout)
        assert qem_dask.validate(directions[listed], catalog=tmp_path / f"{index}.json").changes == ()
    shutil.rmtree(odd.parent)
    for index, audited in enumerate(directions.values()):
        report = qem_dask.validate(audited, catalog=tmp_path / f"{index}.json")
        assert ([each.kind for each in report.changes], len(report.failures)) == (["vanished"], 1)
        assert_names(unquote(report.failures[0].error), audited, odd.name)


@needs_symlinks
def test_a_tree_with_a_link_and_an_empty_folder_is_checked_and_comes_back(bucket, stored, tmp_path):
    raw, back, url = tmp_path / "raw", tmp_path / "back", f"{bucket}/week"
    write_acquisition(raw / "monday", poisson((2, 2, 4, 4)))
    (raw / "empty").mkdir()
    (raw / "latest").symlink_to("monday")
    qem_dask.convert(raw, stored.with_name("week"), copy_other_files=True, backend="cpu")
    for batch in (qem_dask.validate(url), qem_dask.verify(url, raw), qem_dask.restore(url, back)):
        assert batch.failures == ()
    assert (os.readlink(back / "latest"), (back / "empty").is_dir()) == ("monday", True)


def test_a_preview_is_that_of_the_file(url, stored, tmp_path):
    pictures = [qem_dask.preview(each, tmp_path / f"{n}.png") for n, each in enumerate((url, stored))]
    assert pictures[0].read_bytes() == pictures[1].read_bytes()


def test_only_what_is_needed_is_fetched(url, bucket, stored, server, counts):
    def body_sent():
        ranges, server.sent[:] = [sent for name, sent in server.sent if name == stored.name], []
        return [each for each in ranges if each.stop > start]

    start = body_offset(stored)
    _, second, third = (start + chunk["arrays"][0]["offset"] for chunk in header_of(stored)["chunks"])
    assert qem_dask.info(url)["protected"]
    assert len(qem_dask.catalog(bucket).files) == 1
    assert max(len(sent) for name, sent in server.sent if name != stored.name) == 120
    scan = qem_dask.open(url, backend="cpu")
    assert body_sent() == []
    assert_equal(scan[20, 3], counts[20, 3])
    (fetched,) = body_sent()
    assert fetched.start == second
    assert fetched.stop <= third


def test_a_tree_is_listed_and_scrubbed(bucket, stored):
    names = ["2026/a b/größe 5%+#1.qem", "scan.qem"]
    (odd := stored.parent / names[0]).parent.mkdir(parents=True)
    shutil.copy(stored, odd)
    stored.with_name("notes.txt").write_text("not a scan")
    for folder in (bucket, f"{bucket}/"):
        report = qem_dask.catalog(folder)
        assert ([each["protected"] for each in report.files], report.failures) == ([False, True], ())
    (found,) = qem_dask.catalog(bucket, match="GRÖSSE").files
    assert qem_dask.info(found["path"])["shape"] == found["shape"]
    overwrite(odd, odd.stat().st_size - 100, 1)
    scrubbed = qem_dask.validate(f"{bucket}/")
    assert [each.path for each in scrubbed.reports] == [f"{bucket}/scan.qem"]
    assert [each.source for each in scrubbed.failures] == [found["path"]]


def test_the_parts_of_a_series_are_found_by_their_names(bucket, stored):
    parts = qem_dask.convert(np.ones((3, 2, 2, 8, 8), np.uint8), stored.with_name("tilt 1.qem")).outputs
    assert all(each["complete"] for each in qem_dask.catalog(bucket, match="tilt").files)
    parts[1].unlink()
    facts = qem_dask.catalog(bucket, match="tilt").files
    assert [each["series"]["missing"] for each in facts] == [[parts[1].name]] * 2


def test_a_name_is_listed_whatever_it_begins_with_or_holds(bucket, stored):
    names = ["R&D/it's.qem", "a&amp;b.qem", "http.qem", "https_test/scan.qem"]
    for name in names:
        (stored.parent / name).parent.mkdir(exist_ok=True)
        shutil.copy(stored, stored.parent / name)
    report = qem_dask.catalog(bucket)
    listed = [unquote(each["path"]).removeprefix(f"{bucket}/") for each in report.files]
    assert (listed, report.failures) == ([*names, "scan.qem"], ())


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
@pytest.mark.parametrize("version", ["a+1", "a%2B1"])
def test_a_version_in_s3_is_the_one_that_is_read_and_named(url, stored, counts, version):
    qem_dask.convert(counts[:2] + 1, stored.with_name("older.qem")).output.rename(f"{stored}@a+1")
    older = f"{url}?versionId={version}"
    assert_equal(qem_dask.open(older, backend="cpu")[...], counts[:2] + 1)
    assert (qem_dask.validate(older).path, qem_dask.info(older)["path"]) == (older, older)
    with raises_naming(SourceError, f"{url}?versionId=other"):
        qem_dask.open(f"{url}?versionId=other")
    with raises_naming(UsageError, url, "versionId"):
        qem_dask.open(f"{url}?versionId=")


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_without_keys_a_public_bucket_is_read(url, bucket, server, counts, monkeypatch):
    from botocore.exceptions import NoCredentialsError

    def sign_without_keys(*_):
        raise NoCredentialsError

    monkeypatch.setattr("botocore.auth.SigV4Auth.add_auth", sign_without_keys)
    assert_equal(qem_dask.open(url, backend="cpu")[20], counts[20])
    assert [each["path"] for each in qem_dask.catalog(f"{bucket}/").files] == [url]
    server.needs_login = True
    with raises_naming(SourceError, url, "credentials"):
        qem_dask.info(url)


def test_a_redirect_to_a_signed_url_keeps_its_escapes(server, stored, counts):
    signature = "credential=a%2Fb%3Ac&signature=%7e%2B"
    server.redirects["/latest.qem"] = f"http://{server.host}/bucket/scan.qem?{signature}"
    assert_equal(qem_dask.open(f"http://{server.host}/latest.qem", backend="cpu")[20], counts[20])
    assert set(server.queries) == {"", signature}


@pytest.mark.parametrize("login", ["", LOGIN])
def test_the_proxy_of_the_environment_is_used_unless_the_host_is_exempt(server, stored, monkeypatch, login):
    url = logged_in(f"http://{server.host}/bucket/scan.qem", login)
    with running_server() as proxy:
        proxy.reset(server.root)
        monkeypatch.setenv("HTTP_PROXY", f"http://{proxy.host}")
        through_proxy = qem_dask.info(url)
        assert (set(proxy.proxied), server.queries) == ({server.host}, [])
        proxy.proxied.clear()
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert (qem_dask.info(url), proxy.proxied) == (through_proxy, [])


def test_a_login_in_the_url_comes_before_that_of_netrc(server, stored, tmp_path, monkeypatch):
    server.needs_login, url = True, f"http://{server.host}/bucket/scan.qem"
    monkeypatch.setenv("NETRC", str(netrc := tmp_path / "netrc"))
    netrc.write_text(f"machine 127.0.0.1 login {USER} password dummy-wrong")
    assert qem_dask.info(logged_in(url))["protected"]


@pytest.mark.parametrize("form", ["seconds", "date", "too long", "nonsense"])
@pytest.mark.parametrize("moment", ["opening", "reading"])
def test_a_busy_server_is_given_the_time_that_it_asks_for(server, stored, counts, monkeypatch, form, moment):
    def sleep(seconds):
        pauses.append(seconds)
        server.retry_after = None

    def read():
        return (scan if moment == "reading" else qem_dask.open(url, backend="cpu"))[20, 3]

    url, pauses, now = f"http://{server.host}/bucket/scan.qem", [], int(time.time())
    scan = qem_dask.open(url, backend="cpu")
    faults.swap(monkeypatch.setattr, "time of retries", SimpleNamespace(sleep=sleep, time=lambda: now))
    forms = {"seconds": "5", "date": formatdate(now + 5, usegmt=True), "too long": "3600", "nonsense": "soon"}
    server.retry_after = forms[form]
    if form == "too long":
        with raises_naming(SourceError, url, 429):
            read()
    else:
        assert_equal(read(), counts[20, 3])
    assert pauses == {"too long": [], "nonsense": [0]}.get(form, [5])


@pytest.mark.parametrize("rows", [1, 24, 48, 96])
def test_a_file_that_is_replaced_while_it_is_open_is_said_to_be(url, stored, counts, rows):
    scan = qem_dask.open(url, backend="cpu")
    other = np.concatenate([counts[::-1]] * 2)[:rows]
    qem_dask.convert(other, stored.with_name("other.qem")).output.replace(stored)
    with raises_naming(SourceError, url, "replaced"):
        scan[20, 3]


def short(data):
    return Reply(data[:50_000])


def now_and_then(fault):
    turns = count()
    return lambda data: Reply(data) if next(turns) % 2 else fault(data)


def dropped(data):
    return Reply(data[: len(data) // 2], promised=len(data))


def busy(data):
    return Reply(b"", status=503)


def empty(data):
    return Reply(b"")


@pytest.mark.parametrize("fault", [short, dropped, busy, empty])
def test_a_transient_fault_changes_nothing(url, server, counts, fault):
    server.fault = fault if fault is short else now_and_then(fault)
    assert_equal(qem_dask.open(url, backend="cpu")[20], counts[20])


@pytest.mark.parametrize("fault", [dropped, busy, empty])
def test_a_persistent_fault_is_not_called_damage(url, server, fault, tmp_path):
    server.fault = lambda data: fault(data) if len(data) > 50_000 else Reply(data)
    with raises_naming(SourceError, url):
        qem_dask.export(url, tmp_path / "out.npy")
    assert list(tmp_path.glob("out*")) == []


def test_damage_is_told_as_positions(url, stored):
    overwrite(stored, stored.stat().st_size - 100, 1)
    with pytest.raises(DamagedFileError, match=r"\(32, 0\)"):
        qem_dask.validate(url)
    os.truncate(stored, 100_000)
    with pytest.raises(DamagedFileError, match="truncated"):
        qem_dask.info(url)


@pytest.mark.parametrize("left", [None, 5_000, 7])
def test_parity_is_checked_too(url, stored, left):
    if left is None:
        overwrite(parity_of(stored), 1_000, 1)
    else:
        os.truncate(parity_of(stored), left)
    with raises_naming(DamagedFileError, f"{url}.parity", "protect"):
        qem_dask.validate(url)
    parity_of(stored).unlink()
    assert not qem_dask.validate(url).protected


def test_what_is_no_qem(bucket, stored):
    stored.write_text("<html>Please log in.</html>" * 10)
    with raises_naming(SourceError, f"{bucket}/absent.qem") as absent:
        qem_dask.info(f"{bucket}/absent.qem")
    with raises_naming(SourceError, f"{bucket}/scan.qem", "download"):
        qem_dask.info(f"{bucket}/scan.qem")
    assert unnamed(absent.value, "network", "credentials") == ["network", "credentials"]


def test_a_server_without_ranges_still_gives_the_header(server, stored):
    server.knows_ranges, url = False, f"http://{server.host}/bucket/scan.qem"
    scan = qem_dask.open(url, backend="cpu")
    with raises_naming(SourceError, url, "Download"):
        scan[0, 0]


def test_a_signature_is_sent_as_typed(server, stored):
    qem_dask.open(f"http://{server.host}/bucket/scan.qem?{TOKEN}", backend="cpu")[0, 0]
    assert set(server.queries) == {TOKEN}


def assert_no_secret(*texts):
    assert [text for text in map(str, texts) if "dummy" in text] == []


def with_secrets(url):
    return f"{logged_in(url)}?{TOKEN}" if url.startswith("http") else logged_in(url)


def test_credentials_are_used_and_reach_no_report_or_file(url, bucket, server, tmp_path):
    server.needs_login, secret = True, with_secrets(url)
    with raises_naming(SourceError, url, "credentials"):
        qem_dask.info(url)
    scan = qem_dask.open(secret, backend="cpu")
    assert_no_secret(repr(scan), scan._repr_html_(), scan.path, scan.to_dask().name, scan.metadata)
    exports = [["export", secret, str(tmp_path / name), "--overwrite"] for name in ("out.qem", "out.zarr")]
    for command in (["info", secret], ["validate", secret], ["catalog", logged_in(bucket)], *exports):
        assert_no_secret(run(*command).output, run_json(*command))
    written = [tmp_path / "out.qem", *filter(os.path.isfile, (tmp_path / "out.zarr").iterdir())]
    assert_no_secret(*(path.read_bytes() for path in written))


@pytest.mark.parametrize("trouble", ["denied", "absent", "dropped", "busy", "damaged"])
def test_credentials_reach_no_error(url, server, stored, trouble):
    given = with_secrets(url).replace(USER, "dummy-other" if trouble == "denied" else USER)
    server.needs_login, server.fault = True, {"dropped": dropped, "busy": busy}.get(trouble, Reply)
    if trouble == "absent":
        stored.unlink()
    elif trouble == "damaged":
        overwrite(stored, stored.stat().st_size - 100, 1)
    with pytest.raises(qem_dask.QemError) as raised:
        qem_dask.validate(given)
    result = run("validate", given, "--json", status=1)
    assert (url in result.stderr, url in str(raised.value)) == (True, True)
    assert_no_secret(*traceback.format_exception(raised.value), result.output)


@pytest.mark.parametrize(
    "command",
    ["convert @", "protect @", "repair @", "amend @ --note a", "watch @ --out a"],
)
def test_what_needs_a_disk_refuses_a_url_unasked(server, command):
    url = with_secrets(f"http://{server.host}/scan.qem")
    result = run(*(url if word == "@" else word for word in command.split()), status=2)
    assert_names(result.stderr, f"http://{server.host}/scan.qem", "URL", "disk")
    assert server.queries == []
    assert_no_secret(result.output)


@pytest.mark.parametrize("scheme", ["http", "s3"])
@pytest.mark.parametrize("password", ["a/dummy", "/dummy", "12/dummy", "12?dummy", "dummy@dummy/dummy"])
def test_a_password_that_was_not_escaped(server, no_network, scheme, password):
    with pytest.raises(UsageError, match="%2F") as raised:
        qem_dask.info(f"{scheme}://dummy:{password}@{server.host}/scan.qem")
    assert_no_secret(raised.value)
