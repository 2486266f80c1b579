"""Terra Incognita's domains and classes, from the annotations of Caltech Camera Traps."""

import json
from collections.abc import Sequence
from pathlib import Path

from afield.data.readers.archives import Allowance, Member, members
from afield.data.readers.walk import is_litter
from afield.errors import AfieldError, first_line

CATEGORIES = frozenset(
    {"bird", "bobcat", "cat", "coyote", "dog", "empty", "opossum", "rabbit", "raccoon", "squirrel"}
)

Places = dict[str, set[tuple[str, str]]]


def annotated_places(archives: Sequence[Path], domains: Sequence[str], max_gib: float) -> Places:
    """Per file name, each (domain, class) that it belongs to. Empty without annotations."""
    places: Places = {}
    # The annotations are in the smallest archive, so the large one is not read twice.
    for archive in sorted(archives, key=lambda path: path.stat().st_size):
        for member in members(archive, Allowance(max_gib)):
            if member.parts[-1].endswith(".json") and not any(map(is_litter, member.parts)):
                _add_annotations(archive, member, domains, places)
        if places:
            break
    return places


def _add_annotations(archive: Path, member: Member, domains: Sequence[str], places: Places) -> None:
    try:
        document = json.loads(member.read())
        categories = {category["id"]: category["name"] for category in document["categories"]}
        images = {image["id"]: image for image in document["images"]}
        for annotation in document["annotations"]:
            image, category = images[annotation["image_id"]], categories[annotation["category_id"]]
            domain = f"location_{image['location']}"
            if domain in domains and category in CATEGORIES:
                places.setdefault(Path(image["file_name"]).name, set()).add((domain, category))
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise AfieldError(
            f"{'/'.join(member.parts)} in {archive} is not a file of COCO annotations "
            f"({first_line(error)}). Give the archives as they are published."
        ) from error
