"""validate, protect, repair and amend."""

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from qem_dask.archive.amending import Corrections, amend_file
from qem_dask.archive.finding import is_folder
from qem_dask.archive.repairing import repair_file
from qem_dask.archive.scrubbing import Kept, attempt, files_in, outcomes, scrub
from qem_dask.conversion.parity import protect_file
from qem_dask.errors import UsageError
from qem_dask.execution.run import start_run
from qem_dask.format.parity import ENDING, parity_path
from qem_dask.metadata.selection import PairLike, ScanShapeLike, parse_overrides, parse_scan_shape
from qem_dask.reports import (
    AmendmentReport,
    ArchiveReport,
    Failure,
    ProtectionReport,
    RepairReport,
    ValidationReport,
)
from qem_dask.sources.qem import open_header
from qem_dask.storage.files import SourceFile
from qem_dask.storage.paths import PathLike, as_location, as_path
from qem_dask.storage.readback import forget_cached
from qem_dask.util.progress import Progress
from qem_dask.verification.checksums import damaged_ranges, unreadable


def validate(
    qem: PathLike | Sequence[PathLike],
    *,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> ValidationReport | ArchiveReport:
    """Check a .qem alone: checksums, layout, metadata, streams, sums and any parity.

    One file gives a `ValidationReport`, or raises `DamagedFileError`. A folder or a list gives an
    `ArchiveReport`, which lists failures instead of raising them. In a folder, a file that was verified
    earlier is not decoded again: its checksums show that it is unchanged.
    """
    running: dict[str, Any] = {
        "backend": backend,
        "client": client,
        "scheduler": scheduler,
        "progress": progress,
    }
    if _are_several(qem):
        return gathered(validations(_as_list(qem), **running))
    with start_run(**running) as run:
        return scrub(run, Kept(as_location(*_as_list(qem)), was_named=True))


def validations(paths: Sequence[PathLike], **running: Any) -> Iterator[ValidationReport | Failure]:
    """Each as soon as it is known, for the command line."""
    files = files_in(list(map(as_location, paths)))
    with start_run(**running) as run:
        yield from outcomes(files, partial(scrub, run), run.stopping.set)


def protect(
    path: PathLike | Sequence[PathLike], *, progress: bool = True
) -> ProtectionReport | ArchiveReport:
    """Write NAME.qem.parity, about 2% of the file, from which `repair` gives back the exact bytes.

    Parity that is sound stays, and a damaged file is refused. One file gives a `ProtectionReport`. A folder
    or a list gives an `ArchiveReport`, which lists failures instead of raising them.
    """
    paths = list(map(as_path, _as_list(path)))
    if _are_several(path):
        return gathered(protections(paths, progress=progress))
    with Progress(progress) as bars:
        return _protected(bars, Kept(paths[0]))


def protections(paths: Sequence[PathLike], *, progress: bool = True) -> Iterator[ProtectionReport | Failure]:
    with Progress(progress) as bars:
        yield from (attempt(partial(_protected, bars), kept) for kept in files_in(list(map(as_path, paths))))


def repair(
    qem: PathLike,
    *,
    copies: PathLike | Sequence[PathLike] | None = None,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> RepairReport:
    """Give a damaged .qem its exact bytes back, from its parity and from `copies`, which may be damaged too.

    The result is validated before it replaces the file. If that cannot be, `DamagedFileError` is raised
    and nothing changes. The copies are only read.
    """
    others = [as_path(copy) for copy in _as_list(copies or [])]
    with start_run(backend=backend, client=client, scheduler=scheduler, progress=progress) as run:
        return repair_file(run, _file_itself(qem), others)


def amend(
    qem: PathLike,
    *,
    scan_shape: ScanShapeLike | None = None,
    voltage_kv: float | None = None,
    semiangle_mrad: float | None = None,
    scan_sampling_a: PairLike | None = None,
    detector_sampling_mrad: PairLike | None = None,
    rotation_deg: float | None = None,
    mirrored: bool | None = None,
    mask: PathLike | ArrayLike | None = None,
    unmask: PathLike | ArrayLike | None = None,
    note: str | Sequence[str] | None = None,
    dataset_yaml: PathLike | None = None,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> AmendmentReport:
    """Correct a .qem's scan shape, calibration or mask, or add notes and a specimen. It needs no source.

    `mask` flags more pixels, and `unmask` frees some. The earlier values stay in the header, with the date.
    Every count is compared before the file is replaced, in one step. Any parity is kept in step.
    """
    notes = [] if note is None else list(note) if isinstance(note, list | tuple) else [note]
    if not all(isinstance(each, str) and each.strip() for each in notes):
        raise UsageError("A note must be text, and not empty.")
    overrides = parse_overrides(
        voltage_kv, semiangle_mrad, scan_sampling_a, detector_sampling_mrad, rotation_deg, mirrored
    )
    if not (notes or overrides) and all(each is None for each in (scan_shape, mask, unmask, dataset_yaml)):
        raise UsageError("Say what to amend: a scan shape, a calibration, a mask, a note or a dataset.yaml.")
    described = None if dataset_yaml is None else as_path(dataset_yaml)
    corrections = Corrections(
        parse_scan_shape(scan_shape), overrides, mask, unmask, list(map(str, notes)), described
    )
    with start_run(backend=backend, client=client, scheduler=scheduler, progress=progress) as run:
        return amend_file(run, _file_itself(qem), corrections)


def gathered(found: Iterable[ValidationReport | ProtectionReport | Failure]) -> ArchiveReport:
    started, done = time.perf_counter(), list(found)
    return ArchiveReport(
        reports=tuple(each for each in done if not isinstance(each, Failure)),
        failures=tuple(each for each in done if isinstance(each, Failure)),
        seconds=time.perf_counter() - started,
    )


def _protected(bars: Progress, kept: Kept) -> ProtectionReport:
    assert isinstance(kept.path, Path)
    started, parity = time.perf_counter(), parity_path(kept.path)
    forget_cached(kept.path)
    if not (written := protect_file(bars, kept.path)):  # then nothing has read the file itself
        header = open_header(kept.path)
        with bars.task("Checking", kept.path.name, header.encoding) as advance:
            if unsound := damaged_ranges(kept.path, header, advance):
                raise unreadable(kept.path, header, unsound)
    return ProtectionReport(
        path=kept.path,
        parity=parity,
        written=written,
        file_bytes=SourceFile.at(kept.path).size,
        parity_bytes=SourceFile.at(parity).size,
        seconds=time.perf_counter() - started,
    )


def _are_several(given: Any) -> bool:
    return isinstance(given, list | tuple) or is_folder(as_location(given))


def _as_list(paths: Any) -> list[PathLike]:
    return list(paths) if isinstance(paths, list | tuple) else [paths]


def _file_itself(qem: PathLike) -> Path:
    """Parity stands for its file. Replacing a link would leave the file as it was."""
    path = as_path(qem)
    path = path.with_suffix("") if path.name.endswith(f".qem{ENDING}") else path
    return Path(os.path.realpath(path)) if os.path.islink(path) else path
