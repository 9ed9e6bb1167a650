"""`python -m faulty_driver STEP ACTION ARGUMENT...` runs the command line, with a fault at one step.

ACTION is `die`, `pause` or `interrupt`: the process kills itself, awaits the end of stdin, or gets a Ctrl-C.
"""

import os
import signal
import sys
from pathlib import Path

import faults
import psutil

from qem_dask.cli import main
from qem_dask.pipeline.parity import ParityInStep
from qem_dask.pipeline.resume import Journal
from qem_dask.pipeline.sink import Sink
from qem_dask.support import system

CHUNKS_BEFORE_FAULT = 28


def die():
    psutil.Process().kill()


def pause():
    print("paused", flush=True)
    sys.stdin.read()


def interrupt():
    signal.raise_signal(signal.SIGINT)


def before(owner, name, action, skipped=0):
    original, calls = getattr(owner, name), []

    def faulty(*arguments, **options):
        calls.append(None)
        if len(calls) == skipped + 1:
            action()
        return original(*arguments, **options)

    setattr(owner, name, faulty)


def plant(step, action):
    if step in ("linked", "claimed"):
        system._renameat2 = None
    if step == "claimed":
        system._link = lambda source, target: False
    places = {
        "begun": (Journal, "begin", action),
        "mid-write": (Sink, "record", action, CHUNKS_BEFORE_FAULT),
        "before-header": (Sink, "seal", action),
        "before-publishing": (Sink, "publish", action),
        "before-parity": (ParityInStep, "publish", action),
        "claimed": (os, "rename", action),
        "linked": (Path, "unlink", action),
        "published": (Journal, "close", action),
    }
    before(*places[step])


if __name__ == "__main__":
    step, action = sys.argv.pop(1), sys.argv.pop(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
    if sys.argv[1] not in ("amend", "repair"):  # its file has been written already
        faults.shrink(faults.set_for_good)
    plant(step, {"die": die, "pause": pause, "interrupt": interrupt}[action])
    main()
