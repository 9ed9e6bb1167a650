"""Converting many acquisitions: finding them, skipping what is done, and going on after a failure."""

import os
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from qem_dask.conversion.plan import default_output
from qem_dask.conversion.unfinished import explained
from qem_dask.errors import IncompleteSourceError, OutputError, QemError, SourceError, UsageError
from qem_dask.execution.batch import run_batch
from qem_dask.execution.run import Run
from qem_dask.format.source_files import file_name
from qem_dask.reports.batch import BatchReport, PassedOver
from qem_dask.reports.converting import ConversionReport
from qem_dask.sources import Found, families, family_of, is_folder_of_scans
from qem_dask.sources.parts import output_with_part
from qem_dask.sources.qem import open_header
from qem_dask.sources.walking import UnreadableFolder, walk
from qem_dask.storage.access import make_folders
from qem_dask.storage.files import reusing_listings
from qem_dask.util.text import listed, reason

_OTHER_SCANS = re.compile(r"\.(dm5|npz|seq|ser|tpx3|tvips|zspy)", re.IGNORECASE)
KEEP_APART = "Give each folder its own place with --keep-folder-names, or convert them one after the other."
_UNREAD = "qem_dask does not read this format. Open it in Python, and convert the array."


class Item(NamedTuple):
    """A file that was found or named, with the .qem that it is to become."""

    source: Path
    output: Path
    problem: str | None = None
    is_scan: bool = True
    is_incomplete: bool = False  # its problem is that files or frames are not there yet

    def check(self) -> None:
        if self.problem:
            raise (IncompleteSourceError if self.is_incomplete else SourceError)(self.problem)


class Mirror(NamedTuple):
    """A folder of sources, and the folder in which its tree is repeated."""

    root: Path
    out: Path | None  # without one, each copy goes beside its source
    avoided: frozenset[Path]  # the real paths of output folders, which may lie below `root`

    @classmethod
    def of(cls, root: Path, out: Path | None, keep_folder_names: bool) -> "Mirror":
        target = out / root.name if out and keep_folder_names else out
        return cls(root, target, frozenset(Path(os.path.realpath(each)) for each in (out, target) if each))

    @property
    def is_in_place(self) -> bool:
        return self.out is None or os.path.realpath(self.out) == os.path.realpath(self.root)

    def holds(self, folder: Path) -> bool:
        """Tell whether a folder is among the sources: below `root`, and in no output folder there."""
        real, root = Path(os.path.realpath(folder)), Path(os.path.realpath(self.root))
        outputs = (each for each in self.avoided if root in each.parents)
        return real.is_relative_to(root) and not any(map(real.is_relative_to, outputs))

    def output_for(self, folder: Path) -> Path | None:
        return self.out / folder.relative_to(self.root) if self.out else None


def check_is_folder(out: Path) -> None:
    if not os.path.isdir(out) and (os.path.exists(out) or out.suffix == ".qem"):
        raise UsageError(f"Several acquisitions cannot share {out}. Give --out a folder.")


def list_items(
    given: Sequence[Path], out: Path | None, keep_folder_names: bool = False, *, may_be_empty: bool = False
) -> list[Item]:
    """List the acquisitions among the given files and below the given folders, each with its output."""
    if out:
        check_is_folder(out)
    items: dict[str, Item] = {}
    began = time.monotonic()
    for path in given:
        with reusing_listings(since=began):  # a shell may name thousands of files of one folder
            found = _items_at(path, out, keep_folder_names)
        if not (may_be_empty or any(item.is_scan for item in found)):
            problem = f"{path} holds no acquisition. Pass a folder with scans, or files by name."
            found.append(Item(path, out or path, problem))
        for item in found:
            # A file that was passed over in its folder may be named too.
            if not items.setdefault(key := os.path.realpath(item.source), item).is_scan:
                items[key] = item
    return list(refusing_clashes(list(items.values())))


