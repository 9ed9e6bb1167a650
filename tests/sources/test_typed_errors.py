"""IncompleteSourceError means that files or frames are not all there, and nothing else does."""

import pickle

import h5py
import numpy as np
import pytest
from acquisitions import shard_of, write_acquisition
from detectors import write_blockfile, write_dm, write_empad, write_merlin, write_mrc
from layouts import DATA, by_frame, counts, edit, write_file, write_nxmx

import qem_dask
from qem_dask import IncompleteSourceError, SourceError

SCAN = counts(4, 4, detector=(8, 8))


def cut(path, length):
    path.write_bytes(path.read_bytes()[:length])


def unwritten(path, chunks):
    with h5py.File(path, "w") as file:
        file.create_dataset("scan", SCAN.shape, SCAN.dtype, chunks=chunks)[:2] = SCAN[:2]
    return path


def error_of(source, **options):
    with pytest.raises(SourceError) as caught:
        qem_dask.convert(source, **options)
    return caught.value


@pytest.fixture
def master(tmp_path):
    """The folder's name has the words by which messages were once told apart."""
    return write_acquisition(tmp_path / "truncated is missing", SCAN, 8)


@pytest.mark.parametrize("length", [None, 0, 5, 60, 3000, -1])
def test_a_shard_that_is_missing_or_cut_short(master, length):
    shard_of(master, 2).unlink() if length is None else cut(shard_of(master, 2), length)
    error = error_of(master)
    assert isinstance(error, IncompleteSourceError)
    assert ("--allow-incomplete" in error.advice, "--allow-incomplete" in "".join(error.args)) == (
        True,
        False,
    )
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), str(again), again.advice) == (type(error), str(error), error.advice)


def test_a_master_that_is_missing_or_cut_short(master):
    cut(master, 2000)
    assert isinstance(error_of(master), IncompleteSourceError)
    master.unlink()
    assert isinstance(error_of(master), IncompleteSourceError)


def test_a_shard_that_its_writer_has_not_closed(master, tmp_path):
    with h5py.File(open_one := tmp_path / "open.h5", "w") as file:
        file.create_dataset(DATA, data=SCAN[2:].reshape(8, 8, 8))
        shard_of(master, 2).write_bytes(open_one.read_bytes())
    assert isinstance(error_of(master), IncompleteSourceError)


@pytest.mark.parametrize(("chunks", "axes"), [((1, 1, 8, 8), None), ((2, 2, 4, 4), "ky,kx,y,x")])
def test_chunks_that_were_never_written(tmp_path, chunks, axes):
    assert isinstance(error_of(unwritten(tmp_path / "scan.h5", chunks), axes=axes), IncompleteSourceError)


def test_it_comes_back_from_the_second_process(tmp_path):
    master = write_nxmx(tmp_path, SCAN.reshape(16, 1, 8, 8), 8)
    shard_of(master, 2).unlink()
    (failure,) = qem_dask.convert(tmp_path).failures
    assert failure.still_being_written


@pytest.mark.parametrize("length", [0, 3, 20, 100, 300, -70])
@pytest.mark.parametrize("name", ["scan.mib", "scan.dm3", "scan.dm4", "scan.mrc", "scan.blo", "scan.npy"])
def test_other_formats_cut_short(tmp_path, name, length):
    pytest.importorskip("rsciio.blockfile")
    writers = {"mib": write_merlin, "dm3": write_dm, "dm4": write_dm, "mrc": write_mrc, "npy": np.save}
    write, data = writers.get(name[-3:], write_blockfile), SCAN.astype(np.uint8) if "blo" in name else SCAN
    write(tmp_path / name, data)
    cut(tmp_path / name, length)
    assert isinstance(error_of(tmp_path / name), IncompleteSourceError)


def test_an_empad_scan_without_its_frames(tmp_path):
    pytest.importorskip("rsciio.empad")
    metadata = write_empad(tmp_path / "scan.xml", counts(2, 2, detector=(128, 128), dtype=np.float32))
    (tmp_path / "scan_x2_y2.raw").unlink()
    assert isinstance(error_of(metadata), IncompleteSourceError)


def test_other_faults_are_not_taken_for_it(master):
    folder = master.parent
    np.save(folder / "image.npy", SCAN[0, 0])
    (folder / "notes.npy").write_text("notes\n" * 99)
    (folder / "notes.h5").write_text("notes\n" * 99)
    several = write_file(folder / "two.h5", {"a": SCAN, "b": SCAN}, **by_frame(SCAN))
    edit(shard_of(master, 2), {f"{DATA}@image_nr_low": 101, f"{DATA}@image_nr_high": 108})
    sources = [
        master,
        several,
        *(folder / name for name in ("image.npy", "notes.npy", "notes.h5", "none.h5")),
    ]
    assert [source.name for source in sources if isinstance(error_of(source), IncompleteSourceError)] == []
