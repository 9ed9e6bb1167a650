"""Looking after a file: protecting, scrubbing and repairing it, beside a plain read."""

from functools import partial
from pathlib import Path

import qem_dask
from benchmarks import controls
from benchmarks.recorder import Recorder, Trial
from benchmarks.scans import Subject
from qem_dask.format.parity import parity_path


def archive(recorder: Recorder, subject: Subject) -> None:
    (folder := subject.disk / "archive").mkdir()
    path = folder / "scan.qem"
    _converting(recorder, subject, path)
    qem_dask.convert(subject.master, path, verify=True, overwrite=True)
    for state in ("from disk", "cached"):
        reading = Trial("control: read .qem", partial(controls.read_files, [path]), [path], state)
        trials = [
            Trial(
                "protect",
                partial(qem_dask.protect, path),
                [path],
                state,
                prepare=partial(controls.discard, parity_path(path)),
                check=lambda report: report.written,
            ),
            Trial(
                "validate a file, decoding it",
                partial(qem_dask.validate, path),
                [path],
                state,
                check=lambda report: report.protected and report.counts_decoded,
            ),
        ]
        if state == "from disk":
            trials += [
                Trial(
                    "validate a folder",
                    partial(qem_dask.validate, folder),
                    [path],
                    state,
                    check=lambda batch: [report.protected for report in batch.reports] == [True],
                ),
                Trial(
                    "repair 1%",
                    partial(qem_dask.repair, path),
                    [path],
                    state,
                    prepare=partial(_damage, path),
                    check=lambda report: report.repaired,
                    warm_up=False,
                ),
            ]
        recorder.run_in_turn([reading, *trials])
        control = recorder.record(reading)
        for trial in trials:
            recorder.record(trial, control)
    recorder.note("parity", 100 * parity_path(path).stat().st_size / path.stat().st_size, "% of the .qem")
    for each in (path, parity_path(path)):
        controls.discard(each)


def _converting(recorder: Recorder, subject: Subject, path: Path) -> None:
    def discard() -> None:
        controls.discard(path)
        controls.discard(parity_path(path))

    plain, protecting = (
        Trial(name, partial(qem_dask.convert, subject.master, path, parity=parity), prepare=discard)
        for name, parity in (("control: convert", False), ("convert --parity", True))
    )
    recorder.run_in_turn([plain, protecting])
    recorder.record(protecting, recorder.record(plain))


def _damage(path: Path) -> None:
    size = path.stat().st_size
    with path.open("r+b") as file:
        file.seek(size // 2)
        file.write(bytes(size // 100))
