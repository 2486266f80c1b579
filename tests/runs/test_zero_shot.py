import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import afield

transformers = pytest.importorskip("transformers")
sentencepiece = pytest.importorskip("sentencepiece")

CLASSES = ["bar", "box", "dot"]
LAYERS = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 1}
LAYERS["num_attention_heads"] = 2


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    """A tiny random SigLIP, saved as transformers saves the real one."""
    folder = tmp_path_factory.mktemp("siglip")
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a photo of the quick brown fox jumps over lazy dogs"]),
        model_prefix=folder / "spiece",
        model_type="char",
        vocab_size=30,
        minloglevel=2,
        num_threads=1,
    )
    tokenizer = transformers.SiglipTokenizer(str(folder / "spiece.model"))
    torch.manual_seed(0)
    text = {"vocab_size": 32, "max_position_embeddings": 32, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.SiglipConfig(
        text_config=LAYERS | text, vision_config=LAYERS | {"image_size": 16, "patch_size": 4}
    )
    model = transformers.SiglipModel(config)
    model.logit_scale.data.fill_(3)
    model.logit_bias.data.fill_(-5)
    processor = transformers.SiglipImageProcessor(size={"height": 16, "width": 16})
    for part in (model, tokenizer, processor):
        part.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def run(siglip, tmp_path_factory):
    return afield.zero_shot(CLASSES, tmp_path_factory.mktemp("zero") / "run", backbone=siglip)


def assert_equals_the_library(run, location, texts, images):
    library = transformers.SiglipModel.from_pretrained(location).eval()
    length = library.config.text_config.max_position_embeddings
    inputs = transformers.SiglipProcessor.from_pretrained(location)(
        text=texts, images=images, padding="max_length", max_length=length, return_tensors="pt"
    )
    with torch.no_grad():
        expected = library(input_ids=inputs.input_ids, pixel_values=inputs.pixel_values)
    _, logits, features, _ = zip(*run.load().outputs(images), strict=True)
    np.testing.assert_allclose(features, expected.image_embeds, atol=1e-5)
    np.testing.assert_allclose(logits, expected.logits_per_image, atol=1e-3)


def test_features_and_logits_are_the_librarys(cli, siglip, shapes, tmp_path):
    classes, flags = ("Long_bar", "b=a big box"), ("--prompt", "the {}", "--backbone", siglip)
    summary = cli("zero-shot", *classes, *flags, "--out", tmp_path / "run", "--json").json
    assert summary["classes"] == ["Long_bar", "b"]
    assert (summary["image_size"], summary["validation_accuracy"]) == (16, None)
    images = [Image.open(path) for path in sorted(shapes.glob("*/*/0.png"))]
    run = afield.Run(tmp_path / "run", [], [], None, {}, 0, {})
    assert_equals_the_library(run, siglip, ["the long bar", "the a big box"], images)


@pytest.mark.slow
def test_the_real_siglip_runs_at_its_own_size_and_equals_the_library(shapes, tmp_path, caplog):
    run = afield.zero_shot(["cat", "X-ray"], tmp_path / "run")
    assert run.summary["image_size"] == 224 and "was trained on images of" not in caplog.text
    images = [Image.open(shapes / "red/box/0.png").resize((224, 224))]
    texts = ["a photo of cat", "a photo of X-ray"]
    assert_equals_the_library(run, run.summary["backbone"], texts, images)


@pytest.mark.parametrize(
    ("classes", "cause"),
    [
        (["cat"], "two classes or more"),
        (["cat", "Cat"], "named twice"),
        (["cat", "cat!"], "are the same to"),
        (["a=cat", "b=cat"], "are the same to"),
        (["cat", "猫"], "cannot read all the characters"),
        (["cat", "dog " * 20], "at most 32 tokens"),
        (["cat", "dog", "--prompt", "a photo"], "needs {}"),
    ],
)
def test_classes_that_cannot_be_told_apart_are_refused(cli, siglip, tmp_path, classes, cause):
    outcome = cli("zero-shot", *classes, "--backbone", siglip, "--out", tmp_path / "run")
    assert outcome.code == 2 and cause in outcome.err
    assert not (tmp_path / "run").exists()


def test_an_existing_run_is_kept(run, siglip, shapes):
    with pytest.raises(afield.AfieldError, match="overwrite"):
        afield.zero_shot(["cat", "dog"], run.path, backbone=siglip)
    with pytest.raises(afield.AfieldError, match="a zero-shot model"):
        afield.train(shapes, out=run.path, backbone="vit_micro", progress=False)
    assert run.load().classes == CLASSES


def test_a_site_is_shifted_until_the_model_is_adapted_to_it(cli, run, shapes, tmp_path):
    outcome = cli("assess", run.path, shapes, "--out", tmp_path / "assessed")
    assert "no training images" in outcome.out and "label 20 images" in outcome.out
    assert run.load().predict(shapes / "red/bar/0.png")[0].novelty is None
    adapted = afield.adapt(run, shapes, tmp_path / "adapted", progress=False)
    assert adapted.summary["adapted"]["changed"] == 0
    assert afield.assess(adapted, shapes, progress=False).verdict == "familiar"
    even = afield.adapt(run, shapes, tmp_path / "even", mix="even", progress=False)
    assert len({each.label for each in even.load().predict(shapes)}) == 3


def test_labels_adapt_and_calibrate_it(run, shapes, tmp_path):
    before = afield.evaluate(run, shapes / "red", out=tmp_path / "report", progress=False)
    site = afield.Site.create(run, shapes / "red", tmp_path / "site", progress=False)
    site.label({path: path.split("/")[-2] for path in map(str, site.query(15, purpose="fit"))})
    assert site.update().after.value > max(0.8, *before.accuracy.values())

    two = shutil.copytree(shapes / "red", tmp_path / "two", ignore=shutil.ignore_patterns("dot"))
    adapted = afield.adapt(run, shapes / "red", tmp_path / "adapted", labels=two, progress=False)
    assert all(each.label == "box" for each in adapted.load().predict(shapes / "red/box"))
    ruled = afield.calibrate(run, shapes, tmp_path / "ruled", recall={"dot": 0.5}, progress=False)
    assert np.mean([x.label == "dot" for x in ruled.load().predict(shapes / "red/dot")]) > 0


def test_it_is_served(run, shapes):
    testclient = pytest.importorskip("fastapi.testclient")
    from afield.serving.app import create_app

    model, path = run.load(), shapes / "red/bar/0.png"
    with testclient.TestClient(create_app(model)) as client:
        row = client.post("/predict", files={"file": path.read_bytes()}).json()
        assert client.get("/health").status_code == 200
    assert row["confidence"] == pytest.approx(model.predict(path)[0].confidence, abs=1e-5)


def test_it_is_exported_and_explained(run, shapes, tmp_path):
    pytest.importorskip("onnxruntime")
    afield.export(run, tmp_path / "model.onnx")
    own, exported = (afield.load(x).embed(shapes / "red") for x in (run, tmp_path / "model.onnx"))
    np.testing.assert_allclose(exported, own, atol=1e-5)
    (found,) = afield.explain(run, shapes / "red/bar/0.png", tmp_path / "maps", progress=False)
    assert np.shape(found.grid) == (4, 4)
