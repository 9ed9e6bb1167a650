"""Encoding and decoding on a GPU or a CPU. Every backend writes the same bytes.

Each folder here is one kind of device, and describes itself as `KIND`. Importing such a folder must be
cheap, and must work on any machine.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from qem_dask.errors import UsageError
from qem_dask.util import plugins

if TYPE_CHECKING:
    from qem_dask.codecs.kernels import Kernels


# Like auto, without the kinds that have many drivers. Such a device may be wrong in a way that no test has
# met, and the same way twice, so it never compares a copy with its source.
AUTO_FOR_CHECKS = "auto, for checks"


class Kind(NamedTuple):
    """One kind of device: its names, and how to find, start and describe such devices."""

    names: tuple[str, ...]  # the first is the one that users are told of
    rank: int  # auto takes the lowest that works
    # `find` lists the devices that are present, given the name that was asked for or "auto".
    # `start` makes the kernels of one such device. Both may raise.
    find: Callable[[str], Sequence[Hashable]]
    start: Callable[[Any], "Kernels"]
    gives_arrays: bool = False  # CuPy's, for device=True
    # If it has more drivers than can be tried, each device must first equal the CPU in every step.
    has_many_drivers: bool = False
    # Begin the slow part of starting, without the GIL, in a process that is ours alone. It never raises.
    wake: Callable[[], None] = lambda: None
    # For doctor: the hardware in words, and the pip extra that suits this machine.
    describe: Callable[[], Sequence[str]] = tuple
    extra: Callable[[], str | None] = lambda: None


def kinds() -> list[Kind]:
    """List every kind of device, the best first."""
    return sorted(plugins(__name__, "KIND", folders_only=True), key=lambda kind: kind.rank)


def wake_devices(name: str) -> None:
    """Start initialising the devices in the background, while the command imports what it needs."""
    for kind in kinds_for(name):
        threading.Thread(target=kind.wake, name="qem-wake", daemon=True).start()


def backend_names() -> list[str]:
    """List the values of `--backend` that users are told of."""
    return ["auto", *(kind.names[0] for kind in kinds())]


def kinds_for(name: str) -> list[Kind]:
    """List the kinds that a name stands for, the best first."""
    if name == AUTO_FOR_CHECKS:
        return [kind for kind in kinds() if not kind.has_many_drivers]
    return [kind for kind in kinds() if name == "auto" or name in kind.names]


def is_automatic(name: str) -> bool:
    """Return True if this name leaves the choice of backend to us."""
    return name in ("auto", AUTO_FOR_CHECKS)


def name_for_checks(name: str) -> str:
    """Choose the backend that compares copies with their sources, in a run that was given `name`."""
    if name == "auto":
        return AUTO_FOR_CHECKS
    return "cpu" if any(kind.has_many_drivers for kind in kinds_for(name)) else name


def check_backend_name(name: str) -> None:
    """Raise UsageError unless some kind of device has this name."""
    if not kinds_for(name):
        *others, last = backend_names()
        raise UsageError(f"There is no backend {name!r}. Choose {', '.join(others)} or {last}.")
