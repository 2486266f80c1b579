"""Reading the transformers format, checked against transformers itself."""

import json

import pytest
import torch
import transformers
from torch.testing import assert_close

import afield
from afield.models.create import create_backbone
from afield.models.settings import ModelSettings

SMALL = {
    "image_size": 32,
    "patch_size": 8,
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
CASES = {
    "vit": ("ViTModel", "ViTConfig", {}),
    "vit with head": ("ViTForImageClassification", "ViTConfig", {"qkv_bias": False}),
    "deit": ("DeiTForImageClassificationWithTeacher", "DeiTConfig", {}),
    "dinov2": ("Dinov2Model", "Dinov2Config", {}),
    "dinov2 swiglu": ("Dinov2Model", "Dinov2Config", {"use_swiglu_ffn": True}),
    "registers": ("Dinov2WithRegistersModel", "Dinov2WithRegistersConfig", {}),
    "clip tower": ("CLIPVisionModelWithProjection", "CLIPVisionConfig", {}),
    "clip": ("CLIPModel", "CLIPConfig", {}),
}


def saved(case, folder, **options):
    model_name, config_name, more = CASES[case]
    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    arguments = {"vision_config": SMALL, "text_config": text} if case == "clip" else SMALL | more
    torch.manual_seed(0)
    model = getattr(transformers, model_name)(getattr(transformers, config_name)(**arguments))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    model.save_pretrained(folder, **options)
    return getattr(model, "vision_model", model.base_model).eval()


@pytest.mark.parametrize("size", [32, 16, 48])
@pytest.mark.parametrize("case", CASES)
def test_tokens_are_those_of_transformers_at_any_size(case, size, tmp_path):
    reference, images = saved(case, tmp_path), torch.randn(2, 3, size, size)
    dino = "inov2" in type(reference).__name__
    expected = reference(images, **{} if dino else {"interpolate_pos_encoding": True})
    tokens = afield.create_model(str(tmp_path), 0, image_size=size).eval().forward_features(images)
    if "clip" in case:  # CLIP norms its class token alone.
        assert_close(tokens[:, 0], expected.pooler_output, atol=1e-4, rtol=1e-4)
    else:
        assert_close(tokens, expected.last_hidden_state, atol=1e-4, rtol=1e-4)


def test_shards_and_the_preprocessors_values_are_read(tmp_path):
    reference = saved("vit", tmp_path, max_shard_size="10KB")
    assert not (tmp_path / "model.safetensors").exists()
    stated = {"image_mean": [0.5] * 3, "image_std": [0.25] * 3, "size": {"height": 32, "width": 32}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stated))
    backbone, images = create_backbone(ModelSettings(str(tmp_path))), torch.randn(1, 3, 32, 32)
    assert (backbone.spec.mean, backbone.spec.std) == ((0.5,) * 3, (0.25,) * 3)
    assert_close(backbone(images), reference(images).last_hidden_state[:, 0], atol=1e-4, rtol=1e-4)


def test_a_state_dict_under_its_in_memory_names_loads(tmp_path):
    reference, images = saved("dinov2 swiglu", tmp_path), torch.randn(1, 3, 32, 32)
    torch.save(reference.state_dict(), tmp_path / "own.pt")
    model = afield.create_model(str(tmp_path), 0, weights=tmp_path / "own.pt").eval()
    assert_close(model(images), reference(images).pooler_output, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('{"model_type": "bert"}', "of type 'bert'"),
        ('{"model_type": "vit", "num_hidden_layers": 1}', "holds no weights"),
        ('{"model_type": "vit", "hidden_size": "wide"}', "cannot be built"),
        ("{", "not valid JSON"),
    ],
)
def test_a_folder_that_cannot_be_used_says_why(config, cause, tmp_path):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(afield.AfieldError, match=cause):
        afield.create_model(str(tmp_path))


@pytest.mark.network
def test_the_default_backbone_computes_what_transformers_does():
    reference = transformers.AutoModel.from_pretrained("facebook/dinov2-small").eval()
    backbone, images = create_backbone(ModelSettings(image_size=112)), torch.randn(1, 3, 112, 112)
    assert_close(backbone.eval()(images), reference(images).pooler_output, atol=2e-3, rtol=1e-3)
