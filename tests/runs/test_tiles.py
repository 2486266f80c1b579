"""Tiled models, from training to serving, on noise with a small red spot in it."""

import csv
import io
import json
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import afield
from afield.inference import extract

TINY = {"backbone": "vit_micro", "image_size": 16, "device": "cpu", "progress": False}
FLAGS = ["--backbone", "vit_micro", "--image-size", "16"]


def plate(rng, spot=None, width=160):
    """Each has its own tint, which hides the spot once the image is squeezed."""
    pixels = rng.integers(120, 160, (32, width, 3)) + rng.integers(-25, 25, 3)
    if spot:
        left, top = spot
        pixels[top + 4 : top + 12, left + 4 : left + 12] = 255, 0, 0
    return pixels.astype(np.uint8)


def write_plates(folder, count, seed, kinds=("good", "spot")):
    """They differ in width. A file is named after the corner of the tile with its spot."""
    rng = np.random.default_rng(seed)
    for kind in kinds:
        (folder / kind).mkdir(parents=True)
        for number in range(count):
            width = 160 + 16 * (number % 3)
            spot = (16 * rng.integers([width // 16, 2])).tolist()
            pixels = plate(rng, kind == "spot" and spot, width)
            Image.fromarray(pixels).save(folder / kind / f"{spot[0]}x{spot[1]}x{seed}{number}.png")
    return folder


def box_of(path):
    left, top = map(int, str(path).rpartition("/")[2].split("x")[:2])
    return left, top, left + 16, top + 16


@pytest.fixture(scope="module")
def plates(tmp_path_factory):
    root = tmp_path_factory.mktemp("plates")
    write_plates(root / "old", 16, 1)
    write_plates(root / "new", 8, 2)
    return root


@pytest.fixture(scope="module")
def run(plates, tmp_path_factory):
    return afield.train(plates, "new", tmp_path_factory.mktemp("tiled") / "run", tile=16, **TINY)


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    afield.export(run.path, path)
    return path


def test_it_finds_the_spot_and_says_where(run, plates):
    assert run.holdout_accuracy == {"new": 1.0}
    assert afield.evaluate(run.path, plates, domain="new", progress=False).accuracy == {"new": 1.0}
    for each in run.load().predict(plates / "new"):
        spots = [box_of(each.path)] if "spot" in each.path.split("/")[-2] else []
        assert [box[:4] for box in each.boxes] == spots


def test_an_image_is_its_best_tile(run):
    model, pixels = run.load(), plate(np.random.default_rng(5), (48, 16))
    pixels[4:12, 100:108] = 255, 0, 0
    tiles = [pixels[y : y + 16, x : x + 16] for y in (0, 16) for x in range(0, 160, 16)]
    alone = [each.probabilities["spot"] for each in model.predict(tiles)]
    (whole,) = model.predict([pixels])
    assert whole.probabilities["spot"] == pytest.approx(max(alone), abs=1e-4)
    assert {box[:2] for box in whole.boxes} == {(48, 16), (96, 0)}
    assert whole.boxes[0].confidence == pytest.approx(whole.confidence, abs=1e-4)


def test_empty_and_cached_tiles_do_not_meet_the_backbone(run, cli, tmp_path, monkeypatch):
    counts, start = [], extract._start
    monkeypatch.setattr(
        extract, "_start", lambda m, x, *a: counts.append(len(x)) or start(m, x, *a)
    )
    pixels = plate(np.random.default_rng(6), (16, 0))
    pixels[:, 48:] = 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    (tmp_path / "b.png").write_bytes(b"no image")
    first = cli("predict", run.path, tmp_path)
    assert sum(counts) == 6 + 1  # One white tile stands for all.
    assert [row["boxes"] for row in csv.DictReader(io.StringIO(first.out))] == ["16 0 32 16"]
    assert "1 unreadable" in first.err
    (row,) = cli("predict", run.path, tmp_path, "--json").json
    assert sum(counts) == 7
    box = {"left": 16, "top": 0, "right": 32, "bottom": 16, "label": "spot"}
    assert row["boxes"] == [box | {"confidence": pytest.approx(row["confidence"])}]


def test_the_default_tries_tiles_and_the_same_command_reads_the_run(plates, cli, tmp_path):
    command = "train", plates, "--holdout", "new", *FLAGS, "--steps", "0", "--out", tmp_path / "r"
    summary = cli(*command, "--json").json
    assert (summary["tile"], summary["holdout_accuracy"]) == (16, {"new": 1.0})
    assert summary["choices"][0]["settings"] == {"tiles.size": 16}
    assert "finished already" in cli(*command).err
    for name in ("summary.json", "model.safetensors"):  # As after an interruption.
        (tmp_path / "r" / name).unlink()
    assert cli(*command, "--json").json["model_id"] == summary["model_id"]


def test_a_sweep_keeps_whole_images_so_that_its_rows_compare(plates, cli, tmp_path):
    (tmp_path / "plan.toml").write_text(
        f'data = "{plates}"\nholdout = "new"\n[compare]\nmethod = ["erm", "sd"]\n'
        '[settings]\nbackbone = "vit_micro"\nimage_size = 16\nsteps = 0\n'
    )
    assert cli("sweep", tmp_path / "plan.toml", "--out", tmp_path / "sweep").code == 0
    summaries = (tmp_path / "sweep").glob("runs/*/summary.json")
    assert [json.loads(each.read_text())["tile"] for each in summaries] == [None, None]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"steps": 0, "set": {"tiles.budget": 50}}, "over the 50 of tiles.budget"),
        ({"steps": 1, "batch_size": 2}, "--steps asks for fine-tuning"),
    ],
)
def test_the_default_says_why_it_did_not_try(plates, tmp_path, caplog, options, reason):
    summary = afield.train(plates, "new", tmp_path / "run", **TINY | options).summary
    assert summary["tile"] is None
    assert reason in summary["choices"][0]["reason"]
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--method", "sd"], "no --method"),
        (["--set", "tiles.max_tiles=100"], "over the 100 of tiles.max_tiles"),
    ],
)
def test_what_cannot_work_is_refused_before_a_tile_is_read(plates, cli, tmp_path, flags, cause):
    outcome = cli("train", plates, *FLAGS, "--tile", "16", *flags, "--out", tmp_path / "run")
    assert (outcome.code, cause in outcome.err) == (2, True)
    assert not (tmp_path / "run").exists()


