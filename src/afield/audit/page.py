"""The page of pictures that `check --deep` writes."""

from typing import TYPE_CHECKING, Any

from afield.audit.findings import NearDuplicate, SuspectLabel
from afield.audit.report import DataReport
from afield.data.catalogue import Catalogue
from afield.data.images.preprocess import Preprocessing
from afield.data.problems import Problem, condense
from afield.data.stores import FileStore
from afield.storage.outputs import OutputFile
from afield.views.pages import image_url, render_page

if TYPE_CHECKING:
    from afield.audit.deep import Finding

PICTURE_SIZE = 192
_MOST_CARDS = 90
_SECTIONS = {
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
    findings: list["Finding"],
    catalogue: Catalogue,
    how: Preprocessing,
) -> None:
    """One HTML file with the pictures of the first findings of each kind."""

    def picture(index: int) -> dict[str, str]:
        image = how.read(catalogue.source(index), catalogue.name(index))
        image.thumbnail((PICTURE_SIZE, PICTURE_SIZE))
        is_file = isinstance(catalogue.store, FileStore)
        name = catalogue.key(index) if is_file else catalogue.name(index)
        label = catalogue.classes[catalogue.label_ids[index]]
        return {"url": image_url(image, "jpeg"), "label": label, "name": name}

    sections: list[dict[str, Any]] = []
    for kind, (title, about) in _SECTIONS.items():
        found = [finding for finding in findings if finding.problem.kind == kind]
        cards = [
            {"heading": _heading(problem), "pictures": list(map(picture, images))}
            for problem, images in found[:_MOST_CARDS]
        ]
        sections.append({"title": title, "about": about, "total": len(found), "cards": cards})
    others = condense(problem for problem in report.problems if problem.kind not in _SECTIONS)
    values = {"report": report, "counts": report.count_table(), "sections": sections}
    output.write(render_page("check.html", title="afield check", others=others, **values))


def _heading(problem: Problem) -> str:
    if isinstance(problem, NearDuplicate):
        return f"Differ in {' and '.join(problem.across)}" if problem.across else "Within a class"
    if isinstance(problem, SuspectLabel):
        return f"Looks like {problem.suggested}"
    return problem.message
