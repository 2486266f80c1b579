"""Progress on stderr: bars on a terminal, plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

_SECONDS_BETWEEN_LINES = 20


class Progress:
    """A progress display. Tasks may nest, and `detail` is shown beside the outermost one."""

    def __init__(self, shown: bool = True, *, in_bytes: bool = False) -> None:
        self.shown, self.in_bytes = shown, in_bytes
        self.detail = ""
        self._bars: Any = None

    def say(self, message: str) -> None:
        if self.shown:
            print(message, file=sys.stderr, flush=True)

    @contextmanager
    def task(self, title: str, total: int | None, done: int = 0) -> Iterator[Callable[[int], None]]:
        """Yield a function that advances the task by an amount."""
        if self.shown and sys.stderr.isatty():
            with self._bar(title, total, done) as advance:
                yield advance
        else:
            yield self._lines(title, total, done)

    def _lines(self, title: str, total: int | None, first: int) -> Callable[[int], None]:
        began = last_line = time.monotonic()
        done = first

        def show(amount: int) -> str:
            return f"{amount / 1e6:,.0f} MB" if self.in_bytes else f"{amount:,}"

        def advance(amount: int) -> None:
            nonlocal done, last_line
            done, now = done + amount, time.monotonic()
            if now - last_line < _SECONDS_BETWEEN_LINES:
                return
            last_line, line = now, f"{title}: {show(done)}"
            if total:
                left = max(total - done, 0) * (now - began) / max(done - first, 1)
                line += f" of {show(total)}, {timedelta(seconds=round(left))} left"
            self.say(f"{line}, {self.detail}" if self.detail else line)

        return advance

    @contextmanager
    def _bar(self, title: str, total: int | None, done: int) -> Iterator[Callable[[int], None]]:
        if outermost := self._bars is None:
            self._bars = _start_bars(self.in_bytes)
        bars = self._bars
        task = bars.add_task(title, total=total, completed=done, detail="")
        try:
            yield lambda n: bars.update(task, advance=n, detail=self.detail if outermost else "")
        finally:
            bars.remove_task(task)
            if outermost:
                bars.stop()
                self._bars = None


def _start_bars(in_bytes: bool) -> Any:
    from rich import progress
    from rich.console import Console

    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(bar_width=16),
        progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[detail]}", markup=False),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        refresh_per_second=2,
        speed_estimate_period=600,
    )
    bars.start()
    return bars
