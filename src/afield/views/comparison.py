"""A paired comparison of two models as text, the same in the terminal and on the page."""

from collections.abc import Mapping
from typing import Any

from afield.views.outcomes import HEADLINE

_MOST_CLASSES = 20


def comparison_sentence(found: Mapping[str, Any], domain: str) -> str:
    low, high = found["balanced_accuracy"]["interval"] or (-1, 1)
    result = "higher" if low > 0 else "lower" if high < 0 else "not clearly different"
    return (
        f"On {found['images']:,} images of {domain}, the balanced accuracy is {result}. The model "
        f"corrects {found['fixed']:,} of the baseline's mistakes, and adds {found['broken']:,}."
    )


def comparison_rows(found: Mapping[str, Any]) -> list[list[str]]:
    """Name, baseline, model, gain and interval. Of many classes, those that lose most."""
    recalls = {f"recall of {name}": each["sensitivity"] for name, each in found["by_class"].items()}
    worst = sorted(recalls.items(), key=lambda item: item[1]["gain"])[:_MOST_CLASSES]
    return [
        [
            name,
            *(f"{each[side]:.1%}" for side in ("baseline", "model")),
            f"{100 * each['gain']:+.1f}",
            " to ".join(f"{100 * end:+.1f}" for end in each["interval"] or ()) or "-",
        ]
        for name, each in [*((title, found[key]) for key, title in HEADLINE.items()), *worst]
        if each
    ]
