import io
import warnings

from matplotlib import font_manager
from matplotlib.figure import Figure

from afield.views import plots


def drawn(label):
    figure = Figure(figsize=(2, 1))
    figure.subplots().set_xticks([0], [label])
    with warnings.catch_warnings(record=True) as raised:
        warnings.simplefilter("always")
        plots.save_figure(figure, io.BytesIO(), format="png", dpi=30)
    assert not [each for each in raised if "Glyph" in str(each.message)]
    return figure.axes[0].get_xticklabels()[0].get_fontfamily()


def test_letters_come_from_another_font_or_get_one_warning(monkeypatch, caplog):
    own = [font for font in font_manager.fontManager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(font_manager.fontManager, "ttflist", own)
    plots._family_with.cache_clear()
    assert drawn("café") == ["sans-serif"]
    assert drawn("⌖") != ["sans-serif"] and not caplog.records  # Only in matplotlib's other fonts.
    drawn("東京の病院")
    assert len(caplog.records) == 1 and "No installed font can draw 東京の病院" in caplog.text
    plots._family_with.cache_clear()
