"""Giving a damaged file its exact bytes back. The result is validated before it replaces the file."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from qem_dask.archive.damaged import DamagedFile
from qem_dask.codecs.base import EncodedChunk, checksum
from qem_dask.conversion.draft import Draft
from qem_dask.conversion.journal import tidy_up
from qem_dask.conversion.parity import parity_fault, protect_file
from qem_dask.conversion.plan import Options, Plan
from qem_dask.errors import DamagedFileError, SourceError
from qem_dask.execution.run import Run
from qem_dask.format.envelope import PREFIX
from qem_dask.format.header import Header
from qem_dask.format.parity import parity_path
from qem_dask.reports.archive import RepairReport
from qem_dask.sources.qem import open_header, qem_source
from qem_dask.storage.files import SourceFile
from qem_dask.storage.output import Output
from qem_dask.storage.readback import forget_cached
from qem_dask.storage.urls import Url
from qem_dask.util.memory import Bytes
from qem_dask.util.text import as_positions, positions_text
from qem_dask.verification.checksums import ChecksummedRange, damaged_ranges, joined_runs
from qem_dask.verification.comparison import validate_file

# Two scans never share by chance a run of so many bytes that has so many different values.
_SAMPLE_BYTES = 256
_FEWEST_VALUES = 16


def repair_file(run: Run, path: Path, copies: Sequence[Path | Url]) -> RepairReport:
    """Repair a file from its parity and `copies`, and renew parity that is damaged or stale."""
    started = time.perf_counter()
    before = SourceFile.at(path)
    forget_cached(path)  # what is cached may be valid, though the disk is not
    damaged = DamagedFile(path, copies)
    header = damaged.header
    parity = parity_path(path)
    is_head_valid = damaged.is_head_valid()
    bad_ranges = find_damage(run, path, header)
    is_damaged = _needs_rewriting(damaged, bad_ranges)
    fault = parity_fault(path, damaged.head) if parity.is_file() else None
    if is_damaged:
        _check_recoverable(run, damaged, bad_ranges)
        _rewrite(run, damaged, before)
    else:
        validate_file(run, path, header)
    if fault:
        run.warn(f"{parity} {fault}. It is written anew.")
    if parity.is_file():
        protect_file(run.progress, path)
    tidy_up(path)
    return RepairReport(
        path=path,
        shape=header.encoding.shape,
        repaired=is_damaged,
        header_repaired=not is_head_valid,
        positions_repaired=as_positions(
            joined_runs(each.frames for each in bad_ranges), header.encoding.shape
        ),
        parity_renewed=fault is not None,
        seconds=time.perf_counter() - started,
    )


def find_damage(run: Run, path: Path | Url, header: Header) -> list[ChecksummedRange]:
    """Return the ranges of a file that fail their checksum."""

    def step(frames: int) -> None:
        run.check_running()
        advance(frames)

    with run.progress.task("Checking", path.name, header.encoding) as advance:
        return damaged_ranges(path, header, step)


@contextmanager
def judging_damage(run: Run, files: Sequence[Path | Url]) -> Iterator[None]:
    """Add to an error about damage to one of these files whether `repair` can undo it."""
    try:
        yield
    except DamagedFileError as error:
        for file in files:
            if str(file) == error.file:
                raise with_verdict(run, file, error) from None
        raise


def with_verdict(
    run: Run, path: Path | Url, error: DamagedFileError, bad_ranges: Sequence[ChecksummedRange] | None = None
) -> DamagedFileError:
    """Return an error about damage that also says whether `repair` can undo it, without other copies.

    The bytes are recovered as `repair_file` would recover them, but nothing is written. Give the
    `bad_ranges` if they are known, or the file is read for them.
    """
    if error.file != str(path):
        return error
    try:
        damaged = DamagedFile(Path(os.path.realpath(path)) if isinstance(path, Path) else path)
        bad_ranges = find_damage(run, path, damaged.header) if bad_ranges is None else bad_ranges
        _check_recoverable(run, damaged, bad_ranges)
    except SourceError:  # such as a connection that breaks: then nothing is known
        return error
    except DamagedFileError as refusal:
        is_repairable, verdict = False, f"It cannot be repaired as it is. {refusal.args[-1]}"
    else:
        is_repairable = _needs_rewriting(damaged, bad_ranges)
        how = "download it with any parity, and run repair" if isinstance(path, Url) else "run repair"
        if not is_repairable:
            verdict = "It was written so, and repair cannot help. Convert its source again."
        elif damaged.has_parity:
            verdict = f"Its parity can repair it: {how}."
        else:
            verdict = f"This damage can be undone without parity: {how}."
    judged = DamagedFileError(f"{error.file} is damaged: {error.cause}. {verdict}")
    judged.file, judged.cause, judged.repairable = error.file, error.cause, is_repairable
    return judged


def _needs_rewriting(damaged: DamagedFile, bad_ranges: Sequence[ChecksummedRange]) -> bool:
    has_right_size = damaged.size == damaged.header.body_offset + damaged.header.body_bytes
    return bool(bad_ranges) or not (damaged.is_head_valid() and has_right_size)


def _check_recoverable(run: Run, damaged: DamagedFile, bad_ranges: Sequence[ChecksummedRange]) -> None:
    """Check that all can be recovered, and that a header from a copy or from parity is this file's."""
    path = damaged.path
    lost: list[range] = []
    is_prefix_kept = damaged.head.startswith(damaged.read_own(range(PREFIX.size)).tobytes())
    is_its_own = is_prefix_kept or len(bad_ranges) < len(damaged.ranges)
    holds_other_bytes = False
    with run.progress.task("Recovering", path.name, damaged.header.encoding) as advance:
        advance(max(damaged.header.encoding.frames - sum(len(each.frames) for each in bad_ranges), 0))
        for bad_range in bad_ranges:
            data, is_valid = damaged.recover(bad_range)
            if not is_valid:
                lost.append(bad_range.frames)
            if not is_its_own:
                own = damaged.read_own(bad_range.place)
                is_its_own = _share_a_run(own, data)
                holds_other_bytes |= 10 * int(np.count_nonzero(own[own != data])) > own.size
            advance(len(bad_range.frames))
    if holds_other_bytes and not is_its_own:
        raise SourceError(
            f"Nothing that is left of {path} is as in the copies, so it may be another scan, and stays as it "
            "is. If you are sure that it is not, rename it, and put an empty file in its place to repair."
        )
    if lost:
        raise _beyond_repair(damaged, lost)


