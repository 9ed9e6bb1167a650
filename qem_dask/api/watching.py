"""`watch`: converts the acquisitions that appear in some folders."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from qem_dask.api.converting import convert
from qem_dask.archive.finding import as_list
from qem_dask.archive.other_files import OtherFiles
from qem_dask.archive.removal import interrupted_deletions
from qem_dask.archive.watching import Outcome, Watch
from qem_dask.conversion.folders import Item, Mirror, make_folder
from qem_dask.errors import DamagedFileError, MismatchError, SourceError, UsageError
from qem_dask.metadata.selection import parse_selection
from qem_dask.reports.converting import ConversionReport, log_line
from qem_dask.sources import is_folder_of_scans
from qem_dask.storage.files import PathLike, as_path
from qem_dask.util.fields import is_positive


def _print_line(outcome: Outcome) -> None:
    print(log_line(outcome), flush=True)


def watch(
    folder: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    settle: float = 10,
    patience: float = 60,
    log: Callable[[Outcome], object] = _print_line,
    stop: threading.Event | None = None,
    **options: Any,
) -> None:
    """Convert and verify each scan as the microscope finishes it.

    Each acquisition gets a line in the log. The watch goes on until it is stopped, even after a failure. With
    `overwrite`, a scan is converted again if its copy is damaged, or was made with another shape or mask.

    Parameters
    ----------
    folder
        Where the microscope writes. It may be a network share. Several folders are watched in turn; give
        `keep_folder_names` to keep their files apart.
    out : FOLDER
        The archive, into which the .qem files go.
    settle : SECONDS
        Take an acquisition whose files show that it is whole once they have been unchanged for this long.
    patience : SECONDS
        Wait this long for any other acquisition, since a companion file or more frames may come. Wait as
        long before deleting a source, or copying another file.
    log
        Called with each report, copied file or failure. By default a line is printed.
    stop
        An event that ends the watch when it is set.
    options
        Keywords of `convert`.

    Examples
    --------
    >>> import threading
    >>> done = threading.Event()
    >>> qem_dask.watch("scans", "archive", settle=0.1, patience=0.1, log=lambda _: done.set(), stop=done)
    >>> qem_dask.info("archive/standard.qem")["verified_earlier"]
    True
    """
    if not (is_positive(settle) and is_positive(patience)):
        raise UsageError("--settle and --patience must be numbers of seconds above 0.")
    roots, target = [as_path(each) for each in as_list(folder)], as_path(out)
    if not roots:
        raise UsageError("Give at least one folder to watch.")
    for root in roots:
        if not is_folder_of_scans(root):
            raise SourceError(f"{root} is not a folder. Check the path, and that its share is mounted.")
    copies_others = options.pop("copy_other_files", False)
    convert([], target, **options)  # a wrong option is an error now, and not a line for each acquisition
    overwrite = options.pop("overwrite", False)
    is_dry = options.get("dry", False)
    is_deleting = options.get("delete_source", False)
    options |= {"verify": not is_dry, "patience": 0}  # the watch itself has waited
    keep_folder_names = options.pop("keep_folder_names", False)
    mirrors = [Mirror.of(root, target, keep_folder_names) for root in roots]
    others = OtherFiles(mirrors, is_dry)
    if copies_others:
        others.check_can_be_copied()
    for mirror in () if is_dry else mirrors:
        make_folder(mirror.out or target, mirror.root)

    def convert_item(item: Item) -> ConversionReport:
        try:
            return cast(ConversionReport, convert(item, **options))
        except (MismatchError, DamagedFileError):
            if not overwrite:
                raise
            return cast(ConversionReport, convert(item, overwrite=True, **options))

    scan_shape, axes, dataset, channel = map(options.get, ("scan_shape", "axes", "dataset", "channel"))
    watcher = Watch(
        mirrors,
        replace(
            parse_selection(scan_shape, axes, dataset, channel, skip_frames=options.get("skip_frames", 0)),
            only_if_unrecorded=True,
            checks_guess=False,
            as_series=channel is None,
        ),
        convert_item,
        log,
        settle=max(patience, settle) if is_deleting else settle,
        patience=max(patience, settle),
        allow_incomplete=options.get("allow_incomplete", False),
        others=others,
        copies_others=copies_others,
    )
    for item in interrupted_deletions(roots, target) if is_deleting else ():
        watcher.finish(item)
    watcher.run(stop or threading.Event())
