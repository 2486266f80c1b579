import io
import os
import struct
import zlib

import numpy as np
import pytest
import tifffile
from data.making import encoded, noise, write
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile, ImageOps

from afield.data.images.preprocess import Preprocessing
from afield.data.images.read import UnreadableImageError, read_image
from afield.errors import AfieldError

RED, WHITE = [200, 30, 40], [255, 255, 255]


def pixels(source, **options):
    image = read_image(source, **options)
    assert image.mode == "RGB"
    return np.asarray(image).astype(int)


def quadrants():
    """Four flat colours in a picture that is wider than high, so that every turn shows."""
    colours = np.array([[RED, [20, 200, 20]], [[20, 20, 200], [230, 230, 30]]], np.uint8)
    return colours.repeat(32, axis=0).repeat(48, axis=1)


def png(width, height, depth, colour_type, rows):
    """A PNG written from the specification; Pillow cannot write 16-bit colour."""

    def chunk(kind, body):
        return (
            struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))
        )

    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    body = zlib.compress(b"".join(b"\0" + row for row in rows))
    return (
        b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", body) + chunk(b"IEND", b"")
    )


def png16(values):
    colour_type = {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[2]]
    rows = [row.astype(">u2").tobytes() for row in values]
    return png(values.shape[1], values.shape[0], 16, colour_type, rows)


def lzw(body):
    """Literal codes of 9 bits, with the table cleared before it needs a tenth."""
    codes = [c for start in range(0, len(body), 200) for c in (256, *body[start : start + 200])]
    bits = "".join(f"{code:09b}" for code in [*codes, 257])
    return np.packbits([int(bit) for bit in bits]).tobytes()


def tiff16(values, order, compress):
    """A 16-bit RGB TIFF written from the specification."""
    body = values.astype(f"{order}u2").tobytes()
    body = lzw(body) if compress else body
    tags = {256: values.shape[1], 257: values.shape[0], 258: 16, 259: 5 if compress else 1, 262: 2}
    tags |= {273: 122, 277: 3, 278: values.shape[0], 279: len(body)}
    entries = b"".join(struct.pack(f"{order}HHIH2x", tag, 3, 1, n) for tag, n in tags.items())
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HIH", 42, 8, len(tags))
    return start + entries + bytes(4) + body


def ramp(low, high, channels=1):
    line = np.linspace(low, high, 256).round()
    return np.broadcast_to(line[None, :, None], (4, 256, channels)).copy()


