"""A plain ViT written straight as an ONNX graph, with constant factors folded into its weights.

For int8, the tokens are kept in a randomly rotated basis (QuaRot: Ashkboos et al., 2024), which
costs nothing once it is folded in too. That spreads a ViT's few outlier channels over all of them,
so each norm's output is close to standard normal and needs no calibration data. On a large grid,
the last blocks also work on fewer tokens.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto
from timm.layers import GELU, Attention, GELUTanh, LayerNorm, Mlp, PatchEmbed
from timm.layers.activations import QuickGELU
from timm.models.vision_transformer import Block, LayerScale, VisionTransformer
from torch import Tensor, nn

from afield.config.sizes import width_height
from afield.exporters.int8 import Inputs, Quantized
from afield.inference.onnx_graph import ONNXRUNTIME, Graph
from afield.models.classifier import ClassifierModule
from afield.seeds import stream

_KNOWN = {VisionTransformer, PatchEmbed, Block, Attention, Mlp, LayerScale, LayerNorm}
_KNOWN |= {nn.Sequential, nn.Identity, nn.Dropout, nn.Conv2d, nn.Linear, nn.LayerNorm}
_KNOWN |= {nn.GELU, GELU, GELUTanh, QuickGELU}
# Merging moves DINOv2's features least, for the time that it saves, at about this depth.
_MERGE_AT, _MERGED_FRACTION, _LEAST_PATCHES_TO_MERGE = 0.6, 1 / 3, 144

Linear = Callable[[np.ndarray, np.ndarray | None], str]


def is_plain_vit(model: ClassifierModule) -> bool:
    """Whether `write_vit` knows every part of the model."""
    vit = model.backbone.network
    if not model.is_plain() or model.backbone.spec.coreset or type(vit) is not VisionTransformer:
        return False
    if any(
        type(m) not in _KNOWN or m._forward_hooks or m._forward_pre_hooks for m in vit.modules()
    ):
        return False
    blocks: Any = vit.blocks
    extras = [vit.fc_norm, vit.patch_embed.norm]
    for block in blocks:
        attention = block.attn
        extras += [attention.q_norm, attention.k_norm, attention.norm, block.mlp.norm]
        extras.append(getattr(attention, "gate", None))
    return (
        all(each is None or type(each) is nn.Identity for each in extras)
        and vit.global_pool == "token"
        and model.backbone.spec.pool in ("native", "token+mean")
        and vit.pos_embed is not None
        and not (vit.dynamic_img_size or vit.patch_embed.dynamic_img_pad)
        and not any(
            np.mod(width_height(model.backbone.spec.image_size), vit.patch_embed.patch_size[0])
        )
        and vit.patch_embed.patch_size[0] == vit.patch_embed.patch_size[1]
    )


def write_vit(op: Graph, model: ClassifierModule, pixels: str, int8: bool) -> None:
    """From `pixels`, channels first and from 0 to 255, to the tensors `features` and `logits`."""
    _Writer(op, model, int8).write(pixels)


class _Writer:
    def __init__(self, op: Graph, model: ClassifierModule, int8: bool) -> None:
        self.op, self.model, self.int8 = op, model, int8
        self.vit, self.spec = model.backbone.network, model.backbone.spec
        self.width, self.prefix = self.vit.embed_dim, self.vit.num_prefix_tokens
        self.grid = self.vit.patch_embed.grid_size
        self.patches = self.grid[0] * self.grid[1]
        self.count = self.prefix + self.patches
        self.basis = _rotation(self.width) if int8 else None
        self.sizes = ""  # Once tokens are merged, how many patches each stands for.

    def write(self, pixels: str) -> None:
        tokens = self._embed(pixels)
        *blocks, last = self.vit.blocks
        merges = self.int8 and self.patches >= _LEAST_PATCHES_TO_MERGE
        for done, block in enumerate(blocks, 1):
            tokens = self._block(block, tokens)
            if merges and done == round(_MERGE_AT * len(self.vit.blocks)):
                tokens = self._merge(tokens)
        pooled = self._last_block(last, tokens)
        gain, shift = _affine(self.vit.norm)
        if self.basis is not None:
            pooled = self.op("MatMul", pooled, self.basis.T)
        pooled = self.op("Add", self.op("Mul", pooled, gain), shift)
        features = self.op("Flatten", pooled, output="features")
        self.op("Gemm", features, *_linear(self.model.head), output="logits")

    def _embed(self, pixels: str) -> str:
        """Tokens as rows: the images' tokens one after another, × width."""
        op, vit, (rows, columns), width = self.op, self.vit, self.grid, self.width
        patch, projection = vit.patch_embed.patch_size[0], vit.patch_embed.proj
        mean, std = (
            255 * np.repeat(each, patch**2).astype(np.float32)
            for each in (self.spec.mean, self.spec.std)
        )
        weights = _array(projection.weight).reshape(width, -1).T / std[:, None]
        offsets = np.zeros((self.count, width), np.float32)
        learnt = [_array(each)[0] for each in (vit.cls_token, vit.reg_token) if each is not None]
        offsets[: self.prefix] = np.concatenate(learnt)
        offsets[self.prefix :] = 0 if projection.bias is None else _array(projection.bias)
        offsets[self.prefix if vit.no_embed_class else 0 :] += _array(vit.pos_embed)[0]
        has_norm = type(vit.norm_pre) is not nn.Identity
        if not has_norm:
            weights, offsets = self._rotated(weights), self._rotated(offsets)

        grid = op("Reshape", pixels, [-1, 3, rows, patch, columns, patch])
        grid = op("Transpose", grid, perm=[0, 2, 4, 1, 3, 5])
        patches = op("Sub", op("Reshape", grid, [-1, self.patches, len(mean)]), mean)
        padded = op("Pad", op("MatMul", patches, weights), [0, self.prefix, 0, 0, 0, 0])
        tokens = op("Reshape", op("Add", padded, offsets), [-1, width])
        if has_norm:
            gain, shift = _affine(vit.norm_pre)
            normal = self._normalised(tokens, vit.norm_pre)
            tokens = op("Gemm", normal, self._rotated(np.diag(gain)), self._rotated(shift))
        return tokens

    def _block(self, block: Any, tokens: str, first_only: bool = False) -> str:
        """A block's output, for all tokens or for each image's class token."""
        op, attention, heads = self.op, block.attn, block.attn.num_heads
        weights, bias = self._after_norm(block.norm1, attention.qkv)
        (wq, wk, wv), (bq, _, bv) = np.split(weights, 3, axis=1), np.split(bias, 3)
        out, out_bias = self._into_tokens(attention.proj, block.ls1)
        # Softmax ignores the keys' bias, and passes the values' bias on as it is.
        out_bias = out_bias + bv @ out
        if self.int8:
            within_heads = np.kron(np.eye(heads, dtype=np.float32), _rotation(len(bv) // heads))
            wv, out = wv @ within_heads, within_heads.T @ out

        def by_head(rows: str, count: int, perm: list[int]) -> str:
            shape = [-1, count, heads, len(bv) // heads]
            return op("Transpose", op("Reshape", rows, shape), perm=perm)

        linear, count = self._input(self._normalised(tokens, block.norm1), "normal"), self.count
        keys = by_head(linear(wk, None), count, [0, 2, 3, 1])
        values = by_head(linear(wv, None), count, [0, 2, 1, 3])
        if first_only:
            tokens = op("Gather", self._by_image(tokens), 0, axis=1)
            linear, count = self._input(self._normalised(tokens, block.norm1), "normal"), 1
        queries = by_head(linear(wq * attention.scale, bq * attention.scale), count, [0, 2, 1, 3])
        scores = op("MatMul", queries, keys)
        if self.sizes:
            scores = op("Add", scores, op("Unsqueeze", op("Log", self.sizes), [1]))
        mixed = op("MatMul", op("Softmax", scores), values)
        mixed = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [-1, len(bv)])
        tokens = op("Add", tokens, self._input(mixed, "any")(out, out_bias))

        linear = self._input(self._normalised(tokens, block.norm2), "normal")
        hidden = linear(*self._after_norm(block.norm2, block.mlp.fc1))
        linear = self._input(self._activation(hidden, block.mlp.act), "gelu")
        return op("Add", tokens, linear(*self._into_tokens(block.mlp.fc2, block.ls2)))

    def _last_block(self, block: Any, tokens: str) -> str:
        """The pooled tokens before the final norm's gain: batch × 1 or 2 × width."""
        op, norm = self.op, self.vit.norm
        if self.spec.pool == "native":
            return op("Unsqueeze", self._normalised(self._block(block, tokens, True), norm), [1])
        weights = np.zeros((2, self.count))
        weights[0, 0], weights[1, self.prefix :] = 1, 1 / self.patches
        normal = self._by_image(self._normalised(self._block(block, tokens), norm))
        return op("MatMul", op("Mul", weights, self.sizes) if self.sizes else weights, normal)

    def _merge(self, tokens: str) -> str:
        metric = self._by_image(self._normalised(tokens, self.vit.norm))
        fewer = int(_MERGED_FRACTION * self.patches)
        merged, self.sizes, self.count = merge_tokens(
            self.op, self._by_image(tokens), metric, self.prefix, self.grid, fewer
        )
        return self.op("Reshape", merged, [-1, self.width])

    def _by_image(self, rows: str) -> str:
        return self.op("Reshape", rows, [-1, self.count, self.width])

    def _input(self, rows: str, kind: Inputs) -> Linear:
        """A function that applies weights and a bias to `rows`."""
        if self.int8:
            return Quantized(self.op, rows, kind).linear
        return lambda weights, bias: (
            self.op("MatMul", rows, weights)
            if bias is None
            else self.op("Gemm", rows, weights, bias)
        )

    def _normalised(self, rows: str, norm: Any) -> str:
        gain, shift = np.ones(self.width), np.zeros(self.width)
        return self.op("LayerNormalization", rows, gain, shift, epsilon=norm.eps)

    def _activation(self, x: str, activation: nn.Module) -> str:
        op = self.op
        if type(activation) is QuickGELU:
            return op("Mul", x, op("Sigmoid", op("Mul", x, 1.702)))
        if self.int8:
            return op("FastGelu", x, domain=ONNXRUNTIME)
        if type(activation) is GELUTanh or getattr(activation, "approximate", "") == "tanh":
            cubic = op("Add", x, op("Mul", op("Pow", x, 3.0), 0.044715))
            gate = op("Tanh", op("Mul", cubic, np.sqrt(2 / np.pi)))
        else:
            gate = op("Erf", op("Div", x, np.sqrt(2)))
        return op("Mul", op("Mul", x, op("Add", gate, 1.0)), 0.5)

    def _after_norm(self, norm: Any, layer: nn.Linear) -> tuple[np.ndarray, np.ndarray]:
        """The weights and bias of a layer that reads normalised tokens."""
        (gain, shift), (weights, bias) = _affine(norm), _linear(layer)
        return self._rotated(weights.T * gain).T, bias + shift @ weights

    def _into_tokens(self, layer: nn.Linear, scale: Any) -> tuple[np.ndarray, np.ndarray]:
        """The weights and bias of a layer whose output is added to the tokens."""
        gain = _array(scale.gamma) if type(scale) is LayerScale else 1
        weights, bias = _linear(layer)
        return self._rotated(weights * gain), self._rotated(bias * gain)

    def _rotated(self, rows: np.ndarray) -> np.ndarray:
        return rows if self.basis is None else rows @ self.basis


def _rotation(width: int) -> np.ndarray:
    """A random orthogonal matrix. It keeps the vector of ones, so LayerNorm commutes with it."""
    noise = stream("rotation", width).normal(size=(2, width, width))
    noise[:, :, 0] = 1
    first, second = np.linalg.qr(noise)[0]
    return (first @ second.T).astype(np.float32)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().numpy()


def _linear(layer: nn.Linear) -> tuple[np.ndarray, np.ndarray]:
    zeros = np.zeros(layer.out_features, np.float32)
    return _array(layer.weight).T, zeros if layer.bias is None else _array(layer.bias)


def _affine(norm: Any) -> tuple[np.ndarray, np.ndarray]:
    ones = np.ones(norm.normalized_shape, np.float32)
    gain = ones if norm.weight is None else _array(norm.weight)
    return gain, 0 * ones if norm.bias is None else _array(norm.bias)


class Merged(NamedTuple):
    """`tokens` is batch × length × width. `sizes`, batch × 1 × length, counts their patches."""

    tokens: str
    sizes: str
    length: int


def merge_tokens(
    op: Graph, tokens: str, metric: str, prefix: int, grid: tuple[int, int], fewer: int
) -> Merged:
    """Merge `fewer` patches of each image into others. The `prefix` tokens stay first.

    The grid's black squares each choose the most alike white one, and the best matches are merged.

    Args:
        tokens: batch × (prefix + rows × columns) × width.
        metric: The same tokens at equal length, so that their products say how alike they are.
    """
    patches, is_black = np.arange(grid[0] * grid[1]), np.indices(grid).sum(axis=0).ravel() % 2 == 0
    black, white = prefix + patches[is_black], prefix + patches[~is_black]

    def rows(source: str, which: np.ndarray) -> str:
        return op("Gather", source, which, axis=1)

    def one_hot(left: str | np.ndarray, right: str | np.ndarray) -> str:
        return op("Cast", op("Equal", left, right), to=TensorProto.FLOAT)

    likeness = op(
        "MatMul", rows(metric, white), op("Transpose", rows(metric, black), perm=[0, 2, 1])
    )
    best, choice = op("ReduceMax", likeness, [1], keepdims=0), op("ArgMax", likeness, axis=1)
    _, least_alike = op.several(2, "TopK", best, [len(black) - fewer], largest=0)
    # As matrices from the black tokens to those that stay, and to the white ones.
    stay = one_hot(op("Unsqueeze", least_alike, [2]), np.arange(len(black)))
    leave = op("Sub", 1.0, op("ReduceSum", stay, [1]))
    join = op("Mul", one_hot(choice, np.arange(len(white))[:, None]), leave)
    sizes, blacks = op("Add", op("ReduceSum", join, [2]), 1.0), rows(tokens, black)
    means = op("Div", op("Add", rows(tokens, white), op("MatMul", join, blacks)), sizes)
    merged = op(
        "Concat", rows(tokens, np.arange(prefix)), op("MatMul", stay, blacks), means, axis=1
    )
    singles = prefix + len(black) - fewer
    sizes = op("Pad", op("Transpose", sizes, perm=[0, 2, 1]), [0, 0, singles, 0, 0, 0], 1.0)
    return Merged(merged, sizes, singles + len(white))
