import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import afield
from afield.config.recipes import recipes
from afield.data.loading.sampling import Sampler
from afield.runs.settings import resolve_settings
from afield.training.schedule import Schedule, sized_for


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


def test_limiting_the_augmentation_also_ends_the_recipes_trivial_augment():
    def chance(*assignments):
        return resolve_settings({}, assignments=assignments).augment.trivial

    assert [chance(), chance("augment.flip=0")] == [1, None]


def test_a_recipe_yields_but_the_users_own_values_do_not(tmp_path):
    (config := tmp_path / "mine.toml").write_text("augment.trivial = 0.5\ntrain.gpu_batch_size = 9")
    settings = resolve_settings({"batch_size": 4}, config, ["augment.flip=0"])
    assert (settings.augment.trivial, settings.train.gpu_batch_size) == (0.5, 9)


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


@pytest.mark.parametrize(
    ("images", "gpu", "given", "steps", "batch_size"),
    [
        (50, False, {}, 150, 8),
        (6000, False, {}, 285, 8),
        (10**6, False, {}, 600, 8),
        (6000, True, {}, 570, 32),
        (6000, True, {"batch_size": 4}, 1140, 4),
        (6000, True, {"steps": 7}, 7, 32),
        (6000, True, {"train.epochs": 8}, 1500, 32),
        (6000, False, {"train.epochs": 8}, 6000, 8),
        (6000, False, {"train.min_steps": 2000}, 2000, 8),
        (10**6, True, {"train.max_steps": 100}, 100, 32),
        (50, True, {"batch_size": 4, "train.gpu_batch_size": 64}, 300, 64),
    ],
)
def test_the_default_is_sized_to_the_data_and_the_device(images, gpu, given, steps, batch_size):
    settings = resolve_settings({}, assignments=given)
    train = sized_for(settings.train, gpu)
    sampler = Sampler([np.arange(images)], train.sampling, train.batch_size, 8, 0)
    assert Schedule.of(train, settings.average, sampler).steps == steps
    assert train.batch_size == batch_size
