import json

import numpy as np
import pytest
import support
import timm
import torch
from PIL import Image

import afield
from afield.config.sizes import grid_of, parse_size
from afield.errors import AfieldError
from afield.methods.jigen import cut, pasted
from afield.models.create import create_backbone
from afield.models.loading import load_weights
from afield.models.settings import ModelSettings
from afield.runs.aspect import with_aspect
from afield.training.augmentation.geometry import DRAWS, reframe
from afield.training.augmentation.settings import AugmentSettings


def train_tiny(data, out, holdout="grey", **options):
    return support.train_tiny(data, out, holdout, **{"image_size": None} | options)


def write_strips(root, sizes, suffix="png", **options):
    """Class `left` has a bright patch in its left half, and `right` in its right half."""
    random = np.random.default_rng(0)
    for domain, (width, height) in sizes.items():
        for label, start in (("left", 0), ("right", width // 2)):
            (folder := root / domain / label).mkdir(parents=True)
            for number in range(8):
                pixels = random.integers(0, 90, (height, width, 3), np.uint8)
                pixels[:, start + number : start + number + width // 4] += 150
                Image.fromarray(pixels).save(folder / f"{number}.{suffix}", **options)
    return root


@pytest.fixture(scope="module")
def strips(tmp_path_factory):
    return write_strips(tmp_path_factory.mktemp("strips"), {"a": (160, 40), "grey": (40, 40)})


@pytest.fixture(scope="module")
def run(strips, tmp_path_factory):
    return train_tiny(strips, tmp_path_factory.mktemp("oblong") / "run", steps=2, stylize="atfs")


@pytest.mark.parametrize(
    ("typed", "size"),
    [("224", 224), (224.0, 224), (" 448 X 112", "448x112"), ("64×64", 64), ([96, 32], "96x32")],
)
def test_sizes_have_one_form(typed, size):
    assert parse_size(typed, "--image-size") == size


@pytest.mark.parametrize(
    "typed", ["x", "3x4x5", "4x400", "9000x8", "4096x2048", "-32", "1.5", True]
)
def test_a_wrong_size_is_refused(typed):
    with pytest.raises(AfieldError, match="--image-size must be"):
        parse_size(typed, "--image-size")


def test_the_default_costs_no_more_than_the_square():
    assert with_aspect(168, 16, 14) == "672x42"
    assert with_aspect(168, 1 / 4, 14) == "84x336"
    assert with_aspect(168, 500, 14) == "1008x28"
    assert with_aspect(224, 3, None) == "384x128"
    assert with_aspect(16, 3, 8) == 16
    assert grid_of(144, "672x42") == (3, 48)


def test_oblong_sources_choose_the_shape_and_a_held_out_domain_does_not(run, strips):
    assert run.summary["image_size"] == "64x16"
    model = afield.load(run.path)
    assert model.preprocessing(next(strips.rglob("*.png"))).shape == (16, 64, 3)
    again = train_tiny(strips, run.path, steps=2, stylize="atfs")
    assert again.summary == run.summary


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"a": (160, 40), "b": (40, 160)}, {}),
        ({"a": (64, 36)}, {}),
        ({"a": (160, 40)}, {"image_size": 32}),
        ({"a": (160, 40)}, {"set": {"model.keep_aspect": False}}),
    ],
)
def test_other_runs_keep_the_square(tmp_path, sizes, options):
    data = write_strips(tmp_path / "data", sizes)
    assert train_tiny(data, tmp_path / "run", None, steps=0, **options).summary["image_size"] == 32


