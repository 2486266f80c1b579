import pytest
from hypothesis import given
from hypothesis import strategies as st

import afield
from afield.config.recipes import recipes
from afield.runs.settings import resolve_settings


def test_the_order_is_defaults_recipe_config_flags(tmp_path):
    config = tmp_path / "c.toml"
    config.write_text(
        'recipe = "tfs-vit"\nseed = 1\nsteps = 2\nbatch-size = 3\n[optim]\nlr = 0.5\n'
    )
    settings = resolve_settings(
        {"seed": 7, "steps": None}, config, ["optim.lr=0.25", "train.seed=4"]
    )
    assert (settings.optim.momentum, settings.style.name) == (0.9, "tfs")
    assert (settings.train.steps, settings.train.batch_size) == (2, 3)
    assert (settings.optim.lr, settings.train.seed) == (0.25, 7)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_reads_the_same_however_it_was_saved(encoding, newline, tmp_path):
    config = tmp_path / "c.toml"
    config.write_text('holdout = "Zürich"\n[train]\nsteps = 1e3\n', encoding, newline=newline)
    settings = resolve_settings({}, config)
    assert (settings.domains.holdout, settings.train.steps) == (("Zürich",), 1000)


def test_steps_override_epochs_and_epochs_override_a_recipes_steps():
    assert resolve_settings({"recipe": "convtran", "steps": 5}).train.steps == 5
    assert resolve_settings({}, assignments={"train.epochs": 3}).train.steps is None


def test_a_methods_preferences_yield_to_the_user():
    flags = {"recipe": "domainbed", "method": "arm"}
    assert resolve_settings(flags).train.batch_size == 8
    assert resolve_settings(flags | {"batch_size": 4}).train.batch_size == 4
    assert resolve_settings({"method": "swad"}).average.kind == "swad"


@pytest.mark.parametrize("recipe", recipes())
def test_every_recipe_resolves(recipe):
    assert resolve_settings({"recipe": recipe}).recipe == recipe


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("optim.rl=1", "Did you mean 'optim.lr'"),
        ("train.lr=1", "Did you mean 'optim.lr'"),
        ("stlye.rate=1", "Did you mean 'style.rate'"),
        ("optim.lr=0,001", "must be a number, not '0,001'"),
        ("optim.lr=nan", "must be a number"),
        ("style.rate=2", "at least 0 and at most 1"),
        ("style.fixed=maybe", "true or false"),
        ("optim.name=adamm", "Did you mean 'adam"),
        ("recipe=tfsvit", "Did you mean 'tfs-vit'"),
        ("method.gamma=1", "erm has no settings"),
        ("optim.lr", "section.key=value"),
    ],
)
def test_mistakes_name_the_cause(assignment, message):
    with pytest.raises(afield.AfieldError, match=message):
        resolve_settings({}, assignments=[assignment])


KEYS = [key for key, _, _ in resolve_settings({}).entries()] + ["recipe", "method", "train"]
VALUES = st.one_of(
    st.text(max_size=6), st.integers(), st.floats(), st.booleans(), st.lists(st.integers())
)


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, min_size=1, max_size=1))
def test_any_value_is_taken_or_refused_clearly(values):
    try:
        assert resolve_settings({}, assignments=values).to_json()
    except afield.AfieldError as error:
        assert str(error)


BASES = st.fixed_dictionaries(
    {
        "recipe": st.sampled_from(sorted(recipes())),
        "method": st.sampled_from(["erm", "swad", "arm", "irm"]),
        "steps": st.sampled_from([None, 0, 7]),
    }
)


@given(BASES)
def test_restating_a_value_changes_nothing(flags):
    usual = resolve_settings(flags)
    for key, _, value in usual.entries():
        assert resolve_settings(flags, None, {key: value}).to_json() == usual.to_json(), key


@pytest.mark.parametrize("recipe", recipes())
def test_no_setting_changes_another(recipe):
    usual = resolve_settings({"recipe": recipe}).result_affecting()
    others = {"model.backbone": "vit_micro", "model.tune": "head", "average.kind": "swad"}
    others |= {key: not x for key, x in usual.items() if isinstance(x, bool)}
    others |= {key: x / 2 for key, x in usual.items() if isinstance(x, float) and x}
    others |= {"train.steps": 3, "train.batch_size": 2, "model.image_size": 64}
    others.pop("train.epochs", None)  # It states `train.steps` in another unit.
    for key, value in others.items():
        found = resolve_settings({"recipe": recipe}, None, {key: value}).result_affecting()
        assert found == usual | {key: value}, key


def test_a_removed_setting_is_refused_unless_it_continues_stored_work():
    with pytest.raises(afield.AfieldError, match=r"edition no longer exists.*CHANGELOG"):
        resolve_settings({}, None, ["edition=2"])
    assert resolve_settings({}, None, ["edition=2"], resuming=True) == resolve_settings({})
