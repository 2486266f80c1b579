"""HTML that is one file, opens offline and keeps users' text as text; and tables for notebooks."""

import base64
import inspect
import io
from collections.abc import Iterable, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2

from afield.errors import import_extra
from afield.version import __version__
from afield.views import outcomes

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from PIL.Image import Image


def render_page(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(**values)


def data_url(figure: "Figure") -> str:
    """A figure as the source of an <img>."""
    from afield.views.plots import save_figure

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
    templates.filters.update(inspect.getmembers(outcomes, inspect.isfunction))
    templates.globals["version"] = __version__
    return templates


def data_frame(rows: Iterable[Any], columns: Sequence[str] | None = None) -> Any:
    """A `pandas.DataFrame` of rows, each a mapping or a value for each of `columns`."""
    pandas = import_extra("pandas", "to_pandas()", "tables")
    return pandas.DataFrame(list(rows), columns=columns)


def html_table(
    caption: str, header: Sequence[str], rows: Iterable[Sequence[object]], notes: Iterable[str] = ()
) -> str:
    """What `_repr_html_` returns: a caption, a table and a list of notes, all escaped."""
    return render_page(
        "notebook.html", caption=caption, header=header, rows=rows, notes=list(notes)
    )
