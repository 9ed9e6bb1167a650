"""A run that dies or is interrupted, and the run after it."""

import os
import shutil

import faults
import file_systems
import numpy as np
import pytest
from acquisitions import names_in, poisson, shard_of, write_acquisition
from clusters import finish, make_sample, start_driver
from faulty_driver import CHUNKS_BEFORE_FAULT
from qem_files import body_of, flip_bit
from systems import KILLED, literal, posix_only, while_frozen

import qem_dask
from qem_dask import OutputError

FRAMES_BEFORE_FAULT = CHUNKS_BEFORE_FAULT * faults.CHUNK_FRAMES


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return make_sample(tmp_path_factory.mktemp("sample"))


def interrupt(master, output, chunks=CHUNKS_BEFORE_FAULT, **options):
    """Leave a run unfinished, and return its partial file if it keeps one."""
    with pytest.MonkeyPatch.context() as patch:
        faults.at(patch.setattr, "record", faults.interrupt, skipped=chunks)
        with pytest.raises(KeyboardInterrupt):
            qem_dask.convert(master, output, **options)
    return next(output.parent.glob("*.partial-*"), None)


def warning_of_resuming(report):
    """Return the one warning that a run without earlier work does not give."""
    usual = qem_dask.convert(report.source, report.output, dry=True).warnings
    (warning,) = set(report.warnings) - set(usual)
    return warning


def finishes(sample, output, **options):
    report = qem_dask.convert(sample.master, output, verify=True, **options)
    assert report.verified
    assert body_of(output) == sample.body
    # A file that was whole already has its verification recorded beside it.
    record = [f"{output.name}.verified"] if report.status == "existing" else []
    assert names_in(output.parent) == [output.name, *record]
    return report


@pytest.mark.parametrize(
    ("step", "status", "resumed_chunks"),
    [
        ("begin", "converted", 0),
        ("record", "converted", CHUNKS_BEFORE_FAULT),
        ("seal", "converted", 40),
        ("publish", "converted", 40),
        pytest.param("linked", "existing", 0, marks=posix_only("need to publish by a link")),
        ("unlock", "existing", 0),
    ],
)
@pytest.mark.slow
def test_a_run_killed_at_any_step_leaves_no_file_or_a_whole_one(sample, output, step, status, resumed_chunks):
    code, errors = finish(start_driver(step, "die", "convert", sample.master, "--out", output))
    assert code == KILLED, errors
    assert output.exists() == (status == "existing")
    if output.exists():
        assert qem_dask.validate(output).counts_decoded == sample.data.size
    report = finishes(sample, output)
    assert (report.status, report.resumed_frames) == (status, resumed_chunks * faults.CHUNK_FRAMES)


@pytest.mark.slow
@posix_only("need to claim a name")
def test_a_name_that_a_killed_run_only_claimed_is_freed(sample, output):
    code, errors = finish(start_driver("claimed", "die", "convert", sample.master, "--out", output))
    assert (code, output.read_bytes()) == (KILLED, b""), errors
    assert finishes(sample, output).resumed_frames == 40 * faults.CHUNK_FRAMES


@pytest.mark.parametrize("as_folder", [False, True])
@pytest.mark.slow
def test_ctrl_c_says_how_to_resume(sample, output, as_folder):
    source, out = (sample.master.parent, output.parent) if as_folder else (sample.master, output)
    code, errors = finish(start_driver("record", "interrupt", "convert", source, "--out", out))
    assert (code, "Traceback" in errors) == (130, False)
    assert "resume" in errors
    # The signal takes a moment to arrive, in which a small scan may be finished.
    if as_folder:
        assert not qem_dask.convert(source, out).failures
        assert (body_of(output), names_in(out)) == (sample.body, [output.name])
    else:
        assert f"{output}.qem_dask.journal" in errors
        assert "scan.qem.partial-*" in errors
        assert finishes(sample, output).resumed_frames >= FRAMES_BEFORE_FAULT


def test_a_run_may_be_interrupted_again_and_again(sample, output):
    for _ in range(3):
        interrupt(sample.master, output, 7)
    assert finishes(sample, output).resumed_frames == 21 * faults.CHUNK_FRAMES


@pytest.mark.slow
def test_a_second_run_on_one_output_is_refused_and_harms_nothing(sample, output):
    first = start_driver("record", "pause", "convert", sample.master, "--out", output)
    with while_frozen(first), pytest.raises(OutputError, match=literal(output)):
        qem_dask.convert(sample.master, output, overwrite=True)
    assert finish(first)[0] == 0
    assert (body_of(output), names_in(output.parent)) == (sample.body, [output.name])


@pytest.mark.parametrize("weaken_locks", [file_systems.lack_locks, file_systems.lock_within_one_host])
@pytest.mark.slow
def test_where_locks_fail_the_later_run_takes_over(sample, output, monkeypatch, weaken_locks):
    first = start_driver("record", "pause", "convert", sample.master, "--out", output)
    with while_frozen(first):
        weaken_locks(monkeypatch.setattr)
        interrupt(sample.master, output, 1)
    code, errors = finish(first)
    assert (code, output.exists()) == (1, False)
    assert f"{output.name}.partial-" in errors  # its own file, which the later run removed
    finishes(sample, output)


