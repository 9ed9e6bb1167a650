"""The notebooks run in a real kernel, which also shows what a notebook's user sees."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

NOTEBOOKS = Path(__file__).parents[2] / "notebooks"


def outputs_of(name, folder, last_cell=""):
    nbformat, nbclient = map(pytest.importorskip, ("nbformat", "nbclient"))  # which takes seconds
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    notebook.cells.append(nbformat.v4.new_code_cell(last_cell))
    nbclient.execute(notebook, cwd=str(folder), timeout=120)
    assert not list(folder.iterdir())
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


def shown(outputs, kind):
    return [output.data[kind] for output in outputs if kind in output.get("data", ())]


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_stored_without_outputs(path):
    nbformat = pytest.importorskip("nbformat")
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def test_convert_and_verify(tmp_path):
    outputs = outputs_of("convert_and_verify", tmp_path)

    text = "\n".join(shown(outputs, "text/plain") + [output.get("text", "") for output in outputs])
    assert "'http://127.0.0.1:" in text
    assert "verified: all 21,233,664 counts equal the source's" in text
    assert "damaged.qem is damaged" in text
    assert "[16, 24, 64, 64]" in text
    bars = [html for html in shown(outputs, "text/html") if "Verifying" in html]
    assert len(bars) == 2  # one for each call, updated in place
    assert all("100%" in bar and "0:00:00" in bar for bar in bars)


CHECK_AGAINST_THE_SPECIMEN = """
scan_rows, scan_columns = np.indices((24, 24))
twin = abs(scan_columns / 24 - 0.4 * scan_rows / 24 - 0.3) < 0.15
np.testing.assert_allclose(orientation, np.where(twin, 90.53, 20), atol=1.5)
np.testing.assert_allclose(lattice_a, 4.078, atol=0.05)
np.testing.assert_allclose(lattice_a.mean(), 4.078, atol=0.01)
assert 10 + profile[10:].argmax() in range(20, 25)  # {111} and {200} lie 21.3 and 24.6 pixels out
"""


def test_explore_a_scan(tmp_path):
    outputs = outputs_of("explore_a_scan", tmp_path, CHECK_AGAINST_THE_SPECIMEN)

    assert len(shown(outputs, "image/png")) == 6
    assert {"[[9, 52]]", "(2, 40, 40)"} <= set(shown(outputs, "text/plain"))
    assert any("<strong>phase.qem</strong>" in html for html in shown(outputs, "text/html"))
