"""GeoTIFF, ImageJ and DICOM files, against what tifffile and pydicom make of them."""

import io

import numpy as np
import pydicom
import pytest
import tifffile
from data.making import dicom, encoded, noise
from PIL import Image
from pydicom import pixels as reference
from pydicom.data import get_testdata_file

from afield.data.checks.inspection import what_is_lost
from afield.data.images import decode
from afield.data.images.decode import stated_extent
from afield.data.images.read import UnreadableImageError, read_image

RAMP = np.arange(4096, dtype=np.uint16).reshape(64, 64)


def pixels(source, **options):
    return np.asarray(read_image(source, **options)).astype(int)


def tiff(values, **options):
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    return buffer.getvalue()


def saved(dataset):
    buffer = io.BytesIO()
    dataset.save_as(buffer)
    return buffer.getvalue()


def sample(name):
    return pydicom.dcmread(get_testdata_file(name, download=False))


def lost(content, channels=()):
    return [kind for kind, _ in what_is_lost(content, channels)]


@pytest.mark.parametrize("bands", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "tag"),
    [
        *[("f4", "-9999"), ("f4", "-3.4028234663852886e+38"), ("f4", "-3.40282e+38")],
        *[("f4", "nan"), ("f4", "-999.9"), ("u2", "65535"), ("u2", "0"), ("i2", "-32768")],
    ],
)
def test_no_data_is_black_and_does_not_set_the_scale(dtype, tag, bands):
    valid = (RAMP // 2 + 3000).astype(dtype)[..., None].repeat(bands, 2).squeeze()
    tile = np.concatenate([np.full_like(valid[:7], float(tag)), valid])
    kind = {"photometric": "rgb" if bands == 3 else "minisblack"}
    content = tiff(tile, extratags=[(42113, "s", 0, tag)], **kind)
    sources = [content, Image.open(io.BytesIO(content))] if bands == 1 else [content]
    for source in sources:
        result = pixels(source)
        assert np.array_equal(result[7:], pixels(tiff(valid, **kind))) and not result[:7].any()


@pytest.mark.parametrize("value", [-9999, np.finfo("f4").min])
def test_the_usual_no_data_values_need_no_tag(value):
    valid = RAMP.astype("f4")
    tile = np.concatenate([np.full_like(valid[:7], value), valid])
    assert np.array_equal(pixels(tiff(tile))[7:], pixels(tiff(valid)))


def test_a_masked_array_and_a_transparent_value_are_no_data_too():
    tile = np.concatenate([np.full((7, 64), 65535, np.uint16), RAMP])
    for source in (np.ma.masked_equal(tile, 65535), encoded(tile, transparency=65535)):
        assert np.array_equal(pixels(source)[7:], pixels(RAMP))


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        *[((64, 64, 13), None), ((24, 32, 13), None), ((40, 30, 2), None), ((20, 20, 50), None)],
        *[((2, 24, 32, 6), None), ((20, 24, 40), "YXC")],
    ],
)
def test_bands_last_are_read_as_tifffile_reads_them(shape, axes, compression):
    values = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    content = tiff(values, compression=compression, metadata={"axes": axes} if axes else {})
    expected = tifffile.imread(io.BytesIO(content)).reshape(-1, *shape[-3:])[0]
    chosen = (shape[-1], 1, 2)
    assert np.array_equal(pixels(content, channels=chosen), expected[..., np.subtract(chosen, 1)])
    assert np.array_equal(pixels(content)[..., :2], expected[..., :2])
    assert stated_extent(io.BytesIO(content))[:2] == (shape[-2], shape[-3])
    assert lost(content, chosen) == (["dropped_page"] if len(shape) == 4 else [])


@pytest.mark.parametrize("shape", [(13, 64, 64), (64, 64, 64), (100, 64, 48), (5, 64, 16)])
def test_a_stack_of_slices_is_not_taken_for_bands_last(shape):
    values = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    assert np.array_equal(pixels(tiff(values))[..., 0], values[0])


def test_an_imagej_composite_with_a_palette_gives_its_channels():
    planes = np.ascontiguousarray(noise(0).transpose(2, 0, 1))
    red = np.outer([257, 0, 0], np.arange(256)).astype(np.uint16)
    content = tiff(planes, imagej=True, colormap=red, metadata={"axes": "CYX", "mode": "composite"})
    assert tifffile.TiffFile(io.BytesIO(content)).pages.first.photometric.name == "PALETTE"
    assert np.array_equal(pixels(content), noise(0)) and lost(content) == []
    assert np.array_equal(pixels(content, channels=[2])[..., 0], planes[1])


def test_pages_that_were_written_one_by_one_are_channels_on_request():
    buffer = io.BytesIO()
    with tifffile.TiffWriter(buffer) as writer:
        for plane in (*noise(0).transpose(2, 0, 1), noise(1, 8)[..., 0]):
            writer.write(plane)
    assert np.array_equal(pixels(buffer.getvalue(), channels=(3, 2, 1)), noise(0)[..., ::-1])


