"""`afield soup`."""

from pathlib import Path

from afield.cli import flags
from afield.cli.flags import argument, option, switch
from afield.cli.output import percent, print_json, print_table, quoted
from afield.views.tables import printable


def soup(
    runs: list[Path] = argument("RUNS...", "Run folders, or a sweep."),
    out: Path = option("RUN", "Output folder for the averaged run.", ...),
    greedy: bool = switch("--greedy", "Keep a run only if validation accuracy does not fall."),
    holdout: list[str] | None = option("DOMAIN", "Only runs with this held-out domain."),
    seed: int | None = option("N", "Only this seed's runs."),
    data: str | None = option("PATH", "The runs' data, if it has moved."),
    device: flags.Device = None,
    method: flags.OwnMethod = None,
    overwrite: flags.Overwrite = False,
    json: flags.Json = False,
) -> None:
    """Average the weights of runs with the same initialization (DiWA)."""
    options = flags.given(locals())
    from afield.studies.soup import soup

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