@pytest.mark.parametrize(
    ("format", "options"),
    [
        ("JPEG", {"progressive": True}),
        *((name, {}) for name in ["PNG", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM"]),
    ],
)
def test_content_decides_the_format(tmp_path, format, options):
    path = write(tmp_path / "picture.TXT", encoded(quadrants(), format, **options))
    assert np.abs(pixels(path) - quadrants()).mean() < 4


def test_heif_is_read_without_registering_a_plugin():
    pillow_heif = pytest.importorskip("pillow_heif")
    buffer = io.BytesIO()
    pillow_heif.from_pillow(Image.fromarray(quadrants())).save(buffer, quality=95)
    assert np.abs(pixels(buffer.getvalue()) - quadrants()).mean() < 4
    assert "HEIF" not in Image.OPEN


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_images_come_out_upright_and_stay_so(format, orientation):
    # How a camera stores an upright scene under each orientation, from the EXIF standard.
    scene = quadrants()
    turned = scene.transpose(1, 0, 2)
    stored = [scene, scene[:, ::-1], scene[::-1, ::-1], scene[::-1]]
    stored += [turned, turned[::-1], turned[::-1, ::-1], turned[:, ::-1]]
    exif = Image.Exif()
    exif[274] = orientation
    content = encoded(np.ascontiguousarray(stored[orientation - 1]), format, exif=exif)
    for source in (content, Image.open(io.BytesIO(content)), read_image(content)):
        assert np.abs(pixels(source) - scene).mean() < 4


def test_damaged_exif_does_not_lose_the_picture():
    content = encoded(quadrants(), "PNG", exif=b"Exif\0\0 not a TIFF header")
    assert np.array_equal(pixels(content), quadrants())


def test_cmyk_is_no_negative():
    content = encoded(Image.fromarray(quadrants()).convert("CMYK"), "JPEG", quality=95)
    assert np.abs(pixels(content) - quadrants()).mean() < 4


@pytest.mark.parametrize("format", ["GIF", "TIFF", "MPO", "PNG", "WEBP"])
def test_the_first_frame_is_used(format):
    first = Image.fromarray(quadrants())
    content = encoded(first, format, save_all=True, append_images=[ImageOps.invert(first)])
    assert np.abs(pixels(content) - quadrants()).mean() < 4


def test_transparency_lies_on_white():
    rgba = np.array([[[*RED, 255], [0, 0, 0, 0], [0, 0, 0, 128]]], np.uint8)
    assert pixels(encoded(rgba)).tolist() == [[RED, WHITE, [127] * 3]]
    assert pixels(encoded(rgba[..., 2:].copy())).tolist() == [[[40] * 3, WHITE, [127] * 3]]
    palette = Image.frombytes("P", (2, 1), b"\0\1")
    palette.putpalette([*RED, 0, 0, 0])
    for format in ("PNG", "GIF"):
        assert pixels(encoded(palette, format, transparency=1)).tolist() == [[RED, WHITE]]
    keyed = encoded(rgba[:, :2, :3].copy(), transparency=(0, 0, 0))
    assert pixels(keyed).tolist() == [[RED, WHITE]]


@pytest.mark.parametrize(("depth", "row"), [(1, b"\x40"), (2, b"\x30"), (4, b"\x0f")])
def test_few_bits_span_black_to_white(depth, row):
    assert pixels(png(2, 1, depth, 0, [row])).tolist() == [[[0, 0, 0], WHITE]]


DEEP = {
    "grey png": lambda low, high: png16(ramp(low, high)),
    "rgb png": lambda low, high: png16(ramp(low, high, 3)),
    "grey+alpha png": lambda low, high: png16(np.dstack([ramp(low, high), ramp(65535, 65535)])),
    "rgba png": lambda low, high: png16(np.dstack([ramp(low, high, 3), ramp(65535, 65535)])),
    "grey tiff": lambda low, high: encoded(ramp(low, high)[..., 0].astype(np.uint16), "TIFF"),
    "32-bit tiff": lambda low, high: encoded(ramp(low, high)[..., 0].astype(np.int32), "TIFF"),
    "rgb tiff": lambda low, high: tiff16(ramp(low, high, 3), "<", False),
    "big-endian rgb tiff": lambda low, high: tiff16(ramp(low, high, 3), ">", False),
    "lzw rgb tiff": lambda low, high: tiff16(ramp(low, high, 3), ">", True),
    "array": lambda low, high: ramp(low, high, 3).astype(np.uint16),
}


@pytest.mark.parametrize("make", DEEP.values(), ids=DEEP)
@pytest.mark.parametrize(
    ("low", "high", "intensity", "darkest", "brightest"),
    [
        (0, 65535, "auto", 0, 255),
        (2570, 25700, "auto", 10, 100),
        (0, 4095, "auto", 0, 255),
        (291, 694, "auto", 0, 255),
        (32000, 33000, "auto", 0, 255),
        (32896, 32896, "auto", 128, 128),
        (0, 4095, "full", 0, 16),
        (2570, 25700, "stretch", 0, 255),
        (1000, 2000, "0:4095", 62, 125),
    ],
)
def test_the_rule_for_deep_pixels(make, low, high, intensity, darkest, brightest):
    result = pixels(make(low, high), intensity=intensity)
    assert np.abs(result - ramp(darkest, brightest, 3)).max() <= 1


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("kind", ["minisblack", "miniswhite", "rgb", "planar", "turned", "alpha"])
@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("u2", 0, 4095), ("i2", -1000, 3000), ("u4", 0, 4e9), ("f4", 0, 1), ("f8", -3, 3)],
)
def test_scientific_tiffs(dtype, low, high, kind, compression, order):
    expected = noise(0, 24)[:20].astype(int)
    expected[:2] = [[[0]], [[255]]]
    values = (low + expected / 255 * (high - low)).astype(dtype)
    options = {"photometric": "rgb", "compression": compression, "byteorder": order}
    if kind.startswith("minis"):
        values, expected, options["photometric"] = values[..., 0], expected[..., :1], kind
        expected = 255 - expected if kind == "miniswhite" else expected
    elif kind == "planar":
        values, options["planarconfig"] = values.transpose(2, 0, 1), "separate"
    elif kind == "turned":
        values, options["extratags"] = np.rot90(values), [(274, "H", 1, 6)]
    elif kind == "alpha":
        values, options["extrasamples"] = np.dstack([values, 0 * values[..., 0]]), ["unassalpha"]
        expected = 255
    buffer = io.BytesIO()
    tifffile.imwrite(buffer, values, **options)
    assert np.abs(pixels(buffer.getvalue()) - expected).max() <= 1


