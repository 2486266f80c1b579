import pytest

from afield.storage.run_folder import folder_kind


@pytest.mark.parametrize(
    ("name", "text", "kind"),
    [
        ("config.json", '{"afield_version": "0.1"}', "run"),
        ("config.json", '{"architecture": "resnet18"}', None),
        ("config.json", "{", None),
        ("folds/1-a/config.json", "{}", "cross-validation"),
        ("folds/origami/1.png", "", None),
        ("results.jsonl", "", None),
        ("sweep.json", "{}", "sweep"),
    ],
)
def test_unfinished_folders_are_known_and_others_are_not(name, text, kind, tmp_path):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text)
    assert folder_kind(tmp_path) == kind
    assert folder_kind(tmp_path / name) is folder_kind(tmp_path / "absent") is None
