"""watch. Most tests drive it poll by poll, on a clock of their own."""

import errno
import gc
import json
import os
import queue
import shutil
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import faults
import numpy as np
import pytest
from acquisitions import names_in, poisson, shard_of, write_acquisition
from command_line import run
from faults import wait_until
from layouts import flat, write_stem_companion
from messages import assert_names, messages_of, raises_naming
from numpy.testing import assert_equal

import qem_dask
from qem_dask import SourceError, UsageError

pytestmark = pytest.mark.filterwarnings("ignore::qem_dask.errors.QemWarning")
DATA = poisson((2, 8, 6, 6))
SETTLE, PATIENCE, HOUR = 10, 60, 3600


@pytest.fixture
def out(tmp_path):
    return tmp_path / "archive"


class SteppedWatch(threading.Event):
    """A watch in a thread, and its `stop` event. The watch rests on that until the test lets it go on."""

    def __init__(self, *folders, **options):
        super().__init__()
        self._rests, self._turns = queue.Queue(), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._watch, args=folders, kwargs=options, daemon=True)
        self._thread.start()
        self._await_rest()

    def wait(self, timeout=None):
        self._rests.put(None)
        self._turns.acquire()

    def poll(self):
        """Let it poll, and convert all that is due."""
        self._turns.release()
        self._await_rest()

    def end(self):
        self.set()
        self._turns.release()
        self._thread.join()

    def _watch(self, *folders, **options):
        try:
            qem_dask.watch(*folders, stop=self, **options)
        except BaseException as error:
            self._rests.put(error)

    def _await_rest(self):
        if error := self._rests.get(timeout=faults.DEADLINE):
            raise error


