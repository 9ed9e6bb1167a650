"""`verify` and its graph: comparing copies with their originals."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dask.delayed import Delayed

from qem_dask.api.converting import is_path, open_given
from qem_dask.api.options import with_shared_options
from qem_dask.backends import check_backend_name
from qem_dask.conversion import delayed
from qem_dask.conversion.existing import verify_and_remember
from qem_dask.conversion.series import verify_series
from qem_dask.conversion.unfinished import parts_of
from qem_dask.errors import UsageError
from qem_dask.execution.run import start_run
from qem_dask.metadata.selection import (
    ShapeMismatchError,
    parse_selection,
    recorded_selection,
)
from qem_dask.reports import VerificationReport
from qem_dask.sources.parts import named_series, part_in, parts_beside
from qem_dask.sources.qem import open_header
from qem_dask.sources.source import Source
from qem_dask.storage.files import PathLike, SourceFile, as_path


@with_shared_options
def verify(
    qem: PathLike,
    source: Any,
    *,
    via_hdf5: bool = False,
    dataset: str | None = None,
    channel: str | int | None = None,
    backend: str = "auto",
    client: Any = None,
    scheduler: str | None = None,
    progress: bool = True,
    from_cache: bool = False,
) -> VerificationReport:
    """Compare every count of a .qem with its source.

    The scan shape, the mask and the embedded files are compared too. A difference is an error, which names
    the first positions that differ, with both values.

    Parameters
    ----------
    qem
        The file to check. It is read from the disk, not from memory. Any part of a series, or its folder,
        stands for all the parts.
    source
        The original that `qem` was converted from, or another .qem in any codec. In Python, also an array.
    dataset : PATH
        The array to take from a file that holds several. By default, the one that was converted.
    channel : NAME
        Compare `qem` alone with this detector channel, or this scan of a series.
    from_cache
        Accept a copy of `qem` that the system holds in memory. The result does not count as verified.

    Returns
    -------
    VerificationReport
        What was compared, and whether the file holds all that the source does.

    Raises
    ------
    MismatchError
        If the file differs from the source.

    Examples
    --------
    >>> qem_dask.verify("scans/standard.qem", "scans/standard_master.h5").verified
    True
    """
    named = named_series(as_path(qem))
    path = named.files[0] if named else as_path(qem)
    opened = source_of(path, source, client, dataset, channel)
    if named and not (opened.series and channel is None):
        raise UsageError(
            f"{qem} is a series of {named.count:,} scans, and would be compared with one scan. "
            f"Name one part, such as {path}."
        )
    with start_run(
        backend=backend, client=client, scheduler=scheduler, progress=progress, local=opened.reader.is_local
    ) as run:
        part = part_in(open_header(path))
        if part and opened.series and channel is None:
            parts = parts_beside(path, part)
            return verify_series(run, opened.series, parts, via_hdf5=via_hdf5, from_cache=from_cache)
        return verify_and_remember(run, path, opened, via_hdf5=via_hdf5, from_cache=from_cache)


@with_shared_options
def verification_graph(qem: Any, source: Any, *, via_hdf5: bool = False, backend: str = "auto") -> Any:
    """Return the graph that `verify` computes, to be computed with other Dask work.

    Parameters
    ----------
    qem
        The file to check, or a `conversion_graph`, whose output is verified once it has its name. Unlike with
        `convert(verify=True)`, an output that fails keeps that name.
    source
        The original that `qem` was converted from, as a file or an array, or another .qem.

    Returns
    -------
    dask.delayed.Delayed
        A value that computes to a `VerificationReport`, or raises `MismatchError`.

    Examples
    --------
    >>> converted = qem_dask.conversion_graph("scans/standard_master.h5", "copy.qem")
    >>> qem_dask.verification_graph(converted, "scans/standard_master.h5").compute().verified
    True
    """
    check_backend_name(backend)
    reopen = partial(source_of, source=as_path(source) if is_path(source) else source)
    named_alike = parts_of(as_path(source)) if is_path(source) else []
    files = [SourceFile.at(path) for path in named_alike if path.is_file()]
    copy = qem if isinstance(qem, Delayed) else as_path(qem)
    return delayed.verification_graph(copy, reopen, files, backend, via_hdf5=via_hdf5)


def source_of(
    path: Path, source: Any, client: Any = None, dataset: str | None = None, channel: str | int | None = None
) -> Source:
    """Open a source as it was opened when the .qem at `path` was converted."""
    selection = recorded_selection(open_header(path), path)
    chosen = selection if channel is None else parse_selection(None, None, None, channel)
    selection = replace(
        selection,
        dataset=dataset or selection.dataset,
        channel=chosen.channel,
        repeat=chosen.repeat,
        is_recorded=dataset is None and channel is None,
    )
    if not is_path(source):
        # An array that stands for one scan of a file has no channels, though the file had.
        has_channels = getattr(source, "ndim", 0) > 4 or "channel" in (selection.axes or "")
        channel = selection.channel if has_channels or channel is not None else None
        selection = replace(selection, dataset=None, mask=None, channel=channel)
    try:
        return open_given(source, selection, client)
    except ShapeMismatchError as error:
        raise error.against(path) from None
