import base64
import csv
import io
import json
import re
import shutil
import socket
import threading

import numpy as np
import pytest
import tifffile
from fastapi.testclient import TestClient
from PIL import Image
from support import train_tiny

import afield
from afield.data.images.segments import PageReader
from afield.errors import AfieldError
from afield.serving.connections import http_server
from afield.site.app import create_app

SPOT = (160, 32, 192, 64)


def write_slides(root, count, seed):
    """Pyramids of 256 × 128 pixels. In half of them, one tile is green."""
    random = np.random.default_rng(seed)
    options = {"tile": (32, 32), "resolutionunit": "CENTIMETER", "resolution": (2e4, 2e4)}
    for number in range(count):
        (folder := root / ("good", "spot")[number % 2]).mkdir(parents=True, exist_ok=True)
        pixels = random.integers(100, 160, (128, 256, 3), np.uint8)
        if number % 2:
            pixels[32:64, 160:192] = (0, 250, 0)
        with tifffile.TiffWriter(folder / f"{number}.svs") as tiff:
            tiff.write(pixels, subifds=1, **options)
            tiff.write(pixels[::2, ::2], subfiletype=1, **options)
    return root


@pytest.fixture(scope="module")
def slides(tmp_path_factory):
    root = tmp_path_factory.mktemp("slides")
    write_slides(root / "data/a", 20, 0)
    settings = {"tiles.overlap": 0, "data.group_near_duplicates": False}
    train_tiny(root / "data", root / "run", None, steps=0, stylize=None, tile=32, set=settings)
    write_slides(root / "new", 4, 1)
    return root


def has_box(picture):
    return (np.abs(np.asarray(picture.convert("RGB"), int) - (255, 0, 200)).max(2) < 70).any()


def test_explain_maps_the_tiles_and_enlarges_the_deciding_one(slides, tmp_path, cli):
    outcome = cli("explain", slides / "run", slides / "new", "--out", tmp_path, "--json")
    good, *_, spot = json.loads(outcome.out)
    assert (good["label"], good["boxes"], spot["label"]) == ("good", [], "spot")
    assert spot["confidence"] == afield.load(slides / "run").predict(spot["path"])[0].confidence
    assert tuple(spot["boxes"][0].values())[:4] == SPOT
    assert (np.shape(spot["grid"]), spot["peak"]) == ((4, 8), [176, 48])
    picture = Image.open(spot["picture"])
    assert picture.getpixel((160, 48)) == (255, 0, 200)
    assert picture.getpixel((30, 160)) == (0, 250, 0)
    assert not has_box(Image.open(good["picture"]))
    with pytest.raises(AfieldError, match="--point needs a model of whole images"):
        afield.explain(slides / "run", slides / "new", tmp_path, point=(1, 1))


def test_the_evaluation_shows_where_a_false_alarm_is(slides, tmp_path):
    data = shutil.copytree(slides / "new", tmp_path / "data")
    (data / "spot/1.svs").rename(data / "good/1.svs")
    afield.evaluate(slides / "run", data, out=tmp_path / "out", progress=False)
    with (tmp_path / "out/images.csv").open(encoding="utf-8-sig") as file:
        boxes = [row["boxes"].split("|")[0] for row in csv.DictReader(file)]
    assert boxes == ["", "160 32 192 64", "", "160 32 192 64"]
    (picture,) = re.findall('jpeg;base64,([^"]+)', (tmp_path / "out/report.html").read_text())
    assert has_box(Image.open(io.BytesIO(base64.b64decode(picture))))


def test_the_sites_app_shows_boxes_and_regions_without_reading_a_slide_whole(
    slides, tmp_path, monkeypatch
):
    site = afield.Site.create(slides / "run", slides / "new", tmp_path / "site", progress=False)
    client = TestClient(create_app(site), "http://127.0.0.1:8000")
    found = client.get("/api/boxes").json()
    assert [each["label"] for each in found] == ["spot", "spot"]
    start = f"/images/{found[0]['image']}"
    assert has_box(Image.open(io.BytesIO(client.get(f"{start}/boxes").content)))
    assert client.get(f"{start}/size").json() == [256, 128]

    boxes, read = [], PageReader.read
    monkeypatch.setattr(PageReader, "read", lambda self, box: boxes.append(box) or read(self, box))
    query = dict(zip(("left", "top", "right", "bottom"), SPOT, strict=True)) | {"side": 500}
    region = Image.open(io.BytesIO(client.get(f"{start}/region", params=query).content))
    assert (region.getcolors(), boxes) == ([(32 * 32, (0, 250, 0))], [SPOT])
    for wrong in ({"right": 257}, {"left": -1}, {"top": 64}, {"side": 0}):
        assert client.get(f"{start}/region", params=query | wrong).status_code == 422


@pytest.mark.slow
def test_the_zoom_fetches_the_detail_that_an_overview_lacks(slides, tmp_path, monkeypatch, browser):
    monkeypatch.setattr("afield.data.images.overview.OVERVIEW_PIXELS", 64 * 32)
    site = afield.Site.create(slides / "run", slides / "new", tmp_path / "site", progress=False)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server, page = http_server(create_app(site)), browser.new_page()
        (thread := threading.Thread(target=server.run, args=[[listener]])).start()
        try:
            page.goto(f"http://127.0.0.1:{listener.getsockname()[1]}")
            page.click("#boxes summary")
            assert page.locator("#boxes figure").count() == 2
            page.click(".examples button")
            overview, detail = (
                page.locator(".viewport img").first,
                page.locator(".viewport img + img"),
            )
            assert detail.evaluate("image => image.naturalWidth") == 256
            assert overview.evaluate("image => image.naturalWidth") == 64
            assert detail.bounding_box() == pytest.approx(overview.bounding_box(), abs=1)
        finally:
            server.should_exit = True
            thread.join()
