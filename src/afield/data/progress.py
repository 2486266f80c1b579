"""Progress on stderr: a bar on a terminal, a line now and then elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_SECONDS_BETWEEN_LINES = 15


@contextmanager
def progress(
    title: str, total: int | None, *, in_bytes: bool = False, done: int = 0
) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances the display by an amount."""
    if not sys.stderr.isatty():
        yield _plain_lines(title, total, in_bytes, done)
        return
    from rich import progress as bars
    from rich.console import Console

    amounts = [bars.DownloadColumn(), bars.TransferSpeedColumn()]
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        *(amounts if in_bytes else [bars.MofNCompleteColumn()]),
        bars.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as display:
        task = display.add_task(title, total=total, completed=done)
        yield lambda amount: display.advance(task, amount)


def _plain_lines(title: str, total: int | None, in_bytes: bool, done: int) -> Callable[[int], None]:
    last_line = time.monotonic()

    def show(amount: int) -> str:
        return f"{amount / 1e6:,.0f} MB" if in_bytes else f"{amount:,}"

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            print(f"{title}: {show(done)}{f' of {show(total)}' if total else ''}", file=sys.stderr)

    return advance
