"""What commands print: results on stdout, everything else on stderr."""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from afield.views.tables import printable, terminal_table


def print_json(document: Any) -> None:
    """Print the command's one JSON document."""
    json.dump(document, sys.stdout, indent=2)
    print()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> None:
    """Print a table whose first `left` columns are aligned left and the others right."""
    print(terminal_table(header, rows, left, None if sys.stdout.isatty() else 200), end="")


def percent(fraction: float | None) -> str:
    """Format a fraction as a percentage, or None as a dash."""
    return "-" if fraction is None else f"{100 * fraction:.1f}%"


def quoted(path: Path | str) -> str:
    """Quote a path for a shell."""
    text = os.fspath(path)
    return printable(shlex.quote(f"./{text}" if text.startswith("-") else text))