@pytest.fixture
def clock(monkeypatch):
    """Its `now` is the time that watches see."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    faults.swap(monkeypatch.setattr, "watch's time", clock)
    return clock


@pytest.fixture
def start(raw, out, clock):
    """Starts a watch, and returns a function that lets seconds pass and gives what was logged in them."""
    watches = []

    def started(folders=raw, **options):
        logged = []
        watches.append(
            watch := SteppedWatch(folders, out, **{"log": logged.append, "backend": "cpu", **options})
        )

        def after(seconds):
            for step in (0, seconds):
                clock.now += step
                watch.poll()
            outcomes, logged[:] = logged[:], []
            return outcomes

        return after

    yield started
    for watch in watches:
        watch.end()


def test_each_is_converted_verified_and_logged_once(start, raw, out):
    after = start(parity=True)
    assert after(HOUR) == []
    write_acquisition(raw / "monday", DATA, 6)
    assert after(SETTLE - 1) == []
    (report,) = after(1)
    assert (report.status, report.counts_compared, report.complete) == ("converted", DATA.size, True)
    assert names_in(out / "monday") == ["scan.qem", "scan.qem.parity"]
    assert_equal(qem_dask.open(report.output)[...], DATA)
    assert after(HOUR) == []


def test_a_part_is_never_published_whatever_times_the_share_gives(start, raw, out, tmp_path):
    after, master = start(), write_acquisition(tmp_path / "detector", DATA, 6)
    for file in (shard_of(master, 1), master, shard_of(master, 3), shard_of(master, 2)):
        for size in (100, file.stat().st_size - 1, None):
            assert all(each.error for each in after(PATIENCE))
            assert names_in(out) == []
            (raw / file.name).write_bytes(file.read_bytes()[:size])
            os.utime(raw / file.name, (0, 0))
    (report,) = after(SETTLE)
    assert_equal(qem_dask.open(report.output)[...], DATA)


def test_an_array_of_full_size_is_given_time_to_fill(start, raw):
    after = start()
    np.save(path := raw / "scan.npy", np.zeros_like(DATA))
    for row in range(2):
        assert after(PATIENCE - 1) == []
        np.load(path, mmap_mode="r+")[row] = DATA[row]
        os.utime(path, (row, row))
    (report,) = after(PATIENCE)
    assert_equal(qem_dask.open(report.output)[...], DATA)


def test_a_file_that_is_open_for_writing_waits(start, raw):
    after = start()
    with shard_of(write_acquisition(raw, DATA), 1).open("r+b"):
        assert after(HOUR) == []
    assert after(SETTLE)[0].status == "converted"


def test_a_pause_is_not_taken_for_an_abort(start, raw):
    after = start(allow_incomplete=True)
    shard_of(write_acquisition(raw, DATA, 8), 2).unlink()
    assert after(HOUR - 1) == []
    (report,) = after(1)
    assert (report.shape[:2], report.complete) == ((1, 8), False)


@pytest.mark.parametrize("delay", [PATIENCE - 1, HOUR])
def test_a_late_companion(start, raw, delay):
    after, master = start(), write_acquisition(raw, flat(DATA))
    assert [each.scan_shape_guessed for each in after(delay)] == [True] * (delay == HOUR)
    write_stem_companion(master, 2, 8)
    (report,) = after(SETTLE)
    assert (report.status, report.complete, report.scan_shape_guessed) == ("converted", True, False)
    assert_equal(qem_dask.open(report.output)[...], DATA)


def test_a_companion_after_a_restart(start, raw, out):
    master = write_acquisition(raw, flat(DATA))
    start()(PATIENCE)
    write_stem_companion(master, 2, 8)
    (report,) = start()(PATIENCE)
    assert (report.shape, report.complete, names_in(out)) == (DATA.shape, True, ["scan.qem"])


def test_an_array_that_grows_replaces_its_copy(start, raw, out):
    after = start(parity=True)
    data = poisson((8, 8, 16, 16))
    for rows in (4, 8):
        np.save(raw / "scan.npy", data[:rows])
        (report,) = after(PATIENCE)
        assert_equal(qem_dask.open(report.output)[...], data[:rows])
    assert names_in(out) == ["scan.qem", "scan.qem.parity"]
    assert qem_dask.validate(report.output).protected


def test_an_amended_copy_is_never_replaced(start, raw):
    after, master = start(overwrite=True), write_acquisition(raw, DATA)
    path = after(SETTLE)[0].output
    qem_dask.amend(path, note="Focused on the edge")
    amended = path.read_bytes()
    write_stem_companion(master, 2, 8)
    (report,) = after(PATIENCE)
    assert (report.output.name, report.complete, path.read_bytes()) == ("scan~2.qem", True, amended)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_name_that_is_used_again_costs_no_earlier_scan(start, raw, out, overwrite):
    after = start(overwrite=overwrite)
    for number in range(2):
        shutil.rmtree(raw)
        write_acquisition(raw, DATA + number)
        assert after(SETTLE)[0].verified
    assert start()(SETTLE)[0].status == "existing"
    assert_equal([qem_dask.open(out / name)[...] for name in names_in(out)], [DATA, DATA + 1])


def test_a_failure_is_logged_once_and_stops_nothing(start, raw):
    after = start()
    (broken := raw / "broken_master.h5").write_bytes(b"no HDF5")
    os.utime(broken, (0, 0))
    write_acquisition(raw, DATA)
    report, failure = sorted(after(PATIENCE), key=lambda each: each.source, reverse=True)
    assert (report.status, failure.source) == ("converted", broken)
    assert after(HOUR) == []
    write_acquisition(raw, DATA, stem="broken")
    assert after(SETTLE)[0].status == "converted"


def test_by_default_each_outcome_is_printed_as_one_line(raw, out, clock, capsys):
    (broken := raw / "broken_master.h5").write_bytes(b"no HDF5")
    os.utime(broken, (0, 0))
    write_acquisition(raw, DATA)
    watch = SteppedWatch(raw, out, backend="cpu")
    clock.now = PATIENCE
    watch.poll()
    watch.end()
    failure, success = sorted(capsys.readouterr().out.splitlines(), key=lambda line: "scan.qem" in line)
    assert_names(failure, broken)
    assert "scan.qem: converted, verified, complete" in success


def full(*arguments):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_it_gets_past_a_log_that_is_full(start, raw, out):
    for stem in "ab":
        write_acquisition(raw, DATA, stem=stem)
    start(log=full)(SETTLE)
    assert names_in(out) == ["a.qem", "b.qem"]


def test_it_gets_past_a_full_disk(start, raw, out, monkeypatch):
    after = start()
    write_acquisition(raw, DATA)
    with monkeypatch.context() as patch:
        faults.swap(patch.setattr, "write all", full)
        (failure,) = after(SETTLE)
        assert os.strerror(errno.ENOSPC) in failure.error
        assert [after(HOUR) for _ in range(6)] == [[]] * 6
        assert "scan.qem" not in names_in(out)
    assert after(300)[0].verified
    assert names_in(out) == ["scan.qem"]


def test_it_gets_past_a_share_that_goes_away(start, raw, tmp_path):
    after = start()
    write_acquisition(raw, DATA)
    away = raw.rename(tmp_path / "away")
    assert after(PATIENCE)[0].source == raw
    away.rename(raw)
    assert after(SETTLE)[0].status == "converted"


def test_a_restart_reads_only_what_was_never_verified(start, raw, out):
    write_acquisition(raw, DATA, stem="a")
    start()(SETTLE)
    qem_dask.convert(write_acquisition(raw, DATA, stem="b"), out)
    write_acquisition(raw, DATA, stem="c")
    found = [(each.status, each.verified, each.counts_compared) for each in start()(SETTLE)]
    assert found == [("existing", False, 0), ("existing", True, DATA.size), ("converted", True, DATA.size)]


def test_a_restart_finishes_a_deletion(start, raw, out, monkeypatch):
    master, unlink = write_acquisition(raw, DATA, 6), os.unlink
    with monkeypatch.context() as patch:
        patch.setattr(os, "unlink", lambda path: sys.exit() if path == master else unlink(path))
        with pytest.raises(SystemExit):
            start(delete_source=True)(PATIENCE)
    assert names_in(raw) == [master.name]
    (report,) = start(delete_source=True)(HOUR)
    assert (report.deleted, names_in(raw), names_in(out)) == (
        (master,),
        [],
        ["qem_dask-deleted.log", "scan.qem", "scan.qem.parity"],
    )


def test_no_source_goes_while_a_companion_may_come(start, raw):
    after, master = start(delete_source=True), write_acquisition(raw, DATA)
    assert after(PATIENCE - 1) == []
    write_stem_companion(master, 2, 8)
    assert after(PATIENCE)[0].complete
    assert names_in(raw) == []


@pytest.mark.slow
def test_memory_stays_flat(start, raw, tmp_path):
    after, night = start(), write_acquisition(tmp_path / "night", DATA).parent

    def objects_after(numbers):
        for number in numbers:
            folder = shutil.copytree(night, raw / str(number))
            assert after(SETTLE)[0].verified
            shutil.rmtree(folder)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(range(5))
    assert objects_after(range(5, 25)) - before < 20 * 30  # two bounded caches are still filling


def test_what_can_never_work_is_refused_at_once(raw, out):
    for options in ({"settle": 0}, {"scan_shape": "wide"}, {"backend": "abacus"}, {"codec": "zip"}):
        with pytest.raises(UsageError):
            qem_dask.watch(raw, out, stop=STOPPED, **options)
    with raises_naming(SourceError, raw / "absent"):
        qem_dask.watch(raw / "absent", out, stop=STOPPED)
    assert not out.exists()


STOPPED = threading.Event()
STOPPED.set()


def test_the_function_ends_when_it_is_told_to(raw, out):
    stop = threading.Event()
    write_acquisition(raw, DATA)
    qem_dask.watch(raw, out, settle=0.01, log=lambda outcome: stop.set(), stop=stop)
    assert qem_dask.info(out / "scan.qem")["verified_earlier"]


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs SIGINT")
def test_the_command_logs_json_lines_as_they_come(raw, out, tmp_path):
    flags = ["--out", out, "--json", "--settle", "0.1", "--voltage-kv", "80"]
    with (log := tmp_path / "log").open("w") as file:
        process = subprocess.Popen([sys.executable, "-m", "qem_dask", "watch", raw, *flags], stdout=file)
    try:
        write_acquisition(tmp_path / "night", DATA).parent.rename(raw / "night")
        line = json.loads(wait_until(log.read_text))
    finally:
        process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    assert (line["verified"], line["calibration"]["voltage_kv"], "time" in line) == (True, 80, True)


@pytest.mark.parametrize("is_fresh", [True, False])
def test_a_folder_run_tells_being_written_from_aborted(raw, is_fresh):
    shard_of(write_acquisition(raw, DATA, 8), 2).unlink()
    for path in () if is_fresh else raw.iterdir():
        os.utime(path, (0, 0))
    assert ("--allow-incomplete" in run("convert", raw, status=1).stdout) == (not is_fresh)
    assert qem_dask.convert(raw).failures[0].still_being_written == is_fresh


def test_several_folders_are_watched(start, raw, out, tmp_path):
    (tmp_path / "second").mkdir()
    after = start([raw, tmp_path / "second"], keep_folder_names=True)
    write_acquisition(raw, DATA), write_acquisition(tmp_path / "second", DATA + 1)
    assert [each.output for each in after(SETTLE)] == [out / "raw/scan.qem", out / "second/scan.qem"]
    assert_names(run("watch", raw, tmp_path / "absent", "--out", out, status=1).output, "absent")


def test_another_file_is_copied_once_it_has_settled_and_again_after_an_edit(start, raw, out):
    after, notes = start(copy_other_files=True, delete_source=True), raw / "scan.txt"
    shard_of(write_acquisition(raw, DATA, 6, stem="cut"), 2).unlink()
    write_acquisition(raw, DATA)
    notes.write_text("first")
    assert after(PATIENCE - 1) == []
    assert [each.source.name for each in after(1)] == ["cut_master.h5", "scan_master.h5", "scan.txt"]
    notes.write_text("the second")
    assert after(PATIENCE - 1) == []
    assert [each.moved_aside.read_text() for each in after(1)] == ["first"]
    assert (after(HOUR), (out / "scan.txt").read_text(), notes.exists()) == ([], "the second", True)
    assert not list(out.glob("*.h5"))


def test_other_files_that_are_not_copied_get_one_warning(start, raw):
    after = start()
    (raw / "notes.txt").touch(), (raw / "more.txt").touch()
    with pytest.warns(qem_dask.QemWarning) as caught:
        assert after(HOUR) + after(HOUR) == []
    (message,) = messages_of(caught, qem_dask.QemWarning)
    assert_names(message, "more.txt", "--copy-other-files")
