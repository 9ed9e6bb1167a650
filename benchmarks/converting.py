"""Suites that convert and verify."""

from functools import partial
from pathlib import Path

import qem_dask
from benchmarks import cache, controls, peers
from benchmarks.loading import bright_disk
from benchmarks.recorder import Recorder, Trial
from benchmarks.scans import Subject
from qem_dask.backends.choice import choose_backend
from qem_dask.util.threads import usable_cores


def conversion(recorder: Recorder, subject: Subject) -> None:
    """Dry, to each place, and verified; beside the controls."""
    size, master = subject.expected.output_bytes, subject.master
    for name, value in qem_dask.info(subject.qem)["byte_ledger"].items():
        recorder.note(f"bytes: {name}", value, "B")
    recorder.time(
        "control: read the source", partial(controls.read_files, subject.files), files=subject.files
    )
    recorder.time("control: SHA-256 of as many bytes", partial(controls.hash_bytes, size))
    if choose_backend("auto").gpus:
        controls.gpu_copies(recorder)
    dry = partial(qem_dask.convert, master, dry=True)
    recorder.time("convert --dry", dry, files=subject.files, check=subject.is_expected)
    for folder in (subject.memory, subject.disk):
        _to_folder(recorder, subject, folder)
    verify = partial(qem_dask.verify, subject.qem, master, from_cache=True)
    recorder.time(
        "verify", verify, files=[*subject.files, subject.qem], check=lambda report: report.counts_compared
    )


def _to_folder(recorder: Recorder, subject: Subject, folder: Path) -> None:
    out, place = folder / "timed.qem", cache.file_system(folder)
    convert = partial(qem_dask.convert, subject.master, out)
    trial = partial(
        Trial, files=subject.files, prepare=partial(controls.discard, out), check=subject.is_expected
    )
    writes = controls.plain_writes(out, subject.expected.output_bytes)
    plain = trial(f"convert to {place}", convert)
    behind = controls.write_and_read_behind(out, subject.expected.output_bytes)
    verified = trial(f"convert --verify to {place}", partial(convert, verify=True), warm_up=False)
    recorder.run_in_turn([*writes, plain, behind, verified])
    controls.discard(out)
    unverified = recorder.record(plain, controls.fastest(recorder, writes))
    added = recorder.record(verified, recorder.record(behind))["value"] - unverified["value"]
    recorder.note(f"--verify adds, to {place}", added, "s")


def as_series(recorder: Recorder, subject: Subject) -> None:
    """The same frames as one scan, and as a series of 4 and of 16."""
    rows, columns = subject.source.shape[:2]
    dry = partial(qem_dask.convert, subject.master, dry=True)
    one = Trial("control: convert --dry", dry, subject.files, check=subject.is_expected)
    several = [
        Trial(
            f"convert --dry, as a series of {scans}",
            partial(dry, scan_shape=(rows // scans, columns)),
            subject.files,
            check=lambda report: report.complete and len(report.parts) > 1,
        )
        for scans in (4, 16)
    ]
    recorder.run_in_turn([one, *several])
    control = recorder.record(one)
    for trial in several:
        recorder.record(trial, control)


def cold_source(recorder: Recorder, subject: Subject) -> None:
    """The source read from storage, with and without its hashes."""
    cold = partial(recorder.time, files=subject.files, state="from disk", warm_up=False)
    subject.expected  # noqa: B018  (made now, outside the timer)
    control = cold("control: read the source", partial(controls.read_files, subject.files))
    hashed = partial(qem_dask.convert, subject.master, dry=True, source_hashes=True)
    row = cold("convert --dry --source-hashes", hashed, check=subject.is_expected, control=control)
    recorder.note(
        "physical reads with --source-hashes", row["physical_reads"] / subject.source.size, "x source"
    )


def cpu(recorder: Recorder, subject: Subject) -> None:
    """The CPU backend beside h5py, core for core."""
    master, files, scan = subject.master, subject.files, qem_dask.open(subject.qem, backend="cpu")
    mask = scan.disk(*bright_disk(qem_dask.open(subject.qem)))
    image = qem_dask.open(master).virtual_image(mask).ravel()
    slow = partial(recorder.time, repeats=min(recorder.repeats, 2), warm_up=False)
    with peers.process_cluster(usable_cores()) as client:
        reading = slow(
            "peer: h5py reading", partial(peers.read_with_h5py, client, subject.source), files=files
        )
        slow(
            "peer: h5py reading to dense frames",
            partial(peers.read_dense_with_h5py, client, subject.source),
            files=files,
            control=reading,
        )
        imaging = slow(
            "peer: h5py + NumPy bright field",
            partial(
                peers.read_with_h5py, client, subject.source, mask & scan.valid & ~scan.find_hot_pixels()
            ),
            files=files,
        )
    dry = partial(qem_dask.convert, master, dry=True, backend="cpu")
    slow("cpu: convert --dry", dry, files=files, check=subject.is_expected, control=reading)
    timed = partial(recorder.time, files=[subject.qem])
    # Every chunk is decoded whole, and one pixel of it kept. Dropping the axes would make Dask copy it.
    dense, (row, column) = scan.to_dask(), (size // 2 for size in scan.shape[2:])
    kept = dense.map_blocks(
        lambda block: block[..., row, column, None, None].copy(),
        chunks=(*dense.chunks[:2], 1, 1),
        dtype=scan.dtype,
    )
    pixel = qem_dask.open(master)[..., row, column]
    slow(
        "cpu: decode to dense frames",
        partial(kept.compute, scheduler="threads", optimize_graph=False),
        files=[subject.qem],
        check=lambda found: (found[..., 0, 0] == pixel).all(),
        control=reading,
    )
    timed(
        "cpu: bright field",
        partial(scan.virtual_image, mask),
        check=lambda found: (found.ravel() == image).all(),
        control=imaging,
    )
    frame = qem_dask.open(master)[-1, -1]
    timed(
        "cpu: one frame",
        lambda: scan[-1, -1],
        prepare=lambda: scan[0, 0],  # after a jump, no block is kept
        check=lambda found: (found == frame).all(),
    )


def zarr_peer(recorder: Recorder, subject: Subject) -> None:
    """Dask + h5py to Zarr, beside our verified conversion to the same place."""
    store, out = subject.memory / "peer.zarr", subject.memory / "timed.qem"
    with peers.process_cluster(usable_cores()) as client:
        work, sizes = partial(peers.convert_to_zarr, client, subject.source, store), list[int]()
        name, discard = "peer: Dask + h5py to Zarr", partial(peers.discard_zarr, store)
        peer = recorder.time(
            name, lambda: sizes.append(work()), files=subject.files, prepare=discard, repeats=1
        )
    discard()
    recorder.note("peer: size of the Zarr store", sizes[0], "B")
    ours, discard = (
        partial(qem_dask.convert, subject.master, out, verify=True),
        partial(controls.discard, out),
    )
    recorder.time(
        "convert --verify beside Zarr",
        ours,
        files=subject.files,
        prepare=discard,
        check=subject.is_expected,
        control=peer,
    )
    discard()