def _share_a_run(first: Bytes, second: Bytes) -> bool:
    ours, theirs = (each[each.size % _SAMPLE_BYTES :].reshape(-1, _SAMPLE_BYTES) for each in (first, second))
    return any(
        len(set(ours[row].data)) > _FEWEST_VALUES for row in np.flatnonzero((ours == theirs).all(axis=1))
    )


def _beyond_repair(damaged: DamagedFile, lost: Iterable[range]) -> DamagedFileError:
    positions = positions_text(joined_runs(lost), damaged.header.encoding.shape)
    return DamagedFileError(
        f"{damaged.path} is damaged, and stays as it is: {positions} cannot be repaired.",
        f"{damaged.advice()} Failing that, export --salvage saves the valid frames.",
    )


def _rewrite(run: Run, damaged: DamagedFile, before: SourceFile) -> None:
    """Write the recovered bytes beside the file, validate them from storage, and put them in its place."""
    path, header = before.path, damaged.header
    plan = Plan(qem_source(path, header), [header.encoding], Options(overwrite=True))
    plan.body_offset = header.body_offset
    output = Output(path, overwrite=True).made_from([path])
    output.check_space(header.body_offset + header.body_bytes)
    with closing(Draft(plan, output, run.warn)) as draft:
        draft.begin(run.check_running)
        with run.progress.task("Repairing", path.name, header.encoding) as advance:
            for chunk in header.chunks:
                data, is_valid = damaged.chunk_bytes(chunk)
                if not is_valid:  # a failing disk gives less each time
                    raise _beyond_repair(damaged, [chunk.frame_range])
                sizes = tuple(array.size for array in chunk.arrays)
                draft.body.append(
                    EncodedChunk(chunk.first, chunk.frames, data, sizes, checksum=checksum(data))
                )
                advance(chunk.frames)
            draft.body.finish()
        draft.seal(damaged.head)
        forget_cached(draft.path)
        validate_file(run, draft.path, open_header(draft.path, path))
        before.check_unchanged()
        draft.publish(output)
