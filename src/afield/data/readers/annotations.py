"""Boxes, polygons and masks, from the files of YOLO, Pascal VOC, LabelMe and COCO."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from PIL import Image, ImageDraw

from afield.data.images.read import read_image
from afield.data.readers.manifests.table import MAX_BYTES
from afield.errors import AfieldError, first_line
from afield.files import read_bytes, read_text

_MAX_FILE_BYTES = 2**26
_POLYGON_SIDE, _MASK_SIDE = 128, 2048
_MOST_PARTS = 256  # A mask with more is kept as one region.
_YOLO_NAMES = ("data.yaml", "dataset.yaml", "classes.txt", "obj.names")


class Region(NamedTuple):
    """An annotated part of an image.

    Attributes:
        label: Its class, or None if the file names none.
        box: Left, top, right and bottom, as fractions of the upright image's width and height.
        mask: Booleans over the box, at any resolution. None if it fills the box.
    """

    label: str | None
    box: tuple[float, float, float, float]
    mask: np.ndarray | None = None


def read_sidecar(path: Path, names: Sequence[str] = ()) -> list[Region] | None:
    """The regions in one image's .txt, .xml or .json file. None if it is of another kind.

    `names` are the classes that YOLO's numbers stand for.
    """
    suffix = path.suffix.lower()
    if suffix not in (".txt", ".xml", ".json"):
        return None
    content = read_bytes(path, _MAX_FILE_BYTES)
    with _as_error(path):
        if suffix == ".txt":
            return _yolo(content.decode("utf-8-sig", "replace"), names)
        return _voc(content) if suffix == ".xml" else _labelme(content)


def yolo_names(root: Path, files: Sequence[str]) -> list[str]:
    """The classes in the list that is nearest the top, among these files below `root`."""
    import yaml

    lists = (name for name in files if name.rpartition("/")[2] in _YOLO_NAMES)
    for path in (root / name for name in sorted(lists, key=lambda name: name.count("/"))):
        text = read_text(path, 2**20, encoding=None)
        if path.suffix != ".yaml":
            return [line.strip() for line in text.splitlines() if line.strip()]
        with suppress(yaml.YAMLError, KeyError, TypeError, RecursionError):
            names = yaml.load(text, yaml.BaseLoader)["names"]  # Everything stays text.
            names = [names[str(n)] for n in range(len(names))] if isinstance(names, dict) else names
            if isinstance(names, list) and all(isinstance(name, str) for name in names):
                return names
    return []


def read_coco(path: Path) -> Iterator[tuple[str, list[Region]]]:
    """Each annotated image's file name and regions. Nothing, if it is other JSON."""
    if path.stat().st_size > MAX_BYTES:
        return
    content = read_bytes(path, MAX_BYTES)
    if not all(b'"%s"' % key in content for key in (b"file_name", b"category_id", b"bbox")):
        return
    with _as_error(path):
        document, by_image = json.loads(content), defaultdict(list)
        names = {each["id"]: str(each["name"]) for each in document["categories"]}
        for each in document["annotations"]:
            if each.get("bbox"):
                by_image[each["image_id"]].append(each)
        for image in document["images"]:
            if image["id"] in by_image and image.get("width") and image.get("height"):
                size = image["width"], image["height"]
                regions = [_coco(x, names[x["category_id"]], size) for x in by_image[image["id"]]]
                yield str(image["file_name"]), regions


