"""Removing a source once its copy can stand in for it. These files are a user's only originals.

Every doubt is raised before the first file goes. From then on the source can no longer be compared,
so a record beside the copy says what was found, and lets a later run finish the job.
"""

import hashlib
import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from qem_dask.archive.neighbours import files_linked_by, needed_by_others
from qem_dask.cluster.run import Run
from qem_dask.errors import OutputError, QemError, SourceError
from qem_dask.format.document import Description
from qem_dask.format.envelope import segment_range
from qem_dask.format.header import Header, Origin
from qem_dask.pipeline.convert import conversion_report
from qem_dask.pipeline.folders import Item
from qem_dask.pipeline.output import Output
from qem_dask.pipeline.partial import FromStorage, write_whole
from qem_dask.pipeline.replacing import recorded_path, replacing_advice
from qem_dask.pipeline.unfinished import parts_of, writer_of
from qem_dask.pipeline.verify import Comparison, compare_counts
from qem_dask.reports import ConversionReport
from qem_dask.sources.axes import ASSUMED
from qem_dask.sources.options import Selection
from qem_dask.sources.qem import open_header, qem_source
from qem_dask.sources.raw import RawSource
from qem_dask.sources.source import SourceFile, opened_for_reading, reading
from qem_dask.support import system
from qem_dask.support.fields import serialise
from qem_dask.support.text import counted, listed, reason, shape_text

if sys.platform == "win32":
    from qem_dask.support import windows

_ENDING = ".deleting"
_NOT_FROM_STORAGE = "stays in this host's memory"  # in the warning of `FromStorage`
# Of two acquisitions that share a file, the second must see that the first is gone.
_one_at_a_time = threading.Lock()


class _DoubtError(QemError):
    """Why everything stays."""


class _Record(NamedTuple):
    source: Path
    copy: str  # a digest of the counts and files that it holds
    files: list[SourceFile]  # in the order of removal

    @classmethod
    def beside(cls, copy: Path) -> "_Record | None":
        if not os.path.lexists(path := _record_path(copy)):
            return None
        try:
            with reading(path):
                found = json.loads(path.read_bytes())
            files = [SourceFile(Path(name), *map(int, stamps)) for name, *stamps in found["files"]]
            return cls(Path(found["source"]), found["copy"], files)
        except (ValueError, TypeError, LookupError):
            raise SourceError(
                f"{path}, the record of an interrupted deletion, is damaged. Validate {copy}, then remove "
                "the record and what is left of the source yourself."
            ) from None

    def write_beside(self, copy: Path) -> None:
        text = json.dumps(self._asdict(), default=os.fspath)
        write_whole(Output(_record_path(copy)), text.encode(), verify=False)

    def remaining(self) -> list[SourceFile]:
        """Where they are now."""
        files, aside = self.files, _aside(self.source)
        if os.path.isdir(aside):
            files = [file._replace(path=aside / file.path.relative_to(self.source)) for file in files]
        return [file for file in files if os.path.lexists(file.path)]

    def checked(self, files: Sequence[SourceFile]) -> Iterator[tuple[SourceFile, bool]]:
        """Each with whether it has changed, looked at only when its turn comes.

        Removing one hard link touches the others, and a remount may give any file another number.
        """
        links = Counter(file.inode for file in self.files)
        for file in files:
            compared = slice(3 if links[file.inode] > 1 and file.inode else 4)
            yield file, _is_linked(file.path, self.source) or file.at(file.path)[compared] != file[compared]