def test_a_hot_pixel_does_not_darken_a_scan():
    values = ramp(0, 4095)[..., 0].repeat(16, axis=0).astype(np.uint16)
    values[0, 0] = 65535
    assert pixels(encoded(values)).mean() == pytest.approx(127.5, abs=1)


@pytest.mark.parametrize(
    ("low", "high", "expected"), [(0.2, 0.6, [51, 153]), (-3, 3, [0, 255]), (-1000, 3000, [0, 255])]
)
def test_float_tiff(low, high, expected):
    values = np.array([[low, high, np.nan, np.inf]], np.float32)
    assert pixels(encoded(values, "TIFF"))[0, :, 0].tolist() == [*expected, 0, 255]


@pytest.mark.parametrize("intensity", ["bright", "5:1", "0:inf", "1:2:3"])
def test_a_wrong_rule_is_refused(intensity):
    with pytest.raises(AfieldError, match=r"data\.intensity must be"):
        read_image(encoded(noise(0)), intensity=intensity)


class Tensor:
    """As much of a PyTorch tensor as afield uses."""

    def __init__(self, values):
        self.values, self.shape = values, values.shape

    def __array__(self, dtype=None, copy=None):
        return self.values

    def is_floating_point(self):
        return self.values.dtype.kind == "f"

    def detach(self):
        return self

    cpu = float = detach


def test_every_kind_of_source_gives_the_same_image(tmp_path):
    image = noise(0) // 8
    path = write(tmp_path / "a.png", encoded(image))
    first = image.transpose(2, 0, 1)
    sources = [path, str(path), path.read_bytes(), io.BytesIO(path.read_bytes())]
    sources += [Image.fromarray(image), image, first, image / 255, image.astype(np.float32)]
    sources += [image.astype(np.int64), Tensor(first), Tensor((first / 255).astype(np.float16))]
    for source in sources:
        assert np.array_equal(pixels(source), image)


def test_a_callers_image_is_left_alone():
    image = Image.fromarray(quadrants())
    image.info["note"] = "mine"
    assert read_image(image) is not image
    assert image.info == {"note": "mine"}