def test_masks_mark_the_tiles(plates, cli, tmp_path):
    data = tmp_path / "data"
    for kind in ("good", "spot"):
        shutil.copytree(plates / "old" / kind, data / kind / "images")
    (data / "spot/masks").mkdir()
    for path in (data / "spot/images").iterdir():
        red = np.asarray(Image.open(path))[..., 0] == 255
        Image.fromarray(255 * red.astype(np.uint8)).save(data / "spot/masks" / path.name)
    outcome = cli("train", data, *FLAGS, "--tile", "16", "--out", tmp_path / "run")
    trained = json.loads((tmp_path / "run/config.json").read_text())["data"]["images"]["train"]
    assert f"marked the tiles of {sum(trained.values()) // 2} images" in outcome.err
    found = afield.predict(tmp_path / "run", plates / "new/spot")
    assert all(each.boxes[0][:4] == box_of(each.path) for each in found)


def test_a_class_that_is_all_one_group_is_still_learnt(plates, tmp_path):
    paths = sorted(plates.glob("old/*/*"))
    rows = [f"{x},{x.parent.name},{n * (x.parent.name == 'spot')}" for n, x in enumerate(paths)]
    (tmp_path / "data.csv").write_text("\n".join(["path,label,group", *rows]))
    afield.train(tmp_path / "data.csv", out=tmp_path / "run", tile=16, **TINY)
    found = afield.predict(tmp_path / "run", plates / "new")
    assert [each.label for each in found] == ["good"] * 8 + ["spot"] * 8


def test_each_of_several_labels_gets_its_own_box(tmp_path):
    rng, rows = np.random.default_rng(0), ["path,red,blue"]
    for number in range(48):
        pixels = plate(rng, number % 2 and (32, 0))
        if number % 3 == 0:
            pixels[20:28, 68:76] = 0, 0, 255
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
        rows.append(f"{number}.png,{number % 2},{int(number % 3 == 0)}")
    (tmp_path / "labels.csv").write_text("\n".join(rows[:-4]))
    model = afield.train(tmp_path / "labels.csv", out=tmp_path / "run", tile=16, **TINY).load()
    neither, both = model.predict([tmp_path / "44.png", tmp_path / "45.png"])
    assert (neither.labels, neither.boxes) == ([], ())
    assert {(box.label, box.left, box.top) for box in both.boxes} == {
        ("red", 32, 0),
        ("blue", 64, 16),
    }