def test_the_limit_counts_bands_and_bytes(monkeypatch):
    values = np.zeros((60, 30, 40), np.uint16)
    planar = tiff(values, planarconfig="separate", photometric="minisblack")
    for content in (planar, tiff(values.transpose(1, 2, 0), metadata={"axes": "YXC"})):
        assert stated_extent(io.BytesIO(content)).equivalent_pixels == 30 * 40 * 30
    assert stated_extent(io.BytesIO(tiff(values)), (1, 2)).nbytes == values.nbytes
    assert stated_extent(io.BytesIO(tiff(values[0], tile=(512, 512)))).nbytes == 2 * 512**2
    assert stated_extent(io.BytesIO(encoded(noise(0)))).equivalent_pixels == 16 * 16
    monkeypatch.setattr(decode, "MAX_DECODED_BYTES", values.nbytes - 1)
    monkeypatch.setattr(decode, "read_bands", None)
    with pytest.raises(UnreadableImageError, match=r"bands take .* over the limit"):
        read_image(planar)


@pytest.mark.parametrize(
    ("fill", "value", "limit"),
    [(-2000, -2000, None), (-32768, -32768, None), (-2500, -2000, -3000), (-2000, 63536, None)],
)
def test_dicom_padding_is_black_and_does_not_set_the_scale(fill, value, limit):
    scan = sample("CT_small.dcm")
    clean, stored = pixels(saved(scan)), scan.pixel_array
    scan.PixelData = np.concatenate([np.full_like(stored[:20], fill), stored]).tobytes()
    scan.Rows += 20
    scan.add_new("PixelPaddingValue", "SS" if value < 0 else "US", value)
    if limit:
        scan.add_new("PixelPaddingRangeLimit", "SS", limit)
    padded = pixels(saved(scan))
    assert np.array_equal(padded[20:], clean) and not padded[:20].any()


def with_table(sequence, descriptor, data):
    item = pydicom.Dataset()
    item.add_new("LUTDescriptor", "US", descriptor)
    item.add_new("LUTData", "OW" if isinstance(data, bytes) else "US", data)
    return dicom(RAMP, **{sequence: [item]})


@pytest.mark.parametrize(
    "stored", [np.ndarray.tolist, np.ndarray.tobytes, lambda x: x.astype("u1").tobytes()]
)
def test_an_8_bit_lookup_table_is_indexed_by_all_12_bits(stored):
    content = with_table("VOILUTSequence", [4096, 0, 8], stored(RAMP.ravel() // 16))
    assert np.array_equal(pixels(content)[..., 0], RAMP // 16)


def test_lookup_tables_agree_with_pydicom():
    curve = (np.linspace(0, 1, 2000) ** 2 * 65535).astype(np.uint16)
    for sequence, apply in (
        ("VOILUTSequence", reference.apply_voi),
        ("ModalityLUTSequence", reference.apply_modality_lut),
    ):
        content = with_table(sequence, [2000, 1000, 16], curve.tobytes())
        expected = apply(RAMP, pydicom.dcmread(io.BytesIO(content))) / 257
        assert np.abs(pixels(content)[..., 0] - expected).max() <= 0.51


@pytest.mark.parametrize(("bits", "factor"), [(8, 1), (8, 257), (16, 1), (16, 257)])
def test_a_palette_gives_its_colours_however_its_entries_are_stored(bits, factor):
    scan = sample("examples_palette.dcm")
    expected = reference.apply_color_lut(scan.pixel_array, scan) >> 8
    assert np.abs(pixels(saved(scan)) - expected).max() <= 1
    for colour in ("Red", "Green", "Blue"):
        scan[f"{colour}PaletteColorLookupTableDescriptor"].value[2] = bits
        table = scan[f"{colour}PaletteColorLookupTableData"]
        table.value = ((np.frombuffer(table.value, "<u2") >> 8) * factor).tobytes()
    assert np.array_equal(pixels(saved(scan)), expected)


def test_an_inverse_presentation_inverts_once():
    content = dicom(RAMP, PresentationLUTShape="INVERSE")
    expected = reference.apply_presentation_lut(RAMP, pydicom.dcmread(io.BytesIO(content)))
    assert np.abs(pixels(content)[..., 0] - expected / 4095 * 255).max() <= 1
    both = dicom(RAMP, PresentationLUTShape="INVERSE", PhotometricInterpretation="MONOCHROME1")
    falling = with_table("PresentationLUTSequence", [256, 0, 12], list(range(4095, -1, -16)))
    assert np.array_equal(pixels(both), pixels(content))
    assert np.abs(pixels(falling) - pixels(content)).max() <= 1


def test_a_dicom_mask_of_zeros_and_ones_is_black_and_white():
    scan = sample("liver_1frame.dcm")
    assert np.array_equal(pixels(saved(scan))[..., 0], scan.pixel_array * 255)


@pytest.mark.parametrize("name", ["RescaleSlope", "RescaleIntercept", "WindowWidth"])
def test_an_empty_dicom_element_is_absent(name):
    elements = {"RescaleSlope": 1, "RescaleIntercept": 0, "WindowCenter": 9, name: None}
    assert np.array_equal(pixels(dicom(RAMP, **elements)), pixels(dicom(RAMP)))