def delete_source(
    run: Run, report: ConversionReport, source: RawSource, selection: Selection, others: Sequence[Path]
) -> ConversionReport:
    """`source` is as it was opened before `report` was made. `others` are the run's other acquisitions."""
    copy = report.output
    assert source.path
    assert copy
    with _one_at_a_time:
        try:
            _check_verdict(report, selection)
            files = _files_in_order(source)
            spared = _spared(source.path, files, others)
            files = [file for file in files if file.path not in spared]
            _check_unchanged(source, files)
            report = replace(report, spared=tuple(sorted(spared)))
            if report.status == "dry":
                return replace(report, would_delete=_named(source.path, files))
            header = _durable_header(run, copy, source.path)
            if tuple(header.digests) != report.body_sha256:
                raise _DoubtError(f"{copy} was replaced after it was verified. Run again.")
            record = _Record(source.path, _digest_of(header, copy), files)
            record.write_beside(copy)
        except QemError as doubt:
            return replace(report, spared=(), not_deleted=str(doubt))
        return replace(report, deleted=_remove(record, copy))


def finish_deleting(run: Run, item: Item, *, dry: bool) -> ConversionReport | None:
    """None unless an earlier run has removed a part of this source, or all of it."""
    record = _begun(item, dry=dry)
    if record is None:
        shards = [path for path in parts_of(item.source) if path.suffix == item.source.suffix]
        is_gone = os.path.isdir(item.source.parent) and not (os.path.lexists(item.source) or shards)
        was_ours = is_gone and os.path.isfile(item.output) and recorded_path(item.output) == str(item.source)
        return _report_from_header(item) if was_ours else None
    report, files = _report_from_header(item), record.remaining()
    paths = tuple(file.path for file in files)
    if dry:
        return replace(report, would_delete=_named(item.source, files))
    try:
        # The counts were compared before the first file went. Checksums now stand in for the source.
        storage, header = FromStorage([item.output], run.warn), open_header(item.output)
        if _digest_of(header, item.output) != record.copy:
            raise _DoubtError(f"{item.output} is no longer the copy that was verified. Put that one back.")
        compare_counts(run, Comparison(qem_source(item.output, header), storage=storage))
        _durable_header(run, item.output, item.source)
        with _one_at_a_time:
            if changed := [file.path for file, has_changed in record.checked(files) if has_changed]:
                raise _DoubtError(f"{listed(changed)} changed since the deletion began.")
            if writer := writer_of(paths):
                raise _DoubtError(f"{writer}.")
            if needed := needed_by_others(item.source, paths, ()):
                raise _DoubtError(f"{listed(set(needed.values()))} now needs {listed(needed)}.")
            return replace(report, verified=True, deleted=_remove(record, item.output))
    except _DoubtError as doubt:
        advice = f"If you remove what is left yourself, remove {_record_path(item.output)} too."
        return replace(report, not_deleted=f"{doubt} {advice}")


def refuse_half_deleted(item: Item) -> None:
    """What is left of a source must never take the place of its copy."""
    if _begun(item, dry=True):
        raise SourceError(
            f"{item.source} was being deleted when a run ended, and {item.output} is its only copy. "
            "Run convert with --delete-source again to finish that."
        )


def interrupted(given: Sequence[Path], out: Path | None) -> list[Item]:
    """Those in the given folders. What is left of them may no longer look like an acquisition."""
    items = []
    for root in [out] if out else given:
        for path in sorted(root.rglob(f"*.qem{_ENDING}")) if os.path.isdir(root) else ():
            with suppress(SourceError):  # its own item says so, if anything is left
                record = _Record.beside(copy := path.with_suffix(""))
                if record and any(map(record.source.is_relative_to, given)):
                    items.append(Item(record.source, copy))
    return items


# The doubts


def _check_verdict(report: ConversionReport, selection: Selection) -> None:
    if report.status == "declined":
        raise _DoubtError("No copy was kept. Leave out --skip-larger, or try --codec compact.")
    if not report.complete:
        assert report.output
        way_out = f" Its source may have gained files since. {replacing_advice(report.output)}."
        raise _DoubtError(
            f"The copy lacks {listed(report.left_out)}.{way_out if report.status == 'existing' else ''}"
        )
    rows, columns, height, width = report.shape
    if report.status != "dry" and report.counts_compared != rows * columns * height * width:
        raise AssertionError(f"this run has not compared {report.output} with its source")
    shape = shape_text((rows, columns))
    if report.scan_shape_guessed and not selection.scan_shape:
        raise _DoubtError(f"The scan shape is a guess. If it is right, say so with --scan-shape {shape}.")
    if report.axes_from == ASSUMED and not selection.scan_shape:
        raise _DoubtError(
            f"The scan shape {shape} rests on an assumed order of axes. If it is right, say so with "
            f"--axes {report.axes}."
        )


