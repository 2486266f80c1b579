"""Tiny random members of each popular family, checked against the library that defines them."""

import json
from dataclasses import dataclass, replace

import pytest
import safetensors.torch
import timm
import torch
import transformers
from support import train_tiny
from timm.data import OPENAI_CLIP_MEAN, resolve_model_data_config
from torch import nn
from torch.testing import assert_close

import afield
from afield.models.create import attention_and_norms, create_backbone, rebuild_backbone
from afield.models.settings import ModelSettings
from afield.models.spec import Architecture, BackboneSpec
from afield.models.stylization import attach_stylization
from afield.runs.prepare import build_backbone
from afield.runs.settings import resolve_settings
from afield.storage.migrations.backbone import UNRECORDED
from afield.styles.settings import StyleSettings

RECIPE = {"pool": "token+mean", "tune": "attention", "drop_patches": 0.5}
MEAN, STD = [0.1, 0.2, 0.3], [0.4, 0.5, 0.6]
VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 2}
SWIN = {"embed_dim": 8, "depths": [1, 1], "num_heads": [1, 2], "window_size": 4}
FLAT = {"image_size": 32, "patch_size": 8, "hidden_size": 32, "intermediate_size": 40}
FLAT |= {"num_hidden_layers": 2, "num_attention_heads": 2}
PAIR = {"vision_config": FLAT, "text_config": FLAT | {"vocab_size": 9}}
STAGES = {"depths": [1, 1], "hidden_sizes": [8, 16], "image_size": 32}


@dataclass(frozen=True)
class Family:
    """`ignores` are the keys of RECIPE that cannot apply, and `styles` those that work."""

    library: str
    name: str
    arguments: dict
    ignores: str = ""
    styles: str = "tfs atfs"


ALL, UNTUNED = "pool drop_patches", "pool drop_patches tune"
FAMILIES = {
    "ViT": Family("timm", "vit_tiny_patch16_224", VIT),
    "DeiT": Family("timm", "deit_tiny_distilled_patch16_224", VIT),
    "DINOv2": Family("timm", "vit_small_patch14_dinov2", VIT),
    "DINOv2 registers": Family("timm", "vit_small_patch14_reg4_dinov2", VIT),
    "DINOv3": Family("timm", "vit_small_patch16_dinov3", VIT, styles="tfs"),
    "CLIP": Family("timm", "vit_base_patch16_clip_quickgelu_224", VIT),
    "SigLIP": Family("timm", "vit_base_patch16_siglip_224", VIT, "pool", "tfs"),
    "EVA-02": Family("timm", "eva02_tiny_patch14_224", VIT, styles="tfs"),
    "BEiT": Family("timm", "beit_base_patch16_224", VIT, "drop_patches", "tfs"),
    "AIMv2": Family("timm", "aimv2_large_patch14_224", VIT, "pool", "tfs"),
    "Swin": Family("timm", "swin_tiny_patch4_window7_224", SWIN | {"img_size": 32}, ALL),
    "ConvNeXt": Family("timm", "convnext_atto", {"depths": [1] * 4, "dims": [8] * 4}, UNTUNED, ""),
    "model_args": Family(
        "timm",
        "vit_tiny_patch16_224",
        VIT | {"num_heads": 4, "act_layer": "quick_gelu", "init_values": 1e-5},
    ),
    "HF ViT": Family("folder", "ViTForImageClassification", FLAT),
    "HF DINOv2 registers": Family("folder", "Dinov2WithRegistersModel", FLAT),
    "HF CLIP": Family("folder", "CLIPModel", PAIR),
    "HF DINOv3": Family("folder", "DINOv3ViTModel", FLAT | {"num_register_tokens": 2}, ALL, "tfs"),
    "HF DINOv3 ConvNeXt": Family("folder", "DINOv3ConvNextModel", STAGES, UNTUNED, ""),
    "HF SigLIP": Family("folder", "SiglipModel", PAIR, ALL, "tfs"),
    "HF BEiT": Family("folder", "BeitForImageClassification", FLAT, ALL, ""),
    "HF Swin": Family("folder", "SwinForImageClassification", SWIN | {"image_size": 32}, ALL, ""),
    "HF Swin V2": Family("folder", "Swinv2Model", SWIN | {"image_size": 32}, ALL, ""),
    "HF ConvNeXt": Family("folder", "ConvNextModel", STAGES | {"num_stages": 2}, UNTUNED, ""),
    "HF ConvNeXt V2": Family("folder", "ConvNextV2Model", STAGES | {"num_stages": 2}, UNTUNED, ""),
    "HF ResNet": Family("folder", "ResNetForImageClassification", STAGES, UNTUNED, ""),
    "module ViT": Family("module", "ViTModel", FLAT, ALL),
    "module DeiT": Family("module", "DeiTForImageClassification", FLAT, ALL),
    "module DINOv2": Family("module", "Dinov2Model", FLAT, ALL),
    "module DINOv3": Family("module", "DINOv3ViTModel", FLAT, ALL, "tfs"),
    "module CLIP": Family("module", "CLIPModel", PAIR, ALL),
    "module CLIP tower": Family("module", "CLIPVisionModelWithProjection", FLAT, ALL),
    "module SigLIP": Family("module", "SiglipVisionModel", FLAT, ALL, "tfs"),
    "module Swin": Family("module", "SwinModel", SWIN | {"image_size": 32}, ALL, ""),
}


