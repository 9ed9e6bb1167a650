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
    """The base of all errors. The message names the file, the cause and the way out."""

    def __str__(self) -> str:
        # Each argument is a line, so no name from a file can begin one.
        return "\n".join(map(escaped, self.args))


class UsageError(QemError, ValueError):
    """An argument or flag has a value that can never work."""


class SourceError(QemError):
    """A source is missing, damaged, incomplete or ambiguous."""


class IncompleteSourceError(SourceError):
    """A source lacks files or frames: it was aborted, or is still being written or copied.

    `advice` is the way out for an aborted run. It is kept apart, since it would lose frames still to come.
    """

    def __init__(self, *lines: str, advice: str = "") -> None:
        super().__init__(*lines)
        self.advice = advice

    def __str__(self) -> str:
        return f"{super().__str__()} {escaped(self.advice)}".rstrip()


class NoBeamError(QemError, ValueError):
    """A pattern shows no direct beam, so there is no disk to find."""


class DamagedFileError(QemError):
    """A .qem file is damaged, or breaks the format."""

    # Where `damaged` made the error: what it calls the file, and what is wrong with it.
    file, cause = "", ""


class MismatchError(QemError):
    """A .qem file does not hold what its source holds."""


class ReadersDisagreeError(MismatchError, SourceError):
    """Two readers find other counts in one source."""


class EmbeddedMismatchError(MismatchError):
    """A file that a .qem embeds is not the source's. Its counts may still be."""


class OutputError(QemError):
    """An output cannot be written or published."""


class WorkerError(QemError):
    """A cluster, a worker or a GPU cannot do the work."""


class OtherFilesError(WorkerError):
    """A worker is fit, but does not see a file as the calling process does."""


class QemWarning(UserWarning):
    """The work went on, but the user should know."""


class SourceUnreadableError(SourceError):
    """A source could not be read just now. Work done so far is worth keeping."""


class TooLargeError(QemError, MemoryError):
    """A scan does not fit in the memory that it was to be loaded into."""


class GpuError(WorkerError):
    """Its argument leaves out the advice, for those who turn to the CPU themselves."""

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
    "Run repair, which needs its parity file or --from COPY, or convert its source again. "
    "Failing that, export --salvage saves what is sound."
)


def damaged(name: object, cause: object) -> DamagedFileError:
    error = DamagedFileError(f"{name} is damaged: {cause}. {HOW_TO_REPAIR}")
    error.file, error.cause = str(name), str(cause)
    return error
