import pytest
import torch

import afield
from afield.inference.extract import evaluating
from afield.runtime import onednn as products

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@pytest.fixture
def conversions(monkeypatch):
    monkeypatch.setattr(products, "uses_onednn", lambda: True)
    shapes, convert = [], torch.Tensor.to_mkldnn
    monkeypatch.setattr(torch.Tensor, "to_mkldnn", lambda t: shapes.append(t.shape) or convert(t))
    return shapes


@pytest.mark.parametrize(
    "backbone", ["vit_tiny_patch16_224", "swin_tiny_patch4_window7_224", "restran18"]
)
def test_scoring_by_onednn_gives_the_plain_answers(backbone, conversions):
    model = afield.create_model(backbone, 5, pretrained=False).eval()
    images = torch.randn(2, 3, 224, 224)
    with torch.no_grad():
        plain = model(images)
    assert not conversions
    with evaluating(model):
        torch.testing.assert_close(model(images), plain, atol=1e-5, rtol=1e-4)
    assert conversions


def test_gradients_and_lower_precisions_are_left_alone(conversions):
    layer, tokens = torch.nn.Linear(256, 256), torch.randn(2, 3, 256)
    with evaluating(layer):
        with torch.enable_grad():
            assert layer(tokens).requires_grad
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(tokens).dtype == torch.bfloat16
    assert not conversions
