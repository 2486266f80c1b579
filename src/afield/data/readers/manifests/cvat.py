"""CVAT's XML for images."""

import os
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

from afield.data.names import SEVERAL, part_named
from afield.data.readers.manifests.table import Manifest, Row, check_size
from afield.errors import AfieldError

_CHUNK = 2**20
_MAX_ATTRIBUTES = 100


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