@pytest.mark.parametrize("change", ["option", "counts"])
def test_a_changed_source_or_option_starts_afresh(output, tmp_path, change):
    data = poisson((6, 512, 4, 4))
    master = write_acquisition(tmp_path / "source", data, chunks=(1, 4, 4))
    interrupt(master, output, 3)
    if change == "counts":  # in place, with the same size and modification time
        shard, data = shard_of(master, 1), data[::-1]
        before = shard.stat()
        other = write_acquisition(tmp_path / "other", data, chunks=(1, 4, 4))
        shutil.copyfile(shard_of(other, 1), shard)
        os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert shard.stat().st_size == before.st_size
    report = qem_dask.convert(master, output, voltage_kv=200 if change == "option" else None)
    assert str(output) in warning_of_resuming(report)
    assert (report.resumed_frames, names_in(output.parent)) == (0, [output.name])
    assert (qem_dask.open(output)[...] == data).all()


@pytest.mark.parametrize(
    ("harm", "named"),
    [
        (lambda partial, journal: flip_bit(partial, partial.stat().st_size // 2), ".partial-"),
        (lambda partial, journal: os.truncate(partial, partial.stat().st_size // 2), ".partial-"),
        (lambda partial, journal: partial.unlink(), ".partial-"),
        (lambda partial, journal: journal.unlink(), "journal"),
        (lambda partial, journal: flip_bit(journal, 5), "journal"),
    ],
)
@pytest.mark.slow
def test_harmed_work_is_redone_with_a_warning(sample, output, harm, named):
    harm(interrupt(sample.master, output), output.with_name("scan.qem.qem_dask.journal"))
    report = finishes(sample, output)
    assert report.resumed_frames < FRAMES_BEFORE_FAULT
    assert named in warning_of_resuming(report)


def test_a_resumed_run_reports_what_an_unbroken_one_does(output, tmp_path):
    data = poisson((6, 512, 4, 4))
    data[0, 0, 0, 0] = 65535
    master, options = write_acquisition(tmp_path, data, 700), {"narrow": True, "source_hashes": True}
    interrupt(master, output, 4, **options)
    resumed, unbroken = qem_dask.convert(master, output, **options), qem_dask.convert(master, **options)
    assert (resumed.resumed_frames, resumed.saturated_counts) == (2048, 1)
    assert output.read_bytes() == unbroken.output.read_bytes()


@pytest.mark.parametrize(
    ("codec", "wide"), [("standard", "typed-lanes"), ("compact", "compact"), ("auto", "compact")]
)
@pytest.mark.parametrize("switched", [False, True], ids=["before", "after"])
def test_resuming_around_the_switch_to_a_wider_codec(output, tmp_path, codec, wide, switched):
    data = poisson((6, 512, 4, 4), "u4")
    if codec == "auto":  # so bright that the sample chooses compact
        data = np.random.default_rng(0).poisson(50, (6, 512, 16, 16)).astype("u4")
    data[-1, -1, 0, 0] = 70_000
    master = write_acquisition(tmp_path, data)

    def interrupt_after_two_chunks(_):
        faults.at(patch.setattr, "record", faults.interrupt, skipped=2)

    with pytest.MonkeyPatch.context() as patch:
        # Encoding does not run ahead to the last frame. If it gets there, the journal is begun a second time.
        faults.narrow_window(patch.setattr)
        if switched:
            faults.at(patch.setattr, "begin", interrupt_after_two_chunks, skipped=1)
        else:
            faults.at(patch.setattr, "encode", faults.interrupt, skipped=1)
        with pytest.raises(KeyboardInterrupt):
            qem_dask.convert(master, output, codec=codec)
    report = qem_dask.convert(master, output, codec=codec, verify=True)
    assert (report.codec, report.stored_dtype, names_in(output.parent)) == (wide, "uint32", [output.name])
    assert report.resumed_frames == (1024 if switched else 0)


def test_files_that_are_only_named_like_ours_are_left_alone(sample, output):
    endings = ["journal", "partial-20260131", "partial-2026013120260201", "partial-notes"]
    theirs = [output.with_name(f"scan.qem.{ending}") for ending in endings]
    for path in theirs:
        path.write_text("tilt series, grid 3")
    interrupt(sample.master, output)
    report = qem_dask.convert(sample.master, output)
    assert report.resumed_frames == FRAMES_BEFORE_FAULT
    with pytest.raises(OutputError, match="--overwrite"):
        qem_dask.convert(sample.master, output)
    qem_dask.conversion_graph(sample.master, output, overwrite=True).compute(scheduler="sync")
    assert sorted(output.parent.iterdir()) == [output, *theirs]
    assert {path.read_text() for path in theirs} == {"tilt series, grid 3"}


def test_an_array_is_never_resumed(output):
    interrupt(poisson((6, 512, 4, 4)), output, 3)
    assert names_in(output.parent) == []


@pytest.mark.parametrize("axes", ["y,x,ky,kx", "kx,ky,x,y"])
def test_an_uncompressed_file_resumes_unless_its_dataset_yaml_changed(output, tmp_path, axes, monkeypatch):
    faults.swap(monkeypatch.setattr, "tile bytes", 2**14)
    data, source = poisson((64, 64, 4, 4)), tmp_path / "scan.npy"
    np.save(source, data if axes.startswith("y") else data.T.copy())
    interrupt(source, output, 4, axes=axes)
    report = qem_dask.convert(source, output, axes=axes, verify=True)
    assert (report.resumed_frames, report.complete) == (2048, True)
    output.unlink()
    interrupt(source, output, 4, axes=axes)
    (tmp_path / "dataset.yaml").write_text("{schema: quantem.dataset/2, microscope: {voltage_kV: 60}}")
    assert qem_dask.convert(source, output, axes=axes).resumed_frames == 0
