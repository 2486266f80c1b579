import pytest

from afield.errors import AfieldError, command_line


@pytest.mark.parametrize(
    ("written", "in_python"),
    [
        (
            "Choose another --out, or pass --overwrite.",
            "Choose another `out`, or pass overwrite=True.",
        ),
        ("--method coral needs a --batch-size of 2.", 'method="coral" needs a `batch_size` of 2.'),
        ("Pass --weights FILE, or --no-final.", 'Pass weights="FILE", or final=False.'),
        ("Add --set train.sampling=balanced.", 'Add set={"train.sampling": "balanced"}.'),
        (
            "(--set optim.lr=...) or --set a.b=false",
            '(set={"optim.lr": ...}) or set={"a.b": False}',
        ),
        ("Run `hf download x --local-dir y`.", "Run `hf download x --local-dir y`."),
        ("No a--b.png, --c.png or d/--out.", "No a--b.png, --c.png or d/--out."),
    ],
)
def test_python_names_keywords_and_the_command_line_flags(written, in_python):
    assert str(AfieldError(written)) == in_python
    with command_line():
        assert str(AfieldError(written)) == written
