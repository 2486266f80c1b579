"""Results as text, the same in the terminal, on the pages and in a notebook."""

from collections.abc import Mapping, Sequence
from typing import Any

from afield.data.problems import counted
from afield.errors import listing

HEADLINE = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "macro_f1": "macro-F1",
    "auroc": "AUROC",
}
_MULTI_LABEL = {
    "average_precision": "average precision",
    "macro_f1": "macro-F1",
    "auroc": "AUROC",
    "accuracy": "all labels right",
}
_ADVICE = {
    "use": "use the adapted model",
    "keep": "keep the current model",
    "label more": "label more",
}
_MOST_CLASSES = 20
NOTHING_TO_COMPARE = "a zero-shot model has no training images, so every site is new to it."


def with_interval(value: float | None, ends: Sequence[float] | None) -> str:
    """Such as "82.1% (75-88)"."""
    if value is None:
        return "-"
    return f"{value:.1%} ({100 * ends[0]:.0f}-{100 * ends[1]:.0f})" if ends else f"{value:.1%}"


def headline(scores: Mapping[str, Any]) -> dict[str, str]:
    """The titles of the main figures of an `Evaluation`, by field."""
    return _MULTI_LABEL if "average_precision" in scores else HEADLINE


def score_cells(scores: Mapping[str, Any]) -> list[list[str]]:
    """From the fields of an `Evaluation`: each domain's name, size and headline figures."""
    rows = []
    for name in scores.get("accuracy", ()):
        ends, groups = (scores.get(key, {}).get(name) for key in ("interval", "groups"))
        figures = (
            with_interval(scores.get(key, {}).get(name), (ends or {}).get(key))
            for key in headline(scores)
        )
        images = f"{scores['images'][name]:,}" + (f" in {groups:,} group(s)" if groups else "")
        rows.append([name, images, *figures])
    return rows


def verdict_sentence(found: Mapping[str, Any]) -> str:
    if found["limit"] is None:
        return f"Shifted: {NOTHING_TO_COMPARE}"
    drawn = f" (of {found['listed']:,})" * (found["listed"] > found["images"] + found["unreadable"])
    start = f"{found['verdict'].capitalize()}: this batch of {counted(found['images'], 'image')}"
    known = "the images that the model was " + ("adapted to" if found["adapted"] else "trained on")
    if found["verdict"] == "familiar":
        return f"{start}{drawn} is like {known}."
    return f"{start}{drawn} differs from {known}, so its accuracy here may differ too."


def adapted_sentences(about: Mapping[str, Any]) -> list[str]:
    changed = (
        f"{about['changed']:.1%} of the site's {about['images']:,} images got a new prediction."
    )
    if "labels" not in about:
        what = "The head was refitted for the class prior that you stated."
        if about["class_mix_basis"] != "stated":
            what = (
                "Without labels or --mix, a shift cannot be told from a commoner class, so only "
                "what is safe for any class prior was corrected."
            )
        return [f"{what} {changed}", "Only labels can tell whether the model is better."]
    what = "The backbone was tuned" if about["tuned"] else "The head was refitted"
    found = [f"{what} on {counted(sum(about['labels'].values()), 'label')}. {changed}"]
    if added := about.get("added_classes"):
        found.append(f"It has learnt to predict {listing(added)}.")
    if tuning := about["tuning"]:
        found.append(
            f"On {tuning['images']:,} held-out labels, tuning scored {tuning['after']:.1%} and the "
            f"head alone {tuning['before']:.1%}."
        )
    if about["outcome"] != "unmeasured":
        scores = about["cross_validation"]
        ends = scores["interval"]
        before, after = (with_interval(scores[key], ends[key]) for key in ("before", "after"))
        found.append(
            f"Balanced accuracy at the site, with 95% intervals: {before} before, {after} after. "
            f"The gain is {100 * scores['gain']:+.1f} points ({100 * ends['gain'][0]:+.0f} to "
            f"{100 * ends['gain'][1]:+.0f})."
        )
    return [*found, f"{about['reason']} Advice: {_ADVICE[about['advice']]}."]


