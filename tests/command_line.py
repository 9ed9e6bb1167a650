"""Running `qem-dask` in the tests' own process. `acquisitions.cli` runs it in a new one."""

import json

from click.testing import CliRunner

from qem_dask.cli import app

COMMANDS = app.commands


def run(*words, status=0, **options):
    """Run a command, and check its exit status. The result has `stdout`, `stderr`, and both as `output`.

    An exception that would print a traceback fails the test.
    """
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False, **options)
    assert result.exit_code == status, f"exit status {result.exit_code}\n{result.output}"
    return result


def run_json(*words, status=0):
    """Run a command with --json, and return what it printed, parsed."""
    return json.loads(run(*words, "--json", status=status).stdout)


def run_uncaptured(*words):
    """Run a command that writes to the test's own `sys.stdout` and `sys.stderr`."""
    app(list(map(str, words)), standalone_mode=False)