def test_a_truncated_jpeg_is_used_with_one_warning(tmp_path, caplog):
    whole = encoded(noise(0, 128), "JPEG")
    path = write(tmp_path / "cut.jpg", whole[: len(whole) * 2 // 3])
    for _ in range(2):
        assert np.array_equal(pixels(path)[:48], pixels(whole)[:48])
    assert [str(path) in record.message for record in caplog.records] == [True]
    assert not ImageFile.LOAD_TRUNCATED_IMAGES


def test_large_jpegs_are_decoded_small():
    content = encoded(quadrants().repeat(16, axis=0).repeat(16, axis=1), "JPEG")
    assert read_image(content).size == (1536, 1024)
    assert read_image(content, min_size=224).size == (384, 256)
    assert read_image(content, min_size=257).size == (768, 512)


@pytest.mark.parametrize("size", [34, 112, 225])
@pytest.mark.parametrize("shape", [(1080, 1920), (1001, 701), (128, 4096)])
def test_a_large_frame_is_resized_as_pillow_does_it(shape, size):
    frame = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)
    frame[:50], frame[:, -90:] = 255, 0
    for view in (frame, frame[..., ::-1], frame[..., 0], frame[3:, 5:]):
        image = Image.fromarray(np.ascontiguousarray(view)).convert("RGB")
        expected = np.asarray(image.resize((size, size), Image.Resampling.BILINEAR), int)
        assert np.abs(Preprocessing(size)(view) - expected).max() <= 1


def test_a_large_pil_image_is_reduced_as_its_jpeg_file_would_be():
    picture = Image.fromarray(quadrants()).resize((1920, 1080))
    how, exact = Preprocessing(112), picture.resize((112, 112), Image.Resampling.BILINEAR)
    expected = picture.reduce(4).resize((112, 112), Image.Resampling.BILINEAR)
    assert np.array_equal(how(picture), expected)
    assert np.abs(how(picture) - np.asarray(exact, int)).mean() < 0.5
    assert np.array_equal(how(Image.open(io.BytesIO(encoded(picture, "BMP")))), exact)
    for frame in (picture, np.asarray(picture)):
        assert np.array_equal(how.resized(how.read(frame), frame), how(frame))
    picture.getexif()[ExifTags.Base.Orientation] = 3
    assert np.abs(how(picture) - np.asarray(exact, int)[::-1, ::-1]).max() <= 1


def test_pillows_own_pixel_limit_is_neither_used_nor_changed(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert read_image(encoded(quadrants(), "JPEG")).size == (96, 64)
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><html>404</html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"%!PS-Adobe-3.0 EPSF-3.0", "no JPEG, PNG"),
        (encoded(noise(0))[:200], "truncated"),
        (png(30_000, 30_000, 8, 2, []), "limit of 210 million"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named_with_its_cause(tmp_path, content, cause):
    with pytest.raises(UnreadableImageError, match=f"bad.jpg: .*{cause}"):
        read_image(write(tmp_path / "bad.jpg", content))


def test_what_is_no_image_at_all(tmp_path):
    sources = [tmp_path / "absent.png", tmp_path, 7, np.zeros((2, 3, 8, 8)), np.zeros((0, 0))]
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe.png")
        sources.append(tmp_path / "pipe.png")
    for source in sources:
        with pytest.raises(UnreadableImageError):
            read_image(source)


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["JPEG", "PNG", "WEBP", "BMP"]), st.data())
def test_damaged_bytes_give_an_image_or_a_clear_error(format, data):
    content = bytearray(encoded(noise(0), format))
    content[data.draw(st.integers(0, len(content) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    try:
        assert read_image(bytes(content[: data.draw(st.integers(1, 2000))])).mode == "RGB"
    except UnreadableImageError as error:
        assert str(error).startswith("Cannot read the given bytes: ")


def test_the_sample_files_give_their_stated_results(shared):
    folder = shared / "data" / "formats"
    lines = (folder / "SOURCES.md").read_text(encoding="utf-8").splitlines()
    rows = [
        [cell.strip(" `") for cell in line.split("|")] for line in lines if line.count("|") == 8
    ]
    assert len(rows[2:]) == 32
    results = {}
    for _, name, *_, size, means, _ in rows[2:]:
        image = results[name] = np.asarray(read_image(folder / name))
        assert f"{image.shape[1]}x{image.shape[0]}" == size, name
        if means == "see text":
            assert 40 < image.mean() < 215 and image.std() > 20, name
        else:
            stated = [int(mean) for mean in means.split(",")]
            assert image.mean(axis=(0, 1)) == pytest.approx(stated, abs=2), name
    for turned in ("exif/Landscape_3.jpg", "exif/Landscape_6.jpg"):
        assert np.abs(results[turned] - results["exif/Landscape_1.jpg"].astype(np.int16)).mean() < 5
    portraits = results["pillow/hopper_orientation_6.webp"], results["pillow/hopper.bmp"]
    assert np.abs(np.subtract(*portraits, dtype=int)).mean() < 10
