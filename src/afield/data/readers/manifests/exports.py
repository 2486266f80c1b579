"""Named readers for what labelling tools export. Each gives one record per image."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from afield.data.images.formats import has_image_suffix
from afield.data.names import SEVERAL, name_key, part_named
from afield.data.readers.manifests.columns import likeliest_labels, may_be_label, peeked
from afield.data.readers.manifests.table import COCO, Manifest, Row, check_size
from afield.errors import AfieldError

Record = dict[str, Any]

LABEL_STUDIO = "a Label Studio export"
_FIFTYONE_FIELDS = {"label", "classifications", "detections", "polylines", "keypoints"}
_OWN_COLUMNS = {
    "id",
    "annotator",
    "annotationid",
    "createdat",
    "updatedat",
    "leadtime",
    "agreement",
}
_CHUNK = 2**20
_MAX_ATTRIBUTES = 100


class Export(NamedTuple):
    """A format. `fits` looks at a file's first JSON object, and `records` reads any of them."""

    name: str
    fits: Callable[[Record], bool]
    records: Callable[[Record], Iterable[Record]]


class Number(str):
    """A JSON number. It stays text, so that the label 1.0 does not become 1."""

    __slots__ = ()


class Annotation(tuple[tuple[str, ...], ...]):
    """What was annotated in one field. A label is a path through a taxonomy, most often of one."""

    __slots__ = ()


def with_plain_labels(records: list[Record]) -> list[str]:
    """Replace each `Annotation` by a list of names, in place, and return their fields.

    A name gets as much of its path as tells it from the others: `Bird/Other`, `Mammal/Other`.
    """
    paths: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for record in records:
        for field, value in record.items():
            if isinstance(value, Annotation):
                paths[field].update(value)
    for field, used in paths.items():
        ends = Counter(path[start:] for path in used for start in range(len(path)))
        names = {
            path: "/".join(
                next((path[-n:] for n in range(1, len(path)) if ends[path[-n:]] < 2), path)
            )
            for path in used
        }
        for record in records:
            value = record.get(field)
            record[field] = (
                sorted({names[path] for path in value}) if isinstance(value, Annotation) else None
            )
    return list(paths)


def _coco(document: Record) -> Iterator[Record]:
    categories = {category["id"]: category for category in document["categories"]}
    annotations = document.get("annotations") or ()
    used = {each["category_id"]: categories[each["category_id"]] for each in annotations}
    paths = {id: (str(c.get("supercategory") or ""), str(c["name"])) for id, c in used.items()}
    names, namesakes = Counter(path[1] for path in paths.values()), Counter(paths.values())
    labels = defaultdict(set)
    for annotation in annotations:
        parent, name = path = paths[id := annotation["category_id"]]
        if names[name] > 1:
            name = f"{parent}/{name}" if parent and namesakes[path] == 1 else f"{name} ({id})"
        labels[annotation["image_id"]].add(name)
    for image in document["images"]:
        about = {key: value for key, value in image.items() if key != "file_name"}
        yield about | {"path": image["file_name"], "label": sorted(labels[image["id"]])}


def _label_studio(task: Record) -> Iterator[Record]:
    """The annotation marked as ground truth, or else the last. Each question is a column."""
    done = [
        each for each in task["annotations"] if each["result"] and not each.get("was_cancelled")
    ]
    chosen = [each for each in done if each.get("ground_truth")] or done
    questions: dict[str, list[tuple[str, ...]]] = defaultdict(list)
    for result in chosen[-1]["result"] if chosen else ():
        kind = result.get("type", "")
        if kind in ("choices", "taxonomy") or kind.endswith("labels"):
            questions[result["from_name"]] += _label_studio_paths(result["value"][kind])
    imported = {f"data.{k}" if k in questions else k: v for k, v in task["data"].items()}
    yield imported | {name: Annotation(paths) for name, paths in questions.items()}


def _label_studio_min(row: Record) -> Iterator[Record]:
    """The imported data comes first, then `id`, the annotations, and `annotator`."""
    keys = list(map(name_key, row))
    questions = list(row)[keys.index("id") + 1 : keys.index("annotator")]
    # An `id` that was imported keeps its place, so the image may follow it.
    is_clear = not any(
        isinstance(row[key], str) and has_image_suffix(row[key]) for key in questions
    )
    yield row | {key: Annotation(_label_studio_paths(row[key])) for key in questions if is_clear}


def _label_studio_paths(value: Any) -> list[tuple[str, ...]]:
    """The labels in a choice, a list of choices, a taxonomy, or a list of regions."""
    if isinstance(value, dict):
        kinds = (key for key in value if key in ("choices", "taxonomy") or key.endswith("labels"))
        return [path for kind in kinds for path in _label_studio_paths(value[kind])]
    if isinstance(value, list):
        each = ([tuple(v)] if isinstance(v, list) else _label_studio_paths(v) for v in value)
        return [path for paths in each for path in paths]
    return [(str(value),)] if value else []


def _fiftyone(document: Record) -> Iterator[Record]:
    classes = document.get("classes") or []
    known = set(classes)

    def name(target: Any) -> Any:
        target = target["label"] if isinstance(target, dict) else target
        is_index = isinstance(target, Number) or target not in known
        if classes and is_index and str(target).removesuffix(".0").isdecimal():
            return classes[int(float(target))]
        return target

    for image, given in document["labels"].items():
        names = (name(target) for target in (given if isinstance(given, list) else [given]))
        yield {"path": image, "label": sorted({each for each in names if each is not None})}


