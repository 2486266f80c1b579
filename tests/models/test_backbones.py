import shutil

import pytest
import timm
import torch
import transformers
from support import train_tiny, weights_of
from torch import nn

import afield
from afield.models.create import create_backbone
from afield.models.settings import ConvTranSettings, ModelSettings

EVERY_FAMILY = [
    ("deit_small_patch16_224", 32, "tfs"),
    ("deit_tiny_distilled_patch16_224", 32, "atfs"),
    ("t2t_vit_t_14", 32, "atfs"),
    ("t2t_vit_14", 32, "tfs"),
    ("swin_tiny_patch4_window7_224", 32, "regions"),
    ("resnet18", 64, "mixstyle"),
    ("resnet18_ibn_b", 32, "none"),
    ("resnet50_ibn_b", 32, "mixstyle"),
    ("alexnet", 64, "mixstyle"),
    ("restran18", 64, "atfs"),
    ("restran50", 32, "tfs"),
    ("alextran", 96, "mixstyle"),
    ("convtran:test_efficientnet", 64, "low"),
]


@pytest.mark.parametrize(("name", "size", "stylize"), EVERY_FAMILY)
def test_every_backbone_trains_saves_loads_and_predicts_the_same(
    name, size, stylize, shapes, tmp_path, monkeypatch
):
    from afield.runs import pipeline

    live, save = [], pipeline.save_model
    monkeypatch.setattr(pipeline, "save_model", lambda *args: (live.append(args[1]), save(*args)))
    settings = {"model.pretrained": False, "train.evaluations": 1, "data.max_validation": 3}
    settings |= {"average.kind": "none", "optim.name": "sgd", "optim.momentum": 0}
    options = {"backbone": name, "image_size": size, "stylize": stylize, "set": settings}
    run = train_tiny(shapes, tmp_path / "run", source="red", steps=2, batch_size=2, **options)

    model, images = afield.load(run), torch.randn(2, 3, size, size)
    with torch.no_grad():
        assert torch.equal(model.module(images), live[0].eval()(images))
    predictions = model.predict(shapes / "grey")
    right = sum(f"/{each.label}/" in each.path for each in predictions)
    assert right / len(predictions) == run.holdout_accuracy["grey"]
    shutil.rmtree(run.path)


def own_cnn():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())


def own_vit():
    sizes = {"image_size": 16, "patch_size": 4, "hidden_size": 8, "intermediate_size": 8}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=2, num_attention_heads=2)
    return transformers.ViTModel(config)


@pytest.mark.parametrize(
    ("make", "stylization"),
    [
        (own_cnn, "none"),
        (own_vit, "atfs"),
        (lambda: timm.create_model("test_vit", img_size=16), "atfs"),
    ],
)
def test_a_users_module_is_copied_and_passed_again_to_load(make, stylization, shapes, tmp_path):
    module = make()
    before = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    run = train_tiny(shapes, tmp_path, backbone=module, stylize="auto")
    assert run.summary["stylize"] == stylization
    assert all(torch.equal(module.state_dict()[key], before[key]) for key in before)
    saved = weights_of(run)
    assert any(not torch.equal(saved[f"backbone.network.{key}"], before[key]) for key in before)

    scores = afield.evaluate(run, shapes, domain="grey", backbone=make(), progress=False)
    assert scores.accuracy == run.holdout_accuracy
    with pytest.raises(afield.AfieldError, match="backbone=module"):
        afield.load(run)
    with pytest.raises(afield.AfieldError, match="pass the same one"):
        afield.load(run, backbone=nn.Conv2d(3, 2, 1))


@pytest.mark.parametrize("name", ["vit_micro", "convtran:test_resnet"])
def test_bfloat16_stays_near_float32_and_leaves_no_trace(name):
    settings = ModelSettings(name, pretrained=False, image_size=128)
    backbone, images = (
        create_backbone(settings, ConvTranSettings(mask=3)),
        torch.randn(2, 3, 128, 128),
    )
    exact = backbone.eval()(images)
    backbone.compute_in(torch.bfloat16)
    assert 0 < (backbone(images) - exact).norm() < 0.02 * exact.norm()
    backbone.compute_in(None)
    assert torch.equal(backbone(images), exact)


def test_only_learnt_batch_norm_statistics_are_frozen():
    module = nn.Sequential(own_cnn(), nn.BatchNorm2d(8))
    module[0][1].running_var.fill_(2)
    backbone = create_backbone(ModelSettings(image_size=8), module=module).train()
    backbone(torch.randn(4, 3, 8, 8))
    assert (backbone.network[0][1].running_var == 2).all()
    assert (backbone.network[1].running_var != 1).all()


def test_tuning_attention_freezes_the_rest_of_a_pretrained_vit(tmp_path):
    torch.save(afield.create_model("vit_micro").state_dict(), tmp_path / "w.pth")
    settings = ModelSettings("vit_micro", str(tmp_path / "w.pth"), tune="attention")
    for name, parameter in create_backbone(settings).named_parameters():
        assert parameter.requires_grad == (".attn." in name or "norm" in name), name


def test_pretraining_gives_what_weights_takes(shapes, tmp_path):
    shutil.copytree(shapes / "red", tmp_path / "imagenet/train")
    shutil.copytree(shapes / "blue", tmp_path / "imagenet/val")
    small = {"image_size": 64, "batch_size": 8, "steps": 2, "progress": False}
    trunk = afield.pretrain(tmp_path / "imagenet", tmp_path / "a", backbone="test_resnet", **small)
    hybrid = "convtran:test_resnet"
    whole = afield.pretrain(
        tmp_path / "imagenet",
        tmp_path / "b",
        backbone=hybrid,
        weights=trunk,
        **small | {"steps": 0},
    )
    tuned = train_tiny(
        shapes, tmp_path / "c", backbone=hybrid, weights=whole, image_size=96, steps=0
    )

    key = "layer1.0.conv1.weight"
    start = weights_of(trunk)[f"backbone.network.{key}"]
    assert torch.equal(weights_of(tuned)[f"backbone.network.trunk.{key}"], start)
    key = "backbone.network.blocks.0.mlp.fc2.weight"
    assert torch.equal(weights_of(tuned)[key], weights_of(whole)[key])
