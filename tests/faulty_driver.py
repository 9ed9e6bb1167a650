"""`python -m faulty_driver STEP ACTION ARGUMENT...` runs the command line, with a fault at one step.

ACTION is `die`, `pause` or `interrupt`: the process kills itself, awaits the end of stdin, or gets a Ctrl-C.
"""

import signal
import sys

import faults
import psutil

from qem_dask.cli import main

CHUNKS_BEFORE_FAULT = 28


def die():
    psutil.Process().kill()


def pause():
    print("paused", flush=True)
    sys.stdin.read()


def interrupt():
    signal.raise_signal(signal.SIGINT)


def plant(step, action):
    """`step` is a point of faults.py, or one of two moments within publishing on other file systems."""
    if step in ("linked", "claimed"):
        faults.swap(setattr, "renameat2", None)
        faults.POINTS[step] = "storage.system:os." + ("rename" if step == "claimed" else "link")
    if step == "claimed":
        faults.swap(setattr, "link", lambda source, target: False)
    skipped = CHUNKS_BEFORE_FAULT if step == "record" else 0
    faults.at(setattr, step, lambda _: action(), skipped=skipped, is_after=step == "linked")


if __name__ == "__main__":
    step, action = sys.argv.pop(1), sys.argv.pop(1)
    if sys.argv[1] not in ("amend", "repair"):  # its file has been written already
        faults.shrink(setattr)
    plant(step, {"die": die, "pause": pause, "interrupt": interrupt}[action])
    main()
