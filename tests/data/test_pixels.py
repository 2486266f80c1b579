"""DICOM, and images with more channels or pages than three colours."""

import io
import sys

import numpy as np
import pytest
import tifffile
from data.making import dicom, encoded, noise
from PIL import Image

from afield.data.checks.inspection import what_is_lost
from afield.data.images import read
from afield.data.images.preprocess import Preprocessing
from afield.data.images.read import UnreadableImageError, read_image
from afield.errors import AfieldError

BANDS = np.dstack([noise(1), noise(2)]) // 2 + 1  # Six, none of them saturated.


def pixels(source, **options):
    return np.asarray(read_image(source, **options)).astype(int)


def tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def lost(content, channels=()):
    return [kind for kind, _ in what_is_lost(content, channels)]


def first(bands):
    return np.ascontiguousarray(bands.transpose(2, 0, 1))


GREY = {"photometric": "minisblack"}
STACKS = {
    "samples": lambda bands: tiff(bands, planarconfig="contig", **GREY),
    "planes": lambda bands: tiff(first(bands), planarconfig="separate", **GREY),
    "imagej": lambda bands: tiff(first(bands), imagej=True, metadata={"axes": "CYX"}),
    "ome": lambda bands: tiff(first(bands), ome=True, metadata={"axes": "CYX"}, **GREY),
}


@pytest.mark.parametrize("make", STACKS.values(), ids=STACKS)
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_channels_are_chosen_by_number(make, scale):
    content = make(BANDS * scale)
    assert np.array_equal(pixels(content), BANDS[..., :3])
    assert np.array_equal(pixels(content, channels=(6, 1, 4)), BANDS[..., [5, 0, 3]])
    assert np.array_equal(pixels(content, channels=[5]), BANDS[..., [4, 4, 4]])
    assert np.array_equal(pixels(make(BANDS[..., :2] * scale)), BANDS[..., :3] * [1, 1, 0])
    assert (lost(content), lost(content, (1, 2, 3))) == (["dropped_channel"], [])
    assert lost(make(BANDS[..., :3] * scale)) == []
    with pytest.raises(UnreadableImageError, match="channel 7, and it has only 6"):
        read_image(content, channels=[7])


@pytest.mark.parametrize(("axes", "planes"), [("ZCYX", [0, 1, 2]), ("CZYX", [0, 2, 4])])
def test_a_hyperstack_gives_the_channels_of_its_first_slice(axes, planes):
    shape = (2, 3) if axes == "ZCYX" else (3, 2)
    content = tiff(first(BANDS).reshape(*shape, 16, 16), ome=True, metadata={"axes": axes}, **GREY)
    assert np.array_equal(pixels(content), BANDS[..., planes])
    assert lost(content) == ["dropped_page"]


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_plain_pages_are_channels_only_on_request(compression):
    pages = [Image.fromarray(band) for band in first(BANDS)]
    options = {"save_all": True, "append_images": pages[1:], "compression": compression}
    content = encoded(pages[0], "TIFF", **options)
    assert np.array_equal(pixels(content), BANDS[..., [0, 0, 0]])
    assert np.array_equal(pixels(content, channels=(3, 2, 6)), BANDS[..., [2, 1, 5]])
    assert (lost(content), lost(content, (3, 2, 6))) == (["dropped_page"], [])


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
def test_a_band_tagged_as_alpha_is_not_blended_but_transparency_is(compression):
    bands = BANDS[..., :4].copy()
    content = encoded(bands, "TIFF", compression=compression)
    assert np.array_equal(pixels(content), BANDS[..., :3]) and lost(content) == ["dropped_channel"]
    assert np.array_equal(pixels(content, channels=(4, 1, 2)), BANDS[..., [3, 0, 1]])
    bands[:8, :, 3], bands[8:, :, 3] = 0, 255
    content = encoded(bands, "TIFF", compression=compression)
    assert (pixels(content)[:8] == 255).all() and lost(content) == ["blended_alpha"]


def test_channels_apply_to_any_source_and_only_once():
    rgba, expected = BANDS[..., :4].copy(), BANDS[..., [3, 0, 1]]
    once = read_image(encoded(rgba), channels=(4, 1, 2))
    for source in (once, Image.fromarray(rgba), BANDS, first(BANDS)):
        assert np.array_equal(Preprocessing(16, channels=(4, 1, 2))(source), expected)
    for wrong in ([0], [1, 2, 3, 4], "1"):
        with pytest.raises(AfieldError, match=r"data\.channels takes"):
            read_image(once, channels=wrong)


def test_only_what_holds_information_is_reported():
    opaque = np.dstack([noise(0), np.full((16, 16), 255, np.uint8)])
    assert lost(encoded(opaque)) == lost(encoded(opaque, "TIFF")) == []
    assert lost(STACKS["samples"](opaque)) == []
    assert lost(encoded(BANDS[..., :4].copy())) == ["blended_alpha"]
    frames = {"save_all": True, "append_images": [Image.fromarray(noise(1))]}
    assert lost(encoded(noise(0), "GIF", **frames)) == ["dropped_page"]


def test_an_image_too_large_for_pillow_to_crop_is_halved(monkeypatch):
    monkeypatch.setattr(read, "_MOST_PIXELS_TO_CROP", 1000)
    content = encoded(noise(0, 64))
    assert read_image(content, min_size=16).size == (32, 32)
    assert read_image(content).size == (64, 64)


RAMP = np.arange(0, 4096, 16, dtype=np.uint16).reshape(16, 16)
CT = {
    "RescaleSlope": 2,
    "RescaleIntercept": -1024,
    "WindowCenter": [40, 0],
    "WindowWidth": [400, 9],
}


def test_dicom_is_rescaled_then_windowed():
    units = RAMP * 2.0 - 1024
    expected = np.clip((units - 39.5) / 399 + 0.5, 0, 1) * 255
    assert np.abs(pixels(dicom(RAMP, **CT))[..., 0] - expected).max() <= 0.51
    inverted = dicom(RAMP, PhotometricInterpretation="MONOCHROME1", **CT)
    assert np.abs(pixels(inverted)[..., 0] - (255 - expected)).max() <= 0.51
    sigmoid = pixels(dicom(RAMP, VOILUTFunction="SIGMOID", **CT))[..., 0]
    assert np.abs(sigmoid - 255 / (1 + np.exp(-4 * (units - 40) / 400))).max() <= 0.51
    chosen = pixels(dicom(RAMP, **CT), intensity="-1000:1000")[..., 0]
    assert np.abs(chosen - np.clip((units + 1000) / 2000, 0, 1) * 255).max() <= 0.51
    assert pixels(dicom(RAMP // 2), intensity="full").max() == 127
    assert pixels(dicom(RAMP // 2)).max() == 255


@pytest.mark.parametrize("syntax", ["RLELossless", "JPEG2000Lossless"])
def test_compressed_dicom_gives_the_same_pixels(syntax):
    values = RAMP.repeat(4, axis=0).repeat(4, axis=1)
    assert np.array_equal(pixels(dicom(values, syntax, **CT)), pixels(dicom(values, **CT)))


def test_colour_and_multi_frame_dicom():
    assert np.array_equal(pixels(dicom(noise(0))), noise(0))
    frames = dicom(np.stack([RAMP, RAMP.T]))
    assert np.array_equal(pixels(frames), pixels(dicom(RAMP))) and lost(frames) == ["dropped_page"]


def test_dicom_without_pydicom_names_the_extra(monkeypatch):
    content = dicom(RAMP)
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(UnreadableImageError, match="pydicom, part of afield's extra 'dicom'"):
        read_image(content)
