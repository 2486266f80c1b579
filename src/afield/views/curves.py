"""Learning curves."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter


def learning_curves(records: Sequence[Mapping[str, Any]], selected_step: int) -> Figure:
    """Losses on the left and source validation accuracy on the right, with the chosen step."""
    figure = Figure(figsize=(7.6, 2.7))
    figure.subplots_adjust(left=0.07, right=0.98, bottom=0.18, top=0.88, wspace=0.24)
    losses, accuracy = figure.subplots(1, 2)
    steps = [record["step"] for record in records]
    style: dict[str, Any] = {"marker": "o", "markersize": 3}

    names = [name for record in records for name in record["metrics"] if "loss" in name]
    for name in dict.fromkeys(names):
        values = [record["metrics"].get(name) for record in records]
        losses.plot(steps, values, label=f"training {name}".replace("$", r"\$"), **style)
    losses.plot(steps, [r["validation_loss"] for r in records], "k", label="validation", **style)
    losses.legend(frameon=False, fontsize=8)
    accuracy.plot(steps, [record["validation_accuracy"] for record in records], "k", **style)
    accuracy.yaxis.set_major_formatter(PercentFormatter(1))

    for axes, title in ((losses, "Loss"), (accuracy, "Accuracy on source validation")):
        axes.axvline(selected_step, color="0.6", linestyle=":")
        axes.set_title(title, fontsize=10, loc="left")
        axes.set_xlabel("step")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.spines[["top", "right"]].set_visible(False)
    return figure
