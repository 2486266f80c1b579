"""A model's input size: a number for a square, and else the text "WIDTHxHEIGHT".

Flags, settings, model files and JSON all hold it in this one form.
"""

import math
import re
from typing import Any

from afield.errors import AfieldError

ImageSize = int | str
MIN_SIDE, MAX_SQUARE, MAX_SIDE = 8, 2048, 8192


def size_of(width: int, height: int) -> ImageSize:
    return width if width == height else f"{width}x{height}"


def width_height(size: ImageSize) -> tuple[int, int]:
    width, _, height = str(size).partition("x")
    return int(width), int(height or width)


def height_width(size: ImageSize) -> tuple[int, int]:
    """In the order of arrays and of timm."""
    width, height = width_height(size)
    return height, width


def area(size: ImageSize) -> int:
    return math.prod(width_height(size))


def is_square(size: ImageSize) -> bool:
    return len(set(width_height(size))) == 1


def scaled(size: ImageSize, factor: float) -> ImageSize:
    """Each side times `factor`, rounded up."""
    return size_of(*(math.ceil(side * factor) for side in width_height(size)))


def grid_of(count: int, size: ImageSize) -> tuple[int, int]:
    """The rows and columns of `count` patches that cover an input of `size`."""
    width, height = width_height(size)
    grids = ((rows, count // rows) for rows in range(1, count + 1) if count % rows == 0)
    return min(grids, key=lambda grid: abs(math.log(grid[1] * height / (grid[0] * width))))


def parse_size(value: Any, name: str) -> ImageSize:
    """From what a user gave as `name`: 224, "448x112", or (448, 112)."""
    text = "x".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    side = r"\s*([-+]?[0-9]{1,9})(?:\.0*)?\s*"
    if not (found := re.fullmatch(f"{side}(?:[xX×]{side})?", text)):
        raise AfieldError(
            f"{name} must be a whole number, or WIDTHxHEIGHT such as 448x112, not {value!r}."
        )
    width, height = int(found[1]), int(found[2] or found[1])
    size = size_of(width, height)
    if min(width, height) < MIN_SIDE or max(width, height) > MAX_SIDE or area(size) > MAX_SQUARE**2:
        limits = f"at least {MIN_SIDE} and at most {MAX_SQUARE}"
        if width != height:
            limits = f"from {MIN_SIDE} to {MAX_SIDE} a side, and at most {MAX_SQUARE}² pixels"
        raise AfieldError(f"{name} must be {limits}, not {size}.")
    return size
