"""The options that several public functions share, and the reading of numpydoc docstrings.

An option is declared once: its name, type and default in the function's signature, and its description in the
function's docstring or, if several functions take it, here. `cli/parser.py` makes the flags from the same.

In a heading such as `patience : SECONDS`, the second word is the flag's placeholder. Text from "In Python,"
to the end of a description stays out of the command's help. The command line imports this module before it
wakes the GPU, so the module must stay light.
"""

import inspect
import re
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from qem_dask.backends import backend_names

_Function = TypeVar("_Function", bound=Callable[..., Any])

_SHARED = f"""
scan_shape : ROWSxCOLS
    The scan's rows and columns, where the source records none or wrong ones. With several sources, only for
    those that record none. In Python, also a pair of numbers.
axes : ORDER
    The order in which the source stores its axes, such as kx,ky,x,y or frame,ky,kx. With several sources,
    only for those that record none.
dataset : PATH
    The array to take from a file that holds several.
channel : NAME
    Take only this detector channel, or this scan of a series, by name or by number from 0.
mask : FILE
    A .npy file that is non-zero for more pixels to flag. Their counts are kept. In Python, also an array.
allow_incomplete
    Keep the whole scan rows of an aborted run, or every frame of a sparse Zarr store.
skip_frames : N
    Start a Merlin scan after so many stray frames, which are kept for restore. With several sources, only for
    those whose timing or shape shows strays.
keep_hot_pixels
    Do not search for hot pixels, so that only flagged pixels stay out of images and hand-offs.
voltage_kv : KV
    Set the accelerating voltage, whatever the file says.
semiangle_mrad : MRAD
    Set the convergence semi-angle.
scan_sampling_a : ROW[,COL]
    Set the scan step, in angstrom. In Python, a number or a pair.
detector_sampling_mrad : ROW[,COL]
    Set the angle of a detector pixel, in mrad. In Python, a number or a pair.
rotation_deg : DEGREES
    Set the anticlockwise turn that brings the detector's axes onto the scan's.
mirrored
    Set whether the detector is mirrored against the scan.
codec : NAME
    standard opens in other .qem readers, and compact is smaller. auto takes standard, unless that would be
    larger than the source.
verify
    Read the result back from the disk, and keep it only if every count is right.
via_hdf5
    Verify, and read every frame of the source with h5py too, not just a sample.
overwrite
    Replace an existing output once the new one is whole. A .qem that holds anything more is kept under
    another name, and a source is never replaced.
backend : NAME
    The device that does the work: {", ".join(backend_names())}. auto takes a GPU that works and has room,
    or else the CPU.
client
    A `distributed.Client` on whose cluster to run. By default the active client is used, if there is one.
scheduler : ADDRESS
    Run on the cluster of this Dask scheduler, instead of in this process.
progress
    Show a progress bar, on a terminal or in a notebook.
"""

# The headings under which --help and the manual list flags. A flag that is in no group comes first, so these
# must hold all but the few that most people need.
FLAG_GROUPS = {
    "Reading the source": "axes dataset channel allow_incomplete skip_frames",
    "Calibration and flagged pixels": (
        "voltage_kv semiangle_mrad scan_sampling_a detector_sampling_mrad rotation_deg mirrored mask unmask"
    ),
    "Deriving a smaller or cleaner scan": "fill align crop bin",
    "Writing": "codec narrow zarr_format source_hashes parity skip_larger overwrite",
    "Checking": "via_hdf5 from_cache",
    "Waiting": "settle patience older_than",
    "Running and reporting": "backend scheduler profile as_json",
}


class Entry(NamedTuple):
    """What a docstring says of one parameter or field."""

    placeholder: str
    text: str


def docstring_section(docstring: str, title: str) -> str:
    """Return the body of one section of a dedented docstring, or "" if there is no such section."""
    found = re.search(rf"^{title}\n-+\n(.*?)(?=\n\n\w[\w ]*\n-+\n|\Z)", docstring, re.MULTILINE | re.DOTALL)
    return found[1] if found else ""


def parse_entries(section: str) -> dict[str, Entry]:
    """Read the body of a Parameters or Attributes section. A heading may list several names."""
    entries = {}
    for heading, text in re.findall(r"^(\S.*)\n((?: .*\n|\n)+)", section + "\n", re.MULTILINE):
        names, _, placeholder = heading.partition(" : ")
        for name in names.split(", "):
            entries[name.lstrip("*")] = Entry(placeholder, textwrap.dedent(text).strip())
    return entries


SHARED_OPTIONS = parse_entries(_SHARED)


def described_parameters(docstring: str) -> dict[str, Entry]:
    """Return the shared options' entries and a docstring's own, which take precedence."""
    return SHARED_OPTIONS | parse_entries(docstring_section(docstring, "Parameters"))


def with_shared_options(function: _Function) -> _Function:
    """Add the shared options that a function takes to the Parameters section of its docstring."""
    if docstring := inspect.getdoc(function):  # python -OO drops docstrings
        entries, lines = described_parameters(docstring), []
        for name in inspect.signature(function).parameters:
            placeholder, text = entries[name]
            lines += [f"{name} : {placeholder}" if placeholder else name, textwrap.indent(text, "    ")]
        function.__doc__ = docstring.replace(docstring_section(docstring, "Parameters"), "\n".join(lines))
    return function
