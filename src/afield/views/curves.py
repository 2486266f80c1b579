"""Learning curves."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter


def learning_curves(runs: Sequence[tuple[Sequence[Mapping[str, Any]], int]]) -> Figure:
    """From each run's records and chosen step: losses, and accuracy on source validation."""
    figure = Figure(figsize=(7.6, 2.7))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.18, top=0.88, wspace=0.24)
    losses, accuracy = figure.subplots(1, 2)
    style: dict[str, Any] = {"marker": "o", "markersize": 3, "linewidth": 1.5 / len(runs) ** 0.3}

    for number, (records, selected_step) in enumerate(runs):
        steps = [record["step"] for record in records]
        names = [name for record in records for name in record["metrics"] if "loss" in name]
        for colour, name in enumerate(dict.fromkeys(names)):
            points = [point for record in records for point in _loss_points(record, name)]
            label = f"training {name}".replace("$", r"\$")
            losses.plot(*zip(*points, strict=True), f"C{colour}", label=label, **style)
        validation = [record["validation_loss"] for record in records]
        losses.plot(steps, validation, "k", label="validation", **style)
        accuracy.plot(steps, [record["validation_accuracy"] for record in records], "k", **style)
        if number == 0:
            losses.legend(frameon=False, fontsize=8)
        for axes in (losses, accuracy):
            axes.axvline(selected_step, color="0.6", linestyle=":")
    accuracy.set_ylim(top=min(accuracy.get_ylim()[1], 1.002))
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))

    for axes, title in ((losses, "Loss"), (accuracy, "Accuracy on source validation")):
        axes.set_title(title, fontsize=10, loc="left")
        axes.set_xlabel("step")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _loss_points(record: Mapping[str, Any], name: str) -> Sequence[Sequence[Any]]:
    return record.get("loss_curves", {}).get(name) or [
        (record["step"], record["metrics"].get(name))
    ]
