import csv
import io

import pytest
from browsing import DESKTOP, PHONE, press, wait_until_seen
from PIL import Image

from afield.data.open import open_data
from afield.data.settings import DataSettings
from afield.errors import AfieldError
from afield.views.labelling import labelling_page, picture_file, picture_url

HOSTILE = '<img src=x onerror="document.title=1"></script>'


@pytest.fixture
def opened(browser, tmp_path):
    def open_page(classes, count=6, size=(32, 32), viewport=DESKTOP, **options):
        images = [
            {
                "path": f"{number}.png",
                "picture": picture_url(Image.new("RGB", size, (number * 30, 99, 99))),
                "columns": {"patient": f"=p{number // 2}"},
            }
            for number in range(count)
        ]
        file = tmp_path / "label.html"
        file.write_text(
            labelling_page(images, classes, title=HOSTILE, command="afield adapt r", **options)
        )
        page = browser.new_page(viewport=viewport, offline=True)
        page.goto(file.as_uri())
        wait_until_seen(page)
        return page

    return open_page


def saved(page, to=None):
    with page.expect_download() as download:
        page.click("#save")
    if to:
        download.value.save_as(to)
    return list(csv.reader(io.StringIO(download.value.path().read_text("utf-8-sig"))))


def test_a_picture_keeps_its_size_and_loses_its_metadata():
    image = Image.new("RGB", (4000, 3000))
    image.info["comment"] = b"Mrs X"
    full, media_type = picture_file(image, None)
    assert Image.open(io.BytesIO(full)).size == (4000, 3000) and media_type == "image/jpeg"
    assert b"Mrs X" not in full
    assert Image.open(io.BytesIO(picture_file(image, 400)[0])).size == (400, 300)


def test_a_saved_file_with_skipped_images_is_data(shapes, tmp_path):
    one, two, three = (shapes / f"red/bar/{number}.png" for number in range(3))
    rows = f"path,label,status\n{one},bar,labelled\n{two},,skipped\n{three},,"
    (file := tmp_path / "labels.csv").write_text(f"{rows}none of these\n")
    found = open_data(file, DataSettings())
    assert (len(found), len(found.skipped)) == (1, 2)
    file.write_text(f"{rows}forgotten\n")
    with pytest.raises(AfieldError, match="the label is empty"):
        open_data(file, DataSettings())


@pytest.mark.slow
def test_no_gesture_labels_an_unseen_image(opened):
    page = opened([f"grade {number}" for number in range(5)])
    page.locator("#classes button").nth(4).dblclick()
    press(page, "Enter", "Space")
    page.keyboard.press("1")  # The zoom is open.
    page.keyboard.press("Escape")
    for _ in range(3):  # Held down.
        wait_until_seen(page)
        page.keyboard.down("2")
    page.keyboard.up("2")
    page.locator("#classes button").first.focus()
    for _ in range(3):
        wait_until_seen(page)
        page.keyboard.down("Enter")
    assert [row[1] for row in saved(page)[1:]] == ["grade 4", "grade 2", "grade 0"]


@pytest.mark.slow
def test_every_kind_of_answer_is_saved_and_loaded_again(opened, tmp_path):
    page = opened([HOSTILE, "+", 'a "b", é'])
    page.click("#save")
    assert "No image has a label" in page.inner_text("dialog")
    page.keyboard.press("Escape")
    for name in (HOSTILE, "+"):
        page.get_by_role("button", name=name, exact=True).click()
    page.click("#undo")
    page.locator("#classes button").last.click()
    press(page, "ArrowRight", "-", "+")
    page.keyboard.type("=new\n")
    page.wait_for_selector("#position:text('Image 6')")
    page.reload()
    expected = [
        ["path", "label", "status", "patient"],
        ["0.png", HOSTILE, "labelled", "'=p0"],
        ["1.png", 'a "b", é', "labelled", "'=p0"],
        ["2.png", "", "skipped", "'=p1"],
        ["3.png", "", "none of these", "'=p1"],
        ["4.png", "'=new", "new class", "'=p2"],
    ]
    assert saved(page, tmp_path / "labels.csv") == expected
    assert page.title().endswith("afield") and HOSTILE in page.inner_text("#about")

    page = opened([HOSTILE, "+", 'a "b", é'])
    page.set_input_files("#file", tmp_path / "labels.csv")
    page.wait_for_selector("#note:text('Loaded 5')")
    assert saved(page) == expected
    page.click("#overview")
    page.select_option("dialog select", "Not sure (1)")
    page.click(".gallery button")
    page.get_by_role("button", name="+", exact=True).click()
    assert saved(page)[3][:3] == ["2.png", "'+", "labelled"]


@pytest.mark.slow
def test_typing_takes_a_class_only_when_it_is_the_one_match(opened):
    page = opened([f"pear {number}" for number in range(99, 0, -1)])
    for typed in ("pear\n", " 4\n", "77\n"):
        wait_until_seen(page)
        page.keyboard.type(typed)
    assert [row[1] for row in saved(page)[1:]] == ["pear 4", "pear 77"]


@pytest.mark.slow
def test_a_phone_shows_eight_classes_and_zooms(opened):
    classes = "basophil eosinophil erythroblast granulocyte lymphocyte monocyte neutrophil platelet"
    page = opened(classes.split(), 2, (2000, 1500), PHONE)
    boxes = [button.bounding_box() for button in page.locator("#classes button").all()]
    assert all(box["y"] + box["height"] <= 720 and box["height"] < 50 for box in boxes)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.click("#picture")
    page.wait_for_selector("dialog :text('2000 × 1500 at 100%')")
    assert page.locator(".viewport img").bounding_box()["width"] == 2000


@pytest.mark.slow
def test_several_labels_are_switched_on_and_then_confirmed(opened):
    page = opened(["sea", "sunset", "trees"], count=4, multi_label=True)
    press(page, "Enter", "3", "2", "1", "2", "Enter", "-", "ArrowRight", "2")
    assert [row[1:3] for row in saved(page)[1:]] == [
        ["sea|trees", "labelled"],
        ["(none)", "labelled"],
        ["", "skipped"],
    ]
    press(page, "ArrowLeft", "ArrowLeft", "ArrowLeft", "1", "Enter")
    assert saved(page)[1][1] == "trees"
