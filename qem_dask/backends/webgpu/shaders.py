"""Assembling a shader from the files of kernels/webgpu, since WGSL has no includes.

A buffer may be larger than one binding can show. An operand then takes several bindings, its pages, and the
shader is compiled for that many. So no kernel knows of the limit, and the usual single page costs nothing.
"""

import re
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from qem_dask.codecs.constants import CONSTANTS

JOB_BYTES = 256  # the alignment that every adapter accepts
FIRST_OPERAND_BINDING = 3  # after job, status and inline_data
_LAUNCH_FIELDS = ("first_group", "stop_group", "groups_across", "threads", "fault_word")

_CONSTANTS = "".join(f"const {name} = {value}u;\n" for name, value in CONSTANTS.items())

_USES = re.compile(r"^// Uses (.+)$", re.MULTILINE)
_JOB = re.compile(r"^struct Job \{(.*?)^\}", re.MULTILINE | re.DOTALL)
_FIELD = re.compile(r"^ +(\w+): (u32|InlineArray),", re.MULTILINE)
_OPERAND = re.compile(r"^var<storage, (\w+)> (\w+): array<(.+?)>;", re.MULTILINE)

# For each access and element: the functions that reach an operand, and what they do with its WORD.
_LOAD = {"load(at: u32) -> u32": "return WORD;"}
_ACCESSORS = {
    ("read", "u32"): _LOAD,
    ("read_write", "u32"): _LOAD | {"set(index: u32, word: u32)": "WORD = word;"},
    ("read_write", "atomic<u32>"): {
        "load(at: u32) -> u32": "return atomicLoad(&WORD);",
        "add(index: u32, term: u32) -> u32": "return atomicAdd(&WORD, term);",
        "merge(index: u32, word: u32, mask: u32)": "if ~mask == 0u { atomicStore(&WORD, word); } "
        "else { atomicAnd(&WORD, ~mask); atomicOr(&WORD, word & mask); }",
    },
}


class Operand(NamedTuple):
    """A storage buffer that a shader reads or writes."""

    access: str
    name: str
    element: str

    def declared(self, bindings: range, page_bytes: int) -> str:
        """Return the WGSL that declares the operand's pages and the functions that access them."""
        name = self.name
        page_words = page_bytes // 4
        lines = [
            f"@group(0) @binding({binding}) var<storage, {self.access}> {name}_{page}: array<{self.element}>;"
            for page, binding in enumerate(bindings)
        ]
        for signature, action in _ACCESSORS[self.access, self.element].items():
            *earlier, last = (
                action.replace("WORD", f"{name}_{page}[at - {page * page_words}u]")
                for page in range(len(bindings))
            )
            locate = f"let at = job.{name}_start / 4u + index;" if "index" in signature else ""
            tests = (f"if at < {(k + 1) * page_words}u {{ {each} }} else" for k, each in enumerate(earlier))
            lines.append(f"fn {name}_{signature} {{ {locate} {' '.join(tests)} {{ {last} }} }}")
        return "\n".join([*lines, _text("operand.wgsl").replace("NAME", name)])


class Shader(NamedTuple):
    """A shader's source, with the operands and Job fields that it declares.

    A job has a word for each of the launch's fields, then for each operand's start, then for each of
    `fields`.
    """

    name: str
    text: str
    operands: list[Operand]
    fields: list[str]
    takes_arrays: bool

    def linked(self, pages: Sequence[int], page_bytes: int) -> str:
        """Return the complete WGSL, for operands that take so many `pages` each."""
        added = [*_LAUNCH_FIELDS, *(f"{operand.name}_start" for operand in self.operands)]
        job = "struct Job {" + "".join(f"{field}: u32, " for field in added)
        parts = [_OPERAND.sub("", self.text).replace("struct Job {", job)]
        binding = FIRST_OPERAND_BINDING
        for operand, count in zip(self.operands, pages, strict=True):
            parts.append(operand.declared(range(binding, binding + count), page_bytes))
            binding += count
        return "\n".join([*parts, _CONSTANTS, _text("common.wgsl")])

    def bindings(self, pages: Sequence[int]) -> dict[int, Any]:
        """Return the layout of each binding, by its number."""
        layouts: dict[int, Any] = {0: {"type": "uniform", "has_dynamic_offset": True}, 1: {"type": "storage"}}
        if self.takes_arrays:
            layouts[2] = {"type": "read-only-storage"}
        binding = FIRST_OPERAND_BINDING
        for operand, count in zip(self.operands, pages, strict=True):
            for _ in range(count):
                layouts[binding] = {"type": "read-only-storage" if operand.access == "read" else "storage"}
                binding += 1
        return layouts


@cache
def shader(name: str) -> Shader:
    """Read and parse a shader, with the files that its `// Uses` line names."""
    own = _text(f"{name}.wgsl")
    text = "\n".join([own, *(_text(used) for line in _USES.findall(own) for used in line.split(", "))])
    fields = dict(_FIELD.findall(*_JOB.findall(text)))
    operands = [Operand(*found) for found in _OPERAND.findall(text)]
    return Shader(name, text, operands, list(fields), "InlineArray" in fields.values())


@cache
def _text(name: str) -> str:
    return files("qem_dask.kernels").joinpath("webgpu").joinpath(name).read_text()
