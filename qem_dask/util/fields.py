"""JSON: taking typed values out of text that nobody has vouched for, writing it, and showing it read-only."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

from qem_dask.errors import damaged

Json = dict[str, Any]
_T = TypeVar("_T")
_HIGHEST = 2**63 - 1
_DIGEST = re.compile("[0-9a-f]{64}")
_KIND_NAMES = {dict: "an object", list: "a list", str: "text", bool: "true or false"}


class FormatError(Exception):
    """A breach of the format, found by code that does not know the file's name."""


@contextmanager
def naming_damage(name: object) -> Iterator[None]:
    """Turn a `FormatError` into a `DamagedFileError` that names the file."""
    try:
        yield
    except FormatError as error:
        raise damaged(name, error) from None


def require(condition: object, message: str) -> None:
    if not condition:
        raise FormatError(message)


def of_kind(value: object, kind: type[_T], name: str) -> _T:
    if not isinstance(value, kind):
        raise FormatError(f"{name} must be {_KIND_NAMES[kind]}")
    return value


def all_of_kind(values: list[Any], kind: type[_T], name: str) -> list[_T]:
    """Check each value of a list that may be long, as `of_kind` does. `name` is that of one value."""
    for value in values:
        if not isinstance(value, kind):
            of_kind(value, kind, name)
    return values


def integers(objects: list[Json], key: str, lowest: int = 0) -> list[int]:
    """Take one integer from each of many objects, and check it as `integer` does."""
    values: list[Any] = [each.get(key) for each in objects]
    for value in values:
        if type(value) is not int or not lowest <= value <= _HIGHEST:
            integer(value, key, lowest)
    return values


def integer(value: object, name: str, lowest: int = 0, highest: int = _HIGHEST) -> int:
    if type(value) is not int or not lowest <= value <= highest:
        raise FormatError(f"{name} must be an integer from {lowest} to {highest}, not {value!r:.40}")
    return value


def is_positive(value: Any) -> bool:
    return is_finite(value) and value > 0


def is_finite(value: Any) -> bool:
    try:
        return type(value) in (int, float) and math.isfinite(value)
    except OverflowError:
        return False


def is_filled(value: object) -> bool:
    return isinstance(value, str) and bool(value.strip())


def is_digest(value: object) -> bool:
    return isinstance(value, str) and _DIGEST.fullmatch(value) is not None


def parse_object(text: bytes | str, name: str) -> Json:
    """Parse strict JSON: UTF-8, no repeated key, no NaN or Infinity."""
    try:
        value = json.loads(
            text.decode() if isinstance(text, bytes) else text,
            object_pairs_hook=_unique_keys,
            parse_constant=_refuse_constant,
            parse_float=_finite_float,
        )
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{name} is not valid JSON ({error})") from None
    return of_kind(value, dict, name)


def serialise(value: object) -> bytes:
    dumped = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False, ensure_ascii=False)
    # A file name that is not UTF-8 holds lone surrogates, which strict parsers refuse.
    return re.sub("[\ud800-\udfff]", lambda match: rf"\\x{ord(match[0]) % 256:02x}", dumped).encode()


def plain_json(value: Any) -> Any:
    """Return a value as strict JSON can hold it, with NaN and infinity as text."""
    if isinstance(value, dict):
        return {key: plain_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain_json, value))
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def read_only(value: Any) -> Any:
    """Return a copy whose objects and lists refuse changes. Copies and pickles of that are plain again."""
    if isinstance(value, dict):
        return _ReadOnlyDict({key: read_only(item) for key, item in value.items()})
    return _ReadOnlyList(map(read_only, value)) if isinstance(value, list) else value


def _refuse_change(*arguments: object, **options: object) -> NoReturn:
    raise TypeError("This metadata is read-only. copy.deepcopy gives a copy that can be changed.")


class _ReadOnlyDict(dict[str, Any]):
    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse_change

    def __reduce__(self) -> tuple[type, tuple[Json]]:
        return dict, (dict(self),)


class _ReadOnlyList(list[Any]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse_change
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse_change

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return list, (list(self),)


def _unique_keys(pairs: list[tuple[str, Any]]) -> Json:
    result = dict(pairs)
    if len(result) != len(pairs):
        raise ValueError("an object repeats a key")
    return result


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"it holds {name:.20}")


def _finite_float(text: str) -> float:
    value = float(text)
    return value if math.isfinite(value) else _refuse_constant(text)


def scalar(fields: Json, key: str) -> Any:
    """Return a field's value, unwrapped if it was written as an array of one."""
    value = fields.get(key)
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value


def whole_number(fields: Json, key: str) -> int | None:
    value = scalar(fields, key)
    return int(value) if type(value) in (int, float) and value >= 0 and value == int(value) else None


def text(fields: Json, key: str) -> str:
    value = scalar(fields, key)
    return value.strip() if isinstance(value, str) else ""
