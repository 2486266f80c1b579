"""Writing the images of a benchmark's archives as `domain/class/image`."""

import json
from collections.abc import Sequence
from pathlib import Path

from afield.data.benchmarks.registry import Benchmark
from afield.data.images.formats import has_image_suffix
from afield.data.names import name_key
from afield.data.readers.archives import Allowance, Member, members
from afield.data.readers.walk import Parts, is_litter
from afield.errors import AfieldError, first_line, listing

CATEGORIES = frozenset(
    {"bird", "bobcat", "cat", "coyote", "dog", "empty", "opossum", "rabbit", "raccoon", "squirrel"}
)

Places = dict[str, set[tuple[str, str]]]


def arrange(benchmark: Benchmark, archives: Sequence[Path], left_out: set[str], root: Path) -> int:
    """Extract the images, except `left_out`, into the new folder `root`. Returns their number."""
    domains = {name_key(domain): domain for domain in benchmark.domains}
    annotated = {}
    if benchmark.annotated:
        annotated = annotated_places(archives, benchmark.domains, benchmark.max_unpacked_gib)
    allowance = Allowance(benchmark.max_unpacked_gib)
    count = 0
    for archive in archives:
        for parts, read in members(archive, allowance):
            if not has_image_suffix(parts[-1]) or any(map(is_litter, parts)):
                continue
            places: list[Parts] = [
                (*folders, parts[-1]) for folders in annotated.get(parts[-1], ())
            ]
            places = places or _from_domain_on(parts, domains)
            if kept := [place for place in places if "/".join(place) not in left_out]:
                content = read()
                count += sum(_write(root.joinpath(*place), content) for place in kept)
    if missing := [domain for domain in benchmark.domains if not (root / domain).is_dir()]:
        needs = "its images and its annotations" if benchmark.annotated else "every domain"
        raise AfieldError(
            f"Found no labelled images of {listing(missing)} in {listing(archives)}. "
            f"The benchmark {benchmark.name} needs {needs}; --archive may be repeated."
        )
    return count


def _from_domain_on(parts: Parts, domains: dict[str, str]) -> list[Parts]:
    """The path without the folders above its domain, which differ from copy to copy."""
    for depth in reversed(range(len(parts) - 2)):
        if domain := domains.get(name_key(parts[depth])):
            return [(domain, *parts[depth + 1 :])]
    return []


def _write(path: Path, content: bytes) -> bool:
    """Write an image unless it is there already. Another image of the same name is kept too."""
    path.parent.mkdir(parents=True, exist_ok=True)
    free, copies = path, 1
    while free.exists():
        if free.read_bytes() == content:
            return False
        copies += 1
        free = path.with_stem(f"{path.stem}-{copies}")
    free.write_bytes(content)
    return True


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