def _fiftyone_samples(document: Record) -> Iterator[Record]:
    for sample in document["samples"]:
        record = {key: value for key, value in sample.items() if not isinstance(value, dict)}
        for key, value in sample.items():
            if key not in record and (lists := value.keys() & _FIFTYONE_FIELDS):
                labels = [value] if "label" in lists else value[lists.pop()] or ()
                record[key] = Annotation((each["label"],) for each in labels if each.get("label"))
        yield record


def is_flat_label_studio(columns: Iterable[str]) -> bool:
    """Whether these are the columns of Label Studio's CSV or JSON-MIN."""
    return {"id", "annotator", "annotationid"}.issubset(map(name_key, columns))


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


EXPORTS = (
    Export(
        COCO,
        lambda first: _is_list_of_objects(first.get("images")) and "categories" in first,
        _coco,
    ),
    Export(
        LABEL_STUDIO,
        lambda first: isinstance(first.get("data"), dict) and "annotations" in first,
        _label_studio,
    ),
    Export(LABEL_STUDIO, is_flat_label_studio, _label_studio_min),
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


def one_row_per_task(table: Manifest) -> Manifest:
    """The table with each task's newest annotation."""
    names = [name.strip() for name in table.header.cells]
    head, rows = peeked(_first_rows(table.rows, list(map(name_key, names)).index("id")))
    annotations = table.annotations
    if not annotations:  # A CSV does not say which columns were imported and which annotated.
        annotations = tuple(
            name
            for position, name in enumerate(names)
            if name_key(name) not in _OWN_COLUMNS
            and may_be_label(name, [row.cell(position) for row in head])
        )
        best = likeliest_labels(annotations)
        if list(map(name_key, best)) == ["choice"]:  # The name in Label Studio's template.
            annotations = best
    return table._replace(rows=rows, kind=LABEL_STUDIO, skips_blanks=True, annotations=annotations)


def _first_rows(rows: Iterable[Row], position: int) -> Iterator[Row]:
    """Ids start again in each project, so in joined exports the image must be the same too."""
    seen = set()
    for row in rows:
        task = (row.cell(position), *filter(has_image_suffix, row.cells))
        if task not in seen or not task[0]:
            seen.add(task)
            yield row


def cvat_table(path: Path, text: str) -> Manifest:
    """An image's label is its tags or, where no image has any, the labels of its shapes."""
    images = []
    for image in _images(path, text):
        tags = {each.get("label", "") for each in image.iterfind("tag")}
        shapes = {each.get("label", "") for each in image}
        about = {each.get("name", ""): each.text or "" for each in image.iterfind("tag/attribute")}
        images.append((image.get("name", ""), image.get("subset", ""), tags, shapes, about))
        check_size(path, rows=len(images))
    has_tags = any(tags for _, _, tags, _, _ in images)
    has_split = all(part_named(subset) for _, subset, *_ in images)
    own = ["path", "label", *["split"] * has_split]
    attributes = sorted({name for *_, about in images for name in about} - {*own})[:_MAX_ATTRIBUTES]
    # A project's export has a folder for each subset, and a task's has none.
    subsets = {s for s in {each[1] for each in images} if s and _is_folder(path, "images", s)}
    start = "images/" if _is_folder(path, "images") else ""
    rows = []
    for number, (name, subset, tags, shapes, about) in enumerate(images, 1):
        is_in_subset = subset in subsets and not os.path.isfile(path.parent / start / name)  # noqa: PTH113
        key = start + (f"{subset}/{name}" if is_in_subset else name)
        label = SEVERAL.join(sorted((tags if has_tags else shapes) - {""}))
        cells = [key, label, *[subset] * has_split, *(about.get(each, "") for each in attributes)]
        rows.append(Row(number, cells))
    return Manifest(Row(0, own + attributes), rows, "a CVAT export", skips_blanks=True)


def _is_folder(path: Path, *names: str) -> bool:
    return os.path.isdir(path.parent.joinpath(*names))  # noqa: PTH112 (Path's raises on bad names)


def _images(path: Path, text: str) -> Iterator[ElementTree.Element]:
    if "<!ENTITY" in text:  # Entities can expand without limit.
        raise AfieldError(f"{path} declares XML entities, which no export has. Export it again.")
    parser: ElementTree.XMLPullParser = ElementTree.XMLPullParser(("start", "end"))
    top = None
    try:
        for start in range(0, len(text), _CHUNK):
            parser.feed(text[start : start + _CHUNK])
            for event, element in parser.read_events():  # type: ignore[misc]
                assert isinstance(element, ElementTree.Element)
                top = top or element.tag
                if top != "annotations" or element.tag == "track":
                    raise _other_xml(path, top)
                if event == "end" and element.tag == "image":
                    yield element
                    element.clear()
        parser.close()
    except (ElementTree.ParseError, UnicodeError) as error:
        raise AfieldError(f"{path} is not valid XML: {error}. Export it again.") from error


def _other_xml(path: Path, top: str) -> AfieldError:
    known = {"annotations": "CVAT's XML for video", "annotation": "Pascal VOC's XML for one image"}
    return AfieldError(
        f"{path} is {known.get(top, f'XML with the root <{top:.40}>')}, which afield does not "
        "read. Export the labels as 'CVAT for images', COCO or CSV."
    )
