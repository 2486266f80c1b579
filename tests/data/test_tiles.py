import io

import numpy as np
import pytest
import tifffile
from PIL import Image

import afield
from afield.data.images import overview, slides
from afield.data.images.raster import common_magnification, open_raster
from afield.data.images.read import UnreadableImageError, read_image
from afield.data.images.segments import PageReader
from afield.data.images.tiles import Box, Tiling, count_tiles, is_empty, iter_tiles, tile_boxes


@pytest.fixture
def all_are_large(monkeypatch):
    monkeypatch.setattr(slides, "LARGE_PIXELS", 100)


def noise(height=150, width=210, *bands, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, 256, (height, width, *bands)).astype(dtype)


def tiles_of(source, tiling, **options):
    with open_raster(source, **options) as raster:
        return list(iter_tiles(raster, tiling))


def write_slide(path, pixels, micrometres=0.25):
    """A pyramid whose levels are a half and a quarter."""
    options = {"tile": (32, 32), "compression": "zlib", "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(pixels, subifds=2, resolution=(1e4 / micrometres,) * 2, **options)
        for factor in (2, 4):
            level = np.asarray(Image.fromarray(pixels).reduce(factor))
            tiff.write(level, subfiletype=1, **options)
    return path


def test_boxes_cover_any_image_and_overlap_as_asked():
    random = np.random.default_rng(0)
    for width, height, side in random.integers((1, 1, 8), 200, (60, 3)).tolist():
        boxes = tile_boxes((width, height), Tiling(side, 0.25))
        covered = np.zeros((height, width), bool)
        for box in boxes:
            assert box.size == (min(side, width), min(side, height))
            assert box.right <= width and box.bottom <= height
            covered[box.top : box.bottom, box.left : box.right] = True
        assert covered.all()
        assert np.diff(sorted({box.left for box in boxes})).max(initial=0) <= np.ceil(0.75 * side)


def test_every_kind_of_source_gives_the_same_tiles(tmp_path):
    pixels, path = noise(150, 210, 3), tmp_path / "a.png"
    Image.fromarray(pixels).save(path)
    content = path.read_bytes()
    for source in (path, content, io.BytesIO(content), pixels, Image.fromarray(pixels)):
        tiles = tiles_of(source, Tiling(64))
        assert len(tiles) == 15 == count_tiles(path, Tiling(64))
        for _, (left, top, right, bottom), image in tiles:
            np.testing.assert_array_equal(image, pixels[top:bottom, left:right])


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (noise(150, 210, 3), {}),
        (noise(150, 210, 3), {"rowsperstrip": 7, "compression": "zlib", "predictor": True}),
        (noise(150, 210, 3), {"tile": (32, 48), "bigtiff": True}),
        (noise(150, 210, 4), {"tile": (32, 48), "extrasamples": ["unassalpha"]}),
        (noise(), {"rowsperstrip": 16, "photometric": "miniswhite"}),
        (noise() > 99, {"rowsperstrip": 16}),
        (noise(dtype=np.uint16) * 16, {"rowsperstrip": 16, "byteorder": ">"}),
        (noise(dtype=np.float32) - 50, {"tile": (16, 16)}),
        (noise(3, 150, 210), {"planarconfig": "separate", "photometric": "rgb"}),
        (noise(3, 150, 210), {"planarconfig": "separate", "photometric": "rgb", "tile": (32, 32)}),
        (noise(2, 150, 210), {"ome": True, "metadata": {"axes": "CYX"}, "tile": (32, 32)}),
    ],
)
def test_regions_equal_those_of_the_whole_picture(tmp_path, monkeypatch, pixels, options):
    tifffile.imwrite(path := tmp_path / "a.tif", pixels, **options)
    whole = read_image(path)
    monkeypatch.setattr(slides, "LARGE_PIXELS", 100)
    monkeypatch.setattr("afield.data.images.raster.load_image", None)
    for _, box, image in tiles_of(path, Tiling(50)):
        np.testing.assert_array_equal(image, whole.crop(box))


def test_all_tiles_of_a_deep_raster_share_one_scale(tmp_path, all_are_large):
    ramp = np.tile(np.arange(200, dtype=np.uint16) * 10, (50, 1))
    tifffile.imwrite(path := tmp_path / "a.tif", ramp)
    means = [np.mean(tile.image) for tile in tiles_of(path, Tiling(50, 0))]
    np.testing.assert_allclose(means, [32, 96, 160, 224], atol=4)


def test_a_blank_tile_with_one_pit_is_kept():
    pixels = np.full((64, 256), 180, np.uint8)
    pixels[30, 150] = 170
    assert [tile.index for tile in tiles_of(pixels, Tiling(64, 0))] == [0, 2]
    assert len(tiles_of(pixels, Tiling(64, 0, skip_empty=False))) == 4
    pixels[:, 192:] = 0  # A hole that fills a tile.
    assert [tile.index for tile in tiles_of(pixels, Tiling(64, 0))] == [0, 2, 3]


