"""The named points at which tests plant faults or shrink sizes. Also a worker's preload script.

`POINTS` is the one place that knows where each lies in the package. `patch` is a `monkeypatch.setattr`,
or `replace` on a worker.
"""

import itertools
import os
import time
from functools import partial
from pkgutil import resolve_name

import psutil

from qem_dask.backends.frames import RawFrames
from qem_dask.util.threads import in_parallel, usable_cores

CHUNK_FRAMES = 512
DEADLINE = 120  # seconds; only a hang reaches it
POINTS = {
    # The steps of a conversion, in order.
    "make room": "storage.output:Output.check_space",
    "begin": "conversion.journal:Journal.begin",
    "encode": "backends.backend:Backend.encode",
    "write": "storage.output:PartialFile.append",
    "record": "conversion.journal:Journal.record",
    "finish": "conversion.draft:BodyWriter.finish",
    "seal": "conversion.draft:Draft.seal",
    "sync": "storage.system:sync_file",
    "compare": "backends.backend:Backend.compare",
    "verdict": "verification.comparison:Verification.verdict",
    "publish": "conversion.draft:Draft.publish",
    "publish parity": "conversion.parity:ParityWriter.publish",
    "unlock": "conversion.journal:Journal.close",
    # Sources.
    "reading": "metadata.axes:Reading",
    "read box": "sources.hdf5.boxes:StoredDataset.read",
    "decode chunks": "sources.filters:ChunkFormat.decode",
    "scratch disks": "sources.staging:shutil",
    "cpu unpack": "backends.cpu.kernels:CpuKernels.unpack",
    "take inventory": "sources.hdf5.discovery:take_inventory",
    "shard template": "sources.hdf5.dectris:ShardTemplate.of",
    "open acquisition": "sources.hdf5.acquisition:open_acquisition",
    "empad's raw name": "sources.binary.empad:_raw_name_in",
    "merlin's first header": "sources.merlin.files:first_header",
    # Analysis.
    "load": "backends.backend:Backend.load",
    "decode": "backends.backend:Backend.decode",
    "map batch counts": "analysis.mapping:_HOST_BATCH_COUNTS",
    "report a pass": "analysis.watch:report_share",
    "read chunk": "sources.qem:BodyReader.read_chunk",
    "is cached": "analysis.loading:_seems_cached",
    "loading threads": "analysis.loading:within_memory",
    "room to work": "analysis.loading:LEAST_FREE_MEMORY",
    "make sums": "backends.backend:Backend.with_sums",
    "recent bytes": "analysis.recent:MOST_BYTES",
    "recent blocks": "analysis.recent:_cache",
    "cached pages": "storage.system:cached_pages",
    "shuffled run bytes": "analysis.batches:_LONGEST_RUN_BYTES",
    "measure memory": "backends.backend:Backend.measure_memory",
    "virtual image": "scan:BaseScan.virtual_image",
    "report progress": "util.callbacks:report_share",
    # The archive.
    "read file for parity": "conversion.parity:_parity_from_reading",
    "amend": "archive.amending:convert_source",
    "protect": "api.preserving:protect_file",
    "repair": "api.preserving:repair_file",
    "scrub header": "archive.scrubbing:_header_of",
    "scrub body": "archive.scrubbing:find_damage",
    "scrub parity": "archive.scrubbing:parity_fault",
    "check before deleting": "archive.deleting:_check_report",
    "open neighbour": "archive.neighbours:_links_of",
    "watch's time": "archive.watching:time",
    # The viewer.
    "viewer loads": "viewer.scans:load_scans",
    "viewer's free memory": "viewer.scans:available_memory",
    "viewer replies": "viewer.session:Session._reply",
    "viewer's poll seconds": "viewer.session:_SECONDS_BETWEEN_POLLS",
    "viewer's progress seconds": "viewer.session:_SECONDS_BETWEEN_PROGRESS",
    # The operating system.
    "open": "storage.system:open_file",
    "system read": "storage.system:positioned.preadv",
    "system write": "storage.system:positioned.pwrite",
    "write all": "storage.system:write_at",
    "write back": "storage.system:write_back",
    "lock": "storage.system:try_lock",
    "rename": "storage.system:rename_without_replacing",
    "drop cache": "storage.system:drop_cached",
    "read past cache": "storage.system:read_past_cache",
    "is in memory": "storage.system:is_in_memory",
    "is open for writing": "storage.system:is_open_for_writing",
    "renameat2": "storage.system:_renameat2",
    "link": "storage.system:_link",
    "sync_file_range": "storage.system:_sync_file_range",
    "msync": "storage.system:_msync",
    # What a worker says of itself.
    "worker version": "execution.probing:VERSION",
    "limit memory": "execution.probing:limit_process",
    "worker probe": "execution.probing:_describe",
    "task": "execution.graph:_run_on_device",
    "is scattered": "sources.arrays:is_scattered",
    "doctor's backends": "api.doctoring:kinds",
    # The search for backends, codecs and source families, which is cached.
    "plugins": "util:plugins",
    # Sizes.
    "parity columns": "format.parity:_FEWEST_COLUMNS",
    "parity row bytes": "conversion.parity:_LARGEST_ROW_IN_MEMORY",
    "parity step bytes": "conversion.parity:_STEP_BYTES",
    "catalog files per process": "archive.catalog:_FILES_A_PROCESS",
    "catalog cores": "archive.catalog:usable_cores",
    "time of retries": "storage.urls:time",
    "pauses between retries": "storage.urls:_PAUSES",
    "chunk frames": "codecs.base:LONGEST_CHUNK",
    "segment bytes": "format.envelope:SEGMENT_BYTES",
    "piece bytes": "sources.qem:PIECE_BYTES",
    "folio bytes": "storage.output:_FOLIO_BYTES",
    "helper seconds": "execution.isolation:CPU_LIMIT_SECONDS",
    "costly bytes": "sources.hdf5.reference:_COSTLY_BYTES",
    "serial bytes": "sources.hdf5.boxes:_SERIAL_BYTES",
    "decoded batch bytes": "sources.filters:_BATCH_BYTES",
    "tile bytes": "sources.staging:TILE_BYTES",
    "stored piece bytes": "sources.stored:_PIECE_BYTES",
    "table bytes": "sources.hdf5.discovery:_MOST_TABLE_BYTES",
    "largest remainder": "sources.binary.remainder:LARGEST_FILE",
    "short block counts": "codecs.standard:_SHORT_BLOCK_COUNTS",
    "chunks per span": "conversion.plan:chunks_per_span",
    "shard frames": "exports.dectris:SHARD_FRAMES",
    "export task bytes": "exports.streaming:_TASK_BYTES",
    "export batch bytes": "exports.streaming:_BATCH_BYTES",
    "export chunk bytes": "exports.streaming:_CHUNK_BYTES",
    "simulator cores": "exports.simulation:usable_cores",
    "window": "execution.workers:Workers.window",
    "large folder": "storage.files:_LARGE_FOLDER",
    "listing lifetime": "storage.files:_LISTING_LIFETIME",
    "files at once": "execution.batch:_FILES_AT_ONCE",
    "dirty bytes": "storage.output:_DIRTY_BYTES",
    "random frames": "verification.comparison:_RANDOM_FRAMES",
    "chunks per check": "verification.comparison:chunks_per_span",
    "checks at once": "verification.comparison:tasks_at_once",
    # How long a run waits for a cluster.
    "stall seconds": "execution.cluster:_STALL_SECONDS",
    "hung seconds": "execution.cluster:_HUNG_SECONDS",
    "latecomer seconds": "execution.pool:_LATECOMER_SECONDS",
    "first worker seconds": "execution.pool:WAIT_FOR_WORKERS_SECONDS",
    "next worker seconds": "execution.cluster:WAIT_FOR_WORKERS_SECONDS",
}
_originals = []


