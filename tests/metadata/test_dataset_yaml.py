"""Calibration and specimen from a dataset.yaml, as people type and save it."""

import hashlib
import json
import subprocess
import sys

import pytest
from acquisitions import write_acquisition
from command_line import run
from layouts import assert_refused, counts, write_stem_companion
from messages import assert_names, raises_naming
from qem_files import header_of

import qem_dask

SCAN = counts(2, 2)
SCHEMA = "schema: quantem.dataset/2\n"
FULL = f"""{SCHEMA}\
session: {{name: monday}}
private: not for the archive
microscope:
  voltage_kV: 200
  semiangle_mrad: 24
  detector_sampling_mrad: 0.6
calibrations:
  default: {{scan_sampling_A: [0.5, 0.5]}}
  fine: {{scan_sampling_A: [0.25, 0.3]}}
specimen:
  name: nitride on sapphire
  geometry: cross-section
  components:
    layer: {{role: film, chemical_formula: GaN, zone_axis: "[11-20]", cif: gan.cif}}
    support:
files:
  7:
    mag: fine
    components_in_view: [layer]
    thickness:
      layer: [{{method: nominal, value_nm: 35, range_nm: [30, 40], date: 2026-01-02, preferred: true}}]
"""
CALIBRATION = {
    "voltage_kv": 200,
    "semiangle_mrad": 24,
    "dwell_time_us": 50,
    "scan_sampling_a": [0.25, 0.3],
    "detector_sampling_mrad": [0.6, 0.6],
}


@pytest.fixture
def master(tmp_path):
    (tmp_path / "gan.cif").write_bytes(b"data_GaN\n")
    return write_acquisition(tmp_path, SCAN, stem="wedge_07")


