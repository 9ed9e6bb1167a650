"""Turning what a user gives for a file into a path or a URL."""

import os
import re
from pathlib import Path

from qem_dask.errors import UsageError
from qem_dask.storage.urls import Url, is_url, without_secrets

PathLike = str | os.PathLike[str]
# One letter is a Windows drive. pathlib turns // into /, after which only a familiar scheme gives a URL away.
_URL = re.compile(
    r"([\w+.-]+::)*[a-z][\w+.-]+://|(s3a?|gs|gcs|az|abfss?|hdfs|https?|s?ftp|ssh|smb|file):[/\\]",
    re.IGNORECASE,
)


def as_path(given: PathLike) -> Path:
    """Absolute, and still through its symbolic links, except those that a `..` steps out of."""
    if not isinstance(given, str | os.PathLike):
        raise UsageError(f"Expected a path, not {type(given).__name__}.")
    if not os.fspath(given):
        raise UsageError("A path is empty. Write . for the working directory.")
    if _URL.match(os.fspath(given)):
        raise UsageError(
            f"{without_secrets(os.fspath(given))} is a URL, and this needs a local or mounted disk. Give a "
            "path on one. Only a .qem that is read may be at http://, https:// or s3://, given as text."
        )
    path = Path()
    for part in Path(os.path.expanduser(given)).absolute().parts:
        if part == ".." and os.path.islink(path):
            path = Path(os.path.realpath(path))
        path = path.parent if part == ".." else path / part
    return path


def as_location(given: PathLike) -> Path | Url:
    """For a .qem that is only read."""
    return Url.parse(str(given)) if is_url(given) else as_path(given)