def locate(point):
    """Return the module or class that has a point, and the point's name in it."""
    module, _, path = POINTS[point].partition(":")
    owner, _, name = path.rpartition(".")
    return resolve_name(f"qem_dask.{module}:{owner}"), name


def current(point):
    """Return the function or value that is at a point now."""
    return getattr(*locate(point))


def swap(patch, point, value):
    """Put another function or value at a point."""
    patch(*locate(point), value)


def wrap(patch, point, wrapper):
    """Have `wrapper(original, *arguments, **options)` called in place of the function at a point."""
    original = current(point)
    swap(patch, point, lambda *arguments, **options: wrapper(original, *arguments, **options))


def calls_to(patch, *points):
    """Return a list that gains `(point, arguments)` whenever one of the points is called."""
    calls = []
    for point in points:

        def noted(original, *arguments, point=point, **options):
            calls.append((point, arguments))
            return original(*arguments, **options)

        wrap(patch, point, noted)
    return calls


def shrink(patch):
    """Make a small scan take many chunks, segments and tasks."""
    swap(patch, "chunk frames", CHUNK_FRAMES)
    swap(patch, "segment bytes", 16384)
    swap(patch, "piece bytes", 4096)
    swap(patch, "folio bytes", 4096)
    swap(patch, "chunks per span", lambda *_, **__: 1)


