import math

import pytest
import torch
from torch.testing import assert_close

import afield


def convtran(image_size=160, **settings):
    torch.manual_seed(0)
    model = afield.create_model(
        "convtran:test_resnet", 3, pretrained=False, image_size=image_size, convtran=settings
    )
    return model.eval()


def scrambled(model):
    for name, parameter in model.named_parameters():
        if not name.startswith("trunk."):
            torch.nn.init.normal_(parameter, std=0.2)
    return model


def layer_norm(x, norm):
    mean, variance = x.mean(-1, keepdim=True), x.var(-1, keepdim=True, correction=0)
    return (x - mean) / (variance + 1e-5).sqrt() * norm.weight + norm.bias


def naive_layer(x, block, heads):
    """x' = MHA(LN(x)) + x and then MLP(LN(x')) + x', for one image, head by head."""
    width, normed = x.shape[1], layer_norm(x, block.norm1)
    queries, keys, values = (
        normed @ weight.T + bias
        for weight, bias in zip(
            block.attn.qkv.weight.chunk(3), block.attn.qkv.bias.chunk(3), strict=True
        )
    )
    results = []
    for head in torch.arange(width).chunk(heads):
        scores = (queries[:, head] @ keys[:, head].T / math.sqrt(len(head))).exp()
        results.append(scores / scores.sum(1, keepdim=True) @ values[:, head])
    x = torch.cat(results, dim=1) @ block.attn.proj.weight.T + block.attn.proj.bias + x
    hidden = (layer_norm(x, block.norm2) @ block.mlp.fc1.weight.T + block.mlp.fc1.bias).clamp(min=0)
    return hidden @ block.mlp.fc2.weight.T + block.mlp.fc2.bias + x


@pytest.mark.parametrize(("layers", "heads", "mlp_width"), [(2, 2, 1024), (3, 4, 50)])
def test_the_network_is_the_papers_equations(layers, heads, mlp_width):
    model = scrambled(convtran(layers=layers, heads=heads, mlp_width=mlp_width))
    image = torch.randn(1, 3, 160, 160)
    maps = model.trunk.forward_features(image)[0]
    places = [maps[:, row, column] for row in range(5) for column in range(5)]
    x = torch.stack([model.cls_token[0, 0], *places]) + model.pos_embed[0]
    for index in range(layers):
        assert model.blocks[index].mlp.fc1.out_features == mlp_width
        x = naive_layer(x, model.blocks[index], heads)
    expected = model.head.weight @ layer_norm(x[0], model.norm) + model.head.bias
    assert_close(model(image)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("mask", "reached"), [(3, [0, 1, 2, 6, 7]), (1, [0, 1]), (None, list(range(26)))]
)
def test_after_one_layer_a_place_reaches_only_its_neighbourhood(mask, reached):
    model = scrambled(convtran(layers=1, mask=mask))
    tokens = torch.randn(1, 25, model.num_features)
    nudged = tokens.clone()
    nudged[0, 0] = torch.randn(model.num_features)
    differs = (model.encode(tokens) != model.encode(nudged)).any(dim=-1)[0]
    assert differs.nonzero().flatten().tolist() == reached


def test_sinusoidal_positions_are_fixed():
    table = convtran(positions="sinusoidal").pos_embed
    angle = 7 / 10000 ** (4 / table.shape[-1])
    assert table[0, 7, 4:6].tolist() == pytest.approx([math.sin(angle), math.cos(angle)])
    assert not table.requires_grad


def test_a_pooling_start_passes_on_the_mean_of_the_places():
    model = convtran(start="pooling")
    tokens = torch.randn(4, 25, model.num_features) + 2 * torch.randn(4, 1, model.num_features)
    features = model.norm(model.encode(tokens))[:, 0]
    similarity = torch.cosine_similarity(features, model.norm(tokens.mean(dim=1)), dim=1)
    assert similarity.min() > 0.99


def test_whole_network_weights_load_at_another_image_size(tmp_path):
    source = scrambled(convtran())
    torch.save(source.state_dict(), tmp_path / "whole.pt")
    model = afield.create_model(
        "convtran:test_resnet", 7, weights=tmp_path / "whole.pt", image_size=96
    )
    assert model(torch.randn(2, 3, 96, 96)).shape == (2, 7)
    assert torch.equal(model.blocks[1].mlp.fc2.weight, source.blocks[1].mlp.fc2.weight)
    with pytest.raises(afield.AfieldError, match=r"missing \(blocks\.2\."):
        afield.create_model(
            "convtran:test_resnet", weights=tmp_path / "whole.pt", convtran={"layers": 3}
        )


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("convtran:test_vit", {}, "needs a CNN"),
        ("convtran:test_resnet", {"heads": 7}, "must divide"),
        ("convtran:test_resnet", {"mask": 2}, "must be odd"),
        ("convtran:resnet19", {}, "Did you mean 'resnet1"),
    ],
)
def test_refusals(name, settings, cause):
    with pytest.raises(afield.AfieldError, match=cause):
        afield.create_model(name, pretrained=False, convtran=settings)
