"""What --help shows: the commands by job, and examples of each."""

from enum import StrEnum
from typing import Any

from typer import Argument
from typer.core import TyperGroup


class Job(StrEnum):
    CONVERT = "Convert"
    LOOK = "Look and find"
    TAKE_OUT = "Take data out"
    KEEP = "Keep an archive sound"
    START = "Get started"


def about(job: Job, *examples: str) -> dict[str, Any]:
    """The keywords for `Typer.command`."""
    lines = (f"  qem-dask {example}" for example in examples)
    heading = "Examples:" if len(examples) > 1 else "Example:"
    return {"rich_help_panel": job, "epilog": "\n".join(["\b", heading, *lines])}  # \b keeps the lines apart


def argument(name: str) -> Any:
    """The command's own text explains it. Typer's list of arguments would show their Python types."""
    return Argument(metavar=name, hidden=True)


class ByJob(TyperGroup):
    """Typer groups commands only in its rich mode, which also breaks the paths in errors across lines."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        commands: dict[str, Any] = dict(self.commands)
        width = max(map(len, commands))
        for job in Job:
            with formatter.section(job):
                formatter.write_dl(
                    [
                        (name.ljust(width), command.help.partition("\n")[0])
                        for name, command in commands.items()
                        if command.rich_help_panel == job
                    ]
                )
