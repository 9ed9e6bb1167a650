"""watch."""

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from qem_dask.api.converting import convert
from qem_dask.archive.removal import interrupted
from qem_dask.archive.watching import Outcome, Watch
from qem_dask.conversion.folders import Item, make_folder
from qem_dask.errors import DamagedFileError, MismatchError, SourceError, UsageError
from qem_dask.metadata.selection import parse_selection
from qem_dask.reports import ConversionReport, log_line
from qem_dask.sources import is_folder_of_scans
from qem_dask.storage.paths import PathLike, as_path
from qem_dask.util.fields import is_positive


def _print_line(outcome: Outcome) -> None:
    print(log_line(outcome), flush=True)


def watch(
    folder: PathLike,
    out: PathLike,
    *,
    settle: float = 10,
    patience: float = 60,
    log: Callable[[Outcome], object] = _print_line,
    stop: threading.Event | None = None,
    **options: Any,
) -> None:
    """Convert and verify each acquisition below `folder` once it is finished, until `stop` is set.

    One that says itself that it is whole is taken once its files have stayed the same for `settle` seconds.
    Any other gets `patience` seconds, in which a companion or more frames may come, and so does each whose
    source is to be deleted. `log` is called with each report or failure. `options` are those of `convert`.
    """
    if not (is_positive(settle) and is_positive(patience)):
        raise UsageError("--settle and --patience must be numbers of seconds above 0.")
    root, target = as_path(folder), as_path(out)
    if not is_folder_of_scans(root):
        raise SourceError(f"{root} is not a folder. Check the path, and that its share is mounted.")
    convert([], target, **options)  # a wrong option is an error now, and not a line for each acquisition
    overwrite, is_dry = options.pop("overwrite", False), options.get("dry", False)
    is_deleting = options.get("delete_source", False)
    options |= {"verify": not is_dry, "patience": 0}  # the watch itself has waited
    if options.pop("keep_folder_names", False):
        target /= root.name
    if not is_dry:
        make_folder(target, root)

    def convert_item(item: Item) -> ConversionReport:
        try:
            return cast(ConversionReport, convert(item, **options))
        except (MismatchError, DamagedFileError):
            if not overwrite:
                raise
            return cast(ConversionReport, convert(item, overwrite=True, **options))

    scan_shape, axes, dataset, channel = map(options.get, ("scan_shape", "axes", "dataset", "channel"))
    watcher = Watch(
        root,
        target,
        replace(
            parse_selection(scan_shape, axes, dataset, channel), only_if_unrecorded=True, checks_guess=False
        ),
        convert_item,
        log,
        settle=max(patience, settle) if is_deleting else settle,
        patience=max(patience, settle),
        allow_incomplete=options.get("allow_incomplete", False),
    )
    for item in interrupted([root], target) if is_deleting else ():
        watcher.finish(item)
    watcher.run(stop or threading.Event())
