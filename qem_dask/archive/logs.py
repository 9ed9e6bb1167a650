"""The logs beside a folder's copies: one of deleted sources, and one of other files that were copied.

Each line is a JSON object. It is written before what it announces is done, so a crash may leave a line too
many. A line that was synced is never missing.
"""

import json
import os
import re
import threading
import time
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from qem_dask.errors import OutputError
from qem_dask.storage import system
from qem_dask.storage.access import Access
from qem_dask.storage.files import pieces_of
from qem_dask.storage.output import PARTIAL_INFIX, Output, is_token
from qem_dask.storage.urls import Url
from qem_dask.util.fields import Json
from qem_dask.util.text import escaped, reason

DELETION_LOG, COPY_LOG = "qem_dask-deleted.log", "qem_dask-copied.log"
LOGS = (COPY_LOG, DELETION_LOG)
# A .qem, or what we keep beside one.
QEM_NAME = re.compile(r"([^.].*\.qem)(\.parity|\.verified)?", re.DOTALL | re.IGNORECASE)
_TEMPORARY = re.compile(r".*\.qem_dask\.journal|.*\.qem\.deleting|\..*\.(zarr|zspy)\.deleting", re.DOTALL)
_PAUSE_SECONDS = 0.01
_appending = threading.Lock()


def is_partial(name: str) -> bool:
    """Tell whether a name is the temporary one of an output of ours."""
    return PARTIAL_INFIX in name and is_token(name.rpartition(PARTIAL_INFIX)[2])


def is_temporary(name: str) -> bool:
    """Tell whether a name is one that a run of ours uses while it writes or deletes."""
    return is_partial(name) or bool(_TEMPORARY.fullmatch(name))


def append_line(log: Path, entry: Json, about: Path, *, sync: bool = True) -> None:
    """Add a line with the time to a log, which is no more open than the folder `about`."""
    now = datetime.now().astimezone().isoformat(timespec="seconds")
    text = json.dumps({"time": now} | entry, ensure_ascii=False, default=os.fspath)
    # A name stays as one would search for it, but for characters that could steer a terminal.
    line = "".join(each if escaped(each) == each else json.dumps(each)[1:-1] for each in text)
    flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
    try:
        with _appending, open(system.open_file(log, flags), "r+b") as file:
            while system.try_lock(file.fileno()) is False:  # another run is adding a line
                time.sleep(_PAUSE_SECONDS)
            size = file.seek(0, os.SEEK_END)
            _access_of(about, log).grant(log, like=log if size else None)
            file.seek(max(size - 1, 0))
            if file.read(1) not in (b"", b"\n"):  # a crash has cut the last line short
                file.write(b"\n")
            file.write(f"{line}\n".encode())
            file.flush()
            if sync:
                system.sync_file(file.fileno())
    except OSError as error:
        raise OutputError(
            f"Cannot add a line to {log}: {reason(error)}. Check its permissions and disk, then run again."
        ) from None
    if sync:
        Output(log).sync_folder()


def _access_of(folder: Path, log: Path) -> Access:
    """Let those who may list `folder` read the log and, if the umask allows it, add their own lines."""
    access = Access.of([folder], log)
    everyone, members = (os.R_OK | os.W_OK if bits & os.R_OK else 0 for bits in access[:2])
    return Access(everyone, members, access.group)


class CopyLog(NamedTuple):
    """The latest lines in the log of a folder's copies."""

    files: dict[str, Json]  # on each file and link, by its name
    folder: Json  # on the folder's own date


def logged_copies(log: Path | Url) -> CopyLog:
    """Read a log of copies, which may be absent from a disk. A line that a crash cut short is passed over."""
    is_absent = isinstance(log, Path) and not os.path.isfile(log)
    lines = {}
    for text in [] if is_absent else b"".join(pieces_of(log)).splitlines():
        with suppress(ValueError, RecursionError):
            if isinstance(line := json.loads(text), dict):
                lines[str(line.get("file", ""))] = line
    names = (name for name in lines if name == Path(name).name and name not in ("", ".."))
    return CopyLog({name: lines[name] for name in names if "moved_to" not in lines[name]}, lines.get(".", {}))