def test_only_a_slide_has_glass():
    glass = 235 + noise(128, 128, 3) // 32
    assert is_empty(Image.fromarray(glass), is_slide=True)
    assert not is_empty(Image.fromarray(glass))
    glass[:8, :8] = (150, 80, 160)  # One nucleus.
    assert not is_empty(Image.fromarray(glass), is_slide=True)


def test_a_slide_is_read_at_the_stated_magnification(tmp_path):
    pixels = noise(256, 384, 3)
    fine = write_slide(tmp_path / "40.tif", pixels)
    halved = np.asarray(Image.fromarray(pixels).reduce(2))
    coarse = write_slide(tmp_path / "20.tif", halved, 0.5)
    tiling = Tiling(64, 0, magnification=20)
    pairs = list(zip(tiles_of(fine, tiling), tiles_of(coarse, tiling), strict=True))
    assert len(pairs) == 6 == count_tiles(fine, tiling)
    for one, other in pairs:
        assert one.box == tuple(2 * x for x in other.box)
        np.testing.assert_array_equal(one.image, other.image)
    assert common_magnification([fine, coarse, coarse, pixels]) == 20
    assert common_magnification([pixels]) is None


def test_too_many_tiles_are_refused_from_the_header(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", shape=(9000, 9000), dtype=np.uint8)
    with pytest.raises(UnreadableImageError, match=r"a\.tif.*over the limit of 200,000"):
        count_tiles(path, Tiling(16))


@pytest.mark.parametrize("options", [{}, {"tile": (32, 32)}])
def test_a_raster_that_is_cut_short_is_named(tmp_path, all_are_large, options):
    tifffile.imwrite(path := tmp_path / "a.tif", noise(), **options)
    path.write_bytes(path.read_bytes()[:-5000])
    with pytest.raises(UnreadableImageError, match=r"a\.tif: the file is cut short"):
        tiles_of(path, Tiling(64))


@pytest.fixture
def pixels_decoded(monkeypatch):
    counts, read = [], PageReader.read

    def counting(self, box):
        counts.append(box.size[0] * box.size[1])
        return read(self, box)

    monkeypatch.setattr(PageReader, "read", counting)
    monkeypatch.setattr("afield.data.images.decode._open", None)
    return counts


def test_checking_slides_reads_only_their_coarsest_level(tmp_path, pixels_decoded):
    for number in range(4):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        write_slide(folder / f"{number}.svs", np.roll(noise(512, 512, 3), 99 * number, 0))
    report = afield.check(tmp_path, progress=False)
    assert report.images == 4
    assert not {problem.kind for problem in report.problems} & {"unreadable", "dropped_page"}
    assert max(pixels_decoded) == 128 * 128


def test_an_overview_without_a_pyramid_is_made_once(
    tmp_path, monkeypatch, all_are_large, pixels_decoded
):
    monkeypatch.setattr(overview, "LARGE_PIXELS", 100)
    monkeypatch.setattr(overview, "OVERVIEW_PIXELS", 50 * 70)
    tifffile.imwrite(path := tmp_path / "a.tif", pixels := noise(150, 210, 3))
    for _ in range(2):
        found = read_image(path, min_size=999)
        np.testing.assert_array_equal(found, Image.fromarray(pixels).reduce(3))
    assert sum(pixels_decoded) == 150 * 210
    tifffile.imwrite(path, np.full_like(pixels, 7), description="changed")
    assert np.unique(read_image(path, min_size=999)) == [7]


def test_aperio_states_its_magnification_and_uses_jpeg(tmp_path):
    pytest.importorskip("imagecodecs")
    pixels = np.full((64, 96, 3), (200, 90, 160), np.uint8)
    about = "Aperio Image Library v10\n96x64|AppMag = 40|MPP = 0.2000"
    options = {"tile": (32, 32), "compression": "jpeg", "metadata": None}
    tifffile.imwrite(path := tmp_path / "a.svs", pixels, description=about, **options)
    with open_raster(path) as raster:
        assert raster.magnification == 50
        np.testing.assert_allclose(raster.read(Box(10, 10, 70, 50)), pixels[:40, :60], atol=2)


def test_a_raster_too_large_to_scan_is_refused_from_the_header(tmp_path):
    side, path = 70_000, tmp_path / "a.tif"
    blank = (None if n else np.zeros((2000, 2000), np.uint8) for n in range(35**2))
    tifffile.imwrite(path, blank, shape=(side, side), dtype=np.uint8, tile=(2000, 2000))
    with pytest.raises(UnreadableImageError, match="without a pyramid"):
        read_image(path, min_size=64)
    with pytest.raises(UnreadableImageError, match="over the limit of 210 million"):
        read_image(path)
