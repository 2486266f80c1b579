"""The page of pictures that `check --deep` writes."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from afield.audit.deep import Finding, NearDuplicate, SuspectLabel
from afield.audit.report import DataReport
from afield.data.catalogue import Catalogue
from afield.data.checks.consistency import Duplicate
from afield.data.images.preprocess import Preprocessing
from afield.data.images.read import read_image
from afield.data.problems import Problem, condense
from afield.data.stores import FileStore
from afield.storage.outputs import OutputFile
from afield.views.pages import image_url, render_page

_MOST_SHOWN = 90
# A picture's longer side: the largest of these at which all of them fit the page's pixels.
_SIDES, _PAGE_PIXELS = (2048, 1024, 512), 10**8
_SECTIONS = {
    "conflicting_labels": (
        "Identical files under different labels",
        "Keep the one whose label is right.",
    ),
    "duplicate_across_domains": (
        "Identical files in different domains",
        "They inflate the score when one of the domains is held out. Keep each in one domain.",
    ),
    "near_duplicate": (
        "Near-duplicates",
        "Pairs across splits, domains or classes come first. Training keeps the others "
        "on one side of the validation split.",
    ),
    "suspect_label": (
        "Suspect labels",
        "A classifier trained on the other images disagrees with these labels. The likeliest "
        "mistakes come first; some are only hard images.",
    ),
    "shortcut": ("Shortcuts", "A simple property of the images gives a class away."),
}


def write_page(
    output: OutputFile,
    report: DataReport,
    findings: list[Finding],
    catalogue: Catalogue,
    how: Preprocessing,
) -> None:
    """One HTML file with the pictures of the first findings of each kind."""
    shown = [*_duplicates(report, catalogue), *findings]
    by_kind = {kind: [each for each in shown if each[0].kind == kind] for kind in _SECTIONS}
    count = sum(len(images) for found in by_kind.values() for _, images in found[:_MOST_SHOWN])
    side = next((side for side in _SIDES if count * side**2 <= _PAGE_PIXELS), _SIDES[-1])

    def picture(index: int) -> dict[str, str | None]:
        name, is_file = catalogue.name(index), isinstance(catalogue.store, FileStore)
        reading: dict[str, Any] = {"intensity": how.intensity, "channels": how.channels}
        image = read_image(catalogue.source(index), min_size=side, name=name, **reading)
        image.thumbnail((side, side))
        return {
            "url": image_url(image, "jpeg"),
            "label": catalogue.label(index),
            "name": catalogue.key(index) if is_file else name,
            "file": Path(name).absolute().as_uri() if is_file else None,
        }

    sections: list[dict[str, Any]] = []
    for kind, (title, about) in _SECTIONS.items():
        entries = [
            {"heading": _heading(problem), "pictures": list(map(picture, images))}
            for problem, images in by_kind[kind][:_MOST_SHOWN]
        ]
        total = len(by_kind[kind])
        sections.append({"title": title, "about": about, "total": total, "entries": entries})
    others = condense(problem for problem in report.problems if problem.kind not in _SECTIONS)
    values = {"report": report, "counts": report.count_table(), "sections": sections}
    output.write(render_page("check.html", title="afield check", others=others, **values))


def _duplicates(report: DataReport, catalogue: Catalogue) -> list[tuple[Problem, list[int]]]:
    """Each set of identical files, with the first few of its images. A path may be listed twice."""
    found = [each for each in report.problems if isinstance(each, Duplicate)]
    indices = defaultdict(list)
    for index in range(len(catalogue) if found else 0):
        indices[catalogue.name(index)].append(index)
    paths = (dict.fromkeys([each.path, *each.others]) for each in found)
    images = ([index for path in own for index in indices[path]][:4] for own in paths)
    return list(zip(found, images, strict=True))


def _heading(problem: Problem) -> str:
    if isinstance(problem, Duplicate):
        return ""
    if isinstance(problem, NearDuplicate):
        return f"Differ in {' and '.join(problem.across)}" if problem.across else "Within a class"
    if isinstance(problem, SuspectLabel):
        return f"Looks like {problem.suggested}"
    return problem.message
