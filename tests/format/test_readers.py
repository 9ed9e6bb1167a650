"""The readers in the reference, which need only NumPy. A new codec needs a block there and a frozen file."""

import ast
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from acquisitions import poisson
from qem_files import flip_bit, header_of
from streams import every_kind_of_value
from test_frozen import FOLDER, expected_in

import qem_dask

REFERENCE = Path(__file__).parents[2] / "docs/reference"
CODE = "\n".join(re.findall(r"```python\n(.*?)```", (REFERENCE / "readers.md").read_text("utf-8"), re.DOTALL))
FROZEN = sorted(FOLDER.glob("*.qem"))


@pytest.fixture(scope="module")
def page():
    exec(CODE, names := {})
    return names


def test_the_page_imports_only_numpy_and_the_standard_library():
    nodes = list(ast.walk(ast.parse(CODE)))
    imported = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    imported |= {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    assert imported - sys.stdlib_module_names == {"numpy"}


def test_every_codec_that_is_written_has_a_reader_and_a_frozen_file(page):
    written = re.findall(
        r"^\| `\S+` \| `(\S+)` \|.*\| writes", (REFERENCE / "format.md").read_text("utf-8"), re.MULTILINE
    )
    assert set(written) <= set(page["CODECS"]) == {header_of(path)["codec"] for path in FROZEN}
    assert len(written) >= 4


@pytest.mark.parametrize("path", FROZEN, ids=lambda path: path.stem)
def test_a_frozen_file_is_read(page, path):
    found, expected = page["read_qem"](path), expected_in(path.name)
    assert (found.shape, found.dtype, found.tobytes()) == (expected.shape, expected.dtype, expected.tobytes())


@pytest.mark.parametrize("codec", ["standard", "compact"])
@pytest.mark.parametrize("dose", [0, 1])
def test_what_is_written_today_is_read_and_damage_is_seen(page, tmp_path, codec, dose):
    counts = dose * poisson((3, 200, 24, 24))  # its pixels use nearly every row of the table
    path = qem_dask.convert(counts, tmp_path / "a.qem", codec=codec, narrow=True).output
    assert np.array_equal(page["read_qem"](path), counts)
    flip_bit(path, -1)
    with pytest.raises(AssertionError):
        page["read_qem"](path)


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u8", "f2", "f4", "f8"])
def test_every_step_is_read_in_every_type(page, tmp_path, dtype):
    values = every_kind_of_value(dtype, (2, 20))
    path = qem_dask.convert(values, tmp_path / "a.qem", codec="compact").output
    assert page["read_qem"](path).tobytes() == values.tobytes()


def test_the_table_is_the_formats(page):
    table = np.loadtxt(Path(qem_dask.__file__).parent / "codecs/rans_frequencies.txt")
    assert np.array_equal(page["FREQUENCIES"], table)
