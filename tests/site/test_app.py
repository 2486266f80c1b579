import io
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest
from browsing import DESKTOP, PHONE, press, wait_until_seen
from fastapi.testclient import TestClient
from PIL import Image

import afield
from afield.serving.connections import http_server
from afield.site.app import create_app
from afield.site.images import file_digest

HOSTILE = '<img src=x onerror="document.title=1">'
LOCAL = "http://127.0.0.1:8000"


def more(client, name, purpose="fit", have=()):
    found = client.post(f"/api/samples/{purpose}", json={"client": name, "have": list(have)})
    return [each["image"] for each in found.json()]


def test_two_browsers_get_different_images_and_a_reload_loses_none(site):
    client = TestClient(create_app(site), LOCAL)
    ann, bob = more(client, "ann"), more(client, "bob")
    assert len({*ann, *bob, *more(client, "ann", have=ann)}) == 12
    assert more(client, "bob") == bob
    client.post("/api/labels", json={"image": bob[0], "status": "labelled", "label": "dot"})
    assert {file_digest(path): name for path, name in site.labels().items()} == {bob[0]: "dot"}
    assert more(TestClient(create_app(site), LOCAL), "restarted") == ann


def test_only_the_sites_images_are_served(site, shapes):
    client, (path,) = TestClient(create_app(site), LOCAL), site.query(1)
    shown = Image.open(io.BytesIO(client.get(f"/images/{file_digest(path)}/full").content))
    assert shown.tobytes() == afield.read_image(path).tobytes()
    for address in (
        f"/images/{file_digest(shapes / 'red/bar/0.png')}/full",
        f"/images/{2**70}/full",
        "/images/..%2Fsite.sqlite/full",
        "/static/..%2Fapp.py",
        "/static/label.html",
        "/site.sqlite",
        "/docs",
    ):
        assert client.get(address).status_code == 404, address


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": LOCAL}, 200),
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "other.test:8000"}, 403),
        ({"Host": "127.0.0.1.other.test"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://other.test"}, 403),
        ({"Origin": "http://127.0.0.1:9000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Length": "100000"}, 413),
    ],
)
def test_other_hosts_and_origins_are_refused(site, headers, status):
    client = TestClient(create_app(site), LOCAL)
    assert client.post("/api/classes", json={"name": "x"}, headers=headers).status_code == status
    assert site.status()["new_classes"] == ["x"] * (status == 200)


def test_a_token_guards_everything(site):
    client = TestClient(create_app(site, "se;cret", ["lab.test"]), "http://lab.test")
    image = f"/images/{file_digest(site.query(1)[0])}/view"
    for address in ("/", "/?token=é", "/api/status", "/api/status?token=se;cret", image):
        assert client.get(address).status_code == 401
    assert client.get(image, headers={"Authorization": "Bearer se;cret"}).status_code == 200
    assert str(client.get("/?token=se%3Bcret").url) == "http://lab.test/"
    assert client.get(image).status_code == 200
    assert client.get("/", headers={"Host": "other.test"}).status_code == 403


def test_a_refusal_is_a_sentence(site):
    client = TestClient(create_app(site), LOCAL)
    (image, *_) = more(client, "ann")
    for address, body, message in (
        ("/api/labels", {"image": image, "status": "labelled", "label": "cat"}, "Unknown class"),
        ("/api/labels", {"image": "x"}, "not valid"),
        ("/api/classes", {"name": " "}, "printable characters"),
        ("/api/update", {}, "Label some images first"),
        ("/api/thresholds", {"name": "dot"}, "Label more"),
        ("/download/report.html", {}, "no test labels"),
    ):
        response = client.post(address, json=body)
        assert response.status_code in (400, 422) and message in response.text


@contextmanager
def running(site, port=0):
    with socket.create_server(("127.0.0.1", port)) as listener:
        server, port = http_server(create_app(site)), listener.getsockname()[1]
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield port
        finally:
            server.should_exit = True
            thread.join()


def label_correctly(page, site, count):
    files = (site.path.parent / "images").rglob("*.png")
    truth = {str(file_digest(file)): file.parent.name for file in files}
    for _ in range(count):
        wait_until_seen(page)
        name = truth[page.get_attribute("#picture", "src").split("/")[1]]
        page.get_by_role("button", name=name, exact=True).click()


@pytest.mark.slow
@pytest.mark.parametrize("viewport", [DESKTOP, PHONE], ids=["desktop", "phone"])
def test_from_the_first_look_to_the_downloads(browser, site, viewport):
    site.add_class(HOSTILE)
    for purpose in ("fit", "calibration", "test"):
        site.label({path: Path(path).parent.name for path in site.query(30, purpose)})
    page, problems, requests = browser.new_page(viewport=viewport), [], []
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))

    def click(text):
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        page.get_by_text(text, exact=True).first.click()

    def downloaded(text):
        with page.expect_download(timeout=180_000) as download:
            click(text)
        download.value.save_as(file := site.path.parent / download.value.suggested_filename)
        return file

    with running(site) as port:
        page.goto(address := f"http://127.0.0.1:{port}/")
        page.wait_for_selector("text=These images differ")
        click("Go on labelling")
        label_correctly(page, site, 3)
        page.wait_for_selector("#estimate >> text=33 labels")
        assert f"{site.estimate().after.value:.0%}" in page.inner_text("#estimate")
        assert HOSTILE in page.inner_text("#classes")
        click("Use the adapted model")
        click("Next step")
        page.select_option("#class", "dot")
        page.wait_for_selector("text=all “dot” images")
        click("Use")
        page.wait_for_selector("text=Version 3 predicts “dot”")
        click("Next step")
        click("Label more test images")
        label_correctly(page, site, 2)
        click("Go to the test")
        page.locator(".criteria input").first.fill("40")
        click("Test the model")
        assert page.inner_text("#verdict").startswith("Pass")
        assert "Result on 32 images" in page.inner_text("main")
        page.get_by_text("Next step").click()
        model_id = site.status()["model_id"]
        assert model_id in downloaded("Download the report").read_text()
        assert len(downloaded("Download the labels").read_text().splitlines()) == 1 + 95
        if viewport == DESKTOP:
            assert afield.load(downloaded("Download the model")).model_id == model_id
            assert model_id in downloaded("Download the description").read_text()
        click("Use")
        page.wait_for_selector("text=Using version 2")
    assert not problems and all(url.removeprefix("blob:").startswith(address) for url in requests)
    assert all(Path(path).parent.name == name for path, name in site.labels().items())


@pytest.mark.slow
def test_a_label_waits_for_a_server_that_has_stopped(browser, site):
    page = browser.new_page(viewport=DESKTOP)
    with running(site) as port:
        page.goto(f"http://127.0.0.1:{port}/#label")
        press(page, "1", "2", "Backspace", "ArrowRight")
        page.wait_for_selector("#last >> text=Saved")
        wait_until_seen(page)
        assert list(site.labels().values()) == ["bar", None]
    press(page, "3")
    page.wait_for_selector("text=1 answer not saved")
    page.click("nav >> text=Test")
    page.wait_for_selector("dialog >> text=Some answers are not saved")
    page.keyboard.press("Escape")
    with running(site, port):
        page.click("#retry")
        page.wait_for_selector("#estimate >> text=2 labels · 1 not sure")
    assert list(site.labels().values()) == ["bar", None, "dot"]
