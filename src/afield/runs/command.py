"""The command line that repeats a run."""

import shlex
from typing import Any

from afield.data.open import DataSource, location_of
from afield.methods.registry import built_in_name
from afield.runs.settings import FLAGS, Settings, resolve_settings

_FLAG_OF = {key: f"--{name.replace('_', '-')}" for name, key in FLAGS.items()}


def repeating_command(verb: str, data: DataSource, settings: Settings, *more: str) -> str | None:
    """The command that reproduces a run: its recipe and overrides. None if it needs Python."""
    method = settings.method_class
    typed_in_python = not built_in_name(method) and settings.method_name == method.__name__
    location = location_of(data)
    if location is None or typed_in_python or settings.model.backbone.startswith("module:"):
        return None
    words = ["afield", verb, f"./{location}" if location.startswith("-") else location]
    if settings.recipe != "default":
        words += ["--recipe", settings.recipe]
    words += ["--set", f"edition={settings.edition}"]
    wanted = _values(settings)
    stated = {"method.name": settings.method_name} if settings.method_name != "erm" else {}
    # One setting may unset another, as epochs does steps, so state more until nothing differs.
    while True:
        flags = {"recipe": settings.recipe, "edition": settings.edition}
        reached = _values(resolve_settings(flags, assignments=stated))
        differing = {k: v for k, v in wanted.items() if reached[k] != v and k not in stated}
        if not differing:
            break
        stated |= differing
    for key, value in stated.items():
        words += _words(key, value)
    return shlex.join([*words, *more])


def _values(settings: Settings) -> dict[str, Any]:
    """The settings to reproduce: those that affect the result, and all of `data.*`."""
    return {
        key: value
        for key, field, value in settings.entries()
        if field.metadata.get("affects_result", True) or key.startswith("data.")
    }


def _words(key: str, value: Any) -> list[str]:
    values = value if isinstance(value, tuple) else (value,)
    if key in _FLAG_OF and value is not None:
        return [word for each in values for word in (_FLAG_OF[key], str(each))]
    texts = (
        str(each).lower() if each is None or isinstance(each, bool) else str(each)
        for each in values
    )
    return ["--set", f"{key}={','.join(texts)}"]
