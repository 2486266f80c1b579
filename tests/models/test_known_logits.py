"""The published architectures against what their authors' code computes."""

import json
import zlib

import numpy as np
import pytest
import timm
import torch
import torchvision
from torch.testing import assert_close

import afield


def value_for(key, shape):
    z = np.random.RandomState(zlib.crc32(key.encode())).standard_normal(shape)
    if key.endswith("running_var"):
        value = 1 + 0.1 * abs(z)
    elif len(shape) == 1:
        value = 1 + 0.1 * z if key.endswith("weight") else 0.1 * z
    else:
        value = z / np.sqrt(np.prod(shape[1:]))
    return torch.from_numpy(value * (0.25 if ".kqv." in key else 1)).float()


@pytest.mark.parametrize("name", ["t2t_vit_t_14", "t2t_vit_14", "resnet18_ibn_b", "resnet50_ibn_b"])
def test_logits_are_the_authors(name, shared, tmp_path):
    lines = (shared / "spec/keys" / f"{name}.txt").read_text().splitlines()
    shapes = {key: json.loads(shape) for key, shape in map(str.split, lines)}
    built = afield.create_model(name, num_classes=1000, pretrained=False).state_dict()
    assert {key: list(tensor.shape) for key, tensor in built.items()} == shapes

    kept = ("num_batches_tracked", "pos_embed")
    weights = {k: built[k] if k.endswith(kept) else value_for(k, s) for k, s in shapes.items()}
    torch.save(weights, tmp_path / "w.pth")
    model = afield.create_model(
        name, num_classes=1000, pretrained=False, weights=tmp_path / "w.pth"
    )
    images = torch.from_numpy(np.random.RandomState(0).standard_normal((2, 3, 224, 224))).float()
    with torch.no_grad():
        logits = model.eval()(images)[:, :8]
    expected = json.loads((shared / "spec/keys/logits.json").read_text())[name]
    assert_close(logits, torch.tensor(expected), atol=1e-3, rtol=0)


@pytest.mark.network
def test_the_published_deit_gives_timms_logits():
    name, images = "deit_small_patch16_224.fb_in1k", torch.randn(1, 3, 224, 224)
    ours, theirs = afield.create_model(name, 0), timm.create_model(name, pretrained=True)
    with torch.no_grad():
        assert_close(theirs.head(ours.eval()(images)), theirs.eval()(images), atol=1e-4, rtol=0)


def test_the_tokeniser_never_holds_its_attention_matrix():
    model = afield.create_model("t2t_vit_t_14", 2, pretrained=False, image_size=96)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(torch.randn(1, 3, 96, 96)).sum().backward()
    shapes = {tuple(shape[-2:]) for event in profile.events() for shape in event.input_shapes}
    assert (24 * 24, 64) in shapes
    assert (24 * 24, 24 * 24) not in shapes


def test_alexnet_is_torchvisions_and_its_file_starts_alextran(tmp_path):
    reference = torchvision.models.alexnet().eval()
    torch.save(reference.state_dict(), tmp_path / "alexnet.pth")
    images = torch.randn(1, 3, 224, 224)
    plain = afield.create_model("alexnet", weights=tmp_path / "alexnet.pth").eval()
    assert_close(plain(images), reference(images))
    hybrid = afield.create_model("alextran", 5, weights=tmp_path / "alexnet.pth")
    assert_close(hybrid.tokenise(images), reference.features(images).reshape(1, 256, 36).mT)
