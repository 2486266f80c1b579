"""Figures: learning curves, and a study's bars and lines. Labels may be in any script."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text
from matplotlib.ticker import MaxNLocator, PercentFormatter

from afield.errors import listing

log = logging.getLogger(__name__)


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


def save_figure(figure: Figure, target: Any, **options: Any) -> None:
    """`figure.savefig`, taking the letters that matplotlib's font lacks from installed ones."""
    usual = _letters_of(font_manager.findfont(font_manager.FontProperties()))
    undrawn = set()
    for text in figure.findobj(Text):
        lacking = {letter for letter in text.get_text() if letter.isprintable()} - usual
        families = {_family_with(letter) for letter in lacking}
        text.set_fontfamily([*text.get_fontfamily(), *sorted(filter(None, families))])
        if None in families:
            undrawn.add(text.get_text())
    if undrawn:
        log.warning(
            f"No installed font can draw {listing(sorted(undrawn), 3)} in a plot. Install one, "
            "such as Noto Sans CJK, and delete matplotlib's cache folder so that it is found."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure.savefig(target, **options)


@cache
def _family_with(letter: str) -> str | None:
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: (font.name, font.fname))
    # The Last Resort font claims every letter, and draws a box for each.
    real = (font for font in fonts if "Last Resort" not in font.name)
    return next((font.name for font in real if letter in _letters_of(font.fname)), None)


@cache
def _letters_of(file: str) -> frozenset[str]:
    with suppress(OSError, RuntimeError):  # A font that was removed, or that has only bitmaps.
        return frozenset(map(chr, font_manager.get_font(file).get_charmap()))
    return frozenset()
