"""The source files that a header embeds, as a zip archive."""

import io
import zipfile
from pathlib import Path, PureWindowsPath

from qem_dask.errors import UsageError
from qem_dask.format.document import Description
from qem_dask.reading.provenance import unpacked_files
from qem_dask.text import harmless

ARCHIVE_ENDING = "_embedded.zip"


def embedded_archive(description: Description, path: Path) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for file, content in unpacked_files(description.metadata, path):
            # A name from a header must not lead out of the folder that the archive is unpacked in.
            name = PureWindowsPath(harmless(file.name)).name.lstrip(".")[-200:] or file.role
            name = f"without_frames_{name}" if file.role == "skeleton" else name
            taken = archive.namelist()
            archive.writestr(f"{len(taken)}_{name}" if name in taken else name, content)
        if not archive.namelist():
            raise UsageError(
                f"{path} embeds no source files. Export its counts as .zarr, .npy or _master.h5."
            )
    return buffer.getvalue()
