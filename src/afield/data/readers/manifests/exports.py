"""Named readers for the JSON that labelling tools export. Each gives one record per image."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from afield.data.images.formats import has_image_suffix

Record = dict[str, Any]


class Export(NamedTuple):
    """A format. `fits` looks at a file's first JSON object, and `records` reads any of them."""

    name: str
    fits: Callable[[Record], bool]
    records: Callable[[Record], Iterable[Record]]


def _coco(document: Record) -> Iterator[Record]:
    names = {category["id"]: category["name"] for category in document["categories"]}
    labels = defaultdict(set)
    for annotation in document.get("annotations") or ():
        labels[annotation["image_id"]].add(names[annotation["category_id"]])
    for image in document["images"]:
        about = {key: value for key, value in image.items() if key != "file_name"}
        yield about | {"path": image["file_name"], "label": sorted(labels[image["id"]])}


def _label_studio(task: Record) -> Iterator[Record]:
    """The annotation marked as ground truth, or else the last. Each question is a column."""
    done = [
        each for each in task["annotations"] if each["result"] and not each.get("was_cancelled")
    ]
    chosen = [each for each in done if each.get("ground_truth")] or done
    answers: dict[str, list[str]] = {}
    for result in chosen[-1]["result"] if chosen else ():
        kind = result.get("type", "")
        if kind in ("choices", "taxonomy") or kind.endswith("labels"):
            given = (v[-1] if isinstance(v, list) else v for v in result["value"][kind])
            answers[result["from_name"]] = sorted({*answers.get(result["from_name"], ()), *given})
    yield task["data"] | {f"{ANSWER}{question}": given for question, given in answers.items()}


def _fiftyone(document: Record) -> Iterator[Record]:
    classes = document.get("classes") or []
    known = set(classes)

    def name(target: Any) -> Any:
        target = target["label"] if isinstance(target, dict) else target
        is_number = classes and target not in known and str(target).removesuffix(".0").isdecimal()
        return classes[int(float(target))] if is_number else target

    for image, given in document["labels"].items():
        targets = given if isinstance(given, list) else [given]
        yield {"path": image, "label": sorted({name(t) for t in targets if t is not None})}


def _fiftyone_samples(document: Record) -> Iterator[Record]:
    for sample in document["samples"]:
        fields = {key: value for key, value in sample.items() if isinstance(value, dict)}
        answers = {f"{ANSWER}{key}": v["label"] for key, v in fields.items() if "label" in v}
        yield {key: value for key, value in sample.items() if key not in fields} | answers


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


# Marks a column that holds an annotator's answer. If there is just one, it is the label.
ANSWER = "\0"

EXPORTS = (
    Export(
        "a COCO file",
        lambda first: _is_list_of_objects(first.get("images")) and "categories" in first,
        _coco,
    ),
    Export(
        "a Label Studio export",
        lambda first: isinstance(first.get("data"), dict) and "annotations" in first,
        _label_studio,
    ),
    Export("a FiftyOne export", lambda first: isinstance(first.get("labels"), dict), _fiftyone),
    Export(
        "a FiftyOne export",
        lambda first: _is_list_of_objects(first.get("samples")),
        _fiftyone_samples,
    ),
    Export(
        "a mapping from files to labels",
        lambda first: bool(first) and all(map(has_image_suffix, first)),
        lambda document: _fiftyone({"labels": document}),
    ),
)
