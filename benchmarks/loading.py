"""Suites that load a scan and work with it."""

import shutil
from functools import partial
from typing import Any

import h5py
import numpy as np

import qem_dask
from benchmarks import controls
from benchmarks.recorder import Recorder, Row, Trial
from benchmarks.scans import Subject
from qem_dask.sources.hdf5.dectris import DATA

_CHECKED_ROWS = np.s_[::101]
_SERIES_LENGTH = 20


def loading(recorder: Recorder, subject: Subject) -> None:
    qem, last_row = subject.qem, qem_dask.open(subject.master)[-1]
    timed = partial(recorder.time, check=lambda scan: (scan[-1] == last_row).all())
    load, read = partial(qem_dask.load, qem), partial(controls.read_files, [qem])
    control = recorder.time("control: read the .qem", read, files=[qem])
    timed("load .qem", load, files=[qem], control=control)
    timed("load HDF5", partial(qem_dask.load, subject.master), files=subject.files)
    for state in ("from disk", "half-cached"):
        control = recorder.time("control: read the .qem", read, files=[qem], state=state, warm_up=False)
        timed("load .qem", load, files=[qem], state=state, control=control, warm_up=False)
    if subject.mirror:
        mirror = subject.mirror / "mirror.qem"
        shutil.copyfile(qem, mirror)
        timed(
            "load .qem", partial(load, mirrors=[mirror]), files=[qem, mirror], state="mirrored", warm_up=False
        )
        mirror.unlink()
    products(recorder, subject, load())


def series(recorder: Recorder, subject: Subject) -> None:
    """A list of scans from disk."""
    paths = [subject.disk / f"series_{number}.qem" for number in range(_SERIES_LENGTH)]
    for path in paths:
        shutil.copyfile(subject.qem, path)
    last_row, cold = (
        qem_dask.open(subject.master)[-1],
        partial(Trial, files=paths, state="from disk", warm_up=False),
    )
    reading = cold(f"control: read {len(paths)} files", partial(controls.read_files, paths))
    loading = cold(
        f"load {len(paths)} files",
        partial(qem_dask.load, paths),
        check=lambda scans: all((scan[-1] == last_row).all() for scan in scans),
    )
    recorder.run_in_turn([reading, loading], min(recorder.repeats, 3))
    recorder.record(loading, recorder.record(reading))
    for path in paths:
        path.unlink()


def browsing(recorder: Recorder, subject: Subject) -> None:
    """Frame by frame along the first scan row, without a GPU."""
    columns, expected = range(subject.source.shape[1]), qem_dask.open(subject.master)[0]
    is_right = partial(np.array_equal, expected)

    def with_h5py() -> list[Any]:
        with h5py.File(subject.source.files[1].path, "r") as file:
            frames = file[DATA]
            return [frames[column] for column in columns]

    def with_ours() -> list[Any]:
        scan = qem_dask.open(subject.qem, backend="cpu")
        return [scan[0, column] for column in columns]

    control = recorder.time("peer: h5py along a row", with_h5py, files=subject.files, check=is_right)
    recorder.time(
        "cpu: scan[i, j] along a row", with_ours, files=[subject.qem], check=is_right, control=control
    )


def bright_disk(scan: qem_dask.Scan) -> tuple[tuple[float, float], float]:
    """Return the direct beam's disk, or one in the middle of a scan that shows none."""
    try:
        return scan.find_disk()
    except qem_dask.NoBeamError:
        return (scan.shape[2] / 2, scan.shape[3] / 2), min(scan.shape[2:]) / 4


def products(
    recorder: Recorder,
    subject: Subject,
    scan: qem_dask.Scan,
    label: str = "resident",
    beside: dict[str, Row] | None = None,
    *,
    warm_up: bool = True,
) -> dict[str, Row]:
    """Each is checked against NumPy on some rows of the source."""
    source = qem_dask.open(subject.master)
    frames, (center, radius) = source[_CHECKED_ROWS], bright_disk(scan)
    counts = np.where(scan.valid & ~scan.find_hot_pixels(), frames, 0)
    masks = {
        "disk image": scan.disk(center, radius),
        "ring image": scan.ring(center, 1.2 * radius, 2.2 * radius),
        "random mask image": np.random.default_rng(0).random(scan.shape[2:]) < 0.5,
    }
    work: dict[str, tuple[Any, Any, Any]] = {
        name: (partial(scan.virtual_image, mask), _CHECKED_ROWS, counts[..., mask].sum(axis=-1))
        for name, mask in masks.items()
    }
    row_centres = counts.sum(axis=3) @ np.arange(scan.shape[2]) / counts.sum(axis=(2, 3))
    work |= {
        "one frame": (lambda: scan[0, -1], ..., frames[0, -1]),
        "mean pattern": (scan.mean_pattern, ..., source.mean_pattern()),
        "centre of mass": (scan.center_of_mass, (0, _CHECKED_ROWS), row_centres),
    }

    def forget() -> None:
        """Jump, so that no block is kept, and make an image from which no other can be made."""
        scan[-1, -1]
        scan.virtual_image(np.zeros(scan.shape[2:], bool))

    return {
        name: recorder.time(
            f"{label}: {name}",
            make,
            prepare=forget,
            check=partial(_agrees, part, expected),
            control=beside[name] if beside else None,
            warm_up=warm_up,
        )
        for name, (make, part, expected) in work.items()
    }


def compact(recorder: Recorder, subject: Subject) -> None:
    """The compact codec beside the standard one, on each backend."""
    master, files = subject.master, subject.files
    small = subject.convert("compact.qem", "compact")
    for backend in dict.fromkeys([small.backend, "cpu"]):
        slow = backend == "cpu"
        brief = Recorder(1 if slow else recorder.repeats, recorder.rows, recorder.scan)
        timed, rows = partial(brief.time, warm_up=not slow), dict[str, Row]()
        for report in (subject.expected, small):
            label, qem = f"{backend}, {report.codec}", report.output
            assert qem
            dry = partial(qem_dask.convert, master, dry=True, codec=report.codec, backend=backend)
            verify = partial(qem_dask.verify, qem, master, from_cache=True, backend=backend)
            load = partial(qem_dask.load, qem, backend=backend)
            same_body = partial(lambda wanted, found: found.body_sha256 == wanted.body_sha256, report)
            rows = {
                "dry": timed(
                    f"{label}: convert --dry", dry, files=files, check=same_body, control=rows.get("dry")
                ),
                "verify": timed(f"{label}: verify", verify, files=[*files, qem], control=rows.get("verify")),
                "load": timed(f"{label}: load", load, files=[qem], control=rows.get("load")),
            } | products(brief, subject, load(), label, rows or None)
    assert small.output
    lazy, frame = qem_dask.open(small.output), qem_dask.open(master)[-1, -1]
    recorder.time(
        "compact: one frame from the file",
        lambda: lazy[-1, -1],
        files=[small.output],
        prepare=lambda: lazy[0, 0],
        check=partial(_agrees, ..., frame),
    )
    small.output.unlink()


def _agrees(part: Any, expected: Any, found: Any) -> bool:
    return np.allclose(found[part], expected, rtol=1e-12, atol=0, equal_nan=True)
