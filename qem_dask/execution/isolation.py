"""A second process that meets foreign files first, so that a library that crashes on one ends no run.

It is started once and kept. `multiprocessing` would import the user's script again, or fork our threads.
"""

import atexit
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from qem_dask.errors import SourceError, WorkerError
from qem_dask.util.threads import Background, Result, per_process

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
# Of processor time, which a slow disk does not use up. Some damage sends HDF5 into an endless loop.
PATIENCE_SECONDS = 30.0


class LibraryCrashError(SourceError):
    pass


def isolated(file: Path, job: Callable[[], Result], patience: float = 1) -> Result:
    """Run a picklable job that reads `file`. `patience` is for jobs that take many times the usual."""
    isolation = _helper()
    with isolation.lock:
        value, error = isolation.run(file, job, patience * PATIENCE_SECONDS)
    if error:
        raise error
    result: Result = value
    return result


class _Helper:
    def __init__(self) -> None:
        self.lock, self._listener = threading.Lock(), Background("scout")
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, file: Path, job: Callable[[], Any], seconds: float) -> Any:
        if not self._process or self._process.poll() is not None:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _START, *map(str, sys.path)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                # Or Ctrl-C would look like a crash. The second is Windows' way to say it.
                start_new_session=True,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
            atexit.register(_dismiss, self._process, os.getpid())
            self._busy_id = self._process.pid
            if not (reply := self._ask(self._process, os.getpid, PATIENCE_SECONDS)):
                raise WorkerError(f"Cannot start {sys.executable} to try {file}. Convert that file by name.")
            self._busy_id = reply[0]  # in a virtual environment on Windows, we started only its launcher
        if not (reply := self._ask(self._process, job, seconds)):
            raise LibraryCrashError(
                f"{file}, or a file that it leads to, makes the HDF5 library crash or hang, so it is "
                "probably damaged. Copy it again from where it was recorded."
            )
        return reply

    def _ask(self, process: subprocess.Popen[bytes], job: Callable[[], Any], seconds: float) -> Any:
        """None if the process died, or had to be killed."""
        assert process.stdin
        assert process.stdout
        reply, request = None, pickle.dumps((job, seconds))
        try:
            used = psutil.Process(self._busy_id).cpu_times
            limit = sum(used()[:2]) + seconds
            process.stdin.write(request)
            process.stdin.flush()
            pending = self._listener.start(partial(pickle.load, process.stdout))
            while not wait([pending], 0.5).done and sum(used()[:2]) < limit:
                pass
            reply = pending.result(0)
        except (EOFError, OSError, pickle.UnpicklingError, psutil.Error):
            pass
        finally:
            if reply is None:
                process.kill()
                process.wait()
        return reply


def _dismiss(process: subprocess.Popen[bytes], parent: int) -> None:
    if os.getpid() == parent:
        with suppress(OSError), process:
            process.kill()


_helper = per_process(_Helper)


def serve() -> None:
    """Until standard input closes, which it does when the parent ends."""
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)  # plugins print
        while True:
            (job, seconds), reply = pickle.load(sys.stdin.buffer), tuple[Any, ...]()
            if sys.platform != "win32":  # a parent that was killed ends no endless loop, but this signal does
                signal.setitimer(signal.ITIMER_PROF, 2 * seconds)
            try:
                reply = job(), None
            except Exception as error:
                reply = None, error
            pickle.dump(reply, replies)
            replies.flush()
