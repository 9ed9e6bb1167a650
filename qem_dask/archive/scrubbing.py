"""Going through an archive: finding its files, and saying all that is wrong with each and with its parity."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from qem_dask.archive.finding import Listed, qem_files
from qem_dask.conversion.parity import parity_fault, parity_place, prefix_of
from qem_dask.errors import DamagedFileError, OutputError, SourceError, SourceUnreadableError, damaged
from qem_dask.execution.run import Run
from qem_dask.format.header import Header
from qem_dask.format.parity import ENDING
from qem_dask.reports import Failure, ValidationReport
from qem_dask.sources.qem import open_header, qem_source
from qem_dask.sources.verdict import was_verified
from qem_dask.storage.files import SourceFile
from qem_dask.storage.readback import forget_cached
from qem_dask.storage.urls import Url, reported
from qem_dask.util.text import with_notes
from qem_dask.util.threads import Background
from qem_dask.verification.checksums import ChecksummedRange, damaged_ranges, unreadable
from qem_dask.verification.comparison import validate_file, validation_report

Report = TypeVar("Report")
_FILES_AT_ONCE = 2  # the disk stays busy while one file begins or ends


class Kept(NamedTuple):
    path: Path | Url
    problem: str | None = None
    was_named: bool = False


def files_in(given: Sequence[Path | Url]) -> list[Kept]:
    """Each .qem once. Parity whose file is gone, and a folder that is empty or unreadable, are problems."""
    found: dict[Path | Url, Kept] = {}
    for place in given:
        files = [_kept(each, place) for each in qem_files([place], (".qem", f".qem{ENDING}"))]
        for kept in files or [Kept(place, f"{place} holds no .qem file. Check that its disk is mounted.")]:
            found.setdefault(kept.path, kept)
    return list(found.values())


def _kept(listed: Listed, given: Path | Url) -> Kept:
    """Parity stands for its file."""
    place, problem = listed.place, listed.problem
    if problem or not place.name.endswith(ENDING):
        return Kept(place, problem, was_named=place == given)
    if isinstance(place, Url):
        return Kept(replace(place, address=place.address.removesuffix(ENDING)))
    if os.path.lexists(file := place.with_suffix("")) or not os.path.lexists(place):
        return Kept(file)
    return Kept(file, f"{file} is missing, though its parity is there. Put it back from a backup.")


def attempt(work: Callable[[Kept], Report], kept: Kept) -> Report | Failure:
    """What is wrong with one file does not keep the others from their turn."""
    try:
        if kept.problem:
            raise SourceError(kept.problem)
        return work(kept)
    except (DamagedFileError, SourceError, OutputError) as error:
        return Failure(source=reported(kept.path), output=None, error=with_notes(str(error), error))


def outcomes(
    files: Sequence[Kept], work: Callable[[Kept], Report], stop: Callable[[], None]
) -> Iterator[Report | Failure]:
    """In order."""
    threads = Background("file", _FILES_AT_ONCE)
    try:
        yield from (job.result() for job in [threads.start(partial(attempt, work, kept)) for kept in files])
    except BaseException:
        stop()
        raise
    finally:
        threads.stop()


def scrub(run: Run, kept: Kept) -> ValidationReport:
    """Validate a file and its parity. If either is replaced meanwhile, as by amend, begin again."""
    while True:
        before = _versions(kept.path)
        try:
            return _scrub(run, kept, [file.path for file in before])
        except (DamagedFileError, SourceError):
            if _versions(kept.path) == before:
                raise


def _versions(path: Path | Url) -> list[SourceFile]:
    on_disk = (each for each in (path, parity_place(path)) if isinstance(each, Path) and os.path.isfile(each))
    return list(map(SourceFile.at, on_disk))


def _scrub(run: Run, kept: Kept, on_disk: Sequence[Path]) -> ValidationReport:
    path, parity = kept.path, parity_place(kept.path)
    if not kept.was_named:  # what is cached may be sound, though the disk is not
        for file in on_disk:
            forget_cached(file)
    header = _header_of(path)
    has_parity = parity.exists() if isinstance(parity, Url) else os.path.lexists(parity)
    is_proven = not kept.was_named and was_verified(qem_source(path, header))
    report = (_unchanged if is_proven else _decoded)(run, path, header)
    if has_parity and (fault := parity_fault(path, prefix_of(path))):
        raise DamagedFileError(f"{parity} {fault}. {path.name} itself is valid: run protect on it again.")
    return replace(report, protected=has_parity)


def _header_of(path: Path | Url) -> Header:
    try:
        return open_header(path)
    except SourceUnreadableError:
        if isinstance(path, Url):
            raise
        prefix_of(path)  # which fails only if the file will not even open
        raise damaged(path, "its header gives a read error") from None


def _decoded(run: Run, path: Path | Url, header: Header) -> ValidationReport:
    try:
        return validate_file(run, path, header)
    except (DamagedFileError, SourceUnreadableError):  # that is only the first fault
        _unchanged(run, path, header)
        raise


def _unchanged(run: Run, path: Path | Url, header: Header) -> ValidationReport:
    """A file that was verified has been decoded. So long as its bytes stay, that holds."""
    started = time.perf_counter()
    if unsound := find_damage(run, path, header):
        if open_header(path).document != header.document:  # on a server, where nothing else tells
            raise SourceError(f"{path} was replaced while it was being read. Run again.") from None
        raise unreadable(path, header, unsound) from None
    return validation_report(path, header, 0, "cpu", started)


def find_damage(run: Run, path: Path | Url, header: Header) -> list[ChecksummedRange]:
    """Returns those that fail their checksum."""

    def step(frames: int) -> None:
        run.check_running()
        advance(frames)

    with run.progress.task("Checking", path.name, header.encoding) as advance:
        return damaged_ranges(path, header, step)
