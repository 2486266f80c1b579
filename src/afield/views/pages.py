"""HTML pages that are one file, open offline, and keep users' text as text."""

import base64
import io
from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def render_page(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


def data_url(figure: "Figure") -> str:
    """A figure as the source of an <img>."""
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=130, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()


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
    return templates
