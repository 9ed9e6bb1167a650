"""The commands. Each calls the public function of its name, prints the result, and says if all went well.

Their flags and help come from those functions: see `parser.py`. Imports of anything heavy stand inside the
commands, so that --help does not wait for them.
"""

import json
import sys
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

import qem_dask
from qem_dask.cli.output import say, show
from qem_dask.cli.parser import HelpSection, command
from qem_dask.util.text import escaped


@command(
    HelpSection.CONVERT,
    "SOURCE...",
    "convert monday/scan_master.h5 --verify",
    "convert monday --out archive --keep-folder-names --verify",
)
def convert(as_json: bool, source: list[str], **options: Any) -> bool:
    result = qem_dask.convert(_one_or_several(source), **options)
    show(result, as_json)
    others = result.other_files if isinstance(result, qem_dask.BatchReport) else ()
    return _went_well(result, _did_as_asked) and not any(each._is_unverified for each in others)


def _did_as_asked(report: "qem_dask.ConversionReport") -> bool:
    """Tell whether a conversion was verified, and its source deleted, as far as either was asked for."""
    was_not_read_from_disk = report.counts_compared and not report.verified
    kept_an_old_source = report.not_deleted and not report.too_new
    return not (was_not_read_from_disk or kept_an_old_source)


@command(
    HelpSection.CONVERT, "QEM SOURCE...", "verify scan.qem monday/scan_master.h5", "verify archive monday"
)
def verify(as_json: bool, qem: str, source: list[str], from_cache: bool, **options: Any) -> bool:
    call = partial(qem_dask.verify, qem, _one_or_several(source), from_cache=from_cache, **options)
    return _went_well(_shown(call, as_json), lambda report: report.verified or from_cache)


@command(HelpSection.CONVERT, "FOLDER...", "watch monday --out archive", flags_of="convert")
def watch(as_json: bool, **options: Any) -> bool:
    from qem_dask.reports.converting import log_line

    def log(outcome: Any) -> None:
        moment = {"time": datetime.now().astimezone().isoformat(timespec="seconds")}
        say(json.dumps(moment | outcome.as_dict()) if as_json else log_line(outcome))

    qem_dask.watch(log=log, **options)
    return True


@command(HelpSection.LOOK, "PATH", "info scan.qem")
def info(as_json: bool, **options: Any) -> bool:
    from qem_dask.analysis.summary import fact_rows

    facts = qem_dask.info(**options)
    lines = [facts["path"], *(f"  {label:<18}{value}" for label, value in fact_rows(facts))]
    show(facts if as_json else "\n".join(map(escaped, lines)), as_json)
    return True


@command(HelpSection.LOOK, "PATH", "preview scan.qem --out scan.png")
def preview(**options: Any) -> bool:
    say(f"Wrote {qem_dask.preview(**options)}")
    return True


@command(HelpSection.LOOK, "PATH...", "catalog archive --match gold --since 2026-03")
def catalog(as_json: bool, **options: Any) -> bool:
    report = qem_dask.catalog(**options)
    show(report, as_json)
    return not report.failures


@command(HelpSection.LOOK, "PATH...", "view scan.qem")
def view(**options: Any) -> bool:
    qem_dask.view(**options)
    return True


@command(
    HelpSection.TAKE_OUT,
    "QEM... DEST",
    "export scan.qem again_master.h5 --verify",
    "export scan.qem binned.npy --bin 2 --fill median",
    "export archive for-hyperspy --format hspy",
    "export archive archive --codec compact",
    wakes_gpu=False,  # copying a .qem needs none
)
def export(as_json: bool, qem: list[str], verify: bool, **options: Any) -> bool:
    call = partial(qem_dask.export, _one_or_several(qem), verify=verify, **options)
    return _went_well(
        _shown(call, as_json), lambda report: report.verified or not verify or _was_left(report)
    )


def _was_left(report: "qem_dask.ExportReport") -> bool:
    """Tell whether a file that was to be re-encoded had that codec already."""
    return report.status == "existing" and report.output == report.source


@command(HelpSection.TAKE_OUT, "QEM FOLDER", "restore scan.qem originals", "restore archive everything")
def restore(as_json: bool, **options: Any) -> bool:
    return _went_well(_shown(partial(qem_dask.restore, **options), as_json))


@command(HelpSection.KEEP, "PATH...", "validate archive", "validate archive --catalog last_month.json")
def validate(as_json: bool, qem: list[str], **options: Any) -> bool:
    return _went_well(_shown(partial(qem_dask.validate, qem, **options), as_json))


@command(HelpSection.KEEP, "PATH...", "protect archive")
def protect(as_json: bool, path: list[str]) -> bool:
    return _went_well(_shown(partial(qem_dask.protect, path), as_json))


@command(
    HelpSection.KEEP,
    "QEM...",
    "repair scan.qem",
    "repair scan.qem --from archive",
    "repair archive",
    renamed={"copies": "--from"},
)
def repair(as_json: bool, qem: list[str], **options: Any) -> bool:
    return _went_well(_shown(partial(qem_dask.repair, _one_or_several(qem), **options), as_json))


@command(
    HelpSection.KEEP,
    "QEM...",
    'amend scan.qem --semiangle-mrad 21.4 --note "Measured afterwards"',
    "amend archive --voltage-kv 200",
)
def amend(as_json: bool, qem: list[str], **options: Any) -> bool:
    return _went_well(_shown(partial(qem_dask.amend, _one_or_several(qem), **options), as_json))


@command(HelpSection.START, "FOLDER", "simulate demo --scan-shape 16x16")
def simulate(as_json: bool, **options: Any) -> bool:
    master = qem_dask.simulate(**options)
    show({"master": str(master)} if as_json else master, as_json)
    return True


@command(HelpSection.START, "", "doctor")
def doctor(as_json: bool) -> bool:
    report = qem_dask.doctor()
    show(report, as_json)
    return report.ok


# What the commands that take folders share


def _one_or_several(paths: list[str]) -> str | list[str]:
    return paths if len(paths) > 1 else paths[0]


def _shown(call: Callable[[], Any], as_json: bool) -> Any:
    """Make a call, and print its report. Of several files, each failure is printed as soon as it is known."""
    from qem_dask.execution.batch import reporting_failures

    with reporting_failures(lambda failure: say(f"Error: {failure.error}", sys.stderr)):
        result = call()
    if as_json or not isinstance(result, qem_dask.BatchReport):
        show(result, as_json)
    elif (
        len(result.reports + result.failures) > 1
        or result.checked_earlier
        or result.other_files
        or result.passed_over
        or type(result) is not qem_dask.BatchReport
    ):
        say("\n".join(map(escaped, result._summary())))
    elif result.reports:
        say(result.reports[0])
    return result


def _went_well(result: Any, did_as_asked: Callable[[Any], bool] = lambda report: True) -> bool:
    if isinstance(result, qem_dask.BatchReport):
        return not result.failures and all(map(did_as_asked, result.reports))
    return did_as_asked(result)
