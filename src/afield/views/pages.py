"""HTML pages that are one file, open offline, and keep users' text as text."""

import base64
import inspect
import io
from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2

from afield.version import __version__
from afield.views import comparison, outcomes

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image


def render_page(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


def data_url(figure: "Figure") -> str:
    """A figure as the source of an <img>."""
    from afield.views.fonts import save_figure

    png = io.BytesIO()
    save_figure(figure, png, format="png", dpi=130, metadata={"Software": None})
    return _as_url(png, "png")


def image_url(image: "Image", format: str) -> str:
    """A picture as the source of an <img>."""
    encoded = io.BytesIO()
    image.save(encoded, format, quality=85)
    return _as_url(encoded, format)


def thumbnail_url(image: "Image", side: int = 128) -> str:
    """A picture as the source of an <img>, reduced to fit a square."""
    small = image.copy()
    small.thumbnail((side, side))
    return image_url(small, "jpeg")


def _as_url(encoded: io.BytesIO, format: str) -> str:
    return f"data:image/{format};base64,{base64.b64encode(encoded.getvalue()).decode()}"


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("afield.views"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["percent"] = lambda value: "–" if value is None else f"{value:.1%}"
    templates.filters["count"] = "{:,}".format
    for module in (comparison, outcomes):
        templates.filters.update(inspect.getmembers(module, inspect.isfunction))
    templates.globals["version"] = __version__
    return templates
