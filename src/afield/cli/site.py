"""`afield site` and its subcommands."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from afield.cli import flags
from afield.cli.calibrate import Confidence, FalseAlarms, MaxError, Recall, Threshold, Unknown
from afield.cli.evaluate import Require, finish_evaluation
from afield.cli.output import print_json, print_table, quoted
from afield.cli.serve import stopping_cleanly
from afield.data.problems import counted
from afield.errors import listing
from afield.views.outcomes import guarantee_sentence
from afield.views.tables import printable

if TYPE_CHECKING:
    from afield.site.fitting import SiteUpdate
    from afield.site.site import Site

site = typer.Typer(
    name="site",
    help="Keep a site's images, labels and model versions, and label in a browser.",
    no_args_is_help=True,
    rich_markup_mode=None,
)
Folder = Annotated[Path, typer.Argument(metavar="SITE", help="The site's folder.")]
_PURPOSES = "fit, calibration or test"


def _open(folder: Path, device: str | None = None, method: str | None = None) -> "Site":
    from afield.site.site import Site

    return Site(folder, device=device or "auto", method=method)


@site.command()
def init(
    run: flags.Model,
    images: flags.Images,
    out: Path = flags.option("SITE", "Folder for the new site.", ...),
    seed: int = flags.option("N", "Random seed for drawing images.", 0),
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    set: flags.Set = None,
    json: flags.Json = False,
) -> None:
    """Create a site from a model and unlabelled images."""
    from afield.site.site import Site

    options: dict[str, Any] = {"device": device or "auto", "method": method}
    _print_status(Site.create(run, images, out, seed=seed, set=set, **options), out, json)


@site.command("open")
def open_site(
    folder: Folder,
    host: str = flags.option("ADDRESS", "0.0.0.0 lets phones and other machines in.", "127.0.0.1"),
    port: int = flags.option("N", "0 takes a free port.", 8000),
    token: str | None = typer.Option(
        None, metavar="TEXT", envvar="AFIELD_TOKEN", help="Default: a random one, if one is needed."
    ),
    allow_host: list[str] | None = flags.option("NAME", "Another host name to accept. Repeatable."),
    no_browser: bool = flags.switch("--no-browser", "Only print the link."),
    device: flags.Device = None,
    method: flags.OwnMethod = None,
) -> None:
    """Start the web app, to label, test and download."""
    from afield.site.server import serve_site

    browser = not no_browser and sys.stderr.isatty() and "SSH_CONNECTION" not in os.environ
    with stopping_cleanly():
        serve_site(_open(folder, device, method), host, port, token, allow_host or (), browser)


@site.command()
def status(folder: Folder, json: flags.Json = False) -> None:
    """Show the site's images, labels, versions and tests."""
    _print_status(_open(folder), folder, json)


@site.command()
def add(
    folder: Folder,
    images: flags.Images,
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    set: flags.Set = None,
    json: flags.Json = False,
) -> None:
    """Add images. Those that the site has already are not read again."""
    added = _open(folder, device, method).add(images, set=set)
    _print(json, {"added": added}, f"Added {counted(added, 'image')}.")


@site.command()
def relocate(folder: Folder, images: flags.Images, json: flags.Json = False) -> None:
    """Find images that were moved or renamed, by their content."""
    missing = _open(folder).relocate(images)
    text = f"Still missing: {counted(len(missing), 'image')}, last at {listing(missing, 3)}."
    _print(json, {"missing": missing}, text if missing else "Every image has been found.")