def test_a_detector_sets_its_threshold_on_each_images_worst_tile(plates, tmp_path):
    good = write_plates(tmp_path / "good", 24, 3, ["good"])
    model = afield.train(good, out=tmp_path / "run", tile=16, **TINY).load()
    fine, spotted = (model.predict(plates / "new" / kind) for kind in ("good", "spot"))
    assert sum(each.label == "anomaly" for each in fine) <= 2
    assert all(each.boxes[0][:4] == box_of(each.path) for each in spotted)
    assert roc_auc_score([0] * 8 + [1] * 8, [each.novelty for each in fine + spotted]) == 1


@pytest.mark.parametrize("kind", ["run", "exported"])
def test_a_new_site_is_assessed_adapted_and_calibrated(kind, request, plates, tmp_path):
    first = request.getfixturevalue(kind)
    first, site, quiet = getattr(first, "path", first), plates / "new", {"progress": False}
    assert afield.assess(first, site, tmp_path / "assessed", **quiet).images == 16
    adapted = afield.adapt(first, site, tmp_path / "adapted", labels=site, **quiet)
    more = write_plates(tmp_path / "more", 8, 4)
    ruled = afield.calibrate(adapted.path, more, tmp_path / "ruled", recall={"spot": 0.5}, **quiet)
    found = [each for each in afield.predict(ruled.path, site) if each.label == "spot"]
    assert len(found) >= 3
    assert all(each.boxes[0][:4] == box_of(each.path) for each in found)
    made = afield.Site.create(first, site, tmp_path / "site", **quiet)
    made.label({path: path.split("/")[-2] for path in made.query(12)})
    assert made.update().after.value == 1


def test_the_backbone_is_not_tuned_on_squeezed_images(run, plates, tmp_path):
    with pytest.raises(afield.AfieldError, match="--tune needs a model of whole images"):
        afield.adapt(run.path, plates / "new", tmp_path / "a", labels=plates / "new", tune=True)


def test_robustness_corrupts_each_tile(run, plates):
    found = afield.evaluate(run.path, plates, domain="new", robustness=True, progress=False)
    assert (found.robustness["images"], found.robustness["clean"]) == (16, 1)
    assert found.robustness["corrupted"]["scale"]["strong"] < 1


def test_the_onnx_graph_pools_a_batch_of_tiles(run, exported, plates):
    import onnxruntime

    ours, theirs = (afield.predict(each, plates / "new") for each in (run.path, exported))
    session = onnxruntime.InferenceSession(exported)
    for one, other in zip(ours, theirs, strict=True):
        assert [box[:5] for box in one.boxes] == [box[:5] for box in other.boxes]
        pixels = np.asarray(Image.open(one.path))
        tiles = pixels.reshape(2, 16, -1, 16, 3).swapaxes(1, 2).reshape(-1, 16, 16, 3)
        ((direct,),) = session.run(["probabilities"], {"tiles": tiles})
        for found in (direct, list(other.probabilities.values())):
            np.testing.assert_allclose(found, list(one.probabilities.values()), atol=1e-3)


def test_an_onnx_file_resumes_from_the_cache(exported, plates, cli, monkeypatch):
    first = cli("predict", exported, plates / "new", "--json").json
    monkeypatch.delattr("afield.inference.backends.onnx.OnnxClassifier.run")
    assert cli("predict", exported, plates / "new", "--json").json == first


def test_int8_is_checked_on_whole_images(run, plates, tmp_path):
    how = {"int8": True, "images": plates / "new", "force": True, "progress": False}
    (written,) = afield.export(run.path, tmp_path / "small.onnx", **how)
    assert [(row.label, row.images, row.lost) for row in written.by_class] == [
        ("good", 8, 0),
        ("spot", 8, 0),
    ]


def test_the_server_gives_boxes_and_refuses_too_many_tiles(run):
    from fastapi.testclient import TestClient

    from afield.serving.app import create_app
    from afield.serving.settings import Limits

    def encoded(width, kind="png"):
        file = io.BytesIO()
        Image.fromarray(plate(np.random.default_rng(7), (32, 16), width)).save(file, kind)
        return file.getvalue()

    with TestClient(create_app(run.load(), limits=Limits(max_tiles=20))) as client:
        assert client.post("/predict", content=encoded(176)).status_code == 413
        for kind in ("png", "jpeg"):
            assert client.post("/predict", content=encoded(160, kind)[:-200]).status_code == 400
        row = client.post("/predict", files={"file": ("a.png", encoded(160))}).json()
        assert [(box["left"], box["top"]) for box in row["boxes"]] == [(32, 16)]
        assert client.get("/health").json()["tile"] == 16