def randomised(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    return model.eval()


def timm_repository(folder, name, arguments, classes=0, **more):
    model = randomised(timm.create_model(name, num_classes=classes, **arguments))
    stated = {"input_size": [3, 32, 32], "mean": MEAN, "std": STD, "num_classes": classes}
    config = {"architecture": name, "model_args": arguments, "pretrained_cfg": stated} | more
    (folder / "config.json").write_text(json.dumps(config))
    safetensors.torch.save_file(model.state_dict(), folder / "model.safetensors")
    return model


def transformers_repository(folder, name, arguments):
    kind = getattr(transformers, name)
    randomised(kind(kind.config_class(**arguments))).save_pretrained(folder)
    processor = {"image_mean": MEAN, "image_std": STD, "size": {"height": 32, "width": 32}}
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": processor}))
    return kind.from_pretrained(folder).eval()


def librarys_feature(model, images):
    if not hasattr(model, "config"):
        return model(images)
    if hasattr(model, "classifier"):  # Whatever the model's own classifier reads.
        seen = []
        with model.classifier.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs)):
            model(images)
        return seen[0].flatten(1)
    output = getattr(model, "vision_model", model)(images)
    is_vit = isinstance(model, transformers.ViTModel)
    return output.last_hidden_state[:, 0] if is_vit else output.pooler_output


