"""Plots of a study: rows side by side, and accuracy against a setting."""

from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter


def bars(heights: Mapping[str, Mapping[str, tuple[float, float]]], title: str) -> Figure:
    """A bar chart. `heights` holds a mean and its error, by row and then column."""
    columns = list(dict.fromkeys(column for line in heights.values() for column in line))
    figure, axes = _axes(columns, len(heights), title)
    width, drawn = 0.8 / len(heights), []
    for number, line in enumerate(heights.values()):
        places = np.array([columns.index(column) for column in line]) - 0.4 + width * (number + 0.5)
        means, errors = zip(*line.values(), strict=True)
        drawn.append(axes.bar(places, means, width, yerr=errors, error_kw={"linewidth": 0.8}))
    return _with_legend(figure, drawn, list(heights))


def lines(curves: Mapping[str, Mapping[str, float]], setting: str, title: str) -> Figure:
    """A line plot. `curves` holds a mean accuracy by row and then by the setting's value."""
    values = list(dict.fromkeys(value for curve in curves.values() for value in curve))
    figure, axes = _axes(values, len(curves), title)
    axes.set_xlabel(_plain(setting))
    drawn = [
        axes.plot([values.index(value) for value in curve], list(curve.values()), marker="o")[0]
        for curve in curves.values()
    ]
    return _with_legend(figure, drawn, list(curves))


def _axes(ticks: Sequence[str], rows: int, title: str) -> tuple[Figure, Any]:
    figure = Figure(figsize=(8, max(3.4, 0.2 * rows + 0.6)), layout="constrained")
    axes = figure.subplots()
    if rows > 10:
        axes.set_prop_cycle(color=matplotlib.colormaps["turbo"](np.linspace(0.03, 0.97, rows)))
    axes.set_xticks(range(len(ticks)), map(_plain, ticks), rotation=90 if len(ticks) > 7 else 0)
    axes.set_title(_plain(title), loc="left", fontsize=11)
    axes.set_ylabel("test accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _with_legend(figure: Figure, drawn: Sequence[Any], labels: Sequence[str]) -> Figure:
    names = [_plain(label) for label in labels]
    figure.legend(drawn, names, loc="outside right upper", frameon=False, fontsize=8)
    return figure


def _plain(text: str) -> str:
    """Escape dollar signs, between which matplotlib would read a formula."""
    return (text if len(text) <= 40 else f"{text[:39]}…").replace("$", r"\$")
