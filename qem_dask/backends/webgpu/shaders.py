"""Linking a shader of kernels/webgpu, which WGSL has no means for, and compiling it.

A buffer may be larger than one binding can show. An operand then takes several, its pages, and the shader
is compiled for that many. So no kernel knows of the limit, and the usual single page costs nothing.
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
    access: str
    name: str
    element: str

    def declared(self, bindings: range, page_bytes: int) -> str:
        name, page_words = self.name, page_bytes // 4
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
    """Its job is the launch's fields, then each operand's start, then `fields`, a word each."""

    name: str
    text: str
    operands: list[Operand]
    fields: list[str]
    takes_arrays: bool

    def linked(self, pages: Sequence[int], page_bytes: int) -> str:
        added = [*_LAUNCH_FIELDS, *(f"{operand.name}_start" for operand in self.operands)]
        job = "struct Job {" + "".join(f"{field}: u32, " for field in added)
        parts, binding = [_OPERAND.sub("", self.text).replace("struct Job {", job)], FIRST_OPERAND_BINDING
        for operand, count in zip(self.operands, pages, strict=True):
            parts.append(operand.declared(range(binding, binding + count), page_bytes))
            binding += count
        return "\n".join([*parts, _CONSTANTS, _text("common.wgsl")])

    def bindings(self, pages: Sequence[int]) -> dict[int, Any]:
        """The layout of each."""
        accesses = [
            each.access for each, count in zip(self.operands, pages, strict=True) for _ in range(count)
        ]
        storage = {1: "read_write"} | ({2: "read"} if self.takes_arrays else {})
        return {0: {"type": "uniform", "has_dynamic_offset": True}} | {
            binding: {"type": "read-only-storage" if access == "read" else "storage"}
            for binding, access in (storage | dict(enumerate(accesses, FIRST_OPERAND_BINDING))).items()
        }


@cache
def shader(name: str) -> Shader:
    own = _text(f"{name}.wgsl")
    text = "\n".join([own, *(_text(used) for line in _USES.findall(own) for used in line.split(", "))])
    fields = dict(_FIELD.findall(*_JOB.findall(text)))
    operands = [Operand(*found) for found in _OPERAND.findall(text)]
    return Shader(name, text, operands, list(fields), "InlineArray" in fields.values())


@cache
def _text(name: str) -> str:
    return files("qem_dask.kernels").joinpath("webgpu").joinpath(name).read_text()
