"""The manual's commands and code, run in order on tiny data and a tiny backbone."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from support import COLOURS, write_shapes

import afield
from afield.runs import settings

ROOT = Path(__file__).parents[2]
PAGES = ["training", "stylization", "methods", "adding-a-method", "backbones", "using-a-model"]
PAGES += ["site", "new-site", "evaluating", "deploying", "studies", "python-api"]
SMALL = {"steps": 2, "batch_size": 2, "image_size": 32, "model.pretrained": False}


def test_every_link_leads_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for link, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), f"{page.name}: {link}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
                assert anchor in slugs, f"{page.name}: {link}#{anchor}"


def test_the_api_page_has_every_public_name():
    page = (ROOT / "docs" / "python-api.md").read_text(encoding="utf-8")
    assert set(afield.__all__) <= set(re.findall(r"^\| `(\w+)", page, re.MULTILINE))


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """The folders that the manual names, and a last layer of settings that shrinks every run."""
    monkeypatch.chdir(tmp_path)
    domains = dict(zip(["art", "cartoon", "photo", "sketch"], COLOURS.values(), strict=True))
    write_shapes(Path("pacs"), domains, per_class=5)
    for copy in ("new-site", "imagenet/train"):
        shutil.copytree("pacs/sketch", copy)
    for copy in ("labelled", "test-set", "imagenet/val"):
        shutil.copytree("pacs/photo", copy)
    Path("photos").mkdir()
    shutil.copy("pacs/art/box/0.png", "photos/dog.png")

    build = settings._build_sections

    def shrunk(values):
        name = values.get("model.backbone", "")
        if name.startswith("tiny "):  # check_method's own.
            return build(values)
        tiny = "convtran:test_resnet" if "tran" in name else "test_resnet"
        tiny = tiny if "res" in name else "vit_micro"
        return build(settings.merge_layers(values, SMALL, {"backbone": tiny}))

    monkeypatch.setattr(settings, "_build_sections", shrunk)


@pytest.mark.slow
def test_the_manual_runs(cli, workplace):
    pages = [ROOT / "README.md", *(ROOT / "docs" / f"{name}.md" for name in PAGES)]
    text = "".join(page.read_text() for page in pages)
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    files = {code: name[1] for _, code in blocks if (name := re.match(r"# (\w+\.\w+)\n", code))}
    for code, name in files.items():
        Path(name).write_text(code)
    commands = 0
    for language, code in blocks:
        if language == "python" and code not in files:
            exec(code, {})
        for line in code.splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True)
            if program == "afield":
                result = cli(*arguments)
                assert result.code == 0, f"{line}\n{result.err}"
                commands += 1
    assert commands > 30 and Path("model.onnx").exists()
