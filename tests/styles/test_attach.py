import copy
import itertools
import pickle
from collections import Counter

import pytest
import timm
import torch
import transformers
from timm.models.deit import VisionTransformerDistilled
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import VisionTransformer
from torch.testing import assert_close

import afield
from afield.styles.layout import find_layout
from afield.styles.statistics import Pairing

TIMM = {"img_size": 16, "patch_size": 4, "embed_dim": 16, "depth": 6, "num_heads": 2}
HF = {
    "image_size": 16,
    "patch_size": 4,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 6,
    "num_attention_heads": 2,
}


def from_transformers(name, **more):
    config = getattr(transformers, f"{name}Config")(**HF, **more)
    return getattr(transformers, f"{name}Model")(config)


# Each model with its number of tokens that are not patches.
MODELS = {
    "timm": (lambda: VisionTransformer(**TIMM), 1),
    "timm qk-norm": (lambda: VisionTransformer(**TIMM, qk_norm=True), 1),
    "timm distilled": (lambda: VisionTransformerDistilled(**TIMM), 2),
    "timm registers": (lambda: VisionTransformer(**TIMM, reg_tokens=4, init_values=1.0), 5),
    "vit": (lambda: from_transformers("ViT"), 1),
    "deit": (lambda: from_transformers("DeiT"), 2),
    "dinov2": (lambda: from_transformers("Dinov2"), 1),
    "dinov2 registers": (lambda: from_transformers("Dinov2WithRegisters"), 5),
    "clip": (lambda: from_transformers("CLIPVision"), 1),
}


def make(name):
    torch.manual_seed(0)
    model = MODELS[name][0]()
    for parameter in model.parameters():  # Large weights, so that attention is far from even.
        if parameter.ndim >= 2:
            torch.nn.init.normal_(parameter, std=0.3)
    return model.train()


def run(model, images, seed=1):
    torch.manual_seed(seed)
    timm_like = hasattr(model, "forward_features")
    return model.forward_features(images) if timm_like else model(images).last_hidden_state


def block_output(model, images, block=0):
    outputs = []
    hook = lambda module, inputs, output: outputs.append(output)  # noqa: E731
    with find_layout(model).blocks[block].register_forward_hook(hook):
        run(model, images)
    return outputs[0].flatten(1, -2)


def slow_attention(model, images):
    """The first block's whole attention matrix, as the model's own unfused code computes it."""
    model = copy.deepcopy(model).eval()
    if hasattr(model, "config"):
        model.set_attn_implementation("eager")
        return model(images, output_attentions=True).attentions[0]
    attention, seen = find_layout(model).blocks[0].attn, []
    attention.fused_attn = False
    attention.attn_drop.register_forward_hook(lambda module, inputs, output: seen.append(output))
    model(images)
    return seen[0]


