"""The parity file beside a .qem. docs/reference/parity.md specifies it."""

import hashlib
import math
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from qem_dask.format import envelope
from qem_dask.util.fields import FormatError, require
from qem_dask.util.memory import KIB

MAGIC, ENDING = b"QEMPAR01", ".parity"
_FIELDS = struct.Struct(f"<8sQQQ{envelope.PREFIX.size}s")
LABEL_BYTES = _FIELDS.size + 32
CHECKSUM_BYTES = 8
_SHARE, _LARGEST_SHARE, _PROMISED_SHARE = 0.02, 0.023, 0.01
# Large pieces keep the checksums few, and still fit the processor's cache.
_SMALLEST_PIECE, _LARGEST_PIECE, _FEWEST_COLUMNS = 64, 256 * KIB, 4


class ParityLayout(NamedTuple):
    """How a file is cut into pieces, which go to the parity's columns round-robin."""

    file_bytes: int
    piece_bytes: int
    columns: int

    @classmethod
    def for_size(cls, size: int) -> "ParityLayout":
        """Choose the layout whose parity is about 2% of a file of this size."""
        fitting = 1 << max(int(size * _SHARE) // _FEWEST_COLUMNS, 1).bit_length() - 1
        piece = min(max(fitting, _SMALLEST_PIECE), _LARGEST_PIECE)
        fewest = math.ceil(size * _PROMISED_SHARE / piece) + 1
        return cls(size, piece, max(round(size * _SHARE / piece), fewest))

    @property
    def pieces(self) -> int:
        return -(-self.file_bytes // self.piece_bytes)

    @property
    def row_bytes(self) -> int:
        return self.columns * self.piece_bytes

    @property
    def longest_run(self) -> int:
        """The longest damage, in bytes, that touches no column twice, wherever it starts."""
        return self.row_bytes - self.piece_bytes

    @property
    def table_offset(self) -> int:
        return LABEL_BYTES + self.row_bytes

    @property
    def table_bytes(self) -> int:
        return CHECKSUM_BYTES * (self.pieces + self.columns)

    @property
    def parity_bytes(self) -> int:
        return self.table_offset + self.table_bytes + 32 + LABEL_BYTES

    def folded_for(self, size: int) -> "ParityLayout | None":
        """Return the widest layout for a file of `size` whose columns are sums of these.

        Returns None if no such layout both is small enough and repairs as much as is promised.
        """
        for fold in range(1, self.columns + 1):
            layout = ParityLayout(size, self.piece_bytes, self.columns // fold)
            if self.columns % fold == 0 and layout.row_bytes <= size * _LARGEST_SHARE:
                return layout if layout.longest_run >= size * _PROMISED_SHARE else None
        return None


class Label(NamedTuple):
    """The record at each end of a parity file, which gives its layout and identifies its .qem."""

    layout: ParityLayout
    prefix: bytes  # of the .qem. Its header's digest stands for every byte of that file

    def pack(self) -> bytes:
        fields = _FIELDS.pack(MAGIC, *self.layout, self.prefix)
        return fields + hashlib.sha256(fields).digest()

    @classmethod
    def unpack(cls, packed: bytes) -> "Label":
        require(len(packed) == LABEL_BYTES, "its label is cut short")
        _, *sizes, prefix = _FIELDS.unpack_from(packed)
        label = cls(ParityLayout(*sizes), prefix)
        require(label.pack() == packed, "its label is damaged")
        file_bytes, piece_bytes, columns = sizes
        fits = _SMALLEST_PIECE <= piece_bytes <= _LARGEST_PIECE and 0 < columns * piece_bytes <= file_bytes
        fits &= columns * piece_bytes >= file_bytes * _PROMISED_SHARE
        require(fits, "its label gives impossible sizes")
        return label


def parity_path(path: Path) -> Path:
    """Return the path of a .qem's parity file: beside the file itself, if `path` is a link."""
    real = Path(os.path.realpath(path)) if os.path.islink(path) else path
    return real.with_name(real.name + ENDING)


def is_protected(path: Path) -> bool:
    """Tell whether a .qem has a parity file that was made for its present bytes.

    Only the label is read. `validate` checks the rest.
    """
    with suppress(OSError), path.open("rb") as file:
        return is_parity_of(parity_path(path), file.read(envelope.PREFIX.size))
    return False


def is_parity_of(parity: Path, prefix: bytes) -> bool:
    """Tell whether a parity file has its full size, and belongs to the .qem with this prefix."""
    if os.path.isfile(parity):  # a pipe would block
        with suppress(OSError, FormatError), parity.open("rb") as file:
            label = Label.unpack(file.read(LABEL_BYTES))
            return label.prefix == prefix and label.layout.parity_bytes == os.fstat(file.fileno()).st_size
    return False
