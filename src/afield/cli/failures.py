"""Ending a command with one message when the machine, and not the program, is at fault."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from afield.errors import AfieldError, cannot_write, needing_extras
from afield.runtime.memory import OUT_OF_MEMORY, is_out_of_memory


@contextmanager
def system_failures() -> Iterator[None]:
    """Raise `AfieldError` for a full disk, an impossible path, no memory or no torch."""
    try:
        with _unwinding_on_sigterm(), needing_extras("This command"):
            try:
                yield
            finally:
                _flush_stdout()
    except (OSError, MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise AfieldError(OUT_OF_MEMORY) from error
        if not isinstance(error, OSError) or error.errno is None:
            raise
        subject = (
            "The command stopped" if error.filename is None else f"Cannot use {error.filename}"
        )
        raise AfieldError(
            f"{subject}: {error.strerror}. Check the paths, their permissions and the free space, "
            "also where the output is redirected to."
        ) from error


def _flush_stdout() -> None:
    try:
        sys.stdout.flush()
    except OSError as error:
        # Or Python would try again as it exits, and print a second error.
        with suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):  # A reader such as `head` has had enough.
            raise cannot_write("the standard output", error) from error


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Let SIGTERM, as from a job scheduler, remove half-written files and stop workers."""
    # Under torchrun, a process that waits for the others could not run a handler.
    if threading.current_thread() is not threading.main_thread() or "LOCAL_RANK" in os.environ:
        yield
        return

    def leave(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)  # A second one ends the process at once.
        sys.exit(128 + number)

    previous = signal.signal(signal.SIGTERM, leave)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL if previous is None else previous)
