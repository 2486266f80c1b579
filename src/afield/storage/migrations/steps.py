"""Applying a format's steps in order."""

from collections.abc import Callable, Mapping
from typing import Any

from afield.errors import require_known_format

# By the version that it leads to, a function that changes the stored parts in place.
Steps = Mapping[int, Callable[..., None]]


def apply_steps(path: object, version: int, steps: Steps, *parts: Any) -> None:
    """Bring `parts`, read from a file of `version`, to the newest. A newer file is refused."""
    require_known_format(path, version, max(steps))
    for target in sorted(steps):
        if version < target:
            steps[target](*parts)
