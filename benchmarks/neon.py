"""`python -m benchmarks.neon`: the instructions that arm64 takes for each count, without NEON and with.

An emulator's times mean nothing, but it can count. This needs `aarch64-linux-gnu-gcc` and `qemu-aarch64`.
The counts are groups of pixels from all over the simulated standard scan. The compiler vectorises what it can
of the portable code too.
"""

import subprocess
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import qem_dask
from qem_dask.codecs.constants import BLOCK_FRAMES
from qem_dask.codecs.standard import rans_tables

_HERE = Path(__file__).parent
_STEPS = ("unshuffle", "encode", "decode", "encode, compact", "decode, compact")
_GROUP, _LANES = 32, 1024


def instructions_of_steps(log: Iterable[str]) -> list[int]:
    """Add up the instructions between pairs of marks, from QEMU's log of the runs of code it executes."""
    lengths: dict[int, int] = {}
    marks, total, start = [], 0, None
    for line in log:
        if line.startswith("0x"):  # an instruction of a run that is being translated
            if start is None:
                start = int(line.split(":")[0], 16)
                lengths[start] = 0
            lengths[start] += 1
        elif line.startswith("Trace"):
            start = None
            total += lengths[int(line.split("/")[1], 16)]
            if line.endswith(" mark\n"):
                marks.append(total)
    return [stop - first for first, stop in zip(marks[::2], marks[1::2], strict=True)]


def main() -> None:
    with TemporaryDirectory() as name:
        folder = Path(name)
        scan = qem_dask.open(qem_dask.simulate(folder, scan_shape=(16, 32)), backend="cpu")
        groups = np.asarray(scan[...]).reshape(BLOCK_FRAMES, -1, _GROUP)
        chosen = np.linspace(0, groups.shape[1] - 1, _LANES // _GROUP).astype(int)
        values = groups[:, chosen].reshape(BLOCK_FRAMES, _LANES)
        planes = np.packbits(values[:, None] >> np.arange(16)[:, None] & 1, axis=-1, bitorder="little")
        (folder / "input").write_bytes(rans_tables().tobytes() + values.tobytes() + planes.tobytes())

        kernels = [path for path in _HERE.parent.glob("kernels/cpu/*.c") if path.name != "module.c"]
        program = folder / "neon"
        subprocess.run(
            ["aarch64-linux-gnu-gcc", "-O3", "-static", _HERE / "neon.c", *kernels, "-o", program], check=True
        )
        command = ["qemu-aarch64", "-d", "in_asm,exec,nochain", str(program)]
        with (
            (folder / "input").open() as given,
            subprocess.Popen(command, stdin=given, stderr=subprocess.PIPE, text=True) as run,
        ):
            assert run.stderr
            counted = np.reshape(instructions_of_steps(run.stderr), (2, len(_STEPS))) / values.size
    print(f"{'':18}{'portable':>8}{'NEON':>8}")
    for step, (scalar, neon) in zip(_STEPS, counted.T, strict=True):
        print(f"{step:18}{scalar:8.2f}{neon:8.2f}")


if __name__ == "__main__":
    main()
