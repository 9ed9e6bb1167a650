"""The errors and warnings that reach users."""

import unicodedata


def escaped(text: object, *, keep: str = "") -> str:
    """Spell out the characters with which a file's text could steer a terminal or reorder a line."""
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp") and character not in keep
        else character
        for character in str(text)
    )


class QemError(Exception):
    """The base of all errors. The message names the file, the cause and the way out.

    Examples
    --------
    >>> try:
    ...     qem_dask.open("missing.qem")
    ... except qem_dask.QemError:
    ...     print("cannot be opened")
    cannot be opened
    """

    def __str__(self) -> str:
        # Each argument is a line, so no name from a file can begin one.
        return "\n".join(map(escaped, self.args))


class UsageError(QemError, ValueError):
    """An argument or flag has a value that can never work.

    Examples
    --------
    >>> try:
    ...     qem_dask.open("scans/standard.qem", backend="abacus")
    ... except qem_dask.UsageError:
    ...     print("no such backend")
    no such backend
    """


class SourceError(QemError):
    """A source is missing, damaged, incomplete or ambiguous.

    Examples
    --------
    >>> try:
    ...     qem_dask.convert("missing_master.h5")
    ... except qem_dask.SourceError:
    ...     print("no such source")
    no such source
    """


class StillBeingWrittenError(SourceError):
    """A source is incomplete, and shows signs of still being written."""


class IncompleteSourceError(SourceError):
    """A source lacks files or frames: it was aborted, or is still being written or copied.

    Parameters
    ----------
    lines
        The lines of the message.
    advice
        The way out for an aborted run. The advice is kept apart from the lines, since following it would lose
        any frames that are still to come.

    Examples
    --------
    >>> import os
    >>> os.remove("scans/standard_data_000001.h5")
    >>> try:
    ...     qem_dask.convert("scans/standard_master.h5", "copy.qem")
    ... except qem_dask.IncompleteSourceError:
    ...     print("wait for the rest")
    wait for the rest
    """

    def __init__(self, *lines: str, advice: str = "") -> None:
        super().__init__(*lines)
        self.advice = advice

    def __str__(self) -> str:
        return f"{super().__str__()} {escaped(self.advice)}".rstrip()


class NoBeamError(QemError, ValueError):
    """A pattern shows no direct beam, so there is no disk to find.

    Examples
    --------
    >>> blank = qem_dask.convert(np.zeros((4, 4, 32, 32), np.uint16), "blank.qem").output
    >>> try:
    ...     qem_dask.open(blank).find_disk()
    ... except qem_dask.NoBeamError:
    ...     print("give the centre and radius yourself")
    give the centre and radius yourself
    """


class DamagedFileError(QemError):
    """A .qem file is damaged, or breaks the format.

    Examples
    --------
    >>> import os
    >>> os.truncate("scans/standard.qem", 1_000_000)
    >>> try:
    ...     qem_dask.validate("scans/standard.qem")
    ... except qem_dask.DamagedFileError:
    ...     print("repair it, or convert its source again")
    repair it, or convert its source again
    """

    # Set by `damaged`:
    file = ""  # the name of the file
    cause = ""  # what is wrong with the file
    repairable: bool | None = None  # whether `repair` needs no other copy; None if nothing has looked


class MismatchError(QemError):
    """A .qem file does not hold what its source holds.

    Examples
    --------
    >>> try:
    ...     qem_dask.verify("scans/standard.qem", qem_dask.simulate("other", seed=1))
    ... except qem_dask.MismatchError:
    ...     print("another scan")
    another scan
    """


class ReadersDisagreeError(MismatchError, SourceError):
    """Two readers find different counts in one source."""


class EmbeddedMismatchError(MismatchError):
    """A file that a .qem embeds is not the source's. Its counts may still be."""


class OutputError(QemError):
    """An output cannot be written, or cannot be given its name.

    Examples
    --------
    >>> try:
    ...     qem_dask.convert("scans/standard_master.h5", "missing/copy.qem")
    ... except qem_dask.OutputError:
    ...     print("no such folder")
    no such folder
    """


class WorkerError(QemError):
    """A cluster, a worker or a GPU cannot do the work.

    Examples
    --------
    >>> try:
    ...     report = qem_dask.validate("scans/standard.qem", backend="cuda")
    ... except qem_dask.WorkerError:
    ...     report = qem_dask.validate("scans/standard.qem", backend="cpu")
    """


class SchedulerError(WorkerError):
    """A cluster's scheduler cannot be reached, or was lost."""


class NoWorkersError(WorkerError):
    """A cluster has no worker that can do the work, or all such workers have left."""


class OtherFilesError(WorkerError):
    """A worker is in order, but does not see a file as the calling process does."""


class QemWarning(UserWarning):
    """The work went on, but the user should know something about it.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=qem_dask.QemWarning):
    ...     report = qem_dask.convert("scans/standard_master.h5", "name_without_ending")
    """


class SourceUnreadableError(SourceError):
    """A source could not be read just now. Work done so far is worth keeping."""


class TooLargeError(QemError, MemoryError):
    """A scan does not fit in the memory that it was to be loaded into."""


class GpuError(WorkerError):
    """A GPU cannot do the work. The argument leaves out the advice, for callers that turn to the CPU."""

    advice = "Use --backend cpu."

    def __str__(self) -> str:
        return f"{self.args[0]} {self.advice}"


class GpuMemoryError(GpuError):
    """A GPU has too little memory left for the work, which the CPU could do instead."""

    advice = "Free some, or use --backend cpu."


class GpuLimitError(GpuMemoryError):
    """The work needs a larger buffer than the GPU allows, however much memory is free."""

    advice = GpuError.advice


class DiskFullError(OutputError):
    """The output's disk filled up. Work done so far is worth keeping."""


HOW_TO_REPAIR = (
    "validate says whether its parity can repair it. Otherwise run repair --from COPY, or convert its source "
    "again. Failing that, export --salvage saves what is undamaged."
)


def damaged(name: object, cause: object) -> DamagedFileError:
    """Make the error for a damaged .qem, with the advice on how to repair it."""
    error = DamagedFileError(f"{name} is damaged: {cause}. {HOW_TO_REPAIR}")
    error.file, error.cause = str(name), str(cause)
    return error
