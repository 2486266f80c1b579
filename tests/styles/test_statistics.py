import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from afield.styles.choice import eligible_blocks, fraction_of, random_tokens
from afield.styles.mixstyle import MixStyle
from afield.styles.statistics import Pairing, mix_styles, stylize_regions, stylize_tokens


def tokens(images=3, length=9, width=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    scale, shift = torch.rand(2, images, 1, width, generator=generator) * 3 + 0.5
    return torch.randn(images, length, width, generator=generator) * scale + shift


def pairing(partners, alpha):
    return Pairing(torch.tensor(partners), torch.full((len(partners),), float(alpha)))


def naive_phi(x, partners, alphas):
    """The paper's formula, one number at a time."""
    x = x.double().numpy()
    result = np.empty_like(x)
    for image, (partner, alpha) in enumerate(zip(partners, alphas, strict=True)):
        for channel in range(x.shape[2]):
            own, other = x[image, :, channel], x[partner, :, channel]
            sigma, other_sigma = (np.sqrt(v.var(ddof=1) + 1e-6) for v in (own, other))
            gamma = alpha * sigma + (1 - alpha) * other_sigma
            beta = alpha * own.mean() + (1 - alpha) * other.mean()
            result[image, :, channel] = gamma * (own - own.mean()) / sigma + beta
    return torch.from_numpy(result).float()


@given(st.integers(1, 5), st.integers(3, 12), st.integers(0, 1000))
def test_mixing_follows_the_formula(images, length, seed):
    x = tokens(images, length, seed=seed)
    drawn = Pairing.draw(np.random.default_rng(seed), images, 0.7, x.device)
    expected = naive_phi(x, drawn.partner.tolist(), drawn.own_weight.tolist())
    assert_close(mix_styles(x, drawn), expected, atol=1e-4, rtol=1e-4)


def test_alpha_one_and_a_batch_of_one_change_nothing():
    x = tokens()
    assert torch.equal(mix_styles(x, pairing([1, 2, 0], 1)), x)
    assert torch.equal(mix_styles(x[:1], pairing([0], 0.3)), x[:1])


def test_alpha_zero_gives_the_partners_mean_and_deviation():
    x = tokens()
    mixed = mix_styles(x, pairing([1, 2, 0], 0))
    assert_close(mixed.mean(1), x[[1, 2, 0]].mean(1))
    assert_close(mixed.std(1), x[[1, 2, 0]].std(1), atol=1e-4, rtol=1e-4)


def test_gradient_is_the_ratio_of_deviations_and_spares_the_partner():
    x = tokens().requires_grad_()
    stylize_tokens(x, pairing([1, 2, 0], 0.25), torch.tensor([[2, 5]] * 3))[0].sum().backward()
    sigma = (x.detach().var(1) + 1e-6).sqrt()
    expected = torch.ones_like(x[0])
    expected[[2, 5]] = (0.25 * sigma[0] + 0.75 * sigma[1]) / sigma[0]
    assert_close(x.grad[0], expected)
    assert not x.grad[1:].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_constant_tokens_stay_finite(dtype):
    x = tokens()
    x[0] = 300.0
    x = x.to(dtype).requires_grad_()
    mixed = mix_styles(x, pairing([1, 0, 2], 0.5))
    mixed.sum().backward()
    assert mixed.dtype == dtype
    assert mixed.isfinite().all() and x.grad.isfinite().all()


def test_each_region_takes_the_style_of_the_partners_same_region():
    x = tokens(2)
    front = torch.tensor([[1, 2, 3], [6, 7, 8]])
    back = torch.tensor([[4, 5, 6, 7, 8], [1, 2, 3, 4, 5]])
    mixed = stylize_regions(x, pairing([1, 0], 0), [front, back])
    for region in (front, back):
        assert_close(mixed[0, region[0]].mean(0), x[1, region[1]].mean(0))
        assert_close(mixed[0, region[0]].std(0), x[1, region[1]].std(0), atol=1e-4, rtol=1e-4)
    assert torch.equal(mixed[:, 0], x[:, 0])


def test_counts():
    assert [eligible_blocks(depth) for depth in (1, 2, 10, 12, 14)] == [1, 1, 7, 8, 9]
    assert [fraction_of(0.5, 197), fraction_of(0.29, 100), fraction_of(0.1, 9)] == [98, 29, 0]


def test_random_tokens_differ_by_image_and_include_the_class_token():
    chosen = random_tokens(np.random.default_rng(0), tokens(400, 10), 0.3)
    assert all(len(set(row)) == 3 for row in chosen.tolist())
    assert np.allclose(np.bincount(chosen.flatten()) / 400, 0.3, atol=0.08)


def test_mixstyle_is_the_formula_on_places_and_fires_as_often_as_told(monkeypatch):
    monkeypatch.setattr(Pairing, "draw", lambda *_: pairing([1, 2, 0], 0.25))
    stage, maps = torch.nn.Identity(), tokens().mT.reshape(3, 4, 3, 3)
    MixStyle(0.25, 0.1).attach([stage])
    torch.manual_seed(0)
    changed = [output for _ in range(400) if not torch.equal(output := stage(maps), maps)]
    assert 70 < len(changed) < 130
    expected = naive_phi(tokens(), [1, 2, 0], [0.25] * 3).mT.reshape(maps.shape)
    assert_close(changed[0], expected, atol=1e-4, rtol=1e-4)
    assert all(stage.eval()(maps) is maps for _ in range(20))


def test_mixstyle_at_probability_zero_draws_nothing():
    stage, maps = torch.nn.Identity(), torch.randn(3, 4, 3, 3)
    MixStyle(0.0, 0.1).attach([stage])
    state = torch.get_rng_state()
    assert stage(maps) is maps
    assert torch.equal(torch.get_rng_state(), state)
