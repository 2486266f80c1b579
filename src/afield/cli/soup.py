"""`afield soup`."""

from pathlib import Path
from typing import Annotated

import typer

from afield.cli import flags
from afield.cli.output import JsonFlag, percent, print_json, print_table, printable, quoted


def soup(
    runs: Annotated[list[Path], typer.Argument(metavar="RUNS...", help="Run folders, or a sweep.")],
    out: Annotated[Path, typer.Option(metavar="RUN", help="Output folder for the averaged run.")],
    greedy: Annotated[
        bool, typer.Option("--greedy", help="Keep a run only if source validation does not fall.")
    ] = False,
    holdout: Annotated[
        list[str] | None, typer.Option(metavar="DOMAIN", help="Only the runs that hold this out.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Only this seed's runs.")] = None,
    data: Annotated[
        str | None, typer.Option("--data", metavar="DATA", help="The runs' data, if it has moved.")
    ] = None,
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    overwrite: flags.Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Average the weights of runs that share a start (DiWA)."""
    options = flags.given(locals())
    from afield.studies.soup.run import soup

    result = soup(**options)
    if json:
        print_json(result.summary)
        return
    rows = [
        (each["path"], percent(each["validation_accuracy"]), "yes" if each["kept"] else "no")
        for each in result.summary["soup"]["runs"]
    ]
    rows.append(("the soup", percent(result.validation_accuracy), ""))
    print_table(("run", "source validation", "in the soup"), rows)
    for domain, accuracy in result.holdout_accuracy.items():
        print(f"The soup gets {percent(accuracy)} on {printable(domain)}, which was held out.")
    print(f"Next: afield predict {quoted(result.path)} IMAGES... --output predictions.csv")
