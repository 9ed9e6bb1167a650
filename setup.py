"""The packages and the C extension. Everything else is in pyproject.toml.

The system's C compiler builds the extension. Where there is none, and for the wheel that QEM_DASK_WHEEL
names, Zig does, which comes as a Python package and compiles for any system.
"""

import os
import platform
import re
import shlex
import subprocess
import sys
import sysconfig
from glob import glob
from pathlib import Path
from tempfile import TemporaryDirectory

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

# Each wheel's platform tag, and Zig's name for the oldest system that the tag promises.
ZIG_TARGETS = {
    "manylinux_2_17_x86_64": "x86_64-linux-gnu.2.17",
    "manylinux_2_17_aarch64": "aarch64-linux-gnu.2.17",
    "macosx_11_0_x86_64": "x86_64-macos.11.0",
    "macosx_11_0_arm64": "aarch64-macos.11.0",
    "win_amd64": "x86_64-windows-gnu",
}
# The portable loops rely on the vectoriser, which Python's own flags would hold back.
FLAGS = ["-O3", "-fno-wrapv"]


def has_compiler() -> bool:
    """Return True if the system's C compiler can parse a kernel.

    A compiler may be too old, lack the C headers, or be the stub that a Mac has under that name.
    """
    command = os.environ.get("CC") or sysconfig.get_config_var("CC")
    if sys.platform == "win32" or not command:  # Microsoft's does not know GNU C
        return False
    trial = [*shlex.split(command), "-fsyntax-only", "kernels/cpu/processor.c", "kernels/cpu/files.c"]
    try:
        return not subprocess.run(trial, capture_output=True).returncode
    except OSError:
        return False


def own_tag() -> str:
    """Return the wheel tag of this machine."""
    system = {"linux": "manylinux_2_17", "darwin": "macosx_11_0"}.get(sys.platform)
    return f"{system}_{platform.machine()}" if system else sysconfig.get_platform().replace("-", "_")


def zig_target(wheel: str | None) -> str:
    """Return the target for which Zig builds, or "" if the system's compiler builds."""
    if not wheel and has_compiler():
        return ""
    if (tag := wheel or own_tag()) not in ZIG_TARGETS:
        sys.exit(f"qem-dask needs GCC or Clang on {tag}. Without, it builds for {', '.join(ZIG_TARGETS)}.")
    return ZIG_TARGETS[tag]


def zig(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", "ziglang", *arguments], check=True)


def import_library(folder: Path) -> Path:
    """Make the import library of Python's functions, without which Windows cannot link."""
    names = re.findall(r"^FROM_PYTHON [^(;]*\b(\w+)[(;]", Path("kernels/cpu/python_abi.h").read_text(), re.M)
    (folder / "python3.def").write_text("\n".join(["LIBRARY python3.dll", "EXPORTS", *names]))
    zig("dlltool", "-m", "i386:x86-64", "-d", folder / "python3.def", "-l", folder / "python3.lib")
    return folder / "python3.lib"


class BuildWithZig(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + (".pyd" if "windows" in TARGET else ".abi3.so")

    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory() as name:
            built, linking = Path(name, output.name), []  # the linker leaves other files beside it
            if "windows" in TARGET:
                linking = [import_library(Path(name))]
            elif "macos" in TARGET:
                linking = ["-undefined", "dynamic_lookup"]
            options = ["-target", TARGET, *FLAGS, "-fvisibility=hidden", "-shared", "-s"]
            zig("cc", *options, *extension.sources, *linking, "-o", built)
            output.write_bytes(built.read_bytes())


WHEEL = os.environ.get("QEM_DASK_WHEEL")
TARGET = zig_target(WHEEL)

setup(
    packages=[*find_packages(include=["qem_dask*"]), "qem_dask.kernels"],
    ext_modules=[
        Extension(
            "qem_dask._native",
            sources=sorted(glob("kernels/cpu/*.c")),
            depends=sorted(glob("kernels/*.h") + glob("kernels/cpu/*.h")),
            py_limited_api=True,
            extra_compile_args=FLAGS,
        )
    ],
    setup_requires=["ziglang>=0.17,<0.18"] if TARGET else [],
    cmdclass={"build_ext": BuildWithZig} if TARGET else {},
    options={"bdist_wheel": {"py_limited_api": "cp311", **({"plat_name": WHEEL} if WHEEL else {})}},
)
