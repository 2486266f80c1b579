"""Label sheets as people save them."""

import pytest

import afield


def test_a_sheet_drawn_for_adapt_is_known_whatever_its_case(trained, shapes, tmp_path):
    rows = (f"{path},{path.parent.name},Adapt" for path in sorted(shapes.glob("*/*/0.png")))
    (sheet := tmp_path / "sheet.csv").write_text("\n".join(["Path,Label,PURPOSE", *rows]))
    with pytest.raises(afield.AfieldError, match="drawn for `adapt`"):
        afield.calibrate(trained, sheet, tmp_path / "rule", max_error=0.5, progress=False)
