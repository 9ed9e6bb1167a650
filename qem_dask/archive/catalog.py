"""Listing an archive from the headers of its files alone, and finding scans in it."""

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
from qem_dask.archive.finding import Listed, qem_files
from qem_dask.errors import QemError, UsageError
from qem_dask.execution.processes import mapped_in_processes
from qem_dask.metadata.conventions import iso_date
from qem_dask.reports import CatalogReport, Failure
from qem_dask.sources.qem import open_header, qem_source
from qem_dask.storage.urls import Url, reported
from qem_dask.util.fields import Json
from qem_dask.util.progress import Progress
from qem_dask.util.threads import usable_cores

DateLike = str | date
# A process takes as long to start as this many headers take to read. A server's take far longer.
_FILES_A_PROCESS, _URLS_A_PROCESS, _MOST_PROCESSES = 500, 50, 8
_BOOKKEEPING = ("evidence", "provenance", "sha256")  # of a specimen


class Query(NamedTuple):
    text: str
    since: str  # the start of an ISO 8601 moment, as precise as it was given
    until: str

    @classmethod
    def parse(cls, match: str | None, since: DateLike | None, until: DateLike | None) -> "Query":
        query = cls(_folded(match or ""), _moment("--since", since), _moment("--until", until))
        if not _in_order(query.since, query.until):
            raise UsageError(f"--since {since} is after --until {until}. Swap them.")
        return query

    def matches(self, name: str, facts: Json) -> bool:
        notes = [note["text"] for note in facts["notes"]]
        searched = [name, facts["sample"], notes, facts["source_format"], facts["embedded_files"]]
        return not self.text or any(self.text in _folded(text) for text in _texts_in(searched))

    def spans(self, moment: str) -> bool:
        """By the clock of the microscope, as people remember it."""
        return _in_order(self.since, moment) and _in_order(moment, self.until)


def list_archive(places: Sequence[Path | Url], query: Query, progress: Progress) -> CatalogReport:
    started, listed = time.perf_counter(), qem_files(places)
    share = _URLS_A_PROCESS if any(isinstance(place, Url) for place in places) else _FILES_A_PROCESS
    processes = max(min(len(listed) // share, usable_cores(), _MOST_PROCESSES), 1)
    files, failures, undated = [], [], 0
    with (
        progress.counting("Reading headers", len(listed)) as advance,
        closing(mapped_in_processes(partial(_matching_facts, query), listed, processes)) as results,
    ):
        for result in results:
            advance(1)
            if isinstance(result, Failure):
                failures.append(result)
            elif result:
                moment = iso_date(result["acquired"])
                if not moment and (query.since or query.until):
                    undated += 1
                elif query.spans(moment or ""):
                    files.append(result)
    return CatalogReport(
        files=tuple(files), failures=tuple(failures), undated=undated, seconds=time.perf_counter() - started
    )


def _matching_facts(query: Query, file: Listed) -> Json | Failure | None:
    try:
        if not (problem := file.problem):
            facts = describe(qem_source(file.place, open_header(file.place)))
            return facts if query.matches(file.name, facts) else None
    except QemError as error:
        problem = str(error)
    return Failure(source=reported(file.place), output=None, error=str(problem))


def _folded(text: str) -> str:
    """macOS spells accents apart, and a formula may have subscripts."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        labels = list(value["components"]) if isinstance(value.get("components"), dict) else []
        value = [*labels, *(item for key, item in value.items() if key not in _BOOKKEEPING)]
    if isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, str):
        yield value


def _moment(flag: str, given: DateLike | None) -> str:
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
    """As far as both are precise, so that a day includes all its hours."""
    return earlier[: len(later)] <= later[: len(earlier)]
