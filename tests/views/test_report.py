import html
import json
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from browsing import press
from support import TINY, TINY_FLAGS, model_bytes, train_tiny

import afield
from afield.views.plots import learning_curves
from afield.views.warnings import holdout_warnings

HOSTILE = "<img src=x onerror=document.title=1>&amp;"


def test_the_reports_command_repeats_the_run(cli, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shapes, "it's data")
    settings = {"optim.fresh_lr": 0.003, "method.mmd_gamma": 2, "data.max_validation": "none"}
    run = train_tiny("it's data", "run", method="coral", seed=3, set=settings)
    page = (run.path / "report.html").read_text()
    command = html.unescape(page.partition("<pre>")[2].partition("</pre>")[0])
    assert cli(*shlex.split(command)[1:]).code == 0
    assert (tmp_path / "run-again/model.safetensors").read_bytes() == model_bytes(run)


def test_a_useless_model_is_called_so(cli, trained, shapes, tmp_path):
    assert holdout_warnings(trained.summary) == []
    data = shutil.copytree(shapes, tmp_path / "data")
    for number, path in enumerate((data / "grey").rglob("*.png")):  # All alike, to the eye.
        path.write_bytes((shapes / "grey/box/0.png").read_bytes() + bytes(number))
    result = cli("train", data, "--holdout=grey", "--out", tmp_path / "run", *TINY_FLAGS)
    for text in (result.err + result.out, (tmp_path / "run/report.html").read_text()):
        assert "no better than always guessing" in text and "collapse onto one class" in text


def text_in_browser(browser, path):
    """The page's text, once it has proved self-contained, small, and no wider than a phone."""
    page, fetched = browser.new_page(viewport={"width": 400, "height": 800}, offline=True), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in fetched if not url.startswith("data:")] == [path.as_uri()]
    assert path.stat().st_size < 5e6 and page.title().endswith("afield")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    width, height = (page.evaluate(f"document.body.scroll{side}") for side in ("Width", "Height"))
    assert width <= 400 and height < 10_000
    return page.inner_text("body")


def noise(domains, classes, each=1):
    rng = np.random.default_rng(0)
    return {
        domain: [(rng.integers(0, 256, (16, 16, 3), np.uint8), name) for name in classes * each]
        for domain in domains
    }


@pytest.mark.slow
def test_a_report_in_a_browser(browser, trained, shapes, tmp_path):
    text = text_in_browser(browser, trained.path / "report.html")
    assert f"grey, the model gets {trained.holdout_accuracy['grey']:.1%} of 30" in text[:200]
    assert "would get 33.3%" in text[:300]
    adapted = afield.adapt(trained, shapes / "grey", tmp_path, progress=False)
    assert "site's 30 images" in text_in_browser(browser, adapted.path / "report.html")


@pytest.mark.slow
def test_345_classes_in_a_browser(browser, tmp_path):
    classes = [HOSTILE, "long" * 40, *(f"class {number}" for number in range(343))]
    train_tiny(noise(["a", "b", HOSTILE], classes, each=3), tmp_path, HOSTILE)
    text = text_in_browser(browser, tmp_path / "report.html")
    assert text.count(HOSTILE) > 2 and "345 classes" in text


@pytest.mark.slow
def test_100_domains_in_a_browser(browser, tmp_path):
    domains = [HOSTILE, *(f"site {number}" for number in range(99))]
    data = noise(domains, [HOSTILE, "b"], each=3)
    afield.crossval(data, tmp_path, folds=2, progress=False, **TINY)
    for page in ("report.html", "final/report.html"):
        text = text_in_browser(browser, tmp_path / page)
        assert all(name in text for name in domains)


def test_a_run_that_validates_once_still_has_a_loss_curve(shapes, tmp_path):
    def records(name, every):
        run = train_tiny(shapes, tmp_path / name, steps=29, eval_every=every)
        return list(map(json.loads, (run.path / "results.jsonl").read_text().splitlines()))

    once, often = records("once", 29), records("often", 2)
    expected = [[record["step"], record["metrics"]["loss"]] for record in often]
    assert not any("loss_curves" in record for record in often)
    losses, accuracy = learning_curves([(once, 29)]).axes
    assert losses.lines[0].get_xydata() == pytest.approx(np.array(expected))
    assert accuracy.get_ylim()[1] < 1.01


def test_a_run_without_steps_has_no_curves(trained, shapes, tmp_path):
    pages = [run.path / "report.html" for run in (trained, train_tiny(shapes, tmp_path, steps=0))]
    assert ["accuracy by step" in page.read_text() for page in pages] == [True, False]


@pytest.mark.slow
def test_labelling_in_a_browser_and_the_pages_that_follow(browser, shapes, tmp_path):
    classes = {"bar": HOSTILE, "box": "+", "dot": 'a "b", é</script>'}
    images = sorted(shutil.copytree(shapes / "red", tmp_path / 'it\'s, a "site"').rglob("*.png"))
    data = {"red": [(path, classes[path.parent.name]) for path in images]}
    run = train_tiny(data, tmp_path / "run", None)
    found = afield.assess(run, images, tmp_path / "out", count=12, progress=False)
    truth = [classes[Path(path).parent.name] for path in found.to_label]

    page = browser.new_page(offline=True)
    page.goto((tmp_path / "out/label.html").as_uri())
    for place, name in enumerate(truth):
        if place == 1:
            press(page, "ArrowRight")
        else:
            page.locator("#classes button").nth(run.classes.index(name)).click()
    assert page.is_visible("#done") and HOSTILE in page.inner_text("#classes")
    with page.expect_download() as download:
        page.click("#save")
    download.value.save_as(labels := tmp_path / "elsewhere/labels.csv")

    rows = afield.evaluate(run, labels, out=tmp_path / "test", robustness=True, progress=False).rows
    expected = dict(zip(found.to_label, truth, strict=True))
    del expected[found.to_label[1]]
    assert {row["path"]: row["truth"] for row in rows} == expected
    afield.adapt(run, images, tmp_path / "adapted", labels=labels, progress=False)
    others = {"blue": [(x, classes[x.parent.name]) for x in sorted(shapes.glob("blue/*/*.png"))]}
    afield.calibrate(run, others, tmp_path / "ruled", recall={HOSTILE: 0.5}, progress=False)
    for name in ("out/label", "out/report", "test/report", "adapted/report", "ruled/report"):
        assert HOSTILE in text_in_browser(browser, tmp_path / f"{name}.html")
