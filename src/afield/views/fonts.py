"""Saving figures whose labels are in any script."""

import logging
import warnings
from contextlib import suppress
from functools import cache
from typing import Any

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.text import Text

from afield.errors import listing

log = logging.getLogger(__name__)


def save_figure(figure: Figure, target: Any, **options: Any) -> None:
    """`figure.savefig`, taking the letters that matplotlib's font lacks from installed ones."""
    usual = _letters_of(font_manager.findfont(font_manager.FontProperties()))
    undrawn = set()
    for text in figure.findobj(Text):
        lacking = {letter for letter in text.get_text() if letter.isprintable()} - usual
        families = {_family_with(letter) for letter in lacking}
        text.set_fontfamily([*text.get_fontfamily(), *sorted(filter(None, families))])
        if None in families:
            undrawn.add(text.get_text())
    if undrawn:
        log.warning(
            f"No installed font can draw {listing(sorted(undrawn), 3)} in a plot. Install one, "
            "such as Noto Sans CJK, and delete matplotlib's cache folder so that it is found."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        figure.savefig(target, **options)


@cache
def _family_with(letter: str) -> str | None:
    fonts = sorted(font_manager.fontManager.ttflist, key=lambda font: (font.name, font.fname))
    # The Last Resort font claims every letter, and draws a box for each.
    real = (font for font in fonts if "Last Resort" not in font.name)
    return next((font.name for font in real if letter in _letters_of(font.fname)), None)


@cache
def _letters_of(file: str) -> frozenset[str]:
    with suppress(OSError, RuntimeError):  # A font that was removed, or that has only bitmaps.
        return frozenset(map(chr, font_manager.get_font(file).get_charmap()))
    return frozenset()
