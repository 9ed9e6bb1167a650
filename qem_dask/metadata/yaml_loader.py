"""Loading a YAML file that a person wrote, and taking numbers and text from it."""

import re
from collections.abc import Collection, Hashable, Iterator
from difflib import get_close_matches
from functools import lru_cache
from itertools import chain, pairwise
from typing import Any, ClassVar

import yaml

from qem_dask.util.fields import Json, is_finite
from qem_dask.util.memory import MIB

_TAG = "tag:yaml.org,2002:"
LARGEST = 4 * MIB  # of a file, and of what it would be with each alias written out
# YAML 1.1 would take 010 for 8, 1:30 for 90, the formula NO for false, and 5e-1 for text.
_PLAIN_VALUES = {
    "int": r"[-+]?(0|[1-9][0-9]{0,30})",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "bool": "true|True|TRUE|false|False|FALSE",
    "null": "~|null|Null|NULL|",
    "merge": "<<",
}
_ANSWERS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}


class NotUnderstoodError(Exception):
    """A key has a value of the wrong kind. The message says what is wanted."""

    def __init__(self, key: str, value: object, wanted: str) -> None:
        super().__init__(f"{key} is {_shown(value)}, but must be {wanted}")


class _Decimal(float):
    """A float that remembers its spelling, so that the id 1.10 does not become 1.1."""

    spelling = ""

    def __repr__(self) -> str:
        return self.spelling


class _Loader(yaml.SafeLoader):
    """A safe loader with plain decimal numbers, a limit on aliases, and no repeated keys."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._sizes: dict[yaml.Node | None, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Measure each node with its aliases written out, before anything is built from them."""
        node = super().compose_node(parent, index)
        if isinstance(node, yaml.ScalarNode):
            self._sizes[node] = len(node.value) + 2
        elif node and node not in self._sizes:
            parts = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            # A node that is still open has no end. An alias of it lies inside it.
            self._sizes[node] = 2 + sum(map(self._sizes.__getitem__, parts)) if node.end_mark else LARGEST + 1
        if self._sizes[node] > LARGEST:
            raise ValueError("with its aliases written out, it is larger than 4 MiB. Use fewer of them")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for (_, value), (key, empty) in pairwise(list(node.value) if node.flow_style else ()):
            # In braces, a decimal comma starts another key: {semiangle_mrad: 21,4}
            if value.tag == f"{_TAG}int" and str(key.value).isdigit() and empty.value == "":
                value.tag, value.value = f"{_TAG}str", f"{value.value},{key.value}"
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                problem = f"the key {key.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value if isinstance(key, yaml.ScalarNode) else None)
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> _Decimal:
        number = _Decimal(self.construct_yaml_float(node))
        number.spelling = node.value
        return number


for _kind, _form in _PLAIN_VALUES.items():
    _Loader.add_implicit_resolver(_TAG + _kind, re.compile(rf"(?:{_form})\Z"), None)
_Loader.add_constructor(_TAG + "float", _Loader.construct_decimal)


@lru_cache(4)  # every scan of a folder reads the same file
def load(content: bytes) -> Any:
    """Parse a file's bytes into values that must not be changed. Raises ValueError, naming the cause."""
    if len(content) > LARGEST:
        raise ValueError("it is larger than 4 MiB. Shorten it")
    try:
        return yaml.load(content, _Loader)
    except yaml.reader.ReaderError as error:
        raise ValueError(
            f"it is not plain UTF-8 text at position {error.position}. Save it as UTF-8"
        ) from None
    except yaml.MarkedYAMLError as error:
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = ". Indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        raise ValueError(f"it is not valid YAML{line}: {error.problem}{advice}") from None
    except (RecursionError, LookupError, AttributeError):
        raise ValueError("it is not plain YAML. Leave out its tags and deep nesting") from None


def mapping(value: Any, key: str) -> Json:
    """Return a value as a mapping with text for keys. An empty value gives an empty mapping."""
    if value is not None and value not in ("", []) and not isinstance(value, dict):
        raise NotUnderstoodError(key, value, "a mapping of keys to values")
    return {str(name): item for name, item in (value or {}).items()}


def _is_number(value: Any) -> bool:
    return is_finite(float(value) if isinstance(value, _Decimal) else value)


def number(value: Any, key: str) -> float:
    if not _is_number(value):
        raise NotUnderstoodError(key, value, "a number, with a decimal point and no unit or quotes")
    return float(value)


def truth(value: Any, key: str) -> bool:
    if (found := _ANSWERS.get(words(value, key).lower())) is None:
        raise NotUnderstoodError(key, value, "true or false")
    return found


def positive(value: Any, key: str) -> float:
    if not (_is_number(value) and value > 0):
        raise NotUnderstoodError(key, value, "a number above 0, with a decimal point and no unit or quotes")
    return float(value)


def positives(value: Any, key: str, lengths: Collection[int], wanted: str) -> list[float]:
    if not isinstance(value, list) or len(value) not in lengths:
        raise NotUnderstoodError(key, value, wanted)
    return [positive(item, f"a value of {key}") for item in value]


def words(value: Any, key: str) -> str:
    if isinstance(value, list | dict | set | bytes):
        raise NotUnderstoodError(key, value, "text. Put it in quotes")
    return str(value)


def misspelt(section: Json, where: str, known: Collection[str]) -> Iterator[str]:
    """Name each key that is nearly a known one, which is missing. Other keys are the user's own notes."""
    spelled = {key.lower(): key for key in known if key not in section}
    for key in (key for key in section if key not in known):
        for meant in get_close_matches(key.lower(), spelled, 1, 0.8):
            yield f"{where}{key:.60} is not a key that is read. Write {spelled[meant]}, if that is meant"


def _shown(value: object, depth: int = 1) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_shown(item, 0) for item in value[:5])}]" if depth else "a list"
    if isinstance(value, dict):
        return "a mapping"
    return "empty" if value is None else f"{value!r:.60}"
