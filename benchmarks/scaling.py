"""The suite that runs on worker processes."""

import time
from functools import partial

import qem_dask
from benchmarks import peers
from benchmarks.recorder import Recorder
from benchmarks.scans import Subject
from qem_dask.backends.backend import Backend
from qem_dask.backends.choice import choose_backend
from qem_dask.cluster.run import start_run
from qem_dask.cluster.window import Call
from qem_dask.pipeline.plan import Options, Plan
from qem_dask.support.memory import MIB, Bytes
from qem_dask.support.threads import usable_cores

_EMPTY_TASKS, _FULL_TASKS, _RESULT_BYTES = 400, 64, 30 * MIB


def scaling(recorder: Recorder, subject: Subject) -> None:
    timed = partial(recorder.time, files=subject.files, check=subject.is_expected)
    subject.expected  # noqa: B018  (made now, outside the timer)
    counts = [count for count in (1, 2, 4, 8) if count <= usable_cores()]
    alone = None
    for count in counts:
        with peers.process_cluster(count) as client:
            dry = partial(qem_dask.convert, subject.master, dry=True, backend="cpu", client=client)
            repeats = min(count, recorder.repeats)  # the shorter a run, the more noise shows in it
            row = timed(f"convert --dry on {count} CPU workers", dry, repeats=repeats, warm_up=False)
            alone = alone or row["value"]
            recorder.note(f"share of linear speed-up on {count}", 100 * alone / count / row["value"], "%")
            if count == counts[-1]:
                _coordination(recorder, client, alone, subject)
    if choose_backend("auto").gpus:
        with peers.process_cluster(2, threads=4) as client:
            dry = partial(qem_dask.convert, subject.master, dry=True, backend="cuda", client=client)
            timed("convert --dry on 2 workers sharing the GPU", dry)


def _coordination(recorder: Recorder, client: object, seconds_alone: float, subject: Subject) -> None:
    """The driver is the limit once tasks end, or bytes arrive, faster than it can take them."""
    with start_run(backend="cpu", client=client, progress=False) as run, run.window([]) as window:
        seconds = []
        for count, size in ((_EMPTY_TASKS, 0), (_FULL_TASKS, _RESULT_BYTES)):
            started = time.perf_counter()
            calls = (Call("probe", str(index), _make_bytes, (size,), size) for index in range(count))
            received = sum(value.size for value in window.in_order(calls))
            seconds.append((time.perf_counter() - started) / count)
            assert received == count * size
        plan = Plan(subject.source, subject.source.encodings(None)[0], Options())
        spans = len(list(plan.spans(window.crew)))
    recorder.note("coordination for each task", 1e3 * seconds[0], "ms")
    recorder.note(
        "CPU threads at which coordination is the limit", seconds_alone / spans / seconds[0], "threads"
    )
    rate = _RESULT_BYTES / seconds[1]
    recorder.note("the driver takes in", rate / 1e9, "GB/s")
    recorder.note(
        "CPU threads at which that is the limit",
        seconds_alone * rate / subject.expected.output_bytes,
        "threads",
    )


def _make_bytes(backend: Backend, size: int) -> Bytes:
    return backend.host_buffer(size)