def facts_with(master, text):
    master.with_name("dataset.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return qem_dask.info(master)


def test_all_of_it_reaches_the_header(master):
    facts_with(master, FULL)
    report = qem_dask.convert(master, verify=True)
    assert (report.calibration, report.warnings, report.complete) == (CALIBRATION, (), True)
    scientific = header_of(report.output)["scientific_metadata"]
    evidence = f"dataset.yaml sha256:{hashlib.sha256(FULL.encode()).hexdigest()}, files[7] by scan number"
    assert {each["evidence"] for each in scientific["calibration_overrides"].values()} == {evidence}
    assert scientific["electron_microscope"]["electron_source/accelerating_voltage"]["value"] == 300
    used, cif = scientific["source_documents"]
    assert (cif["filename"], json.loads(cif["content"])) == ("gan.cif.json", {"cif": "data_GaN\n"})
    assert json.loads(used["content"]) == {
        "session": "monday",
        "microscope": {"voltage_kV": 200, "semiangle_mrad": 24},
        "file": {"key": "7", "master": None, "mag": "fine"},
        "calibration": {"scan_sampling_A": [0.25, 0.3], "detector_sampling_mrad": [0.6, 0.6]},
    }
    thickness = {"method": "nominal", "value": 350, "unit": "angstrom", "range": [300, 400]}
    layer = {"role": "film", "chemical_formula": "GaN", "zone_axis": [1, 1, -2, 0]} | {
        "cif": {"document": "gan.cif.json", "sha256": cif["sha256"]},
        "thickness_estimates": [thickness | {"date": "2026-01-02", "preferred": True}],
    }
    assert qem_dask.info(report.output)["sample"] == {
        "provenance": "dataset.yaml",
        "evidence": evidence,
        "name": "nitride on sapphire",
        "geometry": "cross-section",
        "components": {"layer": layer, "support": {}},
        "components_in_view": ["layer"],
    }
    assert b"not for the archive" not in report.output.read_bytes()


@pytest.mark.parametrize(
    "text",
    [
        FULL.encode("utf-8-sig"),
        FULL.encode("utf-16"),
        FULL.replace("\n", "\r\n"),
        f"---\n# Å\n{FULL}\n\n",
        FULL.replace("0.6", "6e-1").replace("0.25", ".25").replace("200", "+2.0E2"),
        FULL.replace("  7:", "  007:"),
        FULL.replace("  7:", "  other:\n    master: wedge_07_master.h5"),
        FULL.replace('"[11-20]"', "[11-20]").replace("true", "yes"),
        FULL.replace('"[11-20]"', "(1 1 -2 0)"),
        FULL.replace("fine: {", "fine: &row {").replace("mag: fine", "<<: *row"),
    ],
)
def test_other_ways_to_write_the_same(master, text):
    found, clean = facts_with(master, text), facts_with(master, FULL)
    assert (found["calibration"], found["warnings"]) == (CALIBRATION, [])
    assert found["sample"]["components"] == clean["sample"]["components"]


def test_what_yaml_would_take_for_something_else(master):
    text = "specimen: {id: 1.10, components: {gas: {chemical_formula: NO, zone_axis: [001]}}}\n"
    facts = facts_with(master, f"{SCHEMA}{text}files: {{010: {{scan_sampling_A: [1, 1]}}}}")
    assert facts["sample"]["id"] == "1.10"
    assert facts["sample"]["components"] == {"gas": {"chemical_formula": "NO", "zone_axis": [0, 0, 1]}}
    eighth, tenth = (write_acquisition(master.parent, SCAN, stem=stem) for stem in ("a8", "a10"))
    assert [qem_dask.open(each).calibration.scan_sampling_a for each in (eighth, tenth)] == [None, (1, 1)]


@pytest.mark.parametrize(
    ("old", "new", "named", "lost"),
    [
        ("voltage_kV: 200", "voltage_kV: 200 kV", ["microscope.voltage_kV", "200 kV"], "calibration"),
        ("voltage_kV: 200", "voltage_kV: 0310", ["voltage_kV", "0310"], "calibration"),
        ("voltage_kV", "voltage_kv", ["voltage_kv", "voltage_kV"], "calibration"),
        ("voltage_kV: 200", "voltage_kV: 200000", [200000, 200], "calibration"),
        ("mag: fine", "mag: Fine", ["Fine", "fine"], "calibration"),
        ("mag: fine", "master: C:/data/wedge_07_master.h5", ["files.7.master"], "calibration"),
        ("mag: fine", "rotation_deg: 30°", ["files.7.rotation_deg", "30°"], "calibration"),
        ("calibrations:", "calibration:", ["calibrations"], "calibration"),
        ("fine: {scan_sampling_A", "fine: {scan_sampling_nm", ["scan_sampling_A"], "calibration"),
        (SCHEMA, "", ["schema", "quantem.dataset/2"], "calibration"),
        ("0.6", "0,6", ["detector_sampling_mrad", "0,6"], "calibration"),
        ("[0.25, 0.3]", "0.25", ["calibrations.fine.scan_sampling_A", 0.25], "calibration"),
        ("[0.25, 0.3]", "[2.5e-11, 3e-11]", ["scan_sampling_A", 0.0001, 10000], "calibration"),
        ("cross-section", "cross section", ["specimen.geometry", "cross section"], "specimen"),
        ("[11-20]", "[000]", ["layer.zone_axis"], "specimen"),
        ("gan.cif", "../gan.cif", ["layer.cif", "../gan.cif"], "specimen"),
        ("[layer]", "[film]", ["components_in_view", "film"], "specimen"),
        ("value_nm: 35", "value_nm: thin", ["value_nm", "thin"], "specimen"),
        ("dataset/2", "dataset/1", ["schema", "quantem.dataset/1"], "calibration"),
        ("  semiangle", "\tsemiangle", ["line 6"], "calibration"),
        ("  semiangle_mrad: 24", "  voltage_kV: 300", ["voltage_kV", "line 6"], "calibration"),
        ("monday", "!!python/object:os.system x", ["line 2"], "calibration"),
        ("monday", "m\udcc5nday", ["UTF-8"], "calibration"),
    ],
)
def test_a_value_that_is_not_understood_is_named(master, old, new, named, lost):
    text = FULL.replace(old, new).encode(errors="surrogateescape")
    if lost == "specimen":
        facts = facts_with(master, text)
        (warning,) = facts["warnings"]
        assert_names(warning, "dataset.yaml", *named)
        assert (facts["calibration"], facts["sample"]) == (CALIBRATION, None)
    else:
        master.with_name("dataset.yaml").write_bytes(text)
        assert_refused(master, "dataset.yaml", *map(str, named))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("microscope: {semiangle_mrad: 21,4}", ["semiangle_mrad", "21,4"]),
        ("microscope: {scan_sampling_A: [1, 1]}", ["scan_sampling_A", "calibrations.default"]),
        ("calibrations: {Default: {scan_sampling_A: [1, 1]}}", ["Default", "default"]),
        ("microscope:\nvoltage_kV: 80", ["voltage_kV", "microscope"]),
    ],
)
def test_a_value_that_would_be_dropped_or_cut_short(master, text, named):
    with raises_naming(qem_dask.SourceError, *named):
        facts_with(master, SCHEMA + text)


def test_a_faulty_file_stops_only_what_would_use_its_calibration(master):
    copy = qem_dask.convert(master).output
    (yaml := master.with_name("dataset.yaml")).write_text(f"{SCHEMA}microscope: {{voltage_kV: 80 kV}}")
    for call in (lambda: qem_dask.open(master), lambda: qem_dask.amend(copy, dataset_yaml=yaml)):
        with raises_naming(qem_dask.SourceError, "80 kV"):
            call()
    assert qem_dask.verify(copy, master).verified
    assert qem_dask.open(copy).calibration.voltage_kv == 300


def test_other_programs_files_and_ones_own_notes_stop_nothing(master):
    assert_names(*facts_with(master, "train: images/train\nnames: [cat]\n")["warnings"], "dataset.yaml")
    notes = FULL.replace("private:", "file: x\nmicroscopes:").replace("  semi", "  voltage_V: 200000\n  semi")
    assert facts_with(master, notes)["calibration"] == CALIBRATION


