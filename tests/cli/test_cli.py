"""Every command: its exit statuses, what it prints, and where."""

import errno
import gc
import json
import os
import runpy
import shutil
import subprocess
import sys
import zlib
from contextlib import redirect_stdout, suppress

import command_line
import h5py
import numpy as np
import pytest
from acquisitions import cli, names_in, poisson, shard_of, write_acquisition
from messages import assert_names
from qem_files import flip_bit
from systems import IS_WINDOWS

import qem_dask

DATA = poisson((12, 10, 16, 16))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, with scan_master.h5 and its copy good.qem."""
    monkeypatch.chdir(tmp_path)
    qem_dask.convert(write_acquisition(tmp_path, DATA, 50), "good.qem", backend="cpu")
    return tmp_path


def run(line, status=0):
    return command_line.run(*line.split(), status=status)


def fields(line, status=0):
    return command_line.run_json(*line.split(), status=status)


@pytest.mark.parametrize(
    ("line", "status", "facts"),
    [
        ("convert scan_master.h5 --out archive", 0, ["archive", ".qem", "--out"]),
        ("convert scan_master.h5 --voltage-kv 300000", 2, ["300000", "volts", "300"]),
        ("amend good.qem --voltage-kv 80000", 2, ["80000", "volts", "80"]),
        ("info .", 1, ["catalog"]),
    ],
)
def test_a_likely_mistake_is_pointed_out(line, status, facts):
    assert_names(run(line, status).stderr, *facts)


def test_a_folder_and_a_voltage_that_are_as_meant_give_no_warning():
    assert run("convert scan_master.h5 --out archive/ --voltage-kv 3000").stderr == ""


def test_convert_closes_with_a_summary():
    lines = run("convert scan_master.h5 --verify --backend cpu").stdout.splitlines()
    assert lines[:2] == [f"Wrote {os.path.abspath('scan.qem')}", "  12x10x16x16 uint16"]
    assert " -> " in lines[2]
    assert lines[3].endswith("s, standard codec, cpu backend")
    assert lines[4:] == [
        "  not known: semi-angle, scan step, detector step",
        "  verified: all 30,720 counts equal the source's",
        "  complete: it holds all that the source does",
    ]
    assert "not verified" in run("convert scan_master.h5 --out unchecked.qem").stdout


def test_convert_as_json(folder):
    report = fields("convert scan_master.h5 --out a.qem --verify --backend cpu")
    wanted = {
        "output": str(folder / "a.qem"),
        "source_bytes": sum(path.stat().st_size for path in folder.glob("*.h5")),
        "output_bytes": (folder / "a.qem").stat().st_size,
        "backend": "cpu",
        "codec": "standard",
        "verified": True,
        "counts_compared": DATA.size,
        "complete": True,
        "must_keep": [],
    }
    assert {name: report[name] for name in wanted} == wanted
    assert isinstance(report["seconds"], float)


def test_convert_passes_its_flags_on(folder):
    np.save("mask.npy", np.eye(16))
    report = fields(
        "convert scan_master.h5 --scan-shape 6x20 --narrow --source-hashes --mask mask.npy --voltage-kv 60 "
        "--semiangle-mrad 25 --scan-sampling-a 0.5,0.4 --detector-sampling-mrad 2 --via-hdf5 --profile"
    )
    assert (report["stored_dtype"], report["verified"], len(report["source_sha256"])) == ("uint8", True, 4)
    assert report["profile"]
    facts = fields("info scan.qem")
    assert (facts["shape"], facts["flagged_pixels"]) == ([6, 20, 16, 16], 16)
    assert facts["calibration"] == {
        "voltage_kv": 60,
        "semiangle_mrad": 25,
        "dwell_time_us": 50,
        "scan_sampling_a": [0.5, 0.4],
        "detector_sampling_mrad": [2, 2],
    }


def test_a_dry_run_gives_the_exact_size(folder):
    before = names_in(folder)
    assert fields("convert scan_master.h5 --dry")["output_bytes"] == (folder / "good.qem").stat().st_size
    assert names_in(folder) == before


def test_an_incomplete_copy_says_what_to_keep(folder):
    shard_of(folder / "scan_master.h5", 3).unlink()
    assert "scan_data_000003.h5" in run("convert scan_master.h5", 1).stderr
    report = fields("convert scan_master.h5 --allow-incomplete")
    assert not report["complete"]
    assert str(folder / "scan_master.h5") in report["must_keep"]
    assert "must keep" in run("info scan.qem").stdout


def test_one_failure_does_not_stop_the_others(folder):
    (folder / "bad_master.h5").write_bytes(b"no HDF5")
    batch = fields("convert bad_master.h5 scan_master.h5", 1)
    assert [each["output"] for each in batch["reports"]] == [str(folder / "scan.qem")]
    assert [each["source"] for each in batch["failures"]] == [str(folder / "bad_master.h5")]
    assert "1 failed" in run("convert .", 1).stdout


def test_verify():
    assert (
        "not verified: all 30,720 counts equal" in run("verify good.qem scan_master.h5 --from-cache").stdout
    )
    report = fields("verify good.qem scan_master.h5 --via-hdf5")
    assert (report["verified"], report["counts_compared"], report["frames_via_hdf5"]) == (
        True,
        DATA.size,
        120,
    )
    with h5py.File("scan_data_000002.h5", "r+") as file:
        file["entry/data/data"][3, 4, 5] = 4321
    assert "4321" in fields("verify good.qem scan_master.h5", 1)["error"].replace(",", "")


def test_validate_goes_on_after_a_damaged_file(folder):
    flip_bit(shutil.copy(folder / "good.qem", folder / "bad.qem"), -1)
    assert_names(run("validate good.qem").stdout, "good.qem", "valid")
    result = run("validate bad.qem good.qem", 1)
    assert_names(result.stderr, "bad.qem", "damaged")
    assert_names(result.stdout, "good.qem", "valid")
    both = fields("validate bad.qem good.qem", 1)
    assert (len(both["reports"]), len(both["failures"])) == (1, 1)


@pytest.mark.parametrize(("name", "kind"), [("good.qem", "qem"), ("scan_master.h5", "source")])
def test_info(name, kind):
    text, facts = run(f"info {name}").stdout, fields(f"info {name}")
    assert all(part in text for part in ("12x10", "16x16", "uint16", "300 kV"))
    assert (facts["kind"], facts["shape"]) == (kind, [12, 10, 16, 16])
    assert kind == "source" or sum(facts["byte_ledger"].values()) == os.path.getsize(name)


def test_export(folder):
    assert run("export good.qem a.npy").stdout.startswith(f"Wrote {folder / 'a.npy'}: npy")
    assert np.array_equal(np.load("a.npy"), DATA)
    assert fields("export good.qem a.npy --overwrite")["output_bytes"] == os.path.getsize("a.npy")
    assert len(fields("export good.qem b_master.h5")["files"]) == 3


def test_preview(folder):
    assert run("preview scan_master.h5 --out a.png").stdout == f"Wrote {folder / 'a.png'}\n"
    assert (folder / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "--overwrite" in run("preview good.qem --out a.png", 1).stderr


def test_simulate(folder):
    assert run("simulate a --scan-shape 2x3").stdout == f"{folder / 'a/standard_master.h5'}\n"
    master = fields("simulate a --scan-shape 2x3 --preset bright --seed 4")["master"]
    assert qem_dask.open(master).shape == (2, 3, 96, 96)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("convert gone_master.h5", "gone_master.h5"),
        ("convert scan_master.h5 --out good.qem", "good.qem"),
        ("convert scan_master.h5 --out scan_data_000001.h5 --overwrite", "scan_data_000001.h5"),
        ("convert scan_master.h5 --scan-shape 7x7", "scan_master.h5"),
        ("convert junk.txt", "junk.txt"),
        ("verify gone.qem scan_master.h5", "gone.qem"),
        ("verify good.qem junk.txt", "junk.txt"),
        ("validate gone.qem", "gone.qem"),
        ("validate scan_master.h5", "scan_master.h5"),
        ("validate empty", "empty"),
        ("info gone.qem", "gone.qem"),
        ("info junk.txt", "junk.txt"),
        ("info empty", "empty"),
        ("export gone.qem a.npy", "gone.qem"),
        ("export good.qem gone/a.npy", "gone"),
        ("export good.qem scan_master.h5 --overwrite", "scan_master.h5"),
        ("preview junk.txt --out a.png", "junk.txt"),
        ("preview good.qem --out gone/a.png", "gone"),
        ("simulate junk.txt/a", "junk.txt"),
    ],
)
def test_a_failure_is_one_message_and_changes_nothing(folder, line, named):
    (folder / "junk.txt").write_text("junk")
    (folder / "empty").mkdir()
    before = {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}

    result = run(line, 1)

    assert (result.stdout, result.stderr.count("Error: ")) == ("", 1)
    assert named in result.stderr
    assert {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")} == before


@pytest.mark.parametrize(
    "line",
    [
        "squeeze",
        "convert",
        "convert scan_master.h5 --backend tpu",
        "convert scan_master.h5 --scan-shape 12",
        "convert scan_master.h5 --dry --verify",
        "convert scan_master.h5 --voltage-kv nan",
        "verify good.qem",
        "validate",
        "info good.qem --scan-shape 2x60",
        "export good.qem a.tiff",
        "export good.qem a.zarr --zarr-format 4",
        "preview good.qem",
        "preview scan_master.h5 --out good.qem --overwrite",
        "simulate a --preset dim",
    ],
)
def test_wrong_usage(folder, line):
    before, result = names_in(folder), run(line, 2)
    assert (result.stdout, result.stderr.count("Error: ")) == ("", 1)
    assert names_in(folder) == before


@pytest.mark.slow
def test_in_a_pipe_only_the_report_is_printed():
    result = cli("convert", "scan_master.h5", "--verify", "--json", "--backend", "cpu")
    assert (result.returncode, result.stderr) == (0, "")
    assert json.loads(result.stdout)["verified"]


def test_version():
    assert run("--version").stdout == f"qem-dask {qem_dask.__version__}\n"


CATCHING = "import qem_dask\ntry: qem_dask.convert('bad.h5')\nexcept qem_dask.QemError: raise SystemExit(1)"


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [("-m", "qem_dask", "convert", "bad.h5"), ("-c", CATCHING)])
def test_a_process_ends_though_cancelled_tasks_were_inside_h5py(arguments):
    chunk = zlib.compress(poisson((96, 96)).tobytes())
    with h5py.File("bad.h5", "w") as file:
        frames = file.create_dataset("x", (128, 128, 96, 96), "u2", chunks=(1, 1, 96, 96), compression="gzip")
        for position in np.ndindex(128, 128):
            frames.id.write_direct_chunk((*position, 0, 0), b"junk" if position == (2, 5) else chunk)
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    "line",
    [
        "convert {}/a_master.h5",
        "convert scan_master.h5 --out {}/a.qem",
        "convert . --out {}/a",
        "info {}/a_master.h5",
        "validate {}/a.qem",
        "export good.qem {}/a.npy",
    ],
)
def test_a_path_that_the_system_refuses_to_look_at(line):
    output = run(line.format(name := "x" * 300), 1).output
    assert (
        name if IS_WINDOWS else os.strerror(errno.ENAMETOOLONG)
    ) in output  # Windows calls such a path missing
    assert "Unexpected" not in output


def test_swapped_arguments_do_not_call_an_original_damaged():
    message = run("verify scan_master.h5 good.qem", 1).stderr
    assert "scan_master.h5" in message
    assert "HDF5" in message
    assert "repair" not in message


def test_a_qem_never_takes_another_formats_name(folder):
    message = run("convert scan_master.h5 --out scan.zarr", 2).stderr
    assert "scan.zarr" in message
    assert ".qem" in message
    assert not (folder / "scan.zarr").exists()


def test_an_empty_path_is_not_the_working_directory():
    assert "Error" in command_line.run("convert", "", status=2).stderr


def test_an_export_names_what_a_killed_one_left(folder):
    (left := folder / f"a.npy.partial-0123abcd{zlib.crc32(b'0123abcd'):08x}").touch()
    assert left.name in run("export good.qem a.npy").stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_the_quick_exit_after_a_gpu_hides_no_lost_report(monkeypatch, capsys, flags):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(sys, "argv", ["qem-dask", "info", "good.qem", *flags])
    monkeypatch.setattr(gc, "set_threshold", lambda _: None)
    statuses = []
    monkeypatch.setattr(os, "_exit", statuses.append)
    with suppress(OSError), open("/dev/full", "w") as full, redirect_stdout(full):
        runpy.run_module("qem_dask")
    assert statuses == [1]
    assert os.strerror(errno.ENOSPC) in capsys.readouterr().err
