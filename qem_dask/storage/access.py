"""Keeping an output no more open to other users than its sources are.

Windows has no modes: there a file takes the permissions of its folder.
"""

import os
import stat
import sys
import threading
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from qem_dask.storage import system

_READ, _WRITE, _SEARCH = 4, 2, 1
_ALL = _READ | _WRITE | _SEARCH
_umask_lock = threading.Lock()


class Access(NamedTuple):
    """The most that users other than the owner may do: 4 to read, plus 2 to write. The default is all."""

    everyone: int = _ALL
    members: int = _ALL  # of `group`
    group: int = -1

    @classmethod
    def of(cls, sources: Iterable[Path], output: Path) -> "Access":
        """Work out what all the sources allow.

        A closed folder on the way to a source limits the result too, unless `output` lies behind the same
        folder.
        """
        if sys.platform == "win32":
            return cls()
        real = {Path(os.path.realpath(path)) for path in sources}
        around_output = set(Path(os.path.realpath(output)).parents)
        parents = {path.parent for path in real}
        folders = {folder for parent in parents for folder in (parent, *parent.parents)} - around_output
        limits = [cls._allowed_by(path, is_passage=False) for path in real]
        limits += [cls._allowed_by(folder, is_passage=True) for folder in folders]

        everyone = members = _ALL
        group = min((limit.group for limit in limits if limit.members != limit.everyone), default=-1)
        for limit in limits:
            everyone &= limit.everyone
            members &= limit.members if limit.group == group else limit.everyone
        return cls(everyone, members, group)

    @classmethod
    def _allowed_by(cls, path: Path, *, is_passage: bool) -> "Access":
        """Read what one path allows. A folder on the way to a source lets everything through, or nothing."""
        try:
            status = path.stat()
        except OSError:  # such as the file of a loaded scan, which has gone since
            return cls(0, 0)
        members, others = status.st_mode >> 3 & _ALL, status.st_mode & _ALL
        if is_passage:
            members, others = (_ALL if bits & _SEARCH else 0 for bits in (members, others))
        if members != others and _has_access_list(path):  # then its group bits may be meant for other users
            members &= others
        return cls(others & members, members, status.st_gid)

    def grant(self, path: Path, like: Path | None = None) -> None:
        """Give a new file or folder the usual permissions, or those of `like`, as far as they are allowed.

        A file system that has no permissions is left as it is.
        """
        if sys.platform == "win32":
            return
        is_folder = path.is_dir()
        if like:
            model = like.stat()
            wanted = model.st_mode & 0o777
            _change_owners(path, -1, model.st_gid)
            _change_owners(path, model.st_uid, -1)
        else:
            wanted = (0o777 if is_folder else 0o666) & ~_umask()
        if wanted >> 3 & self.members & ~self.everyone:
            _change_owners(path, -1, self.group)
        status = path.stat()
        members = self.members if status.st_gid == self.group else self.everyone
        allowed = 0o700 | _with_search(members) << 3 | _with_search(self.everyone)
        with suppress(OSError):
            path.chmod(wanted & allowed | status.st_mode & stat.S_ISGID)

    def grant_tree(self, folder: Path) -> None:
        """Grant access to all that a private folder holds, and then to the folder."""
        for path in (*folder.rglob("*"), folder):
            self.grant(path)


def make_folders(folder: Path, like: Path | None) -> None:
    """Create a folder and its missing parents, each no more open than its counterpart in the path `like`."""
    if folder.is_dir():
        return
    make_folders(folder.parent, like.parent if like else None)
    try:
        folder.mkdir(system.PRIVATE_FOLDER if like else 0o777)
    except FileExistsError:
        if not folder.is_dir():
            raise
    else:
        if like:
            Access.of([like], folder).grant(folder)


def _with_search(bits: int) -> int:
    """Add the right to enter a folder for whoever may read its sources."""
    return bits | _SEARCH if bits & _READ else bits


def _has_access_list(path: Path) -> bool:
    with suppress(OSError):
        return sys.platform == "linux" and "system.posix_acl_access" in os.listxattr(path)
    return False


def _change_owners(path: Path, user: int, group: int) -> None:
    """Change a file's user and group, as far as that is permitted. -1 leaves one as it is."""
    if sys.platform != "win32":
        with suppress(OSError):
            os.chown(path, user, group)


def _umask() -> int:
    """Read the umask. The only portable way is to set it, so other threads briefly make private files."""
    with _umask_lock:
        umask = os.umask(0o077)
        os.umask(umask)
    return umask
