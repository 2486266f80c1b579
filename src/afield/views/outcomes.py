"""Results as text, the same in the terminal, on the pages and in a notebook."""

from collections.abc import Mapping, Sequence
from typing import Any

from afield.data.problems import counted

HEADLINE = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "macro_f1": "macro-F1",
    "auroc": "AUROC",
}
_OUTCOMES = {
    "gain": "",
    "unclear": "With so few labels, that gain may be chance.",
    "no gain": "Nothing was gained on these labels. Label more, or keep the original model.",
    "chance": (
        "Nothing was gained: that is no better than guessing. Do not use this model here. Check "
        "the labels, or label many more and train on them."
    ),
    "unmeasured": (
        "The gain cannot be measured without two labels each of two classes, from different "
        "groups if there are groups."
    ),
}
_BASES = {
    "stated": "The head was refitted for the mix of classes that you stated.",
    "assumed": (
        "The head was refitted on the assumption that the classes are as common as at the sources."
    ),
    "estimated": "Only the head's bias was moved, for the mix of classes that was estimated.",
}


def with_interval(value: float | None, ends: Sequence[float] | None) -> str:
    """Such as "82.1% (75-88)"."""
    if value is None:
        return "-"
    return f"{value:.1%} ({100 * ends[0]:.0f}-{100 * ends[1]:.0f})" if ends else f"{value:.1%}"


def score_cells(scores: Mapping[str, Any]) -> list[list[str]]:
    """From the fields of an `Evaluation`: each domain's name, size and headline figures."""
    rows = []
    for name in scores.get("accuracy", ()):
        ends, groups = (scores.get(key, {}).get(name) for key in ("interval", "groups"))
        figures = (
            with_interval(scores.get(key, {}).get(name), (ends or {}).get(key)) for key in HEADLINE
        )
        images = f"{scores['images'][name]:,}" + (f" in {groups:,} group(s)" if groups else "")
        rows.append([name, images, *figures])
    return rows


def verdict_sentence(found: Mapping[str, Any]) -> str:
    drawn = f" (of {found['listed']:,})" * (found["listed"] > found["images"] + found["unreadable"])
    start = f"{found['verdict'].capitalize()}: this batch of {counted(found['images'], 'image')}"
    if found["verdict"] == "familiar":
        return f"{start}{drawn} is like those that the model was fitted on."
    return (
        f"{start}{drawn} differs from those that the model was fitted on, so its accuracy and "
        "confidences cannot be taken on trust here."
    )


def adapted_sentences(about: Mapping[str, Any]) -> list[str]:
    changed = (
        f"{about['changed']:.1%} of the {about['images']:,} unlabelled images got a new answer."
    )
    if "labels" not in about:
        unknown = "Without labels, there is no telling whether the new answers are better."
        return [f"{_BASES[about['class_mix_basis']]} {changed}", unknown]
    what = "The backbone was tuned" if about["tuned"] else "The head was refitted"
    found = [f"{what} on {sum(about['labels'].values()):,} labels. {changed}"]
    if about["outcome"] != "unmeasured":
        scores = about["cross_validation"]
        before, after = (
            with_interval(scores[k], scores["interval"][k]) for k in ("before", "after")
        )
        found.append(
            f"Balanced accuracy, cross-validated on {scores['images']:,} labels, with 95% "
            f"intervals: {before} before, {after} after. The gain is {_gain(scores)}."
        )
    found.append(_OUTCOMES[about["outcome"]])
    if tuning := about["tuning"]:
        kept = "kept" if about["tuned"] else "not kept"
        found.append(
            f"Tuning the backbone gained {_gain(tuning)} on the head alone, and was {kept}."
        )
    return [sentence for sentence in found if sentence]


def promise_sentence(about: Mapping[str, Any]) -> str:
    """What a decision rule was chosen to keep to."""
    parts = [
        f"at least {100 * share:g}% of '{name}' is found" for name, share in about["recall"].items()
    ]
    if len(parts) > 1 or (parts and about["max_error"]):
        parts[-1] += " or marked for review"
    if about["max_error"]:
        parts.append(
            f"at most {100 * about['max_error']:g}% of the answers that are not marked for review "
            "are wrong"
        )
    return (
        f"With {100 * about['confidence']:g}% confidence, on images drawn as the labelled ones "
        f"were, {' and '.join(parts)}."
    )


def cost_rows(about: Mapping[str, Any]) -> list[tuple[str, float | None, float | None]]:
    """What a rule costs: each figure without it and with it."""
    both = about["before"], about["after"]
    rows = [
        (f"{figure} of {name}", *(each["by_class"][name][figure] for each in both))
        for name in about["recall"]
        for figure in ("sensitivity", "specificity", "precision")
    ]
    titles = {"review": "marked for review", "error": "wrong, of the others"}
    if not about["after"]["review"] and not about["max_error"]:
        titles = {"error": "wrong"}
    titles["balanced_accuracy"] = "balanced accuracy"
    return rows + [(title, both[0][key], both[1][key]) for key, title in titles.items()]


def _gain(scores: Mapping[str, Any]) -> str:
    ends = scores["interval"]["gain"]
    between = f" ({100 * ends[0]:+.0f} to {100 * ends[1]:+.0f})" if ends else ""
    return f"{100 * scores['gain']:+.1f} points{between}"