def test_an_entrys_key_names_no_folder(master):
    facts_with(master, FULL.replace("  7:", "  /home/secret/wedge_07:"))
    report = qem_dask.convert(master)
    assert report.calibration == CALIBRATION
    assert b"secret" not in report.output.read_bytes()


def test_small_files_that_would_be_huge_are_refused_at_once(master):
    pytest.importorskip("resource")
    row = ", ".join(f"key{number}: 1" for number in range(2000))
    doubling = "".join(f"a{level + 1}: &a{level + 1} {{<<: [*a{level}, *a{level}]}}\n" for level in range(60))
    texts = [
        *(
            f"row: &row {{{row}}}\nfiles:\n" + "".join(f"  {number}: {entry}\n" for number in range(2000))
            for entry in ("*row", "{<<: *row}")
        ),
        f"a0: &a0 {{key: 1}}\n{doubling}",
        f"text: &text {'x' * 10_000}\nspecimen: {{components: {{a: {{zone_axis: [{'*text, ' * 2000}]}}}}}}",
        "files: &files {7: *files}",
    ]
    program = """if True:
        import json, pathlib, resource, sys, time
        import psutil, qem_dask
        master = pathlib.Path(sys.argv[1])
        qem_dask.info(master)
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**27,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
        for text in json.load(sys.stdin):
            master.with_name("dataset.yaml").write_text(text)
            try:
                qem_dask.info(master)
            except qem_dask.SourceError as error:
                print(error)
    """
    given = json.dumps([SCHEMA + text for text in texts])
    command = [sys.executable, "-c", program, master]
    result = subprocess.run(command, input=given, capture_output=True, text=True, timeout=120, check=True)
    assert result.stdout.count("aliases") == len(texts)


def test_which_step_counts(master):
    def step(entry):
        return facts_with(master, FULL.replace("mag: fine", entry))["calibration"]["scan_sampling_a"]

    assert step("mag: fine\n    scan_sampling_A: [2, 3]") == [2, 3]
    assert step("mag: absent") == step("master: another_master.h5") == [0.5, 0.5]
    without = facts_with(master, FULL.replace("mag: fine", "detector_sampling_mrad: null"))
    assert "detector_sampling_mrad" not in without["calibration"]
    write_acquisition(master.parent, SCAN, stem="foil_7")
    assert step("mag: fine") == [0.5, 0.5]
    assert_names(qem_dask.info(master)["warnings"][0], "files.7", "wedge_07", "foil_7")


def test_a_flag_displaces_the_file_and_says_so(master):
    facts_with(master, FULL)
    report = qem_dask.convert(master, voltage_kv=80, semiangle_mrad=24)
    assert report.calibration == CALIBRATION | {"voltage_kv": 80}
    (warning,) = report.warnings
    assert_names(warning, "--voltage-kv 80", 200, "dataset.yaml")


def test_two_such_files_stop_the_conversion_alone(master):
    output = qem_dask.convert(master, master.with_name("earlier.qem")).output
    facts_with(master, FULL)
    master.with_name("dataset.yml").write_text(SCHEMA)
    assert_refused(master, "dataset.yaml", "dataset.yml")
    assert qem_dask.verify(output, master).verified


def test_a_rerun_says_that_an_earlier_copy_lacks_it(master):
    qem_dask.convert(master)
    facts_with(master, FULL)
    (warning,) = qem_dask.convert(master.parent).reports[0].warnings
    assert_names(warning, "calibration", "specimen")


def test_a_nominal_step_and_what_is_unknown_are_shown(tmp_path):
    master = write_acquisition(tmp_path, SCAN)
    write_stem_companion(master, 2, 2, **{"Pixel Size": 0.05, "IsPixelSizeCalibrated": 0})
    report = qem_dask.convert(master)
    assert_names(report, "semi-angle", "scan step", "detector step")
    assert (report.nominal_scan_step_a, set(report.calibration)) == (0.5, {"voltage_kv", "dwell_time_us"})
    for text in (str(report), run("info", report.output).stdout):
        assert_names(text, "--scan-sampling-a 0.5")
    assert qem_dask.convert(master, dry=True, scan_sampling_a=0.5).nominal_scan_step_a is None


def test_a_flyback_column_keeps_the_companions_calibration(tmp_path):
    master = write_acquisition(tmp_path, counts(20))
    write_stem_companion(
        master, 4, 4, **{"High Tension": 2e5, "Pixel Size": 0.05, "IsPixelSizeCalibrated": 1}
    )
    known = qem_dask.convert(master, scan_shape="4x5", verify=True).calibration
    assert (known["voltage_kv"], known["scan_sampling_a"]) == (200, [0.5, 0.5])
    assert "scan_sampling_a" not in qem_dask.info(master, scan_shape="2x10")["calibration"]