def _files_in_order(source: RawSource) -> list[SourceFile]:
    """The first frames go first, so that no run can convert what is left. The master goes last."""
    assert source.path
    entry, *files = source.files
    if os.path.isdir(source.path):
        inside = sorted(source.path.rglob("*"))
        files = [SourceFile.at(path) for path in inside if path.is_symlink() or not path.is_dir()]
    else:
        files.append(entry)
    for path in (source.path, *(file.path for file in files)):
        if _is_linked(path, source.path):
            raise _DoubtError(
                f"{path} is a link, or lies outside {source.path.parent}. Convert the acquisition where its "
                "files are, or remove them yourself."
            )
        if not os.access(path.parent, os.W_OK):
            raise _DoubtError(f"Files cannot be removed from {path.parent}. Check its permissions.")
        if sys.platform == "win32" and not os.access(path, os.W_OK):
            raise _DoubtError(f"{path} is read-only. Untick that in its properties.")
    return files


def _is_linked(path: Path, source: Path) -> bool:
    """Whether the way from the source's folder to `path` leaves the folder, or takes a link."""
    if not path.is_relative_to(source.parent):
        return True
    direct = Path(os.path.realpath(source.parent), path.relative_to(source.parent))
    return Path(os.path.realpath(path)) != direct


def _spared(source: Path, files: Sequence[SourceFile], others: Sequence[Path]) -> dict[Path, Path]:
    try:
        needed = needed_by_others(source, [file.path for file in files], others)
    except SourceError as error:
        raise _DoubtError(
            f"Another file there may need its files, and cannot be read. Move it away. {error}"
        ) from None
    if source in needed or (needed and os.path.isdir(source)):
        raise _DoubtError(f"{listed(set(needed.values()))} needs it. Convert and delete that first.")
    return needed


def _check_unchanged(source: RawSource, files: Sequence[SourceFile]) -> None:
    assert source.path
    if writer := writer_of(file.path for file in files):
        raise _DoubtError(f"It is still being written: {writer}. Run again once it is closed.")
    if absent := sorted(path for path in files_linked_by(source.path) if not os.path.exists(path)):
        raise _DoubtError(f"It links to {listed(absent)}, which may be still to come. Put that there.")
    now = source.reopened()  # a companion or a stray shard may have come
    if now.files != source.files or not isinstance(now, RawSource) or now.leftovers:
        raise _DoubtError("Its files changed after they were read. Run again.")


def _durable_header(run: Run, copy: Path, source: Path) -> Header:
    """Of a copy that was read from storage, and whose name outlasts a crash."""
    header = open_header(copy)
    if sys.platform == "win32":
        with Output(copy).syncing(), suppress(PermissionError):  # now that it has its final name
            system.sync_path(copy)
        _check_on_disk(copy, header)
    elif sys.platform != "linux" or any(_NOT_FROM_STORAGE in warning for warning in run.warnings):
        raise _DoubtError(
            f"This system may have read {copy} from its memory and not from the disk. Verify it from "
            "another host or after a restart, then remove the source yourself."
        )
    real = Path(os.path.realpath(copy))
    if _is_in_memory(real) and os.path.isfile(source) and not _is_in_memory(source):
        raise _DoubtError(f"{copy} is in a file system in memory. Choose an --out on a disk.")
    Output(real).sync_folder()
    for folder in real.parents[1:]:  # this run may have made them
        with Output(real).syncing(), suppress(PermissionError):
            system.sync_path(folder)
    return header


