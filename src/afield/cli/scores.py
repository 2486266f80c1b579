"""The tables that `evaluate`, `train` and `crossval` share."""

from collections.abc import Iterable, Mapping
from typing import Any

from afield.cli.output import percent, print_table
from afield.views.outcomes import headline, score_cells, with_interval
from afield.views.tables import printable

_BY_CLASS = ("sensitivity", "specificity", "precision")
_MOST_WARNINGS, _MOST_CLASSES = 8, 20


def print_scores(
    scores: Mapping[str, Any], title: str, more: Mapping[str, Mapping[str, str]] | None = None
) -> None:
    """The fields of an `Evaluation`, a row for each domain. `more` has columns to add, by title."""
    more = more or {}
    rows = [[*row, *(column[row[0]] for column in more.values())] for row in score_cells(scores)]
    print_table((title, "images", *headline(scores).values(), *more), rows)
    print("Brackets show 95% intervals.")


def print_classes(domain: str, classes: Mapping[str, Any]) -> None:
    """Of many classes, those with the lowest sensitivity."""
    present = (name for name, row in classes.items() if row["images"])
    hardest = sorted(present, key=lambda name: classes[name]["sensitivity"])[:_MOST_CLASSES]
    shown = hardest if len(classes) > _MOST_CLASSES else list(classes)
    first = next(iter(classes.values()))
    keys = [key for key in (*_BY_CLASS, "f1", "average_precision") if key in first]
    rows = [
        (
            name,
            f"{classes[name]['images']:,}",
            *(with_interval(classes[name][k], classes[name]["interval"][k]) for k in keys),
        )
        for name in shown
    ]
    print()
    print_table((f"class, on {domain}", "images", *(k.replace("_", " ") for k in keys)), rows)
    if len(shown) < len(classes):
        print(f"Showing the lowest sensitivities of {len(classes):,} classes. --json has all.")


def print_robustness(table: Mapping[str, Any] | None) -> None:
    if table is None:
        return
    rows = [
        (name, *(f"{percent(x)} ({100 * (x - table['clean']):+.1f})" for x in levels.values()))
        for name, levels in table["corrupted"].items()
    ]
    print(f"\nBalanced accuracy on {table['images']:,} images: {percent(table['clean'])}.")
    print_table(("after this change", "mild", "strong"), rows)


def print_warnings(warnings: Iterable[str]) -> None:
    warnings = list(warnings)
    for warning in warnings[:_MOST_WARNINGS]:
        print(printable(warning))
    if len(warnings) > _MOST_WARNINGS:
        print(f"And {len(warnings) - _MOST_WARNINGS:,} more warnings: see the report.")