@pytest.mark.parametrize("title", FAMILIES)
def test_a_family_is_read_tuned_and_stylized_as_it_should_be(title, tmp_path, caplog):
    family, images = FAMILIES[title], torch.randn(3, 3, 32, 32)
    if family.library == "timm":
        timm_repository(tmp_path, family.name, family.arguments, classes=2 * (title == "Swin"))
        reference = timm.create_model(f"local-dir:{tmp_path}", pretrained=True).eval()
        if reference.num_classes:
            reference.reset_classifier(0)
        assert list(resolve_model_data_config(reference)["mean"]) == MEAN
    else:
        reference = transformers_repository(tmp_path, family.name, family.arguments)
    module = reference if family.library == "module" else None

    def build(**settings):
        return create_backbone(ModelSettings(str(tmp_path), **settings), module=module).eval()

    plain, feature = build(), librarys_feature(reference, images)
    assert_close(plain(images), feature, atol=1e-4, rtol=1e-4)
    assert (plain.spec.image_size, list(plain.spec.mean), list(plain.spec.std)) == (32, MEAN, STD)
    assert "guess" not in caplog.text

    backbone = build(**RECIPE)
    assert set(backbone.ignored) == {f"model.{key}" for key in family.ignores.split()}
    if "pool" in family.ignores:
        assert torch.equal(backbone(images), plain(images))
    elif family.library == "timm" and title != "DeiT":
        tokens = reference.forward_features(images)
        halves = tokens[:, 0], tokens[:, reference.num_prefix_tokens :].mean(dim=1)
        assert_close(backbone(images), torch.cat([*map(reference.fc_norm, halves)], dim=1))
    else:
        assert_close(backbone(images)[:, :32], plain(images))
        assert backbone.num_features == 64

    stored = BackboneSpec.from_json(json.loads(json.dumps(backbone.spec, default=vars)))
    again = rebuild_backbone(stored, module).eval()
    again.load_state_dict(backbone.state_dict())
    assert torch.equal(again(images), backbone(images))

    for name, parameter in backbone.network.named_parameters():
        wanted = any(word in name for word in ("attn", "attention", "norm"))
        pools = title.endswith("SigLIP") and "head." in name
        assert parameter.requires_grad == (wanted or pools or "tune" in family.ignores), name

    if "drop_patches" not in family.ignores:
        tokens = backbone.train().network.forward_features(images)
        assert tokens.shape[1] == backbone.network.num_prefix_tokens + 8

    for style in ("tfs", "atfs"):
        backbone, settings = build(**RECIPE).train(), StyleSettings(style, layers=1, beta=9)
        if style not in family.styles.split():
            with pytest.raises(afield.AfieldError, match="To train this backbone anyway"):
                attach_stylization(backbone, settings)
            continue
        attach_stylization(backbone, settings)
        torch.manual_seed(0)
        stylized = backbone(images)
        stylized.sum().backward()
        torch.manual_seed(0)  # The same draws, but other partners for the first image.
        assert not torch.allclose(backbone(torch.cat([images[:1], -images[1:]]))[0], stylized[0])


@pytest.mark.parametrize(
    ("name", "arguments", "tuned", "frozen"),
    [
        ("xcit_nano_12_p16_224", {"depth": 1}, "blocks.0.attn.qkv.weight", "cls_attn_blocks.0.mlp"),
        ("cait_xxs24_224", {"depth": 1}, "blocks.0.attn.qkv.weight", "blocks.0.mlp"),
        ("maxvit_pico_rw_256", {}, "stages.0.blocks.0.attn_grid.attn.qkv.weight", "stem.conv1"),
        ("resnet50_clip", {}, None, None),
        ("seresnext26ts", {}, None, None),
    ],
)
def test_attention_is_found_whatever_its_class_is_called(name, arguments, tuned, frozen):
    with torch.device("meta"):
        network = timm.create_model(name, **arguments)
    chosen = attention_and_norms(network)
    names = [key for key, parameter in network.named_parameters() if parameter in chosen]
    assert (tuned in names and not any(k.startswith(frozen) for k in names)) if tuned else not names


def test_a_wrapped_transformers_model_gives_its_pooled_output():
    class Wrapper(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**FLAT))

        def forward(self, images):
            return self.inner(images)

    module, images = Wrapper().eval(), torch.randn(2, 3, 32, 32)
    backbone = create_backbone(ModelSettings(image_size=32), module=module).eval()
    assert_close(backbone(images), module(images).pooler_output)


def test_stored_models_and_runs_of_earlier_releases_keep_their_features():
    images = torch.randn(2, 3, 32, 32)
    module = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**FLAT)).eval()
    stored = BackboneSpec("module:SiglipVisionModel", Architecture("module"), 32)
    resumed = as_resumed(stored.name, module, image_size=32)
    assert resumed.spec.architecture == stored.architecture
    first_patch = module(images).last_hidden_state[:, 0]
    assert torch.equal(rebuild_backbone(stored, module)(images), first_patch)

    eva = as_resumed("eva02_tiny_patch14_224", image_size=28, set={"model.pretrained": False})
    assert (eva.spec.pool, eva.num_features) == ("native", 192)


def as_resumed(backbone, module=None, set=None, **flags):
    """The backbone of an unfinished run that recorded no spec."""
    settings = resolve_settings({"backbone": backbone, **flags}, None, set)
    return build_backbone(replace(settings, stored={"backbone": UNRECORDED}), module)[0]


