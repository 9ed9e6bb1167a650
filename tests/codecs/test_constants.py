"""Each number that the kernels' languages share is written once, in kernels/constants.h."""

import re
from pathlib import Path

from qem_dask.codecs.constants import CONSTANTS

ROOT = Path(__file__).parents[2]
DEFINITION = re.compile(r"^(?:#define (\w+) |const (\w+) =|_?(\w+) = \d)", re.MULTILINE)


def names_defined_in(path):
    return {"".join(groups) for groups in DEFINITION.findall(path.read_text("utf-8"))}


def test_python_reads_every_number_of_the_header():
    assert set(CONSTANTS) == names_defined_in(ROOT / "kernels/constants.h")
    assert (CONSTANTS["BLOCK_FRAMES"], CONSTANTS["RANS_LOWEST_STATE"]) == (512, 2**23)


def test_no_other_source_defines_a_shared_number():
    patterns = (
        "kernels/**/*.[ch]",
        "kernels/cuda/*",
        "kernels/webgpu/*",
        "qem_dask/backends/**/*.py",
        "qem_dask/codecs/*.py",
    )
    sources = [path for pattern in patterns for path in ROOT.glob(pattern)]
    assert [path.name for path in sources if names_defined_in(path) & set(CONSTANTS)] == ["constants.h"]
