"""`AfieldError`, and helpers for its messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from importlib import import_module
from typing import Any

_TRAIN = ("huggingface_hub", "matplotlib", "onnxscript", "timm", "torch", "torchvision")


class AfieldError(Exception):
    """A wrong call or bad input. The message names the cause and the fix.

    Messages name flags. In Python, `--image-size` is the keyword `image_size`.
    """


class MissingExtraError(AfieldError, ImportError):
    """An optional dependency is not installed."""


def listing(names: Iterable[object], limit: int = 12) -> str:
    """Join names for a message, cutting a long list short."""
    texts = [str(name) for name in names]
    shown = ", ".join(texts[:limit])
    return shown if len(texts) <= limit else f"{shown} and {len(texts) - limit} more"


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> AfieldError:
    """The error for a name that is not among `valid`. It offers the nearest one."""
    choices = list(valid)
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = get_close_matches(str(name).lower(), by_lowercase, n=1, cutoff=0.5)
    message = f"Unknown {kind} '{name}'."
    if nearest:
        message += f" Did you mean '{by_lowercase[nearest[0]]}'?"
    if choices and (not nearest or len(choices) <= 12):
        message += f" Choose from: {listing(choices, 20)}."
    return AfieldError(message)


def missing_extra(purpose: str, package: str, extra: str) -> AfieldError:
    """The error for an optional dependency that is not installed."""
    return MissingExtraError(
        f"{purpose} needs {package}, part of afield's extra '{extra}'. Run: pip install {package}"
    )


@contextmanager
def needing_extras(purpose: str) -> Iterator[None]:
    """Name the extra `train` if the block imports a package of it that is not installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _TRAIN:
            raise
        raise MissingExtraError(
            f"{purpose} needs {package}, part of afield's extra 'train'. In afield's folder, run: "
            'pip install ".[train]". Without it, afield works on ONNX files only.'
        ) from error


def import_extra(module: str, purpose: str, extra: str) -> Any:
    """Import an optional dependency, or raise `missing_extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise missing_extra(purpose, module.partition(".")[0].replace("_", "-"), extra) from error


def cannot_write(path: object, error: OSError) -> AfieldError:
    """The error for a file that cannot be written."""
    return AfieldError(
        f"Cannot write {path}: {error.strerror or error}. "
        "Check the path, its permissions and the free space."
    )


def require_known_format(path: object, version: int, newest: int) -> None:
    """Raise if a file has a newer format version than this release reads."""
    if version > newest:
        raise AfieldError(f"{path} was written by a newer afield. Upgrade to open it.")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__
