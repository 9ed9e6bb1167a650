"""Whose copy an existing output is. Scans of two nights often share a name, and one may be an only copy."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

from qem_dask.cluster.run import Run
from qem_dask.errors import DamagedFileError, MismatchError, OutputError, SourceError
from qem_dask.format.document import REAL_PATH_KEY, Description
from qem_dask.format.envelope import LARGEST_HEADER
from qem_dask.format.header import Origin
from qem_dask.pipeline.verify import Comparison, check_calls
from qem_dask.sources import open_source
from qem_dask.sources.options import ShapeMismatchError, recorded_selection
from qem_dask.sources.qem import open_header, qem_source
from qem_dask.sources.source import reading
from qem_dask.support.fields import serialise

KEEP_APART = "To keep both, give each folder its own place with --keep-folder-names, or choose another --out."
_TEXT_AT = rb'"%s":("(?:[^"\\]|\\.)*")'
_EARLIEST_BODY = 4096  # no shorter file of ours holds a count


def check_replaceable(run: Run, output: Path, source: Path) -> None:
    """In a folder run, a file may give way only to the path that it came from, or to the same counts."""
    if not os.path.isfile(output):
        return
    owner = recorded_path(output, REAL_PATH_KEY) or recorded_path(output)
    if came_from(output, source):
        return
    whose = f"is the copy of {owner}" if owner else "does not say what it was converted from"
    try:
        if holds_counts_of(run, output, source):
            return
    except (DamagedFileError, SourceError) as error:
        if isinstance(error, DamagedFileError) and os.path.getsize(output) <= _EARLIEST_BODY:
            return
        raise OutputError(
            f"{output} {whose}, and cannot be compared with {source}, so it stays. {KEEP_APART} "
            "If you no longer need it, move it away.",
            *str(error).splitlines(),
        ) from None
    raise OutputError(f"{output} {whose}, and holds other counts than {source}, so it stays. {KEEP_APART}")


def refuse_anothers(output: Path, source: Path, fingerprint: str) -> None:
    """For one acquisition, in place of the advice to overwrite. `fingerprint` is of its files as they are."""
    if (
        os.path.isfile(output)
        and (owner := recorded_path(output, REAL_PATH_KEY) or recorded_path(output))
        and not came_from(output, source)
    ):
        raise OutputError(f"{output} already exists, and is the copy of {owner}. {KEEP_APART}")
    if is_amended(output):
        raise OutputError(
            f"{output} already exists, and was amended since it was converted. verify compares it with "
            f"{source}. To convert that again and keep the amendments, choose another --out."
        )
    if _recorded_fingerprint(output) not in ("", fingerprint):
        raise OutputError(
            f"{output} already exists, and {source} has changed since that was converted. It may be an "
            "earlier scan's only copy. To keep both, rename it or choose another --out. "
            f"{replacing_advice(output)}."
        )


def _recorded_fingerprint(output: Path) -> str:
    with suppress(SourceError, DamagedFileError):
        return (open_header(output).origin or Origin()).fingerprint
    return ""


def is_amended(output: Path) -> bool:
    with suppress(SourceError, DamagedFileError):
        return bool(Description.of(open_header(output)).amendments)
    return False


def replacing_advice(output: Path) -> str:
    if is_amended(output):
        return "Converting it again would lose its amendments, so choose another --out for that"
    return "--overwrite replaces it"


def came_from(output: Path, source: Path) -> bool:
    """By its path, and by where that led: a link such as "latest" may have led elsewhere then."""
    named, real = recorded_path(output), recorded_path(output, REAL_PATH_KEY)
    return serialise([named, real]) in (
        serialise([str(source), each]) for each in (None, os.path.realpath(source))
    )


def recorded_path(output: Path, key: str = "source_path") -> str | None:
    try:
        recorded = open_header(output).metadata.get(key)
    except SourceError:
        return None
    except DamagedFileError:  # the header is text, and most damage spares this part of it
        with reading(output), output.open("rb") as file:
            match, recorded = re.search(_TEXT_AT % key.encode(), file.read(LARGEST_HEADER)), None
        with suppress(ValueError):
            recorded = match and json.loads(match[1])
    return recorded if isinstance(recorded, str) else None


def holds_counts_of(run: Run, output: Path, source: Path) -> bool:
    """With the choices that it was converted with, which this run may be meant to correct."""
    header = open_header(output)
    try:
        original = open_source(source, recorded_selection(header, output, with_order=True))
    except (ShapeMismatchError, MismatchError):
        return False
    copy = qem_source(output, header)
    if (copy.shape, copy.dtype) != (original.shape, original.dtype):
        return False
    with (
        run.window([copy, original], or_here=True) as window,
        run.progress.task("Comparing", output.name, copy) as advance,
    ):
        for findings in window.in_order(check_calls(Comparison(copy, original), window.crew)):
            if findings.differing:
                return False
            advance(findings.compared // copy.valid.size)
    return True