if sys.platform == "win32":

    def _check_on_disk(copy: Path, header: Header) -> None:
        """Windows cannot be made to forget the copy that was verified, but it can read past its cache."""
        start, stored = header.body_offset, partial(windows.read_from_disk, copy)
        places = (segment_range(segment, header.body_bytes) for segment in range(len(header.digests)))
        with reading(copy), copy.open("rb") as file:
            digests = [hashlib.sha256(stored(start + each.start, len(each))).hexdigest() for each in places]
            if stored(0, start) != file.read(start) or digests != list(header.digests):
                raise _DoubtError(f"The disk does not hold {copy} as it was written. Check that disk.")


def _is_in_memory(path: Path) -> bool:
    with opened_for_reading(path) as descriptor:
        return system.is_in_memory(descriptor)


def _digest_of(header: Header, name: Path) -> str:
    """Amending the calibration leaves it alone."""
    files = sorted(
        hashlib.sha256(content).hexdigest() for _, content in Description.of(header).unpacked(name)
    )
    return hashlib.sha256(serialise([header.digests, files])).hexdigest()


# The removal


def _record_path(copy: Path) -> Path:
    return copy.with_name(copy.name + _ENDING)


def _aside(store: Path) -> Path:
    """Where it goes first, since a store that lacks chunks would read as zeros."""
    return store.with_name(f".{store.name}{_ENDING}")


def _begun(item: Item, *, dry: bool) -> _Record | None:
    """If all its files are there, a record is void: they can be compared again."""
    if not dry and os.path.isdir(item.output.parent):
        Output(_record_path(item.output)).remove_partials()
    if (record := _Record.beside(item.output)) is None:
        return None
    if os.path.realpath(record.source) != os.path.realpath(item.source):
        raise OutputError(
            f"{item.output} is the only copy of {record.source}, whose deletion was interrupted. "
            "Finish that first, or choose another --out."
        )
    if not os.path.isdir(record.source.parent):
        raise SourceError(
            f"{record.source.parent} is missing. Mount it, or remove {_record_path(item.output)}."
        )
    if os.path.isdir(_aside(record.source)) or len(record.remaining()) < len(record.files):
        return record
    if not dry:
        with Output(item.output).writing():
            _record_path(item.output).unlink()
    return None


def _remove(record: _Record, copy: Path) -> tuple[Path, ...]:
    removed: list[SourceFile] = []
    try:
        if os.path.isdir(record.source) and record.remaining() == record.files:
            system.rename_without_replacing(record.source, _aside(record.source))
        for file, has_changed in record.checked(record.remaining()):
            if has_changed:
                raise SourceError(
                    f"{file.path} changed while its acquisition was being deleted, so the rest stays. "
                    f"{copy} holds the {counted(len(removed), 'file')} removed so far, as they were."
                )
            file.path.unlink()
            removed.append(file)
        for folder, _, _ in os.walk(_aside(record.source), topdown=False):
            os.rmdir(folder)
        for parent in {record.source.parent, *filter(os.path.isdir, {file.path.parent for file in removed})}:
            system.sync_path(parent)
        _record_path(copy).unlink()
    except OSError as error:
        raise SourceError(
            f"Cannot remove {error.filename or record.source}: {reason(error)}. {copy} is a verified copy. "
            "Check the permissions and the disk, then run the same command again to finish."
        ) from None
    return _named(record.source, removed)


def _named(source: Path, files: Sequence[SourceFile]) -> tuple[Path, ...]:
    """A store counts as one."""
    is_store = files and {source, _aside(source)} & set(files[0].path.parents)
    return (source,) if is_store else tuple(file.path for file in files)


def _report_from_header(item: Item) -> ConversionReport:
    header = open_header(item.output)
    origin, files = header.origin or Origin(), header.metadata.get("source_files", [])
    copy = qem_source(item.output, header)
    return replace(
        conversion_report(copy, header.encoding, origin, header.scientific, item.output),
        source=item.source,
        status="existing",
        source_bytes=sum(file.get("bytes", 0) for file in files),
        output_bytes=copy.size,
        body_sha256=tuple(header.digests),
        verified=bool(origin.verified),
    )
