"""Giving a damaged file its exact bytes back. They are validated before they replace it."""

import time
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from qem_dask.archive.damaged import DamagedFile
from qem_dask.archive.scrubbing import find_damage
from qem_dask.codecs.base import EncodedChunk, checksum
from qem_dask.conversion.draft import Draft
from qem_dask.conversion.existing import tidy_up
from qem_dask.conversion.parity import parity_fault, prefix_of, protect_file
from qem_dask.conversion.plan import Options, Plan
from qem_dask.errors import DamagedFileError, SourceError
from qem_dask.execution.run import Run
from qem_dask.format.parity import parity_path
from qem_dask.reports import RepairReport
from qem_dask.sources.qem import open_header, qem_source
from qem_dask.storage.files import SourceFile
from qem_dask.storage.output import Output
from qem_dask.storage.readback import forget_cached
from qem_dask.util.memory import Bytes
from qem_dask.util.text import as_positions, positions_text
from qem_dask.verification.checksums import ChecksummedRange, joined_runs
from qem_dask.verification.comparison import validate_file

_SAMPLE_BYTES, _FEWEST_VALUES = 256, 16  # two scans share no such run by chance


def repair_file(run: Run, path: Path, copies: Sequence[Path]) -> RepairReport:
    started, before = time.perf_counter(), SourceFile.at(path)
    forget_cached(path)  # what is cached may be sound, though the disk is not
    remains = DamagedFile(path, copies)
    header, parity = remains.header, parity_path(path)
    is_head_sound = remains.own(range(header.body_offset)).tobytes() == remains.head
    unsound = find_damage(run, path, header)
    is_damaged = bool(unsound) or not is_head_sound or before.size != header.body_offset + header.body_bytes
    fault = parity_fault(path, remains.head) if parity.is_file() else None
    if is_damaged:
        _check_enough_is_left(run, remains, unsound)
        _rewrite(run, remains, before)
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
        header_repaired=not is_head_sound,
        positions_repaired=as_positions(joined_runs(each.frames for each in unsound), header.encoding.shape),
        parity_renewed=fault is not None,
        seconds=time.perf_counter() - started,
    )


def _check_enough_is_left(run: Run, remains: DamagedFile, unsound: Sequence[ChecksummedRange]) -> None:
    """Before anything is written. A header that came from elsewhere must also prove to be this file's."""
    path, lost = remains.path, list[range]()
    is_its_own = remains.head.startswith(prefix_of(path)) or len(unsound) < len(remains.stretches)
    holds_other_bytes = False
    with run.progress.task("Recovering", path.name, remains.header.encoding) as advance:
        advance(max(remains.header.encoding.frames - sum(len(each.frames) for each in unsound), 0))
        for stretch in unsound:
            data, is_valid = remains.recovered(stretch)
            lost += [] if is_valid else [stretch.frames]
            if not is_its_own:
                own = remains.own(stretch.place)
                is_its_own = _share_a_run(own, data)
                holds_other_bytes |= 10 * int(np.count_nonzero(own[own != data])) > own.size
            advance(len(stretch.frames))
    if holds_other_bytes and not is_its_own:
        raise SourceError(
            f"Nothing that is left of {path} is as in the copies, so it may be another scan, and stays as it "
            "is. If you are sure that it is not, rename it, and put an empty file in its place to repair."
        )
    if lost:
        raise _beyond_repair(remains, lost)


def _share_a_run(first: Bytes, second: Bytes) -> bool:
    ours, theirs = (each[each.size % _SAMPLE_BYTES :].reshape(-1, _SAMPLE_BYTES) for each in (first, second))
    return any(
        len(set(ours[row].data)) > _FEWEST_VALUES for row in np.flatnonzero((ours == theirs).all(axis=1))
    )


def _beyond_repair(remains: DamagedFile, lost: Iterable[range]) -> DamagedFileError:
    positions = positions_text(joined_runs(lost), remains.header.encoding.shape)
    return DamagedFileError(
        f"{remains.path} is damaged, and stays as it is: {positions} cannot be repaired.",
        f"{remains.advice()} Failing that, export --salvage saves what is sound.",
    )


def _rewrite(run: Run, remains: DamagedFile, before: SourceFile) -> None:
    path, header = remains.path, remains.header
    plan = Plan(qem_source(path, header), [header.encoding], Options(overwrite=True))
    plan.body_offset = header.body_offset
    output = Output(path, overwrite=True).made_from([path])
    output.check_space(header.body_offset + header.body_bytes)
    with closing(Draft(plan, output, run.warn)) as draft:
        draft.begin(run.check_running)
        with run.progress.task("Repairing", path.name, header.encoding) as advance:
            for chunk in header.chunks:
                data, is_valid = remains.chunk_bytes(chunk)
                if not is_valid:  # a failing disk gives less each time
                    raise _beyond_repair(remains, [chunk.frame_range])
                sizes = tuple(array.size for array in chunk.arrays)
                draft.body.append(
                    EncodedChunk(chunk.first, chunk.frames, data, sizes, checksum=checksum(data))
                )
                advance(chunk.frames)
            draft.body.finish()
        draft.seal(remains.head)
        forget_cached(draft.path)
        validate_file(run, draft.path, open_header(draft.path, path))
        before.check_unchanged()
        draft.publish(output)
