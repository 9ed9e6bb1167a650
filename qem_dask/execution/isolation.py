"""Read foreign files in a helper process first, so that a library that crashes on one ends no run."""

import atexit
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from queue import LifoQueue

from qem_dask.errors import SourceError, WorkerError
from qem_dask.execution.processes import HelperDiedError, HelperProcess
from qem_dask.util.threads import Result, per_process, usable_cores

# Some damage sends HDF5 into an endless loop. The limit is on processor time, which a slow disk does not use.
CPU_LIMIT_SECONDS = 30.0


class LibraryCrashError(SourceError):
    """A file made HDF5, or one of its plugins, crash or hang."""


class _SharedHelper:
    """One of this process's helpers. It is started when first needed, and again after a crash."""

    process: HelperProcess | None = None


@per_process
def _idle_helpers() -> LifoQueue[_SharedHelper]:
    """Return a helper for each core. The last one used comes first, so serial jobs start only one."""
    idle = LifoQueue[_SharedHelper]()
    for _ in range(usable_cores()):
        idle.put(_SharedHelper())
    return idle


def isolated(file: Path, job: Callable[[], Result], time_factor: float = 1) -> Result:
    """Run a picklable job that reads `file` in a helper process, and return its result.

    `time_factor` multiplies the limit on processor time, for a job that takes many times the usual.
    """
    helper = _idle_helpers().get()
    with ExitStack() as stack:
        stack.callback(_idle_helpers().put, helper)
        if not (helper.process and helper.process.is_running):
            helper.process = HelperProcess()
            atexit.register(helper.process.close)
            try:
                helper.process.wait_until_started(CPU_LIMIT_SECONDS)
            except HelperDiedError:
                raise WorkerError(
                    f"Cannot start {sys.executable} to try {file}. Convert that file by name."
                ) from None
        try:
            return helper.process.call(job, time_factor * CPU_LIMIT_SECONDS)
        except HelperDiedError:
            raise LibraryCrashError(
                f"{file}, or a file that it leads to, makes the HDF5 library crash or hang, so it is "
                "probably damaged. Copy it again from where it was recorded."
            ) from None
