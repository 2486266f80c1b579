import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from support import TINY_CNN, model_bytes, train_tiny

import afield
from afield.interpret.decoder import fit_decoder
from afield.interpret.tokens import TokenReader, Variant


def test_stylized_tokens_take_the_partners_statistics(trained):
    reader = TokenReader(afield.load(trained).module)
    image, partner = torch.randn(2, 1, 3, 160, 160)
    variants = [Variant((1,)), Variant((1,), "high")]
    tokens, marks = reader.stylized(image, partner, variants, np.random.default_rng(0))

    seen, block = [], reader.layout.blocks[1]
    with block.register_forward_hook(lambda *call: seen.append(call[2])), torch.no_grad():
        reader.model.eval()(torch.cat([image, partner]))
    own, other = seen[0]
    mixed = (own - own.mean(0)) / own.std(0) * other.std(0) + other.mean(0)
    chosen = torch.from_numpy(marks[1][0]).view(-1, 1)
    expected = [mixed[1:], torch.where(chosen, mixed[1:], own[1:])]
    torch.testing.assert_close(tokens, expected, atol=1e-3, rtol=1e-3)
    assert chosen.sum() == 20 * 20 / 2


def test_the_decoder_undoes_a_linear_code_of_the_patches():
    torch.manual_seed(0)
    cells = torch.rand(12, 3, 40, 40)
    images = cells.repeat_interleave(4, dim=2).repeat_interleave(4, dim=3)
    tokens = F.unfold(cells, 2, stride=2).mT @ torch.randn(12, 32) + torch.randn(32)
    decoder = fit_decoder([([tokens[:5]], images[:5]), ([tokens[5:10]], images[5:10])])
    assert (decoder(tokens[10:], 0) - images[10:]).abs().max() < 0.03


def test_the_decoder_is_fitted_once_and_kept(cli, trained, shapes, tmp_path):
    run = shutil.copytree(trained.path, tmp_path / "run")
    images = [shapes / "red/box/0.png", shapes / "blue/bar/1.png"]
    done = cli("restyle", run, *images, "--out", tmp_path, "--fit-images", 3, "--json").json
    assert [each["partner"] for each in done] == [str(images[1]), str(images[0])]
    decoder, sheet = run / "decoder.safetensors", Image.open(done[0]["picture"]).copy()
    kept = decoder.read_bytes()

    (again,) = afield.restyle(run, images[0], tmp_path / "again", partner=images[1], progress=False)
    assert Image.open(again.picture).tobytes() == sheet.tobytes()
    assert decoder.read_bytes() == kept
    assert (run / "model.safetensors").read_bytes() == model_bytes(trained)

    decoder.write_bytes(kept[:100])
    assert "--refit" in cli("restyle", run, *images, "--out", tmp_path).err
    assert cli("restyle", run, *images, "--out", tmp_path, "--refit", "--fit-images", 3).code == 0
    assert decoder.read_bytes() == kept


@pytest.mark.parametrize(
    "backbone",
    ["convtran:test_resnet", pytest.param("swin_tiny_patch4_window7_224", marks=pytest.mark.slow)],
)
def test_a_model_file_alone_is_enough(backbone, shapes, tmp_path):
    settings = {"model.pretrained": False, "data.max_validation": 3, "head.fit": False}
    options = {"backbone": backbone, "image_size": 64, "steps": 0, "set": settings}
    run = train_tiny(shapes / "red", tmp_path / "run", None, **options)
    model = shutil.move(run.path / "model.safetensors", tmp_path)
    with pytest.raises(afield.AfieldError, match="no partner"):
        afield.restyle(model, shapes / "red/box/0.png", tmp_path, fit_images=1)
    images = [shapes / "red/box/0.png", shapes / "red/box/1.png"]
    done = afield.restyle(model, images, tmp_path, fit_images=1, progress=False)
    assert [Image.open(each.picture).format for each in done] == ["PNG", "PNG"]


def test_a_plain_cnn_is_refused(cli, shapes, tmp_path):
    run = train_tiny(shapes, tmp_path / "run", steps=0, **TINY_CNN)
    result = cli("restyle", run.path, shapes / "red", "--out", tmp_path)
    assert result.code == 2 and "no tokens to restyle" in result.err
