"""The augmentation pipeline, against torchvision, SciPy and Pillow."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage, stats
from torch.testing import assert_close
from torchvision import transforms
from torchvision.transforms.v2 import functional as reference

from afield.runs.settings import resolve_settings
from afield.training.augmentation import colour, geometry, optics
from afield.training.augmentation.pipeline import augment, draw
from afield.training.augmentation.settings import AugmentSettings

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
NO_COLOUR = {"jitter": 0, "hue": 0, "grayscale": 0}
RAMP = np.tile(np.linspace(20, 230, 64)[None, :, None], (64, 1, 3))


def views(pixels, count=200, size=48, seed=0, device="cpu", **settings):
    batch = torch.tensor(np.asarray(pixels, np.uint8), device=device).expand(count, -1, -1, -1)
    draws = draw(np.random.default_rng(seed), count)
    settings = AugmentSettings(**{"flip": 0.5} | settings)
    return augment(batch, np.ones(count), draws, size, settings).cpu()


def smooth_image(side):
    grain = np.random.default_rng(0).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(grain).resize((side, side))


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation", "hue"])
def test_colour_changes_are_torchvisions(name):
    images = torch.rand(6, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    images[0, :, :4] = images[0, :1, :4]  # Grey has no hue.
    images[1, 1] = images[1, 2]  # Red and cyan lie where the hue wraps.
    amounts = np.linspace(-0.5, 0.5, 6) + (name != "hue")
    expected = torch.stack(list(map(getattr(reference, f"adjust_{name}"), images, amounts)))
    found = getattr(colour, f"adjust_{name}")(images.clone(), amounts)
    assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(("width", "height"), [(900, 900), (1200, 700), (400, 2000)])
def test_crops_are_drawn_as_torchvision_draws_them(width, height):
    torch.manual_seed(0)
    image, crop = torch.empty(1, height, width), transforms.RandomResizedCrop.get_params
    boxes = np.array([crop(image, (0.7, 1), (3 / 4, 4 / 3)) for _ in range(1000)])
    draws = np.random.default_rng(0).random((geometry.DRAWS - 4, 1000))
    extent, centre = geometry.random_crop(np.full(1000, width / height), draws, 0.7)
    sides = np.array([[width], [height]])
    left, top = np.floor(((centre + 1 - extent) / 2 * sides).round(6))
    across, down = (extent * sides).round()
    for ours, theirs in zip((top, left, down, across), boxes.T, strict=True):
        assert stats.ks_2samp(ours, theirs).pvalue > 0.002


def test_a_crop_has_the_pixels_of_pillows():
    image, draws = smooth_image(92), np.random.default_rng(1).random((geometry.DRAWS, 20))
    pixels = torch.tensor(np.asarray(image)).expand(20, -1, -1, -1)
    ours = geometry.reframe(pixels, np.ones(20), draws, 64, AugmentSettings(flip=0.5))
    extent, centre = geometry.random_crop(np.ones(20), draws[4:], 0.7)
    boxes = 46 * (1 + np.concatenate([centre - extent, centre + extent])).T
    for view, box, flipped in zip(ours, boxes, draws[0] < 0.5, strict=True):
        expected = np.asarray(image.resize((64, 64), Image.Resampling.BILINEAR, tuple(box)))
        found = 255 * view.permute(1, 2, 0).numpy()
        assert np.abs((found[:, ::-1] if flipped else found) - expected).mean() < 0.6


def test_blurring_is_scipys():
    images, sigmas = torch.rand(2, 3, 40, 50), np.array([0.7, 2.0])
    for found, image, sigma in zip(
        optics.gaussian_blur(images, sigmas), images, sigmas, strict=True
    ):
        expected = ndimage.gaussian_filter(image.numpy(), (0, sigma, sigma), truncate=5)
        np.testing.assert_allclose(found[:, 10:-10, 10:-10], expected[:, 10:-10, 10:-10], atol=1e-4)


def test_with_every_change_off_an_image_is_unchanged():
    pixels = np.random.default_rng(0).integers(256, size=(48, 48, 3))
    found = views(pixels, 3, min_area=1, flip=0, **NO_COLOUR)
    assert np.abs(255 * found.permute(0, 2, 3, 1).numpy() - pixels).max() < 0.01


def test_a_zoomed_out_view_does_not_alias():
    stripes = 255 * np.tile((np.arange(96) % 2)[None, :, None], (96, 1, 3))
    draws = np.zeros((geometry.DRAWS, 1))
    draws[5] = 0.9  # Zoomed out 2.7 times, and tiled.
    batch, settings = torch.tensor(stripes[None], dtype=torch.uint8), AugmentSettings(camera=True)
    assert geometry.reframe(batch, np.ones(1), draws, 96, settings).std() < 0.01


def test_camera_views_mirror_and_turn_only_where_that_is_allowed():
    def rising(pixels, axis, **settings):
        found = views(pixels, camera=True, **settings).mean(dim=1)
        return (found.diff(dim=axis).sign().sum(dim=(1, 2)) > 0).float().mean()

    assert rising(RAMP, 2, flip=0) > 0.95
    assert rising(RAMP.swapaxes(0, 1), 1) > 0.95
    assert 0.35 < rising(RAMP, 2) < 0.65
    assert rising(RAMP, 2, flip=0, turn=True) < 0.65


def test_each_setting_governs_its_change_in_camera_views_too():
    def means(**settings):
        flat = np.full((32, 32, 3), (150, 110, 90))
        return 255 * views(flat, camera=True, min_area=1, **NO_COLOUR | settings).mean(dim=(2, 3))

    assert (means() - torch.tensor([150, 110, 90])).abs().max() < 2
    assert means(jitter=0.3).mean(dim=1).std() > 10
    assert (means(jitter=0.3).diff(dim=1) < 1).all()  # The channels keep their order.
    assert (means(hue=0.3).diff(dim=1) > 5).any()


@given(st.integers(8, 40), st.booleans(), st.booleans(), st.floats(0.05, 1), st.integers(0, 999))
def test_a_view_is_in_range_and_does_not_depend_on_its_batch(size, camera, turn, min_area, seed):
    rng = np.random.default_rng(seed)
    pixels = torch.tensor(rng.choice([0, 255], (6, size + 3, size + 3, 3)).astype(np.uint8))
    aspects, draws = np.exp(rng.normal(0, 2, 6)), draw(rng, 6)
    settings = AugmentSettings(camera=camera, turn=turn, min_area=min_area)
    whole = augment(pixels, aspects, draws, size, settings)
    assert whole.shape == (6, 3, size, size) and whole.min() >= -1e-6 and whole.max() <= 1 + 1e-6
    part = augment(pixels[1::2], aspects[1::2], draws[1::2], size, settings)
    assert_close(part, whole[1::2], atol=1e-4, rtol=0)


@needs_gpu
@pytest.mark.parametrize("camera", [False, True])
def test_cuda_makes_the_views_that_a_cpu_makes(camera):
    there, here = (views(smooth_image(64), camera=camera, device=x) for x in ("cuda", "cpu"))
    assert (there - here).abs().mean() < 1e-4


@pytest.mark.parametrize(
    ("preset", "flip", "turn"),
    [("microscopy", 0.5, True), ("Aerial", 0.5, True), ("text", 0, False), ("photo", 0.5, False)],
)
def test_a_preset_sets_flips_and_turns(preset, flip, turn):
    found = resolve_settings({}, assignments={"augment.preset": preset}).augment
    assert (found.flip, found.turn) == (flip, turn)


def test_a_setting_overrules_a_preset():
    given = {"augment.preset": "radiology", "augment.flip": 0.5}
    assert resolve_settings({}, assignments=given).augment.flip == 0.5