def read_mask(path: Path) -> list[Region]:
    """A region for each connected part that is not black."""
    from scipy import ndimage

    # Naming the channels keeps a transparent background from turning white.
    image = read_image(path, intensity="stretch", min_size=_MASK_SIDE, channels=(1, 2, 3))
    values = np.asarray(image).max(axis=2)
    is_lossy = path.suffix.lower() in (".jpg", ".jpeg")
    parts, count = ndimage.label(values > values.max() // 2 * is_lossy, np.ones((3, 3)))
    parts = parts if count <= _MOST_PARTS else np.sign(parts)
    height, width = parts.shape
    return [
        Region(
            None,
            (xs.start / width, ys.start / height, xs.stop / width, ys.stop / height),
            parts[ys, xs] == number,
        )
        for number, (ys, xs) in enumerate(ndimage.find_objects(parts), 1)
    ]


@contextmanager
def _as_error(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        SyntaxError,
        RecursionError,
    ) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise AfieldError(f"Cannot read the boxes in {path}: {cause}. Correct it.") from error


def _yolo(text: str, names: Sequence[str]) -> list[Region] | None:
    """A line is a class, then a centre and a size, or the corners of a polygon."""
    regions: list[Region] = []
    for number, line in enumerate(text.splitlines(), 1):
        if not (cells := line.split()):
            continue
        try:
            kind, values = int(cells[0]), [float(cell) for cell in cells[1:]]
        except ValueError:
            kind, values = -1, []
        if len(values) < 4 or kind < 0 or not all(-0.5 <= value <= 1.5 for value in values):
            if not regions:
                return None
            raise ValueError(f"line {number} is not a class and then fractions of the image")
        label = names[kind] if kind < len(names) else f"class {kind}"
        if len(values) < 6 or len(values) % 2:  # A confidence or key points may follow a box.
            x, y, width, height = values[:4]
            values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        regions.append(_shape(label, [values], (1, 1)))
    return regions


def _voc(content: bytes) -> list[Region] | None:
    if b"<annotation" not in content or b"<size" not in content:
        return None
    if b"<!ENTITY" in content or b"\0" in content:  # Entities can expand without limit.
        raise ValueError("it declares XML entities")
    top = ElementTree.fromstring(content)

    def numbers(element: ElementTree.Element, parent: str, names: str) -> list[float]:
        return [float(element.findtext(f"{parent}/{name}", "")) for name in names.split()]

    size = numbers(top, "size", "width height")
    return [
        _shape(x.findtext("name", "").strip(), [numbers(x, "bndbox", "xmin ymin xmax ymax")], size)
        for x in top.iterfind("object")
    ]


def _labelme(content: bytes) -> list[Region] | None:
    if b'"shapes"' not in content or b'"imageWidth"' not in content:
        return None
    document, regions = json.loads(content), []
    for shape in document["shapes"]:
        points = shape["points"]
        if shape.get("shape_type") == "circle":
            radius = math.dist(*points)
            points = [np.subtract(points[0], radius), np.add(points[0], radius)]
        size = document["imageWidth"], document["imageHeight"]
        regions.append(_shape(str(shape["label"] or ""), [points], size))
    return regions


def _coco(annotation: dict[str, Any], label: str, size: Sequence[float]) -> Region:
    polygons = annotation.get("segmentation")
    if not polygons or not isinstance(polygons, list) or not all(polygons):
        x, y, width, height = map(float, annotation["bbox"])
        polygons = [[x, y, x + width, y + height]]
    return _shape(label, polygons, size)


def _shape(label: str, outlines: Sequence[Any], size: Sequence[float]) -> Region:
    """From the corners of polygons, or two of a box, in the pixels of an image of `size`."""
    extent = np.array(size, float)
    if not (np.isfinite(extent) & (extent > 0)).all():
        raise ValueError("the image's width or height is not a positive number")
    outlines = [(np.array(x, float).reshape(-1, 2) / extent).clip(0, 1) for x in outlines]
    points = np.concatenate(outlines)
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a number")
    low, high, mask = points.min(axis=0), points.max(axis=0), None
    if min(map(len, outlines)) > 2 and (high > low).all():
        canvas = Image.new("1", (_POLYGON_SIDE, _POLYGON_SIDE))
        for outline in outlines:
            corners = (outline - low) / (high - low) * (_POLYGON_SIDE - 1)
            ImageDraw.Draw(canvas).polygon(corners.ravel().tolist(), 1)
        mask = np.asarray(canvas)
    return Region(label or None, (*low.tolist(), *high.tolist()), mask)
