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
    flags = {"recipe": settings.recipe, "method": method}
    usual = {key: value for key, _, value in resolve_settings(flags).entries()}
    if settings.method_name != "erm":
        words += _words("method.name", settings.method_name)
    for key, field, value in settings.entries():
        matters = field.metadata.get("affects_result", True) or key.startswith("data.")
        if matters and (value != usual[key] or (key in settings.given and value is not None)):
            words += _words(key, value)
    return shlex.join([*words, *more])


def _words(key: str, value: Any) -> list[str]:
    values = value if isinstance(value, tuple) else (value,)
    if key in _FLAG_OF and value is not None:
        return [word for each in values for word in (_FLAG_OF[key], str(each))]
    texts = (
        str(each).lower() if each is None or isinstance(each, bool) else str(each)
        for each in values
    )
    return ["--set", f"{key}={','.join(texts)}"]