@pytest.fixture
def images():
    return torch.randn(4, 3, 16, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def always_mixed(monkeypatch):
    """Every image takes all of its neighbour's style, so that every chosen token changes."""

    def draw(rng, count, beta, device):
        return Pairing(torch.arange(count).roll(1), torch.zeros(count))

    monkeypatch.setattr(Pairing, "draw", draw)


def changed_tokens(model, images, block=0, **options):
    plain = block_output(model, images, block)
    with afield.stylize(model, **{"layers": 1, "fixed": True} | options):
        return (block_output(model, images, block) != plain).any(dim=-1)


@pytest.mark.parametrize("select", ["high", "low"])
@pytest.mark.parametrize("name", MODELS)
def test_the_patches_that_change_are_those_of_slow_attention(name, select, images, always_mixed):
    model, prefix = make(name), MODELS[name][1]
    scores = slow_attention(model, images)[:, :, 0, prefix:].mean(dim=1)
    expected = torch.zeros(4, prefix + 16, dtype=torch.bool)
    expected.scatter_(1, scores.topk(4, largest=select == "high").indices + prefix, True)
    assert torch.equal(changed_tokens(model, images, rate=0.3, select=select), expected)


@pytest.mark.parametrize(("select", "count"), [("random", 10), ("all", 21), ("regions", 16)])
def test_the_stated_number_of_tokens_changes(select, count, images, always_mixed):
    changed = changed_tokens(make("timm registers"), images, rate=0.5, select=select)
    assert changed.sum(dim=1).tolist() == [count] * 4


@pytest.mark.parametrize("name", MODELS)
def test_attaching_leaves_keys_and_evaluation_alone_and_can_be_undone(name, images):
    model = make(name)
    keys, plain, evaluated = list(model.state_dict()), run(model, images), run(model.eval(), images)
    handle = afield.stylize(model, layers=3, rate=0.5, select="high")
    assert list(model.state_dict()) == keys
    assert torch.equal(run(model, images), evaluated)
    state = torch.get_rng_state()
    assert torch.equal(torch.manual_seed(1).get_state(), state), "evaluation drew a number"
    assert not torch.equal(run(model.train(), images), plain)
    handle.remove()
    assert torch.equal(run(model, images), plain)
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


@pytest.mark.parametrize("options", [{"rate": 0}, {"layers": 0}])
@pytest.mark.parametrize("select", ["random", "high", "all", "regions"])
def test_no_tokens_or_no_layers_change_nothing(options, select, images):
    model = make("timm")
    plain = run(model, images)
    afield.stylize(model, select=select, **options)
    assert torch.equal(run(model, images), plain)


@pytest.mark.parametrize("name", ["timm", "dinov2"])
def test_a_deep_copy_is_stylized_on_its_own(name, images):
    model = make(name)
    plain = run(model, images)
    handle = afield.stylize(model)
    stylized, twin = run(model, images), copy.deepcopy(model)
    handle.remove()
    assert torch.equal(run(twin, images), stylized)
    afield.stylization_of(twin).remove()
    assert torch.equal(run(twin, images), plain)


def test_a_stylized_model_pickles_and_compiles(images):
    model = make("timm")
    afield.stylize(model)
    torch.manual_seed(1)
    expected = model(images)
    for other in (pickle.loads(pickle.dumps(model)), torch.compile(model, backend="eager")):
        torch.manual_seed(1)
        assert_close(other(images), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("select", ["random", "high"])
@pytest.mark.parametrize("name", ["timm", "vit"])
def test_checkpointing_repeats_the_draws_of_two_pending_passes(name, select, reentrant, images):
    def gradients(model):
        afield.stylize(model, layers=2, select=select, beta=2.0)
        first, second = run(model, images, seed=1), run(model, images.flip(0), seed=2)
        (first[..., 0].square().sum() + second[..., 1].square().sum()).backward()
        return {key: each.grad for key, each in model.named_parameters() if each.grad is not None}

    checkpointed = make(name)
    timm.layers.set_reentrant_ckpt(reentrant)
    try:
        if name == "timm":
            checkpointed.set_grad_checkpointing()
        else:
            checkpointed.gradient_checkpointing_enable({"use_reentrant": reentrant})
        assert_close(gradients(checkpointed), gradients(make(name)), atol=1e-4, rtol=1e-4)
    finally:
        timm.layers.set_reentrant_ckpt(False)


def test_blocks_are_drawn_evenly_from_the_first_seven_tenths(images, always_mixed):
    model, passes = make("timm"), []
    afield.stylize(model, layers=2, select="all")
    for index, block in enumerate(model.blocks):

        def note(module, inputs, output, index=index):
            if not torch.equal(output, module.forward(*inputs)):
                passes[-1] += (index,)

        block.register_forward_hook(note)
    torch.manual_seed(0)
    with torch.no_grad():
        for _ in range(120):
            passes.append(())
            model(images)
    assert set(passes) == set(itertools.combinations(range(4), 2))
    assert min(Counter(passes).values()) > 8


def test_blocks_keep_fused_attention(images):
    model = make("timm")
    afield.stylize(model, layers=4)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(images)
    names = Counter(event.name for event in profile.events())
    rows = {tuple(e.input_shapes[0][-2:]) for e in profile.events() if e.name == "aten::softmax"}
    assert names["aten::scaled_dot_product_attention"] == 6
    assert rows == {(1, 17)}


@pytest.mark.parametrize("block", [0, 1])
def test_swin_ranks_by_attention_received(block, always_mixed):
    torch.manual_seed(0)
    model = SwinTransformer(
        img_size=32, embed_dim=8, depths=(2, 2), num_heads=(2, 2), window_size=4, drop_path_rate=0
    )
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    images, unit, seen = torch.randn(2, 3, 32, 32), find_layout(model).blocks[block], {}
    handle = afield.stylize(model, layers=2, rate=0.25, fixed=True)
    with unit.register_forward_hook(lambda m, i, output: seen.update(inputs=i, output=output)):
        model(images)
    handle.remove()
    unit.attn.fused_attn = False
    with unit.attn.softmax.register_forward_hook(lambda m, i, matrix: seen.update(matrix=matrix)):
        changed = (unit(*seen["inputs"]) != seen["output"]).any(dim=-1).flatten(1)

    by_window = seen["matrix"].mean(dim=1).sum(dim=1).view(2, 2, 2, 4, 4)
    received, shift = torch.zeros(2, 8, 8), 2 * block
    for row, column in itertools.product(range(8), repeat=2):
        place = (row + shift) % 8, (column + shift) % 8
        received[:, *place] = by_window[:, row // 4, column // 4, row % 4, column % 4]
    expected = torch.zeros_like(changed).scatter(1, received.flatten(1).topk(16).indices, True)
    assert torch.equal(changed, expected)


def test_only_the_vision_tower_of_clip_is_stylized():
    text = {key: HF[key] for key in HF if "size" not in key or "hidden" in key}
    model = transformers.CLIPModel(transformers.CLIPConfig(vision_config=HF, text_config=text))
    afield.stylize(model)
    hooked = {name.split(".")[0] for name, each in model.named_modules() if each._forward_hooks}
    assert hooked == {"vision_model"}


def test_too_many_layers_are_cut_with_a_warning(caplog):
    assert afield.stylize(make("timm"), layers=9).layers == 4
    assert "Stylizing 4 block(s), not 9" in caplog.text


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (lambda: timm.create_model("test_resnet"), {}, "no transformer blocks"),
        (lambda: VisionTransformer(**TIMM, class_token=False, global_pool="avg"), {}, "no class"),
        (lambda: timm.models.Eva(**TIMM, use_rot_pos_emb=True), {}, "rotary"),
        (lambda: torch.nn.ModuleList([make("timm"), make("timm")]), {}, "several"),
        (lambda: make("timm"), {"select": "hihg"}, "Did you mean 'high'"),
        (lambda: make("timm"), {"rate": 1.5}, "at most 1"),
        (lambda: make("timm"), {"layers": 1.5}, "whole number"),
    ],
)
def test_refusals_say_why(model, options, cause):
    with pytest.raises(afield.AfieldError, match=cause):
        afield.stylize(model(), **options)


def test_attaching_twice_is_refused():
    model = make("timm")
    afield.stylize(model)
    with pytest.raises(afield.AfieldError, match="stylized already"):
        afield.stylize(model)
