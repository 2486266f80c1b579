import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from afield.data.loading.augment import AugmentSettings, augment
from afield.errors import AfieldError
from afield.runs.settings import resolve_settings


@given(*[st.integers(1, 90)] * 2, st.integers(8, 40), st.booleans(), st.integers(0, 999))
def test_any_image_gives_a_repeatable_view_of_the_right_size(width, height, size, turn, seed):
    image = Image.radial_gradient("L").resize((width, height)).convert("RGB")
    settings = AugmentSettings(camera=True, turn=turn)
    one, other = (augment(image, size, settings, np.random.default_rng(seed)) for _ in range(2))
    assert (one.size, one.mode) == ((size, size), "RGB")
    assert one.tobytes() == other.tobytes()


def slope(settings):
    """The share of views of a ramp from left to right that still rise to the right."""
    ramp = Image.linear_gradient("L").rotate(90).convert("RGB")
    rng = np.random.default_rng(0)
    views = [np.asarray(augment(ramp, 48, settings, rng).convert("L"), int) for _ in range(200)]
    return np.mean([np.sign(np.diff(view)).sum() > 0 for view in views])


def test_views_mirror_only_where_that_is_allowed():
    assert slope(AugmentSettings(camera=True, flip=0)) > 0.95
    assert 0.35 < slope(AugmentSettings(camera=True)) < 0.65
    assert slope(AugmentSettings(camera=True, flip=0, turn=True)) < 0.65


@pytest.mark.parametrize(
    ("preset", "camera", "flip", "turn"),
    [
        ("microscopy", True, 0.5, True),
        ("Aerial", True, 0.5, True),
        ("radiology", True, 0, False),
        ("text", True, 0, False),
        ("photo", False, 0.5, False),
    ],
)
def test_a_preset_states_what_a_run_would_have_to_find(preset, camera, flip, turn):
    settings = resolve_settings({}, assignments={"augment.preset": preset})
    found = settings.augment
    assert (found.camera, found.flip, found.turn) == (camera, flip, turn)
    assert not settings.auto.symmetry


def test_a_setting_overrules_a_preset():
    given = {"augment.preset": "radiology", "augment.flip": 0.5}
    assert resolve_settings({}, assignments=given).augment.flip == 0.5


def test_a_device_is_refused_what_only_pillow_can_do():
    with pytest.raises(AfieldError, match=r"set augment\.camera=0"):
        AugmentSettings(camera=True, place="device")
