"""The scans that a viewer was given, and which of them are in memory."""

import threading
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from qem_dask.errors import UsageError
from qem_dask.util.text import escaped
from qem_dask.viewer.subject import Subject as Subject


class Series:
    """It keeps in memory only the scans that some tab or cell is showing."""

    def __init__(self, subjects: Sequence[Subject]) -> None:
        self._subjects, self._switching = subjects, threading.Lock()
        self._shown: dict[object, Subject] = {}

    @property
    def names(self) -> list[str]:
        """With as many of their folders as it takes to tell them apart."""
        paths = [Path(subject.scan._source.name) for subject in self._subjects]
        parts = next(n for n in count(1) if len({path.parts[-n:] for path in paths}) == len(set(paths)))
        return [escaped("/".join(path.parts[-parts:])) for path in paths]

    def __getitem__(self, index: object) -> Subject:
        if type(index) is not int or not 0 <= index < len(self._subjects):
            raise UsageError(f"The viewer was given no scan number {index!r}.")
        return self._subjects[index]

    def show(self, session: object, index: object) -> Subject:
        """Get a scan ready for `session`, and free those that no session shows any more."""
        chosen = self._shown[session] = self[index]
        with self._switching:
            self.release_unshown()
            chosen.refresh()
        return chosen

    def leave(self, session: object) -> None:
        """Its scan stays in memory for now, since a page that is reloaded will ask for it again."""
        self._shown.pop(session, None)

    def release_unshown(self) -> None:
        shown = list(self._shown.values())
        for subject in self._subjects:
            if subject not in shown:
                subject.release()
