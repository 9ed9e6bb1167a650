"""The suite that runs on worker processes."""

from functools import partial

import qem_dask
from benchmarks import peers
from benchmarks.recorder import Recorder
from benchmarks.scans import Subject
from qem_dask.backends.choice import choose_backend
from qem_dask.util.threads import usable_cores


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
    if choose_backend("auto").gpus:
        with peers.process_cluster(2, threads=4) as client:
            dry = partial(qem_dask.convert, subject.master, dry=True, backend="cuda", client=client)
            timed("convert --dry on 2 workers sharing the GPU", dry)
