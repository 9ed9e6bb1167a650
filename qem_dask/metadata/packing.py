"""Packed values, as xarray and netCDF store them: codes with a scale, an offset and a fill value.

A copy holds the values, so that every reader of it is right. Packed again, they give the exact codes.
"""

import base64
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from qem_dask.errors import SourceError
from qem_dask.util.fields import Json, is_finite, scalar
from qem_dask.util.memory import HostArray


class Packing(NamedTuple):
    """The rule that turns stored codes into values: `code * scale_factor + add_offset`, or NaN if missing."""

    scale_factor: float = 1
    add_offset: float = 0
    missing: tuple[float, ...] = ()

    def value_type(self, code_type: np.dtype[Any]) -> np.dtype[Any]:
        """Return float32 if it holds the scale, the offset and every code, and else float64."""
        return _value_type(self, code_type.newbyteorder("="))

    def unpack(self, codes: HostArray, name: str) -> HostArray:
        """Return the values. Raises SourceError if they would not give the codes back."""
        values = self._unpacked(codes, self.value_type(codes.dtype))
        if not self._gives_back(values, codes):
            raise SourceError(
                f"{name} cannot be unpacked without loss: a scale_factor of "
                f"{self.scale_factor:g} and an add_offset of {self.add_offset:g} would round its numbers. "
                "Keep it, and convert the array that xarray reads from it."
            )
        return values

    def pack(self, values: HostArray, code_type: np.dtype[Any]) -> HostArray:
        """Return the codes that `unpack` was given."""
        with np.errstate(all="ignore"):
            exact = (values.astype(np.float64) - self.add_offset) / self.scale_factor
            codes = np.asarray(exact if code_type.kind == "f" else np.rint(exact)).astype(code_type)
        bits = values.view(f"u{values.itemsize}")
        for code, mark in self._nan_bits(code_type, values.dtype):
            codes[bits == mark] = code
        return codes

    def _unpacked(self, codes: HostArray, value_type: np.dtype[Any]) -> HostArray:
        with np.errstate(all="ignore"):
            values = codes.astype(value_type)
            values *= self.scale_factor
            if self.add_offset:  # adding 0 would turn -0.0 into 0.0
                values += self.add_offset
        bits = values.view(f"u{values.itemsize}")
        for code, mark in self._nan_bits(codes.dtype, value_type):
            bits[codes == code] = mark
        return values

    def _gives_back(self, values: HostArray, codes: HostArray) -> bool:
        return self.pack(values, codes.dtype).tobytes() == codes.tobytes()

    def _nan_bits(self, code_type: np.dtype[Any], value_type: np.dtype[Any]) -> list[tuple[float, int]]:
        """Give each missing code the bits of a NaN of its own. Stored floats may hold the plain NaN."""
        nan = np.array(np.nan, value_type).view(f"u{value_type.itemsize}").item()
        limits = np.finfo(code_type) if code_type.kind == "f" else np.iinfo(code_type)
        possible = [code for code in self.missing if float(limits.min) <= code <= float(limits.max)]
        first = 1 if code_type.kind == "f" else 0
        return [(code, nan + index) for index, code in enumerate(possible, first)]


@lru_cache(maxsize=16)
def _value_type(packing: Packing, code_type: np.dtype[Any]) -> np.dtype[Any]:
    single, numbers = np.dtype(np.float32), [packing.scale_factor, packing.add_offset]
    if code_type.kind == "f":
        is_enough = code_type.itemsize <= 4 and numbers == [1, 0]
    else:
        with np.errstate(over="ignore"):
            is_enough = code_type.itemsize <= 2 and np.array(numbers, single).tolist() == numbers
        if is_enough:
            every_code = np.arange(256**code_type.itemsize).astype(code_type)
            is_enough = packing._gives_back(packing._unpacked(every_code, single), every_code)
    return single if is_enough else np.dtype(np.float64)


def packing_in(attributes: Json) -> Packing | None:
    """Read an array's attributes. Returns None if its numbers are its values."""
    scale, offset = scalar(attributes, "scale_factor"), scalar(attributes, "add_offset")
    packing = Packing(scale if is_finite(scale) and scale else 1, offset if is_finite(offset) else 0)
    marks = [attributes.get("_FillValue"), attributes.get("missing_value")]
    numbers = [_number(each) for mark in marks for each in (mark if isinstance(mark, list) else [mark])]
    # Many writers declare a fill of 0 unasked, and among plain counts 0 is a count.
    missing = [code for code in numbers if code is not None and (code or packing != Packing())]
    packing = packing._replace(missing=tuple(dict.fromkeys(missing)))
    return None if packing == Packing() else packing


def _number(mark: Any) -> float | None:
    """Read a fill value. In a Zarr 3 store, xarray writes that of a float as the base64 of a double."""
    if isinstance(mark, str):
        with suppress(ValueError):
            mark = np.frombuffer(base64.b64decode(mark, validate=True), "<f8").item()
    return mark if is_finite(mark) else None
