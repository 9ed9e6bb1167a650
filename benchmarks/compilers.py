"""`python -m benchmarks.compilers WHEEL`: a wheel's CPU kernels beside those of this installation.

The two take turns at the same work. Each figure is the least processor time that a kernel took in a turn.
"""

import sys
import time
import zipfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any
from unittest.mock import patch

import qem_dask
from qem_dask import _native

_TURNS = 5
_SHORTEST_MILLISECONDS = 1


def kernels_of(module: ModuleType) -> dict[str, Callable[..., Any]]:
    return {name: kernel for name, kernel in vars(module).items() if not name.startswith("_")}


def extension_in(wheel: str, folder: str) -> ModuleType:
    with zipfile.ZipFile(wheel) as archive:
        spec = spec_from_file_location("_native", archive.extract("qem_dask/_native.abi3.so", folder))
    assert spec
    return module_from_spec(spec)


def work(master: Path) -> None:
    for codec in ("standard", "compact"):
        output = master.with_name(f"{codec}.qem")
        qem_dask.convert(master, output, codec=codec, backend="cpu", verify=True, overwrite=True)
        scan = qem_dask.load(output, backend="cpu")
        scan.virtual_image(scan.disk(*scan.find_disk()))
        scan.center_of_mass()


def nanoseconds_in(kernels: dict[str, Callable[..., Any]], master: Path) -> Counter[str]:
    calls: list[tuple[str, int]] = []

    def timed(name: str, *arguments: Any) -> Any:
        started = time.thread_time_ns()
        result = kernels[name](*arguments)
        calls.append((name, time.thread_time_ns() - started))
        return result

    with patch.dict(vars(_native), {name: partial(timed, name) for name in kernels}):
        work(master)
    totals = Counter[str]()
    for name, nanoseconds in calls:
        totals[name] += nanoseconds
    return totals


def main(wheel: str) -> None:
    with TemporaryDirectory() as folder:
        builds = kernels_of(_native), kernels_of(extension_in(wheel, folder))
        master = qem_dask.simulate(folder, scan_shape=(64, 64))
        turns = [[nanoseconds_in(build, master) for build in builds] for _ in range(_TURNS)]
    rows = {name: [min(turn[side][name] for turn in turns) / 1e6 for side in (0, 1)] for name in turns[0][0]}
    rows["all"] = [sum(row[side] for row in rows.values()) for side in (0, 1)]
    print(f"{'ms':18}{'installed':>10}{'wheel':>10}{'ratio':>8}")
    for name, (own, wheels) in rows.items():
        if own >= _SHORTEST_MILLISECONDS:
            print(f"{name:18}{own:10.1f}{wheels:10.1f}{wheels / own:8.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