def _items_at(path: Path, out: Path | None, keep_folder_names: bool) -> list[Item]:
    if is_folder_of_scans(path):
        return list(_items_below(Mirror.of(path, out, keep_folder_names)))
    path = family_of(path).main_file(path)
    return [Item(path, default_output(path, Mirror.of(path.parent, out, keep_folder_names).out))]


def refusing_clashes(items: Sequence[Item]) -> Iterator[Item]:
    """Give a problem to each item whose output is that of another item too."""
    # Many file systems ignore case, and there one output would replace the other.
    places = [os.path.realpath(item.output).casefold() for item in items]
    claims = defaultdict[str, list[Path]](list)
    for place, item in zip(places, items, strict=True):
        if item.is_scan:
            claims[place].append(item.source)
    for place, item in zip(places, items, strict=True):
        if len(claims[place]) > 1 and not item.problem:
            problem = f"{listed(claims[place])} would all become {item.output}."
            item = item._replace(problem=f"{problem} {KEEP_APART}")
        yield item


def convert_items(
    run: Run, items: Sequence[Item], convert: Callable[[Run, Item], ConversionReport]
) -> BatchReport[ConversionReport]:
    """Convert each item that is a scan, and list the others as passed over."""

    def attempt(run: Run, item: Item) -> ConversionReport:
        try:
            item.check()
            return convert(run, item)
        except IncompleteSourceError as error:
            raise explained(item.source, error) from None

    # NAME waits for NAME_0001, so that if it is a series, its parts see which names are taken.
    scans = [item for item in items if item.is_scan]
    waiting = {output_with_part(item.output) for item in scans}
    batch = run_batch(run, scans, attempt, goes_last=lambda item: item.output in waiting)
    others = (PassedOver(path=item.source, reason=str(item.problem)) for item in items if not item.is_scan)
    return replace(batch, passed_over=tuple(others))


def make_folder(folder: Path, like: Path | None = None) -> None:
    """Create a folder for what is made from the files in the folder `like`."""
    try:
        make_folders(folder, like)
    except OSError as error:
        raise OutputError(
            f"Cannot create the folder {folder}: {reason(error)}. Choose another --out."
        ) from None


def _items_below(mirror: Mirror) -> Iterator[Item]:
    unreadable: list[UnreadableFolder] = []
    for folder, paths in walk(mirror.root, unreadable, mirror.avoided):
        yield from items_among(paths, mirror.output_for(folder))
    yield from map(unreadable_item, unreadable)


def items_among(paths: list[Path], out: Path | None) -> list[Item]:
    """Find the acquisitions among the files of one folder."""
    unread = [
        Found(path, _UNREAD, is_scan=False)
        for path in paths
        if _OTHER_SCANS.fullmatch(path.suffix) and not os.path.isdir(path)
    ]
    with reusing_listings(since=time.monotonic()):
        found = [each for family in families() for each in family.find(paths)]
        return list(_named(found + unread, out))


def unreadable_item(folder: UnreadableFolder) -> Item:
    assert isinstance(folder.place, Path)
    return Item(folder.place, folder.place, folder.problem)


def _named(found: Sequence[Found], out: Path | None) -> Iterator[Item]:
    """Give each scan its output.

    A scan and its export often share a stem. The export's copy is then named scan.npy.qem, in every run.
    """
    usual = [default_output(each.path, out) for each in found]
    claims = Counter(path.name.casefold() for each, path in zip(found, usual, strict=True) if each.is_scan)
    for each, path in zip(found, usual, strict=True):
        longer = path.with_name(f"{each.path.name}.qem")
        if each.gives_way and os.path.isfile(path):
            is_taken = _source_name(path) != each.path.name
        else:
            is_taken = claims[path.name.casefold()] > 1
        takes_longer = each.gives_way and (is_taken or os.path.exists(longer))
        yield Item(
            each.path, longer if takes_longer else path, each.problem, each.is_scan, each.is_incomplete
        )


def _source_name(copy: Path) -> str | None:
    try:
        return file_name(str(open_header(copy).metadata.get("source_path")))
    except QemError:
        return None
