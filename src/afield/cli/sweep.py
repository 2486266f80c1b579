"""`afield sweep` and `afield status`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from afield.cli import flags
from afield.cli.flags import argument, option, switch
from afield.cli.output import print_json, quoted
from afield.views.tables import printable

if TYPE_CHECKING:
    from afield.studies.index import SweepStatus

_MOST_FAILURES_SHOWN = 20


def sweep(
    plan: str = argument("PLAN", "A TOML file, or a name from `afield list plans`."),
    out: Path | None = option("DIR", "The sweep's folder."),
    dry_run: bool = switch("--dry-run", "Check the plan; estimate its time and disk."),
    smoke: bool = switch("--smoke", "Smoke test on generated images and tiny backbones."),
    shard: str | None = option("I/N", "Run shard I of N, counted from 1."),
    jobs: int | None = option("N", "Parallel runs. Default: one per GPU."),
    ray: bool = switch("--ray", "Run on a local Ray instance."),
    ray_address: str | None = option("ADDRESS", "Run on this Ray cluster."),
    redo: list[str] | None = option("ROW", "Retrain this row's runs. Repeatable."),
    device: flags.Device = None,
    json: flags.Json = False,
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


def status(folder: Path = argument("DIR", "A sweep's folder."), json: flags.Json = False) -> None:
    """Count a sweep's finished, running and failed runs."""
    from afield.studies.index import sweep_status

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
