"""Results as pandas tables and as HTML for notebooks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from afield.errors import missing_extra
from afield.views.pages import render_page


def data_frame(rows: Iterable[Mapping[str, Any]], columns: Sequence[str] | None = None) -> Any:
    """A `pandas.DataFrame` of rows."""
    try:
        import pandas
    except ImportError:
        raise missing_extra("to_pandas()", "pandas", "tables") from None
    return pandas.DataFrame(list(rows), columns=columns)


def html_table(
    caption: str, header: Sequence[str], rows: Iterable[Sequence[object]], notes: Iterable[str] = ()
) -> str:
    """What `_repr_html_` returns: a caption, a table and a list of notes, all escaped."""
    return render_page(
        "notebook.html", caption=caption, header=header, rows=rows, notes=list(notes)
    )
