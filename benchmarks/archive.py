"""Looking after an archive: protecting, scrubbing, repairing and listing it, each beside a plain read."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import qem_dask
from benchmarks import controls
from benchmarks.recorder import Recorder, Trial
from benchmarks.scans import Subject
from qem_dask.format.parity import parity_path
from qem_dask.sources.qem import open_header

_MOST_REPEATS = 3  # each is a pass over the disk
_FOLDERS, _FILES_A_FOLDER, _CATALOG_CORES = 100, 100, 2


def archive(recorder: Recorder, subject: Subject) -> None:
    recorder = replace(recorder, repeats=min(recorder.repeats, _MOST_REPEATS))
    (folder := subject.disk / "archive").mkdir()
    (path := folder / "scan.qem").hardlink_to(subject.qem)
    _converting(recorder, subject)
    _reading(recorder, path)
    recorder.note("parity", 100 * parity_path(path).stat().st_size / path.stat().st_size, "% of the .qem")
    _cataloguing(recorder, path, subject.disk / "catalog")


def _beside(recorder: Recorder, control: Trial, *trials: Trial) -> None:
    recorder.run_in_turn([control, *trials])
    row = recorder.record(control)
    for trial in trials:
        recorder.record(trial, row)


def _converting(recorder: Recorder, subject: Subject) -> None:
    """To memory, where no disk hides what parity costs."""
    path = subject.memory / "scan.qem"

    def discard() -> None:
        controls.discard(path)
        controls.discard(parity_path(path))

    def trial(name: str, *, parity: bool) -> Trial:
        work = partial(qem_dask.convert, subject.master, path, parity=parity)
        return Trial(name, work, prepare=discard, check=subject.is_expected, warm_up=False)

    _beside(recorder, trial("control: convert", parity=False), trial("convert --parity", parity=True))
    discard()


def _reading(recorder: Recorder, path: Path) -> None:
    trial = partial(Trial, files=[path], warm_up=False)
    read = partial(trial, "control: read .qem", partial(controls.read_files, [path]))
    protect = partial(
        trial,
        "protect",
        partial(qem_dask.protect, path),
        prepare=partial(controls.discard, parity_path(path)),
        check=lambda report: report.written,
    )
    scrub = trial(
        "validate a folder",
        partial(qem_dask.validate, path.parent),
        state="from disk",
        check=lambda batch: [report.protected for report in batch.reports] == [True],
    )
    _beside(recorder, read(state="cached"), protect(state="cached"))
    _beside(recorder, read(state="from disk"), protect(state="from disk"), scrub)


def _cataloguing(recorder: Recorder, path: Path, tree: Path) -> None:
    """The files are hard links to one, so no disk has to seek. The command is a process of its own."""
    links = [tree / str(day) / f"{scan}.qem" for day in range(_FOLDERS) for scan in range(_FILES_A_FOLDER)]
    for link in links:
        link.parent.mkdir(parents=True, exist_ok=True)
        link.hardlink_to(path)
    size, cores = open_header(path).body_offset, os.sched_getaffinity(0)

    def read_headers() -> None:
        for link in links:
            with link.open("rb") as file:
                file.read(size)

    recorder.note("header", size / 1000, "kB")
    os.sched_setaffinity(0, sorted(cores)[:_CATALOG_CORES])
    try:
        recorder.time(
            f"catalog of {len(links):,} links on {_CATALOG_CORES} cores",
            partial(subprocess.check_output, [sys.executable, "-m", "qem_dask", "catalog", tree, "--json"]),
            control=recorder.time("control: read their headers", read_headers, repeats=1),
            check=lambda printed: len(json.loads(printed)["files"]) == len(links),
            repeats=1,
            warm_up=False,
        )
    finally:
        os.sched_setaffinity(0, cores)