def test_the_shape_is_that_of_the_upright_image(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    data = write_strips(tmp_path / "data", {"a": (160, 40)}, "jpg", exif=exif)
    assert train_tiny(data, tmp_path / "run", None, steps=0).summary["image_size"] == "16x64"


def test_the_export_and_the_maps_have_the_shape(run, strips, tmp_path, cli):
    images = sorted(strips.rglob("*.png"))[::8]
    afield.export(run.path, tmp_path / "model.onnx")
    exported, model = afield.load(tmp_path / "model.onnx"), afield.load(run.path)
    assert exported.preprocessing.size == "64x16"
    for one, other in zip(exported.predict(images), model.predict(images), strict=True):
        assert one.confidence == pytest.approx(other.confidence, abs=1e-3)
    maps = afield.explain(run.path, images[0], tmp_path / "maps", point=(150, 30))
    assert [np.shape(each.grid) for each in maps] == [(2, 8), (2, 8)]
    arguments = "--backbone", "vit_micro", "--steps", "0", "--json", "--image-size", "50x24"
    outcome = cli("train", strips, "--out", tmp_path / "run", *arguments)
    assert json.loads(outcome.out)["image_size"] == "48x24"


def test_positions_move_even_where_two_shapes_have_as_many_patches():
    options = {"patch_size": 8, "embed_dim": 12, "depth": 1, "num_classes": 0}
    square, oblong = (
        timm.create_model("vit_tiny_patch16_224", img_size=size, **options)
        for size in (32, (16, 64))
    )
    square.pos_embed.data[0, 1:, 0] = torch.arange(4).repeat(4)  # The column.
    load_weights(oblong, square.state_dict(), "", (32, "64x16"))
    columns = oblong.pos_embed[0, 1:, 0].view(2, 8)
    assert (columns.diff() > 0).all()
    torch.testing.assert_close(columns[0], columns[1])


def test_an_oblong_run_as_weights_keeps_its_positions(run):
    own = afield.load(run.path).module.backbone.network.pos_embed
    same = afield.create_model("vit_micro", 0, weights=run.path, image_size="64x16").pos_embed
    square = afield.create_model("vit_micro", 0, weights=run.path).pos_embed
    assert torch.equal(same, own)
    assert not torch.equal(square, own)


def test_features_equal_those_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    theirs = transformers.Dinov2Model(transformers.Dinov2Config(image_size=56, **sizes)).eval()
    theirs.embeddings.position_embeddings.data.normal_()
    theirs.save_pretrained(tmp_path)
    ours = afield.create_model(str(tmp_path), 0, image_size="112x28").eval()
    images = torch.randn(2, 3, 28, 112)
    torch.testing.assert_close(ours(images), theirs(images).pooler_output, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["restran18", "t2t_vit_14"])
def test_afields_own_networks_take_an_oblong_input(name):
    backbone = create_backbone(ModelSettings(name, pretrained=False, image_size="96x32"))
    assert backbone.network.pos_embed.shape[1] - 1 == (3 if name == "restran18" else 12)


def test_a_network_that_needs_a_square_says_so():
    with pytest.raises(AfieldError, match="only square images"):
        afield.create_model("gmlp_ti16_224", 0, pretrained=False, image_size="448x112")


@pytest.mark.parametrize("camera", [False, True])
def test_views_of_a_strip_keep_things_round(camera):
    rows, columns = np.indices((48, 192))
    disc = 255 * ((rows - 23.5) ** 2 + (columns - 95.5) ** 2 < 64)
    pixels = torch.tensor(disc, dtype=torch.uint8)[None, ..., None].expand(50, -1, -1, 3)
    draws = np.random.default_rng(0).random((DRAWS, 50))
    draws[2] = 0.6  # The border is extended, so there is one disc.
    settings = AugmentSettings(camera=camera, turn=True, flip=0.5)
    for view in reframe(pixels, np.full(50, 4.0), draws, "192x48", settings):
        least, most = np.linalg.eigvalsh(np.cov(np.nonzero(view[0].numpy() > 0.5)))
        assert most / least < 1.5**2


def test_a_jigsaw_of_a_strip_goes_back_together():
    images = torch.rand(2, 3, 10, 31)
    assert cut(images).shape == (2, 9, 3, 3, 10)
    assert torch.equal(pasted(cut(images), images), images)
