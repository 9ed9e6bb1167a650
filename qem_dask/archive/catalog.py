"""Listing an archive from the headers of its files alone, and finding scans in it."""

import hashlib
import json
import os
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
from qem_dask.archive.finding import ArchivedFile, qem_files
from qem_dask.archive.logs import COPY_LOG, entries_in
from qem_dask.archive.series import with_their_series
from qem_dask.errors import QemError, SourceError, UsageError
from qem_dask.execution.processes import mapped_in_processes
from qem_dask.format.calibration import iso_date
from qem_dask.format.envelope import body_digest
from qem_dask.format.header import Header
from qem_dask.reports import CatalogReport, Failure
from qem_dask.sources.qem import open_header, qem_source
from qem_dask.storage.files import SourceFile
from qem_dask.storage.readback import forget_cached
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
    found = qem_files(places, (".qem",) if any(query) else (".qem", COPY_LOG))
    listed = [file for file in found if file.problem or not file.source.name.lower().endswith(COPY_LOG)]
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
    for log in (file.source for file in found if file.source.name == COPY_LOG):
        for place, result_of_copy in _copies_in(log, hash_all=hash_copies):
            if isinstance(result_of_copy, Failure):
                failures.append(result_of_copy)
            elif place not in files:
                copies[str(place)] = result_of_copy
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
    made_from = None
    if origin and origin.fingerprint and origin.location:  # all arrays have one fingerprint
        choices = [origin.selection.get(name) for name in ("dataset", "channel", "repeat", "skip_frames")]
        made_from = [origin.fingerprint, origin.axes, *choices]
    return {
        "header": _digest(header.document),
        "body": body_digest(header.digests),
        "source": _digest(made_from) if made_from else None,
    }


def _copies_in(log: Path | Url, *, hash_all: bool) -> Iterator[tuple[Path | Url, Json | Failure]]:
    """Yield each file that was copied beside a log and is still there, with its SHA-256 now and as logged.

    Without `hash_all`, a file is read only if its size or date shows that it was edited since.
    """
    from qem_dask.archive.copying import pieces_of  # which imports Dask

    try:
        lines = {str(line.get("file")): line for line in entries_in(b"".join(pieces_of(log)))}
    except SourceError as error:
        yield log, Failure(source=reported(log), output=None, error=str(error))
        return
    for name, line in lines.items():
        if name != Path(name).name or name in ("", ".", ".."):
            continue
        place, logged = log.with_name(name), line.get("sha256")
        try:
            if not (place.exists() if isinstance(place, Url) else os.path.isfile(place)):
                continue
            digest = logged
            if hash_all or _was_edited(place, line):
                if isinstance(place, Path):
                    forget_cached(place)
                hasher = hashlib.sha256()
                for piece in pieces_of(place):
                    hasher.update(piece)
                digest = hasher.hexdigest()
        except QemError as error:
            yield place, Failure(source=reported(place), output=None, error=str(error))
        else:
            yield place, {"sha256": digest, "logged_sha256": logged}


def _was_edited(place: Path | Url, line: Json) -> bool:
    if isinstance(place, Url):
        return place.size() != line.get("bytes")
    file = SourceFile.at(place)
    return (file.size, file.modified_ns) != (line.get("bytes"), line.get("modified_ns"))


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
