"""Faults that tests plant in workers and drivers. Also a worker's preload script."""

import itertools
import os
import time
from pkgutil import resolve_name

import psutil

from qem_dask.backends.backend import Backend
from qem_dask.conversion.draft import BodyWriter, Draft
from qem_dask.conversion.journal import Journal
from qem_dask.conversion.parity import ParityWriter
from qem_dask.execution import probing
from qem_dask.storage import system
from qem_dask.storage.output import Output, PartialFile

CHUNK_FRAMES = 512
DEADLINE = 120  # seconds; only a hang reaches it
_SMALL_SIZES = {
    "codecs.base.LONGEST_CHUNK": CHUNK_FRAMES,
    "format.envelope.SEGMENT_BYTES": 16384,
    "sources.qem.PIECE_BYTES": 4096,
    "storage.output._FOLIO_BYTES": 4096,
    "conversion.plan.chunks_per_span": lambda *_, **__: 1,
}
# The named points of a conversion, in order. A fault comes before or after the call that each stands for.
POINTS = {
    "make room": (Output, "check_space"),
    "begin": (Journal, "begin"),
    "encode": (Backend, "encode"),
    "write": (PartialFile, "append"),
    "record": (Journal, "record"),
    "finish": (BodyWriter, "finish"),
    "seal": (Draft, "seal"),
    "sync": (system, "sync_file"),
    "compare": (Backend, "compare"),
    "publish": (Draft, "publish"),
    "publish parity": (ParityWriter, "publish"),
    "unlock": (Journal, "close"),
}
_originals = []


def shrink(patch):
    """Make a small scan take many chunks, segments and tasks."""
    for name, value in _SMALL_SIZES.items():
        patch(f"qem_dask.{name}", value)


def narrow_window(patch):
    """Let encoding run only two tasks ahead of writing, on any number of cores."""
    patch("qem_dask.execution.workers.Workers.window", lambda *_: 2)


def set_for_good(dotted_name, value):
    owner, _, name = dotted_name.rpartition(".")
    setattr(resolve_name(owner), name, value)


def dask_setup(dask_worker):
    shrink(set_for_good)


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE
    while not (result := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return result


def replace(owner, name, value):
    _originals.append((owner, name, getattr(owner, name)))
    setattr(owner, name, value)


def restore():
    while _originals:
        setattr(*_originals.pop())


def at(patch, point, action, *, skipped=0, is_after=False):
    """Call `action` with the first argument at a point, once, after that was passed `skipped` times."""
    original, calls = getattr(*POINTS[point]), itertools.count()

    def faulty(*arguments, **options):
        is_due = next(calls) == skipped
        if is_due and not is_after:
            action(arguments[0])
        result = original(*arguments, **options)
        if is_due and is_after:
            action(arguments[0])
        return result

    patch(*POINTS[point], faulty)


def interrupt(_):
    raise KeyboardInterrupt


def plant(point, fault, marker, after=2):
    """The first process to pass `point` more than `after` times suffers, and puts its id in `marker`."""
    original, calls = getattr(*POINTS[point]), []

    def faulty(*arguments, **options):
        calls.append(None)
        if len(calls) > after and _claim(marker):
            return fault(marker, lambda: original(*arguments, **options))
        return original(*arguments, **options)

    replace(*POINTS[point], faulty)


def _claim(marker):
    try:
        with open(marker, "x") as file:
            file.write(str(os.getpid()))
    except FileExistsError:
        return False
    return True


def victim(marker):
    return int(wait_until(lambda: marker.exists() and marker.read_text()))


def die(marker, proceed):
    psutil.Process().kill()


def freeze(marker, proceed):
    psutil.Process().suspend()
    return linger(marker, proceed)


def linger(marker, proceed):
    """Go on once the test has made MARKER.go, and then make MARKER.done."""
    wait_until(marker.with_suffix(".go").exists)
    try:
        return proceed()
    finally:
        marker.with_suffix(".done").touch()


def let_go(marker):
    marker.with_suffix(".go").touch()
    psutil.Process(victim(marker)).resume()
    wait_until(marker.with_suffix(".done").exists)


def fail(number, marker, proceed):
    raise OSError(number, os.strerror(number))


def _note(log, kind, number):
    log.mkdir(exist_ok=True)
    with (log / str(os.getpid())).open("a") as file:  # on Windows, processes cannot append to one file
        file.write(f"{time.perf_counter_ns()} {kind} {number} {os.getpid()}\n")


def log_events(log, write_seconds=0):
    """A line for each chunk encoded, with its index, and each written, with its offset."""
    encode, append = Backend.encode, PartialFile.append

    def logged_encode(backend, encoding, frames):
        _note(log, "encode", frames.positions[0] // CHUNK_FRAMES)
        return encode(backend, encoding, frames)

    def slow_append(file, data, offset):
        time.sleep(write_seconds)
        append(file, data, offset)
        _note(log, "write", offset)

    replace(Backend, "encode", logged_encode)
    replace(PartialFile, "append", slow_append)


def events(log, kind=None):
    lines = [line.split() for path in log.glob("*") for line in path.read_text().splitlines()]
    lines.sort(key=lambda line: int(line[0]))
    return [(name, int(number), int(process)) for _, name, number, process in lines if kind in (None, name)]


def greatest_lead(log):
    """How many chunks the encoders ever were ahead of the writing."""
    written, lead = set(), 0
    for kind, number, _ in events(log):
        if kind == "write":
            written.add(number)
        else:
            lead = max(lead, number + 1 - len(written))
    return lead


def claim_version(version):
    replace(probing, "VERSION", version)


def lose_probe():
    """As if this worker had no qem_dask."""
    replace(probing, "_describe", None)
    del probing._describe


def see_instead(path, other):
    """As if this host had `other` mounted where the driver has `path`."""
    stat = os.stat
    replace(os, "stat", lambda name, **options: stat(other if str(path) in str(name) else name, **options))


def break_encoding(error):
    def encode(*arguments):
        raise error

    replace(Backend, "encode", encode)


def log_drops(log):
    drop = system.drop_cached

    def logged(descriptor, *place):
        _note(log, "drop", os.fstat(descriptor).st_ino)
        drop(descriptor, *place)

    replace(system, "drop_cached", logged)
