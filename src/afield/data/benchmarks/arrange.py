"""Writing the images of a benchmark's archives as `domain/class/image`."""

from collections.abc import Sequence
from pathlib import Path

from afield.data.benchmarks.camera_traps import annotated_places
from afield.data.benchmarks.registry import Benchmark
from afield.data.images.formats import has_image_suffix
from afield.data.names import name_key
from afield.data.readers.archives import Allowance, members
from afield.data.readers.walk import Parts, is_litter
from afield.errors import AfieldError, listing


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