@site.command()
def query(
    folder: Folder,
    count: int = flags.option("N", "How many images to draw.", 20),
    purpose: str = flags.option("NAME", f"What their labels are for: {_PURPOSES}.", "fit"),
    page: Path | None = flags.option("FILE.html", "Also write a labelling page to send by mail."),
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Draw images to label elsewhere, and print their paths."""
    paths = _open(folder).query(count, purpose, page=page, overwrite=overwrite)
    _print(json, paths, *paths)


@site.command("import")
def import_labels(
    folder: Folder,
    data: flags.Data,
    purpose: str = flags.option("NAME", f"For images that were not drawn: {_PURPOSES}.", "fit"),
    random: bool = flags.switch("--random", "Those images are a random sample of the site."),
    add_class: list[str] | None = flags.option("NAME", "A label that is a new class. Repeatable."),
    set: flags.Set = None,
    json: flags.Json = False,
) -> None:
    """Store labels from a table or from class folders."""
    how: dict[str, Any] = {"purpose": purpose, "random": random, "add_class": add_class or ()}
    count = _open(folder).import_labels(data, set=set, **how)
    _print(json, {"imported": count}, f"Stored the labels of {counted(count, 'image')}.")


@site.command("export")
def export_labels(
    folder: Folder,
    output: Path = flags.option("FILE.csv", "The file to write.", ...),
    purpose: str | None = flags.option("NAME", f"Only these labels: {_PURPOSES}."),
    overwrite: flags.Overwrite = False,
) -> None:
    """Write the labels as a table. For the model, use `afield export SITE`."""
    _open(folder).export_labels(output, purpose=purpose, overwrite=overwrite)
    print(f"Wrote {printable(output)}.")


@site.command()
def update(
    folder: Folder,
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    json: flags.Json = False,
) -> None:
    """Refit the model to the labels. Use the new version if it is better."""
    found = _open(folder, device, method).update()
    if json:
        return print_json(found.to_json())
    print_update(found)
    if not found.is_current:
        print(f"To use it anyway: afield site use {quoted(folder)} {found.version}")
    return None


@site.command()
def calibrate(
    folder: Folder,
    recall: Recall = None,
    false_alarms: FalseAlarms = None,
    threshold: Threshold = None,
    max_error: MaxError = None,
    unknown: Unknown = None,
    confidence: Confidence = 0.95,
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    json: flags.Json = False,
) -> None:
    """Choose a decision rule on the calibration labels. It makes a new current version."""
    rule: dict[str, Any] = {"recall": recall, "false_alarms": false_alarms, "threshold": threshold}
    opened = _open(folder, device, method)
    version = opened.calibrate(**rule, max_error=max_error, unknown=unknown, confidence=confidence)
    promise = guarantee_sentence(version.details["rule"]["about"])
    _print(json, vars(version), promise, f"Version {version.number} is now current.")


@site.command()
def test(
    folder: Folder,
    require: Require = None,
    out: Path | None = flags.option("DIR", "Output folder for the acceptance report."),
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Score the current version on the test labels. The exit status is that of evaluate."""
    found = _open(folder, device, method).test(require or None, out, overwrite=overwrite)
    finish_evaluation(found, out, json)


@site.command()
def use(folder: Folder, version: int = flags.argument("VERSION", "Its number.")) -> None:
    """Make any version the current one."""
    _open(folder).use(version)
    print(f"Version {version} is now current.")


def print_update(found: "SiteUpdate") -> None:
    if found.measured:
        rows = [("before", found.before, ""), ("after", found.after, ""), ("gain", found.gain, "+")]
        print_table(
            ("balanced accuracy", "%", "95% interval"),
            [
                (
                    name,
                    f"{100 * x.value:{sign}.1f}",
                    f"{100 * x.low:{sign}.1f} to {100 * x.high:{sign}.1f}",
                )
                for name, x, sign in rows
            ],
        )
    print(f"Advice from {counted(found.labels, 'label')}: {found.advice}. {found.reason}")
    if found.left_out:
        left_out = counted(found.left_out, "label")
        print(f"Left out: {left_out} of 'none of these', or of a new class with fewer than three.")
    state = "is now current" if found.is_current else "is stored, but is not current"
    print(f"Version {found.version} {state}.")


def comparison_sentences(comparison: dict[str, Any]) -> list[str]:
    relation = "differ from" if comparison["verdict"] == "shifted" else "look like"
    traits = listing(comparison["differences"].values())
    return [
        f"The images {relation} the training images" + (f": they are {traits}." if traits else "."),
        *comparison["warnings"],
    ]


def _print(json: bool, document: Any, *lines: str) -> None:
    if json:
        print_json(document)
    else:
        print(*map(printable, lines), sep="\n")


def _print_status(opened: "Site", folder: Path, json: bool) -> None:
    found = opened.status()
    size = f"{counted(found['images'], 'image')} in {counted(found['groups'], 'independent group')}"
    _print(json, found, f"{found['name']}: {size}.", *comparison_sentences(found["comparison"]))
    if json:
        return
    columns = ("labelled", "new_class", "none_of_these", "skipped", "waiting")
    print()
    print_table(
        ("purpose", "labels", "of a new class", "none of these", "not sure", "waiting"),
        [(name, *(f"{counts[x]:,}" for x in columns)) for name, counts in found["labels"].items()],
    )
    print()
    print_table(("version", "model id", "made", ""), map(_version_row, found["versions"]), left=4)
    print(f"Version {found['current']} is current.")
    for each in found["tests"][-3:]:
        outcome = f": {each['verdict']} ({listing(each['criteria'])})" if each["verdict"] else ""
        tested = f"Version {each['version']} was tested on {counted(each['images'], 'image')}"
        print(printable(f"{tested}{outcome}."))
    for warning in found["warnings"]:
        print(printable(f"Warning: {warning}"), file=sys.stderr)
    print(f"Next: afield site open {quoted(folder)}")


def _version_row(version: dict[str, Any]) -> tuple[Any, ...]:
    return version["number"], version["model_id"], version["created"][:10], version["description"]
