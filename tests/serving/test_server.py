"""A real server on loopback, in a thread of this process unless a test needs signals."""

import http.client
import io
import json
import re
import shutil
import signal
import socket
import struct
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import tifffile
from PIL import Image
from prometheus_client.parser import text_string_to_metric_families
from starlette.exceptions import HTTPException
from support import start_afield, train_tiny

import afield
from afield.data.images.preprocess import Preprocessing
from afield.metrics.decision import DecisionRule
from afield.serving.app import create_app
from afield.serving.connections import http_server
from afield.serving.settings import Limits
from afield.serving.uploads import Upload, decode

FORM = {"Content-Type": "multipart/form-data; boundary=cut"}


def form(*files, field="file"):
    """A multipart body from (name, bytes) pairs. A name of None makes a text field."""
    head = '--cut\r\nContent-Disposition: form-data; name="{}"{}\r\n\r\n'
    parts = (
        head.format(field, "" if name is None else f'; filename="{name}"').encode() + content
        for name, content in files
    )
    return b"".join(part + b"\r\n" for part in parts) + b"--cut--\r\n"


class Client:
    def __init__(self, port):
        self.port = port

    def send(self, path, body=None, headers=FORM):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("GET" if body is None else "POST", path, body, headers)
            response = connection.getresponse()
            text = response.read().decode()
        return response.status, json.loads(text) if text[0] in "[{" else text

    def predict(self, *paths, query=""):
        return self.send(f"/predict{query}", form(*((x.name, x.read_bytes()) for x in paths)))

    def metrics(self):
        families = text_string_to_metric_families(self.send("/metrics")[1])
        return {(x.name, *x.labels.values()): x.value for each in families for x in each.samples}

    def wait_for(self, requests):
        while self.metrics()["afield_requests_in_flight",] != requests:
            time.sleep(0.01)

    @contextmanager
    def half_sent(self, body):
        """A request that lacks its last byte."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)) as connection:
            connection.request("POST", "/predict", body[:-1], FORM | {"Content-Length": len(body)})
            yield connection


@contextmanager
def serving(model, token=None, **limits):
    app = create_app(model, token, Limits(**limits))
    server = http_server(app, log_config=None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield Client(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def client(trained):
    with serving(afield.load(trained), max_megabytes=1, max_megapixels=1) as client:
        yield client


def encoded(image, kind):
    image.save(buffer := io.BytesIO(), kind)
    return buffer.getvalue()


def png_stating(width, height):
    content = encoded(Image.new("L", (1, 1)), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def test_an_answer_is_a_row_of_predict(client, cli, trained, shapes):
    paths = [shapes / "grey/dot/0.png", shapes / "red/bar/1.png"]
    rows = cli("predict", trained.path, *paths, "--novelty", "--json").json
    rows = [
        pytest.approx(row | {"path": x.name}, abs=1e-4) for row, x in zip(rows, paths, strict=True)
    ]
    assert client.predict(paths[0]) == (200, rows[0])
    assert client.predict(*paths) == (200, rows)
    _, bare = client.send("/predict?top=2&probabilities=true", paths[1].read_bytes(), {})
    assert (bare["path"], bare["top"][0]["label"], len(bare["top"])) == (None, "bar", 2)
    assert bare["probabilities"]["bar"] == bare["confidence"]


def test_the_server_names_its_model(client, trained, shapes):
    model_id = afield.load(trained).model_id
    assert client.send("/health")[1]["model_id"] == model_id
    assert client.predict(shapes / "red/box/0.png")[1]["model_id"] == model_id
    assert client.metrics()["afield_model_info", model_id, "float32"] == 1


NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (99, 99, 3), np.uint8))
BAD = {
    "no image": (form(("a.jpg", b"no image")), FORM, 400, "Cannot read a.jpg: it is no JPEG"),
    "empty file": (form(("a.jpg", b"")), FORM, 400, "the file is empty"),
    "cut JPEG": (form(("a.jpg", encoded(NOISE, "JPEG")[:2000])), FORM, 400, "truncated"),
    "cut PNG": (form(("a.png", encoded(NOISE, "PNG")[:2000])), FORM, 400, "truncated"),
    "one of two": (form(("a", encoded(NOISE, "PNG")), ("b", b"?")), FORM, 400, "Cannot read b"),
    "other field": (form(("a.jpg", b"?"), field="image"), FORM, 400, "has no file"),
    "a path": (form((None, b"photos/dog.png")), FORM, 400, "no path or URL"),
    "JSON": (b'{"path": "dog.png"}', {"Content-Type": "application/json"}, 415, "no path or URL"),
    "malformed": (b"no form", FORM, 400, "ultipart"),
    "no last boundary": (form(*[("a", encoded(NOISE, "PNG"))] * 3)[:-9], FORM, 400, "boundary"),
    "cut last file": (form(*[("a", encoded(NOISE, "PNG"))] * 3)[:-900], FORM, 400, "boundary"),
    "bytes, then close": (bytes(20_000_000), {"Connection": "close"}, 413, "limit of 1 MB"),
    "nothing": (b"", {}, 400, "is empty"),
    "bytes": (bytes(2_000_000), FORM, 413, "limit of 1 MB"),
    "chunks": ([bytes(100_000)] * 20, {}, 413, "limit of 1 MB"),
    "chunks of a form": ([form(("a", bytes(2_000_000)))], FORM, 413, "limit of 1 MB"),
    "pixels": (form(("a.png", png_stating(1001, 1000))), FORM, 413, "1001 x 1000"),
    "a gigapixel": (form(("a.png", png_stating(50_000, 50_000))), FORM, 413, "50000 x 50000"),
    "files": (form(*[("a", b"?")] * 33), FORM, 413, "32 files"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_request_is_told_its_cause(case, client):
    body, headers, status, cause = BAD[case]
    before = client.metrics()["afield_requests_total", str(status)]
    found, answer = client.send("/predict", body, headers)
    assert found == status and cause in answer["detail"]
    after = client.metrics()
    assert after["afield_requests_total", str(status)] == before + 1
    assert after["afield_requests_in_flight",] == 0


def test_a_stated_length_is_refused_before_the_body_comes(client):
    assert client.send("/predict", b"", FORM | {"Content-Length": 10**10})[0] == 413


def test_requests_share_batches_and_each_gets_its_own_answer(trained, shapes, monkeypatch):
    model, paths = afield.load(trained), sorted((shapes / "grey").rglob("[0-3].png"))
    expected, score, gate = model.predict(paths), model.score, threading.Event()
    with serving(model, queue=len(paths)) as client, ThreadPoolExecutor(len(paths)) as pool:
        monkeypatch.setattr(model, "score", lambda pixels: gate.wait() and score(pixels))
        answers = pool.map(client.predict, paths)
        client.wait_for(len(paths))
        status, refusal = client.predict(paths[0])
        gate.set()
        assert status == 503 and "queue" in refusal["detail"]
        found = [answer["novelty"] for _, answer in answers]
        assert found == pytest.approx([each.novelty for each in expected], rel=1e-3)
        metrics = client.metrics()
    assert metrics["afield_batch_size_count",] < metrics["afield_batch_size_sum",] == len(paths)


def test_a_failure_of_the_model_spoils_only_its_own_batch(trained, shapes, monkeypatch):
    with serving(model := afield.load(trained)) as client:
        monkeypatch.setattr(model, "score", lambda pixels: 1 / 0)
        assert client.predict(shapes / "red/box/0.png")[0] == 500
        monkeypatch.undo()
        assert client.predict(shapes / "red/box/0.png")[0] == 200


def test_a_client_that_stalls_or_leaves_gives_up_its_place(trained, client):
    with client.half_sent(form(("a", b"?"))):
        client.wait_for(1)
    client.wait_for(0)
    with serving(afield.load(trained), upload_seconds=0.05) as hasty:  # noqa: SIM117
        with hasty.half_sent(form(("a", b"?"))) as connection:
            assert connection.getresponse().status == 408


def test_a_header_that_never_ends_loses_its_connection(client, monkeypatch):
    monkeypatch.setattr("afield.serving.connections.HEADER_SECONDS", 0.1)
    for before in (b"", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"):
        with socket.create_connection(("127.0.0.1", client.port), 3) as connection:
            connection.sendall(before + b"GET /health HTTP/1.1\r\nHo")
            assert connection.makefile("rb").read().count(b"200 OK") == bool(before)


def test_an_abandoned_request_is_not_decoded(client, monkeypatch):
    gate, decoded, body = threading.Event(), [], form(*[("a", b"?")] * 30)
    monkeypatch.setattr("afield.serving.service.decode", lambda *_: decoded.append(gate.wait()))
    try:
        with client.half_sent(body) as connection:
            connection.send(body[-1:])
            client.wait_for(1)
        client.wait_for(0)
    finally:
        gate.set()
    time.sleep(0.1)
    assert len(decoded) <= 4


def test_a_stalled_upload_does_not_delay_stopping(trained, monkeypatch):
    monkeypatch.setattr("afield.serving.connections.GRACE_SECONDS", 0.1)
    with ExitStack() as later:
        with serving(afield.load(trained)) as client:
            connection = later.enter_context(client.half_sent(form(("a", b"?"))))
            client.wait_for(1)
        with pytest.raises(ConnectionError):  # Had it waited, there would be a 408.
            connection.getresponse()


def test_the_verdict_follows_the_traffic(trained, shapes):
    with serving(afield.load(trained)) as client:
        client.predict(*[shapes / "red/box/0.png"] * 20)
        assert client.send("/health")[1]["recent"] == {
            "images": 1,
            "labels": {"box": 1},
            "verdict": None,
        }
        client.predict(*(x for x in shapes.rglob("[0-2].png") if "grey" not in x.parts))
        assert client.send("/health")[1]["recent"]["verdict"] == "familiar"
        assert client.metrics()["afield_shifted",] == 0
        rng = np.random.default_rng(0)
        for _ in range(9):
            bright = map(Image.fromarray, rng.integers(200, 256, (30, 16, 16, 3), np.uint8))
            client.send("/predict", form(*(("a", encoded(each, "BMP")) for each in bright)))
        recent = client.send("/health")[1]["recent"]
        assert (recent["images"], recent["verdict"]) == (256, "shifted")
        assert client.metrics()["afield_shifted",] == 1


def test_a_token_guards_all_that_tells_of_the_model(trained, shapes):
    run = afield.load(trained)
    model = afield.Classifier(run.module, replace(run.metadata, rule=DecisionRule({"dot": 0}, 0.5)))
    body = form(("a.png", (shapes / "red/box/0.png").read_bytes()))
    with serving(model, "sesame") as client:
        for header in ("", "Bearer sesam", "Bearer sésame", "Basic sesame"):
            wrong = FORM | {"Authorization": header}
            assert client.send("/predict", body, wrong)[0] == 401
            assert client.send("/metrics", None, wrong)[0] == 401
            assert client.send("/health", None, wrong) == (200, {"status": "ok"})
        right = FORM | {"Authorization": "Bearer sesame"}
        _, answer = client.send("/predict", body, right)
        assert (answer["label"], answer["review"]) == ("dot", True)
        assert client.send("/health", None, right)[1]["classes"] == model.classes


def test_the_openapi_document_describes_the_answers(client, shapes):
    _, document = client.send("/openapi.json")
    assert set(document["paths"]) == {"/predict", "/health", "/metrics"}
    schemas = document["components"]["schemas"]
    _, answer = client.predict(shapes / "red/box/0.png", query="?top=1&probabilities=1")
    optional = {"review", "unknown", "labels", "boxes"}
    assert set(answer) | optional == set(schemas["Prediction"]["properties"])
    assert {*client.send("/health")[1], "tile"} == set(schemas["Health"]["properties"])


def test_what_cannot_be_served_is_refused(cli, trained, client, shapes, tmp_path):
    run = train_tiny(shapes, tmp_path / "run", method="mtl", steps=0)
    for arguments, cause in [
        ([run.path], "depends on the other images"),
        ([trained.path, "--port", client.port], "Choose another --port"),
        ([trained.path, "--port", 70000], "Choose another --port"),
        ([trained.path, "--token", ""], "--token is empty"),
        ([trained.path, "--queue", 0], "--queue must be above 0"),
    ]:
        result = cli("serve", *arguments)
        assert result.code == 2 and cause in result.err


@pytest.mark.slow
def test_sigterm_lets_a_request_finish(trained, shapes, tmp_path):
    afield.export(trained, path := tmp_path / "model.onnx", int8=True)
    with start_afield("serve", path, "--port", 0) as server:
        try:
            client = Client(int(re.search(r"127.0.0.1:(\d+)", server.stderr.readline())[1]))
            body = form(("a.png", (shapes / "red/box/0.png").read_bytes()))
            with client.half_sent(body) as connection:
                client.wait_for(1)
                server.send_signal(signal.SIGTERM)
                with pytest.raises(ConnectionError):
                    client.wait_for(0)
                connection.send(body[-1:])
                assert json.load(connection.getresponse())["label"] == "box"
            assert (server.wait(60), server.stderr.read()) == (0, "")
        finally:
            server.kill()


DROP = """async ([name, bytes]) => {
    const dataTransfer = new DataTransfer();
    dataTransfer.items.add(new File([new Uint8Array(bytes)], name));
    document.body.dispatchEvent(new DragEvent("drop", {dataTransfer, bubbles: true}));
}"""


@pytest.mark.slow
def test_the_page_in_a_browser(trained, shapes):
    from playwright.sync_api import expect, sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    if not (program := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium on the PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
    expect.set_options(30_000)
    with serving(afield.load(trained), "sesame") as client, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=quiet)
        page, fetched = browser.new_page(viewport={"width": 400, "height": 800}), []
        page.on("request", lambda request: fetched.append(request.url))
        page.goto(address := f"http://127.0.0.1:{client.port}/")
        newest = page.locator("article").first
        page.set_input_files("#files", shapes / "red/box/0.png")
        expect(newest).to_contain_text("token")
        page.get_by_label("token").fill("sésame")
        page.set_input_files("#files", shapes / "red/box/0.png")
        expect(newest).to_contain_text("not this server's token")
        page.get_by_label("token").fill("sesame")
        page.set_input_files("#files", shapes / "red/box/0.png")
        expect(newest.locator("h2")).to_have_text("box")
        page.evaluate(DROP, ["<b>.png", list((shapes / "red/dot/0.png").read_bytes())])
        expect(newest.locator("h2")).to_have_text("dot")
        expect(newest).to_contain_text("<b>.png")
        assert newest.locator("img").evaluate("image => image.naturalWidth") > 0
        page.evaluate(DROP, ["notes.txt", [1, 2, 3]])
        expect(newest).to_contain_text("Cannot read notes.txt")
        page.evaluate(DROP, ["a.tif", list(encoded(NOISE, "TIFF"))])
        expect(newest).to_contain_text("No preview")
        page.set_input_files("#files", [shapes / "red/box/0.png"] * 50)
        expect(page.locator("article h2")).to_have_count(53)
        page.goto(f"{address}docs")
        expect(page.get_by_text("POST /predict")).to_be_visible()
        page.get_by_label("token").fill("sesame")
        page.get_by_label("token").blur()
        expect(page.locator("#about")).to_contain_text("bar, box, dot")
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        assert all(url.removeprefix("blob:").startswith((address, "data:")) for url in fetched)
        page.context.set_offline(True)
        page.set_input_files("#files", shapes / "red/box/0.png")
        expect(newest).to_contain_text("cannot be reached")


def test_the_pixel_limit_counts_bands():
    bands, file = np.zeros((60, 300, 300), np.uint8), io.BytesIO()
    tifffile.imwrite(file, bands, planarconfig="separate", photometric="minisblack")
    upload = Upload("cube.tif", file.getvalue())
    assert decode(upload, Preprocessing(8), Limits(max_megapixels=2)).shape == (8, 8, 3)
    with pytest.raises(HTTPException, match=r"413: .*over the limit"):
        decode(upload, Preprocessing(8), Limits(max_megapixels=1))
