"""Faults that tests plant in workers and drivers. Also a worker's preload script."""

import os
import signal
import time
from pathlib import Path
from pkgutil import resolve_name

from qem_dask import system
from qem_dask.graphs import driver, tasks, worker_side
from qem_dask.sink.partial import PartialFile

CHUNK_FRAMES = 512
DEADLINE = 120  # seconds; only a hang reaches it
_SMALL_SIZES = {
    "format.codecs.LONGEST_CHUNK": CHUNK_FRAMES,
    "format.envelope.HASH_BLOCK_BYTES": 16384,
    "reading.file.PIECE_BYTES": 4096,
    "sink.partial._FOLIO_BYTES": 4096,
    "graphs.plan.chunks_per_span": lambda *_, **__: 1,
}
_POINTS = {
    "task": (driver, "run_task"),
    "write": (PartialFile, "append"),
    "sync": (system, "sync_file"),
}
_originals = []


def shrink(patch):
    """Make a small scan take many chunks, hash blocks and tasks."""
    for name, value in _SMALL_SIZES.items():
        patch(f"qem_dask.{name}", value)


def set_for_good(dotted_name, value):
    owner, _, name = dotted_name.rpartition(".")
    setattr(resolve_name(owner), name, value)


def dask_setup(worker):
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


def plant(point, fault, marker, after=2):
    """The first process to pass `point` more than `after` times suffers, and puts its id in `marker`."""
    original, calls = getattr(*_POINTS[point]), []

    def faulty(*arguments):
        calls.append(None)
        if len(calls) > after and _claim(marker):
            return fault(marker, lambda: original(*arguments))
        return original(*arguments)

    replace(*_POINTS[point], faulty)


def _claim(marker):
    try:
        Path(marker).symlink_to(str(os.getpid()))
    except FileExistsError:
        return False
    return True


def victim(marker):
    wait_until(marker.is_symlink)
    return int(os.readlink(marker))


def die(marker, proceed):
    os.kill(os.getpid(), signal.SIGKILL)


def freeze(marker, proceed):
    os.kill(os.getpid(), signal.SIGSTOP)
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
    os.kill(victim(marker), signal.SIGCONT)
    wait_until(marker.with_suffix(".done").exists)


def skip(marker, proceed):
    pass


def fail(number, marker, proceed):
    raise OSError(number, os.strerror(number))


def log_events(log, write_seconds=0):
    """A line for each chunk encoded, with its index, and each written, with its offset."""
    encode, append = tasks.encode_span, PartialFile.append

    def note(kind, number):
        with log.open("a") as file:
            file.write(f"{kind} {number} {os.getpid()}\n")

    def encode_span(backend, timeline, span):
        note("encode", span.frames.start // CHUNK_FRAMES)
        return encode(backend, timeline, span)

    def slow_append(file, data, offset):
        time.sleep(write_seconds)
        append(file, data, offset)
        note("write", offset)

    # Pickled by name, so each worker finds its own.
    encode_span.__module__, encode_span.__qualname__ = tasks.__name__, "encode_span"
    replace(tasks, "encode_span", encode_span)
    replace(PartialFile, "append", slow_append)


def events(log, kind=None):
    lines = [line.split() for line in log.read_text().splitlines()] if log.exists() else []
    return [(name, int(number), int(process)) for name, number, process in lines if kind in (None, name)]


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
    replace(worker_side, "VERSION", version)


def lose_probe():
    """As if this worker had no qem_dask."""
    replace(worker_side, "probe", None)
    del worker_side.probe


def see_instead(path, other):
    """As if this host had `other` mounted where the driver has `path`."""
    stat = os.stat
    replace(os, "stat", lambda name, **options: stat(other if str(path) in str(name) else name, **options))


def parked_count():
    return len(worker_side.parked._items)
