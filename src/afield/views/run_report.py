"""report.html, of a run and of a cross-validation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from afield.config.options import parse_assignments
from afield.files import write_text
from afield.views.charts import confusion_chart, reliability_chart, scatter_chart
from afield.views.findings import MISTAKES_SHOWN, Findings
from afield.views.pages import data_url, render_page
from afield.views.plots import learning_curves
from afield.views.warnings import accuracy_interval, holdout_scores, holdout_warnings

_MOST_DOMAINS_BY_CLASS = 8
_MOST_PROBLEMS = 100


@dataclass(frozen=True)
class RunView:
    """All that a report shows of one run."""

    summary: Mapping[str, Any]
    config: Mapping[str, Any]
    records: Sequence[Mapping[str, Any]]
    findings: Findings


def write_run_report(path: Path, run: RunView) -> None:
    warnings = holdout_warnings(run.summary)
    _write(path, "run.html", [run], command=run.config["command"], warnings=warnings)


def write_crossval_report(path: Path, folds: list[RunView], result: Any, command: Any) -> None:
    warnings = result["warnings"]
    _write(path, "crossval.html", folds, result=result, command=command, warnings=warnings)


def _write(path: Path, template: str, runs: Sequence[RunView], **more: Any) -> None:
    held_out = [_held_out(x.summary, name) for x in runs for name in x.summary["holdout_accuracy"]]
    held_out.sort(key=lambda row: row["accuracy"])
    hardest = min(runs, key=lambda run: min(run.summary["holdout_accuracy"].values(), default=1))
    findings = [run.findings for run in runs]
    mistakes = [mistake for each in findings for mistake in each.mistakes]
    problems = dict.fromkeys(p["message"] for run in runs for p in run.summary["problems"])
    points, unseen = hardest.findings.points, list(hardest.summary["holdout_accuracy"])
    page = render_page(
        template,
        name=path.resolve().parent.name,
        summary=hardest.summary,
        images=hardest.config["data"]["images"],
        held_out=held_out,
        by_class=_by_class(held_out),
        curves=_curves(runs),
        confusion=confusion_chart(count for each in findings for count in each.confusion),
        calibration={
            name: reliability_chart(parts)
            for name in ("sources", "holdout")
            if (parts := [each.reliability[name] for each in findings if name in each.reliability])
        },
        mistakes=sorted(mistakes, key=lambda each: -each["confidence"])[:MISTAKES_SHOWN],
        projection=hardest.findings.projection,
        scatters={"domain": scatter_chart(points, 2, unseen), "class": scatter_chart(points, 3)},
        problems=list(problems)[:_MOST_PROBLEMS],
        more_problems=max(len(problems) - _MOST_PROBLEMS, 0),
        settings=parse_assignments(runs[0].config["settings"]),
        **more,
    )
    write_text(path, page)


def _curves(runs: Sequence[RunView]) -> str | None:
    if not any(record["step"] for run in runs for record in run.records):
        return None
    return data_url(learning_curves([(run.records, run.summary["selected_step"]) for run in runs]))


def _held_out(summary: Mapping[str, Any], domain: str) -> dict[str, Any]:
    row = {key: value[domain] for key, value in holdout_scores(summary).items() if domain in value}
    intervals = row.get("interval", {})
    return row | {
        "domain": domain,
        "is_source": domain in summary["sources"],
        "interval": accuracy_interval(summary, domain),
        "intervals": intervals,
        "validation": summary["validation_accuracy"],
    }


def _by_class(held_out: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Classes, the hardest first, in each of the hardest domains and on average."""
    scores: dict[str, list[float]] = {}
    for row in held_out:
        for name, accuracy in row["class_accuracy"].items():
            scores.setdefault(name, []).append(accuracy)
    means = {name: fmean(values) for name, values in scores.items()}
    return {
        "means": dict(sorted(means.items(), key=lambda item: (item[1], item[0]))),
        "columns": held_out[:_MOST_DOMAINS_BY_CLASS],
    }
