"""The command line."""

from qem_dask.cli.commands import app


def main() -> None:
    app(prog_name="qem-dask")
