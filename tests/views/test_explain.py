import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import TINY_CNN, train_tiny

import afield
from afield.interpret.maps import main_map, relation_map

RED, GREEN = (255, 30, 30), (30, 255, 30)
NETWORKS = {
    "vit": ({"backbone": "vit_micro"}, "attention"),
    "cnn": ({"backbone": "test_resnet"}, "activation"),
    "convtran": ({"backbone": "convtran:test_resnet"}, "attention"),
}


def cornered(rng, colour, size=(96, 96)):
    """Noise, but for a patch of colour at the top right."""
    cells = rng.integers(60, 190, (12, 12, 1)).repeat(3, axis=2)
    cells[:3, -3:] = colour
    return Image.fromarray(cells.astype(np.uint8)).resize(size, Image.Resampling.NEAREST)


@pytest.fixture(scope="module")
def corners(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("corners"), np.random.default_rng(0)
    for name, colour in (("red", RED), ("green", GREEN)):
        (root / name).mkdir()
        for number in range(30):
            cornered(rng, colour).save(root / name / f"{number}.png")
    return root


@pytest.mark.parametrize("network", NETWORKS)
def test_the_map_peaks_in_the_corner_that_decides(network, corners, tmp_path):
    options, kind = NETWORKS[network]
    still = {"augment.min_area": 1, "augment.flip": 0, "augment.hue": 0, "augment.grayscale": 0}
    settings = still | {"model.pretrained": False, "model.pool": "native", "model.drop_patches": 0}
    settings |= {"optim.fresh_lr": 1e-3, "average.kind": "none", "train.precision": "float32"}
    options = options | {"image_size": 32 if network == "vit" else 96, "stylize": "none"}
    run = train_tiny(
        corners, tmp_path / "run", None, steps=60, batch_size=8, set=settings, **options
    )
    assert run.validation_accuracy == 1

    # A wide photo that is stored on its side, as phones do.
    upright, exif = cornered(np.random.default_rng(1), RED, (400, 200)), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "photo.png", exif=exif)
    # Once a ViT's class token has the colour, later blocks are free to look elsewhere.
    asked = {"block": 1 if network == "vit" else None, "progress": False}
    (found,) = afield.explain(run, tmp_path / "photo.png", tmp_path / "maps", **asked)
    assert (found.label, found.kind) == ("red", kind)
    assert found.peak[0] > 400 * 2 / 3 and found.peak[1] < 200 / 3
    picture = np.asarray(Image.open(found.picture)).astype(int)
    assert picture.shape == (200, 400, 3)
    grey_parts = (picture[..., 0] - picture[..., 2])[[55, 55, 190], [345, 10, 10]]
    assert grey_parts.argmax() == 0  # Just below the patch the overlay is warmest.


def slow_attention(model, image, block):
    """The whole matrix, from the block's own input."""
    attention, seen = model.backbone.network.blocks[block].attn, []
    with attention.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0])):
        model(image)
    queries, keys, _ = attention.qkv(seen[0]).chunk(3, dim=1)
    heads = zip(*(each.chunk(attention.num_heads, dim=1) for each in (queries, keys)), strict=True)
    return torch.stack([(q @ k.T / q.shape[1] ** 0.5).softmax(dim=1) for q, k in heads]).mean(dim=0)


@torch.no_grad()
def test_maps_are_rows_of_the_attention_matrix(trained):
    model, image = afield.load(trained).module, torch.randn(1, 3, 16, 16)
    for block, index in ((None, -1), (2, 1)):
        matrix = slow_attention(model, image, index)[:, 1:].view(5, 2, 2).numpy()
        np.testing.assert_allclose(main_map(model, image, 0, block).grid, matrix[0], atol=1e-6)
        top_right = relation_map(model, image, (0.9, 0.1), block).grid
        np.testing.assert_allclose(top_right, matrix[2], atol=1e-6)


def test_a_masked_convtran_relates_only_neighbours(cli, shapes, tmp_path):
    settings = {"model.pretrained": False, "convtran.mask": 3}
    options = {"backbone": "convtran:test_resnet", "image_size": 128, "set": settings}
    run = train_tiny(shapes, tmp_path / "run", None, source="red", steps=0, **options)
    image = shapes / "red/box/0.png"
    _, found = cli("explain", run.path, image, "--out", tmp_path, "--point", "15,0", "--json").json
    neighbours = np.zeros((4, 4), bool)
    neighbours[:2, 2:] = True
    assert found["kind"] == "relation" and ((np.array(found["grid"]) > 0) == neighbours).all()


@pytest.mark.parametrize("backbone", ["swin_tiny_patch4_window7_224", "alexnet"])
def test_other_networks_get_an_activation_map(backbone, shapes, tmp_path):
    settings = {"model.pretrained": False, "data.max_validation": 3, "head.fit": False}
    options = {"backbone": backbone, "image_size": 96, "steps": 0, "set": settings}
    run = train_tiny(shapes / "red", tmp_path / "run", None, **options)
    (found,) = afield.explain(run, shapes / "red/dot/0.png", tmp_path, progress=False)
    assert found.kind == "activation" and len(found.grid) > 1 and np.ptp(found.grid) > 0
    shutil.rmtree(run.path)


def test_two_runs_stand_side_by_side(cli, trained, shapes, tmp_path):
    cnn = train_tiny(shapes, tmp_path / "cnn", **TINY_CNN)
    image = shapes / "red/box/0.png"
    found = cli("explain", trained.path, cnn.path, image, "--out", tmp_path, "--json").json
    assert [each["kind"] for each in found] == ["attention", "activation"]
    width, height = Image.open(tmp_path / "0.compared.png").size
    assert width > 2 * 224 > height


def test_namesakes_get_a_picture_each_and_pictures_are_no_input(trained, shapes, tmp_path):
    folder = shutil.copytree(shapes / "red", tmp_path / "red")
    (folder / "broken.jpg").write_text("no image")
    for _ in range(2):
        found = afield.explain(trained, folder, folder, progress=False)
        assert len({each.picture for each in found}) == len(list(folder.glob("*.png"))) == 30
    assert Path(found[0].picture).name == "bar-0.attention.png"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--point", "16,3"], "outside"),
        (["--point", "left"], "must be X,Y"),
        (["--block", "5"], "from 1 to 4"),
        (["--block", "0"], "from 1 to 4"),
    ],
)
def test_a_wrong_point_or_block_is_refused(flags, cause, cli, trained, shapes, tmp_path):
    result = cli("explain", trained.path, shapes / "red/box/0.png", "--out", tmp_path, *flags)
    assert result.code == 2 and cause in result.err and not list(tmp_path.iterdir())
