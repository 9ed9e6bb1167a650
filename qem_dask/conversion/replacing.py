"""The one rule for replacing a .qem, which may be a scan's only copy.

It is replaced only by a file that holds all its counts, embedded files and amendments, or if it was made from
an array or derived from another scan. Otherwise both are kept: one of them becomes NAME~2.qem, NAME~3.qem...
"""

import itertools
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qem_dask.errors import DamagedFileError, SourceError
from qem_dask.execution.run import Run
from qem_dask.format import parity
from qem_dask.format.calibration import has_overrides, known_json
from qem_dask.format.envelope import Description
from qem_dask.format.header import Header
from qem_dask.format.source_files import location_of
from qem_dask.metadata import verdict
from qem_dask.sources.parts import part_in
from qem_dask.sources.qem import is_qem, open_header, qem_source
from qem_dask.sources.source import DERIVATION_KEY
from qem_dask.storage import system
from qem_dask.storage.files import names_starting
from qem_dask.storage.output import Output
from qem_dask.util.fields import FormatError
from qem_dask.verification.checksums import damaged_ranges
from qem_dask.verification.comparison import Comparison, compare_counts

DELETION_ENDING = ".deleting"
_ENDINGS_BESIDE = (parity.ENDING, verdict.ENDING, DELETION_ENDING)  # of the files that go with a .qem
_NUMBERED = re.compile(r"(.*?)(?:~(\d+))?(?:\.qem)?", re.DOTALL)


def make_way(run: Run, output: Output, new: Path) -> Path | None:
    """For --overwrite, move the .qem at `output` aside unless the file `new` may replace it.

    Returns its new name.
    """
    old = output.path
    if not (os.path.isfile(old) and is_qem(old)):
        return None
    if not (os.path.getsize(old) or os.path.lexists(f"{old}{parity.ENDING}")):  # a placeholder
        return None
    if _can_be_made_again(old) or not (loss := _lost_by_replacing(run, old, new)):
        return None
    if not new.exists():  # another run has taken over, and `old` may be its result
        return None
    aside = unused_name(old)
    with output.writing():
        for ending in (*_ENDINGS_BESIDE, ""):  # the file goes last, so that after a kill it still follows
            if os.path.lexists(f"{old}{ending}"):
                system.rename_without_replacing(Path(f"{old}{ending}"), Path(f"{aside}{ending}"))
    run.warn(f"The earlier {old} {loss}, so it is kept as {aside.name}.")
    return aside


def place_beside(run: Run, output: Output, new: Path) -> Output:
    """Without --overwrite: choose the name for `new`, which replaces only a copy that it adds to."""
    old = output.path
    if _lost_by_replacing(run, old, new) or _drops_choices(open_header(old), open_header(new)):
        return replace(output, path=unused_name(old), overwrite=False)
    return output


def namesakes(path: Path) -> list[Path]:
    """List the files that have this name but for its number, the latest first."""
    stem, _ = _stem_and_number(path.name)
    with Output(path).writing():
        names = [name for name in names_starting(path.parent, stem) if name.endswith(".qem")]
    numbered = sorted((*_stem_and_number(name), name) for name in names)
    return [path.with_name(name) for own_stem, _, name in reversed(numbered) if own_stem == stem]


def latest_copy_from(source: Path, paths: Sequence[Path]) -> Path | None:
    """Find the first of some files that was converted from whatever lay at `source` then."""
    location = location_of(source)
    for path in paths:
        with suppress(DamagedFileError, SourceError):
            if (origin := open_header(path).origin) and origin.location == location:
                return path
    return None


def unused_name(path: Path) -> Path:
    """Choose the first numbered name that is free, and to which the files beside `path` can follow."""
    stem, _ = _stem_and_number(path.name)
    endings = ["", *(ending for ending in _ENDINGS_BESIDE if os.path.lexists(f"{path}{ending}"))]
    names = (path.with_name(f"{stem}~{number}.qem") for number in itertools.count(2))
    return next(name for name in names if not any(os.path.lexists(f"{name}{end}") for end in endings))


def _stem_and_number(name: str) -> tuple[str, int]:
    match = _NUMBERED.fullmatch(name)
    assert match
    return match[1], int(match[2] or 1)


def _can_be_made_again(path: Path) -> bool:
    """Tell whether a .qem was made from an array or derived from another scan, and never amended."""
    try:
        description = Description.of(open_header(path))
    except (DamagedFileError, SourceError):
        return False
    if not description.origin or description.amendments:
        return False
    has_no_fields = description.scientific["source_metadata_coverage"] == "unknown"
    is_of_an_array = has_no_fields and "source_path" not in description.metadata
    return is_of_an_array or DERIVATION_KEY in description.origin.selection


def _lost_by_replacing(run: Run, old: Path, new: Path) -> str | None:
    """Say what `old` has that `new` lacks, in words that follow its name. None if there is nothing."""
    try:
        before, after = open_header(old), open_header(new)
        if not _has_counts_of(run, old, before, new, after):
            return "holds other counts"
        if not set(_embedded_pieces(before, old)) <= set(_embedded_pieces(after, new)):
            return "holds other files of its source"
        if part_in(before) not in (None, part_in(after)):
            return "is a part of another series"
    except (DamagedFileError, SourceError, FormatError):
        return "is damaged or unreadable"
    kept = Description.of(after).amendments
    return None if all(each in kept for each in Description.of(before).amendments) else "has amendments"


def _has_counts_of(run: Run, old: Path, before: Header, new: Path, after: Header) -> bool:
    """Tell whether the frames of `new` begin with all those of `old`. Their scan shapes may differ."""
    earlier, later = before.encoding, after.encoding
    if (earlier.shape[2:], earlier.dtype) != (later.shape[2:], later.dtype) or earlier.frames > later.frames:
        return False
    if before.digests == after.digests and list(earlier.marker_pixels) == list(later.marker_pixels):
        if damaged_ranges(old, before, lambda frames: run.check_running()):
            raise DamagedFileError(f"{old} does not hold what its header says.")
        return True
    comparison = Comparison(qem_source(old, before), qem_source(new, after))
    return not compare_counts(run, comparison, until_difference=True)[0].differing


def _embedded_pieces(header: Header, name: Path) -> Iterator[object]:
    """Yield what a header keeps of its source's files, less what only says where and how many frames are."""
    for file, content in Description.of(header).unpacked(name):
        if file.role == "shards":
            yield from json.loads(content)["skeletons"]
        elif file.role == "store":
            from qem_dask.sources.zarr_store import files_of_store

            yield from files_of_store(content).items()
        elif file.role == "remainder":
            layout, _, other_bytes = content.partition(b"\n")
            if other_bytes.startswith(b"\x93NUMPY"):
                other_bytes = other_bytes[json.loads(layout)["offset"] :]
            yield other_bytes
        else:
            yield content


def _drops_choices(before: Header, after: Header) -> bool:
    """Tell whether a person gave the earlier file a shape, flags, calibration or specimen that is lost."""
    earlier, later = before.encoding, after.encoding
    was_shaped = before.origin is not None and before.origin.scan_shape_from == "user"
    calibration = known_json(before.scientific) if has_overrides(before.scientific) else {}
    return (
        (was_shaped and earlier.shape[1] != later.shape[1])
        or bool((later.valid & ~earlier.valid).any())
        or not calibration.items() <= known_json(after.scientific).items()
        or before.scientific.get("sample") not in (None, after.scientific.get("sample"))
    )