def guarantee_sentence(about: Mapping[str, Any]) -> str:
    """What a decision rule guarantees, from its `about`."""
    recalls, alarms = about.get("recall") or {}, about.get("false_alarms") or {}
    error, given = about.get("max_error"), about.get("given_thresholds") or {}
    can_review = error or (len({*recalls, *alarms, *given}) > 1 and not about.get("multi_label"))
    parts = [
        f"at least {100 * rate:g}% of '{name}' is found"
        + " or marked for review" * bool(can_review)
        for name, rate in recalls.items()
    ]
    parts += [
        f"at most {100 * rate:g}% of the other classes is taken for '{name}'"
        for name, rate in alarms.items()
    ]
    if error:
        parts.append(
            f"at most {100 * error:g}% of the predictions that are not marked for review are wrong"
        )
    if rate := about.get("unknown"):
        parts.append(f"at most {100 * rate:g}% of the images of known classes are marked unknown")
    if not parts:
        return "Its thresholds were set by hand, so it guarantees nothing."
    of = "images drawn as the labelled ones were"
    if about.get("unit") == "groups":
        of = f"one image from each new group, drawn as the {about['groups']:,} labelled groups were"
    return f"With {100 * about['confidence']:g}% confidence, on {of}, {' and '.join(parts)}."


def unknown_sentence(marked: Mapping[str, Any]) -> str:
    """From one domain's `unknown` of an `Evaluation`."""
    kinds = (marked["known"], "of known classes"), (marked["others"], "of no class")
    parts = (
        f"{with_interval(x['fraction'], x['interval'])} of {counted(x['images'], 'image')} {kind}"
        for x, kind in kinds
        if x["images"]
    )
    return f"{' and '.join(parts)} are marked unknown."


def cost_rows(about: Mapping[str, Any]) -> list[tuple[str, float | None, float | None]]:
    """What a rule costs: each figure without it and with it."""
    both = about["before"], about["after"]
    rows = [
        (f"{figure} of {name}", *(each["by_class"][name][figure] for each in both))
        for name in about["thresholds"]
        for figure in ("sensitivity", "specificity", "precision")
    ]
    titles = {"review": "marked for review", "error": "wrong, of the others"}
    if not about["after"]["review"] and not about["max_error"]:
        titles = {"error": "wrong"}
    if about.get("unknown"):
        titles["known_marked"] = "known, but marked unknown"
        if about["after"]["others_marked"] is not None:
            titles["others_marked"] = "of no class, and marked unknown"
    titles["balanced_accuracy"] = "balanced accuracy"
    return rows + [(title, both[0][key], both[1][key]) for key, title in titles.items()]


def threshold_rows(rows: Sequence[Mapping[str, Any]]) -> list[list[str]]:
    """Each threshold with its recall and false alarms."""
    return [
        [
            f"{row['threshold']:.9g}",
            *(
                with_interval(x["value"], (x["low"], x["high"]))
                for x in (row["recall"], row["false_alarms"])
            ),
        ]
        for row in rows
    ]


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


def distilled_sentences(about: Mapping[str, Any]) -> list[str]:
    sources = f" and {about['source_images']:,} of the teacher's own" * bool(about["source_images"])
    own, teacher = (about["milliseconds"][name] for name in ("student", "teacher"))
    compared = f", against the teacher's {teacher:.1f} ms" if teacher else ""
    return [
        f"The student trained on {counted(about['trained_on'], 'given image')}{sources}. On "
        f"{counted(about['images'], 'other')} it agrees with the teacher in "
        f"{with_interval(about['agreement'], about['interval'])}. That is not its accuracy, "
        "which `afield evaluate` measures with labels.",
        f"A frame takes {own:.1f} ms in PyTorch on one CPU thread{compared}. An export is faster.",
    ]
