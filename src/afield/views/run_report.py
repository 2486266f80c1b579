"""A run's report.html."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from afield.files import write_text
from afield.options import parse_assignments
from afield.views.curves import learning_curves
from afield.views.intervals import wilson_interval
from afield.views.pages import data_url, render_page


def write_run_report(
    path: Path,
    summary: Mapping[str, Any],
    config: Mapping[str, Any],
    records: Sequence[Mapping[str, Any]],
) -> None:
    by_class = summary["holdout_class_accuracy"]
    page = render_page(
        "run.html",
        name=path.resolve().parent.name,
        summary=summary,
        images=config["data"]["images"],
        intervals={
            domain: wilson_interval(accuracy, summary["holdout_images"][domain])
            for domain, accuracy in summary["holdout_accuracy"].items()
        },
        scored_classes=sorted({name for accuracies in by_class.values() for name in accuracies}),
        curves=data_url(learning_curves(records, summary["selected_step"])),
        settings=parse_assignments(config["settings"]),
    )
    write_text(path, page)
