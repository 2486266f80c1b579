"""`afield sweep` and `afield status`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from afield.cli import flags
from afield.cli.output import JsonFlag, print_json, printable, quoted

if TYPE_CHECKING:
    from afield.studies.sweep.status import SweepStatus

_MOST_FAILURES_SHOWN = 20


def sweep(
    plan: Annotated[
        str, typer.Argument(metavar="PLAN", help="A TOML file, or a name from `afield list plans`.")
    ],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The sweep's folder.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the plan; estimate its time and disk.")
    ] = False,
    smoke: Annotated[
        bool, typer.Option("--smoke", help="Smoke test on generated images and tiny backbones.")
    ] = False,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Run every N-th run, from the I-th (1 to N).")
    ] = None,
    jobs: Annotated[
        int | None, typer.Option(metavar="N", help="Parallel runs. Default: one per GPU.")
    ] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Run on a local Ray instance.")] = False,
    ray_address: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Ray cluster.")
    ] = None,
    redo: Annotated[
        list[str] | None,
        typer.Option(metavar="ROW", help="Delete this row's runs and train them. May be repeated."),
    ] = None,
    device: flags.Device = None,
    json: JsonFlag = False,
) -> None:
    """Run a sweep over methods, hyperparameters, domains and seeds.

    The same command again does only what is missing or has failed. The exit status is 1 if a run
    has failed.
    """
    options = flags.given(locals())
    from afield.studies.sweep.run import sweep

    result = sweep(**options)
    _print_status(result, json)
    if out is not None and not json and not dry_run:
        print(f"Next: afield report {quoted(out)}")
    if result.failed and not dry_run:
        raise typer.Exit(1)


def status(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A sweep's folder.")],
    json: JsonFlag = False,
) -> None:
    """Count a sweep's finished, running and failed runs."""
    from afield.studies.sweep.status import sweep_status

    _print_status(sweep_status(folder), json)


def _print_status(status: "SweepStatus", as_json: bool) -> None:
    from afield.studies.index import SMOKE_NOTICE

    if as_json:
        print_json(asdict(status))
        return
    print(
        f"{status.runs:,} runs: {status.done:,} done, {status.running:,} running, "
        f"{status.failed:,} failed, {status.waiting:,} waiting."
    )
    for failure in status.failures[:_MOST_FAILURES_SHOWN]:
        print(printable(f"Failed: {failure['run']} ({failure['folder']}). {failure['error']}"))
    for warning in status.warnings[:_MOST_FAILURES_SHOWN]:
        print(printable(f"Warning: {warning['folder']}: {warning['warning']}"))
    if status.seconds is not None and status.disk_bytes is not None:
        minutes, megabytes = status.seconds / 60, status.disk_bytes / 1e6
        time = f"{minutes:,.1f} minutes" if minutes < 120 else f"{minutes / 60:,.0f} hours"
        disk = f"{megabytes:,.0f} MB" if megabytes < 2000 else f"{megabytes / 1000:,.0f} GB"
        print(f"To do: roughly {time} on one device of this machine, and {disk} of disk.")
    if status.smoke:
        print(SMOKE_NOTICE)
