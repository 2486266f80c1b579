"""Token merging (Bolya et al., 2023) as ONNX nodes: alike patches go on as their mean."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from afield.inference.onnx_graph import Graph


class Merged(NamedTuple):
    """`tokens` is batch × length × width. `sizes`, batch × 1 × length, counts their patches."""

    tokens: str
    sizes: str
    length: int


def merge_tokens(op: Graph, tokens: str, metric: str, prefix: int, side: int, fewer: int) -> Merged:
    """Merge `fewer` patches of each image into others. The `prefix` tokens stay first.

    The grid's black squares each choose the most alike white one, and the best matches are merged.

    Args:
        tokens: batch × (prefix + side²) × width.
        metric: The same tokens at equal length, so that their products say how alike they are.
    """
    patches = np.arange(side**2)
    is_black = (patches + (1 - side % 2) * (patches // side)) % 2 == 0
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
