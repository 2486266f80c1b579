"""`afield check`."""

from typing import TYPE_CHECKING

from afield.cli import flags
from afield.cli.output import JsonFlag, SetOption, print_json, print_table, printable
from afield.errors import AfieldError

if TYPE_CHECKING:
    from afield.data.checks.check import DataReport

_MAX_COLUMNS = 8


def check(data: flags.Data, assignments: SetOption = None, as_json: JsonFlag = False) -> None:
    """Count the images by domain and class, and report problems in the data."""
    from afield.data.checks.check import check as check_data

    report = check_data(data, set=assignments)
    if as_json:
        print_json(report.to_json())
    else:
        _print_counts(report)
        _print_problems(report)
    if report.error:
        raise AfieldError(report.error)


def _print_counts(report: "DataReport") -> None:
    domains = report.domains
    totals = [sum(counts.values()) for counts in domains.values()]
    if len(domains) > _MAX_COLUMNS:
        by_domain = zip(domains.items(), totals, strict=True)
        summary = ([domain, len(counts), f"{total:,}"] for (domain, counts), total in by_domain)
        print_table(["domain", "classes", "images"], summary)
        return
    rows = [(name, [counts.get(name, 0) for counts in domains.values()]) for name in report.classes]
    print_table(
        ["class", *domains, "all"],
        ([name, *(f"{n:,}" for n in [*row, sum(row)])] for name, row in [*rows, ("all", totals)]),
    )


def _print_problems(report: "DataReport") -> None:
    from afield.data.problems import condense, counted

    found = counted(len(report.problems), "problem") if report.problems else "No problems"
    print(
        f"\n{counted(report.images, 'image')}, {counted(len(report.domains), 'domain')}, "
        f"{counted(len(report.classes), 'class')}. {found} found."
    )
    kind = None
    for problem in condense(report.problems):
        if problem.kind != kind:
            kind = problem.kind
            print(f"\n{kind.replace('_', ' ').capitalize()}:")
        print(f"  {printable(problem.message)}")
