"""Listing an archive from the headers of its files alone, and finding scans in it."""

import hashlib
import json
import re
import time
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import closing
from datetime import date, datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from qem_dask.analysis.summary import describe
from qem_dask.archive.copied import LoggedCopy, copies_below
from qem_dask.archive.finding import ArchivedFile, is_folder, qem_files
from qem_dask.archive.series import with_their_series
from qem_dask.errors import QemError, UsageError
from qem_dask.execution.processes import mapped_in_processes
from qem_dask.format.calibration import iso_date
from qem_dask.format.envelope import body_digest, first_body
from qem_dask.format.header import Header
from qem_dask.reports.archive import CatalogReport
from qem_dask.reports.base import Failure
from qem_dask.sources.qem import open_header, qem_source
from qem_dask.sources.source import DERIVATION_KEY
from qem_dask.storage.urls import Url, reported
from qem_dask.util.fields import Json
from qem_dask.util.progress import Progress
from qem_dask.util.threads import usable_cores

DateLike = str | date
# A process takes as long to start as this many headers take to read. A server's take far longer.
_FILES_A_PROCESS = 500
_URLS_A_PROCESS = 50
_MOST_PROCESSES = 8
_UNSEARCHED_FIELDS = ("evidence", "provenance", "sha256")  # a specimen's fields that are not searched


class Query(NamedTuple):
    """What the catalog is searched for. An empty field matches every file."""

    text: str
    since: str  # the start of an ISO 8601 date and time, as precise as it was given
    until: str

    @classmethod
    def parse(cls, match: str | None, since: DateLike | None, until: DateLike | None) -> "Query":
        query = cls(_normalised(match or ""), _parse_date("--since", since), _parse_date("--until", until))
        if not _in_order(query.since, query.until):
            raise UsageError(f"--since {since} is after --until {until}. Swap them.")
        return query

    def matches(self, name: str, facts: Json) -> bool:
        notes = [note["text"] for note in facts["notes"]]
        searched = [name, facts["sample"], notes, facts["source_format"], facts["embedded_files"]]
        return not self.text or any(self.text in _normalised(text) for text in _texts_in(searched))

    def includes_date(self, acquired: str) -> bool:
        """Tell whether a date is in the range, by the microscope's clock, as people remember it."""
        return _in_order(self.since, acquired) and _in_order(acquired, self.until)


def list_archive(
    places: Sequence[Path | Url], query: Query, progress: Progress, *, hash_copies: bool = False
) -> CatalogReport:
    """Describe each file below `places` that matches the query. `hash_copies` reads the copied files too."""
    started = time.perf_counter()
    listed = qem_files(places)
    share = _URLS_A_PROCESS if any(isinstance(place, Url) for place in places) else _FILES_A_PROCESS
    processes = max(min(len(listed) // share, usable_cores(), _MOST_PROCESSES), 1)
    files: dict[Path | Url, Json] = {}
    checksums: dict[str, Json] = {}
    failures = []
    undated = 0
    with (
        progress.counting("Reading headers", len(listed)) as advance,
        closing(mapped_in_processes(partial(_matching_facts, query), listed, processes)) as results,
    ):
        for file, result in zip(listed, results, strict=True):
            advance(1)
            if isinstance(result, Failure):
                failures.append(result)
            elif result:
                facts, own_checksums = result
                acquired = iso_date(facts["acquired"])
                if not acquired and (query.since or query.until):
                    undated += 1
                elif query.includes_date(acquired or ""):
                    files[file.source] = facts
                    checksums[facts["path"]] = own_checksums
    copies: dict[str, Json] = {}
    folders = [] if any(query) else filter(is_folder, places)
    logged = [copy for folder in folders for copy in copies_below(folder)]
    with progress.counting("Other files", len(logged)) as advance:
        for copy in logged:
            try:
                if copy.is_there():
                    copies[str(copy.source)] = _digests_of(copy, reads=hash_copies)
            except QemError as error:
                failures.append(Failure(source=reported(copy.source), output=None, error=str(error)))
            advance(1)
    return CatalogReport(
        files=tuple(with_their_series(files)),
        checksums=checksums,
        copied_files=copies,
        failures=tuple(failures),
        undated=undated,
        seconds=time.perf_counter() - started,
    )


def _matching_facts(query: Query, file: ArchivedFile) -> tuple[Json, Json] | Failure | None:
    """Return a file's facts and checksums, or None if its text does not match."""
    if file.problem:
        return Failure(source=reported(file.source), output=None, error=file.problem)
    try:
        header = open_header(file.source)
        facts = describe(qem_source(file.source, header))
    except QemError as error:
        return Failure(source=reported(file.source), output=None, error=str(error))
    return (facts, _checksums(header)) if query.matches(file.name, facts) else None


def _checksums(header: Header) -> Json:
    """Return what tells a file from any other, and what it was made from, for a later audit."""
    origin = header.origin
    selection = origin.selection if origin else {}
    choices = ("dataset", "channel", "repeat", "skip_frames", DERIVATION_KEY)
    if origin and origin.location:
        made_from = [origin.fingerprint, origin.axes]
    else:  # an array, or another program's file
        made_from = [first_body(header.scientific, header.digests)]
    return {
        "header": header.sha256,
        "body": body_digest(header.digests),
        "source": _digest([*made_from, *map(selection.get, choices)]),
    }


def _digests_of(copy: LoggedCopy, *, reads: bool) -> Json:
    """Return what tells a copied file from any other. Unless it `reads` all, a line that fits is believed."""
    is_believed = not reads and "sha256" in copy.line and not copy.looks_edited()
    sha256 = copy.line["sha256"] if is_believed else copy.sha256()
    return {"sha256": sha256, "logged": _digest(copy.line) if copy.is_as_logged(sha256) else None}


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _normalised(text: str) -> str:
    """Normalise text for searching: macOS stores accents apart, and a formula may have subscripts."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        labels = list(value["components"]) if isinstance(value.get("components"), dict) else []
        value = [*labels, *(item for key, item in value.items() if key not in _UNSEARCHED_FIELDS)]
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, str):
        yield value


def _parse_date(flag: str, given: DateLike | None) -> str:
    if given is None:
        return ""
    text = str(given).strip()
    try:
        if re.fullmatch(r"\d{4}(-\d\d)?", text):  # a whole year or month
            return date.fromisoformat(f"{text}-01-01"[:10]).isoformat()[: len(text)]
        return datetime.fromisoformat(text).isoformat()[: 19 if ":" in text else 10]
    except ValueError:
        raise UsageError(
            f"{flag} {text} is not a date. Write the year first: 2026-03-31, or 2026-03 for a whole month."
        ) from None


def _in_order(earlier: str, later: str) -> bool:
    """Compare two ISO dates as far as both are precise, so that a day includes all its hours."""
    return earlier[: len(later)] <= later[: len(earlier)]
