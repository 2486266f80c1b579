import numpy as np
import pytest
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.autoaugment import _apply_op

from afield.data.loading.augment import AugmentSettings, augment
from afield.data.loading.trivial_augment import CHANGES
from afield.errors import AfieldError

GRAIN = np.random.default_rng(0).integers(40, 200, (7, 7, 3), np.uint8)
IMAGE = Image.fromarray(GRAIN).resize((224, 224))
AT_HALF_STRENGTH = {
    "none": ("Identity", 0),
    "shear across": ("ShearX", 0.495),
    "shear down": ("ShearY", 0.495),
    "shift across": ("TranslateX", -16),
    "shift down": ("TranslateY", -16),
    "rotate": ("Rotate", 67.5),
    "brightness": ("Brightness", 0.495),
    "saturation": ("Color", 0.495),
    "contrast": ("Contrast", 0.495),
    "sharpness": ("Sharpness", 0.495),
    "posterize": ("Posterize", 5),
    "solarize": ("Solarize", 128),
    "stretch contrast": ("AutoContrast", 0),
    "equalize": ("Equalize", 0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_each_change_is_torchvisions(name):
    theirs = _apply_op(IMAGE, *AT_HALF_STRENGTH[name], InterpolationMode.BILINEAR, [128] * 3)
    difference = np.asarray(CHANGES[name](IMAGE, 0.5), float) - np.asarray(theirs)
    assert np.abs(difference).mean() < 0.05


def test_it_comes_after_the_other_draws_and_as_often_as_asked():
    def augmented(seed, chance):
        return augment(IMAGE, 32, AugmentSettings(trivial=chance), np.random.default_rng(seed))

    assert 30 < sum(augmented(seed, 0.5) != augmented(seed, 0) for seed in range(100)) < 55


def test_the_device_cannot_do_it():
    with pytest.raises(AfieldError, match=r"augment\.trivial=0"):
        AugmentSettings(trivial=1, place="device")