def test_a_guessed_normalization_is_named_and_can_be_set(tmp_path, caplog):
    transformers_repository(tmp_path, "CLIPModel", PAIR)
    (tmp_path / "processor_config.json").unlink()
    assert create_backbone(ModelSettings(str(tmp_path))).spec.mean == OPENAI_CLIP_MEAN
    assert "guesses a mean of 0.481,0.458,0.408" in caplog.text
    caplog.clear()
    spec = create_backbone(ModelSettings(str(tmp_path), mean=(0.5,), std=tuple(STD))).spec
    assert (spec.mean, list(spec.std), caplog.text) == ((0.5,) * 3, STD, "")
    with pytest.raises(afield.AfieldError, match="1 or 3 numbers"):
        ModelSettings(mean=(0.5, 0.5))


def test_weights_without_siglips_pooling_head_are_refused(tmp_path):
    state = transformers_repository(tmp_path, "SiglipVisionModel", FLAT).state_dict()
    torch.save({key: state[key] for key in state if "head." not in key}, tmp_path / "w.pth")
    with pytest.raises(afield.AfieldError, match=r"missing \(.*head\."):
        afield.create_model(str(tmp_path), weights=tmp_path / "w.pth")


def test_layer_scale_beside_the_model_args_is_read(tmp_path):
    model = timm_repository(
        tmp_path, "test_vit", VIT | {"init_values": 1.0}, model_args=VIT, init_values=1.0
    )
    images = torch.randn(1, 3, 32, 32)
    assert_close(afield.create_model(str(tmp_path), 0).eval()(images), model(images))


def test_model_args_cannot_name_another_file(tmp_path):
    timm_repository(tmp_path, "test_vit", VIT, model_args=VIT | {"checkpoint_path": "absent.pth"})
    assert afield.create_model(str(tmp_path), 0).embed_dim == 32


def test_a_deprecated_timm_name_gets_its_weights_and_statistics():
    spec = create_backbone(ModelSettings("vit_tiny_patch16_224_in21k", None, False, 16)).spec
    assert (spec.name, spec.mean) == ("vit_tiny_patch16_224.augreg_in21k", (0.5,) * 3)


def test_an_exported_backbone_is_a_backbone_again(trained, tmp_path):
    afield.export(trained, timm=tmp_path)
    network, images = afield.load(trained).module.backbone.network, torch.randn(2, 3, 16, 16)
    assert_close(afield.create_model(str(tmp_path), 0).eval()(images), network(images))


def test_a_run_names_what_it_tunes_and_what_it_cannot_apply(cli, shapes, tmp_path):
    reference = transformers_repository(tmp_path / "siglip", "SiglipModel", PAIR).vision_model
    settings = "--set", "model.drop_patches=0.25"
    flags = "--backbone", tmp_path / "siglip", "--steps", 1, "--batch-size", 2, "--json"
    outcome = cli("train", shapes, "--holdout", "grey", "--out", tmp_path / "a", *flags, *settings)
    frozen = ("embeddings.", ".mlp.")
    count = sum(
        parameter.numel()
        for name, parameter in reference.named_parameters()
        if name.startswith("head.") or not any(word in name for word in frozen)
    )
    assert outcome.json["tuned_parameters"] == count and f"Tuning {count:,} of" in outcome.err
    assert {"model.pool", "model.drop_patches"} <= outcome.json["ignored_settings"].keys()
    assert "model.drop_patches=0.25 (it trains on whole images)" in outcome.err
    assert "model.pool" not in outcome.err  # The recipe set it, not the user.

    scores = afield.evaluate(tmp_path / "a", shapes, domain="grey", progress=False)
    assert scores.accuracy == outcome.json["holdout_accuracy"]
    options = {"backbone": tmp_path / "siglip", "image_size": 32, "steps": 0}
    assert train_tiny(shapes, tmp_path / "b", weights=tmp_path / "a", **options).classes