def narrow_window(patch):
    """Let encoding run only two tasks ahead of writing, on any number of cores."""
    swap(patch, "window", lambda *_: 2)


def dask_setup(dask_worker):
    shrink(setattr)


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
    original, calls = current(point), itertools.count()

    def faulty(*arguments, **options):
        is_due = next(calls) == skipped
        if is_due and not is_after:
            action(arguments[0])
        result = original(*arguments, **options)
        if is_due and is_after:
            action(arguments[0])
        return result

    swap(patch, point, faulty)


def interrupt(_):
    raise KeyboardInterrupt


def plant(point, fault, marker, after=2):
    """The first process to pass `point` more than `after` times suffers, and puts its id in `marker`."""
    original, calls = current(point), []

    def faulty(*arguments, **options):
        calls.append(None)
        if len(calls) > after and _claim(marker):
            return fault(marker, lambda: original(*arguments, **options))
        return original(*arguments, **options)

    swap(replace, point, faulty)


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
    encode, append = current("encode"), current("write")

    def logged_encode(backend, encoding, frames):
        _note(log, "encode", frames.positions[0] // CHUNK_FRAMES)
        return encode(backend, encoding, frames)

    def slow_append(file, data, offset):
        time.sleep(write_seconds)
        append(file, data, offset)
        _note(log, "write", offset)

    swap(replace, "encode", logged_encode)
    swap(replace, "write", slow_append)


def meet_at(point, folder, count):
    """Hold up each process at a point until `count` of them are there at once."""
    original = current(point)

    def meet(*arguments, **options):
        folder.mkdir(exist_ok=True)
        (folder / str(os.getpid())).touch()
        wait_until(lambda: len(os.listdir(folder)) == count)
        return original(*arguments, **options)

    swap(replace, point, meet)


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
    swap(replace, "worker version", version)


def lose_probe():
    """As if this worker had no qem_dask."""
    swap(replace, "worker probe", None)
    delattr(*locate("worker probe"))


def see_instead(path, other):
    """As if this host had `other` mounted where the driver has `path`."""

    def redirected(original, name, **options):
        return original(other if str(path) in str(name) else name, **options)

    replace(os, "stat", partial(redirected, os.stat))
    replace(os.path, "exists", partial(redirected, os.path.exists))  # on Windows it does without `stat`


def break_encoding(error):
    def encode(*arguments):
        raise error

    swap(replace, "encode", encode)


def encode_instead(patch, counts):
    """Make the backend encode these counts, one row a frame, in place of the source's."""

    def encode(original, backend, encoding, frames):
        dense = counts[frames.positions]
        return original(backend, encoding, RawFrames(frames.positions, dense.shape[1], dense.dtype, dense))

    wrap(patch, "encode", encode)


def take_every_core(until):
    """Keep all the package's threads busy, with more work waiting, until an event is set."""
    assert all(in_parallel([lambda: until.wait(DEADLINE)] * 2 * usable_cores()))


def log_drops(log):
    drop = current("drop cache")

    def logged(descriptor, *place):
        _note(log, "drop", os.fstat(descriptor).st_ino)
        drop(descriptor, *place)

    swap(replace, "drop cache", logged)
