"""Linear layers and convolutions' weights in 8-bit integers.

No scale is shared between images, so a prediction does not depend on the batch, as it would with
onnxruntime's dynamic quantization.
"""

from typing import Literal

import numpy as np

from afield.inference.onnx_graph import ONNXRUNTIME, Graph

Inputs = Literal["normal", "gelu", "any"]

_DEVIATIONS = 4.0  # Where standard normal values are clipped, for the least error in 8 bits.
_GELU_MINIMUM, _GELU_ZERO = 0.17, 16


def quantize_weights(weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Signed bytes for inputs × outputs, and a scale for each output.

    Without VNNI, x86 sums the products of each two neighbouring inputs in 16 bits, saturating.
    That is exact for any input bytes if the two weights' sum is within ±128, which leaves half a
    bit more than the usual remedy of 7-bit weights.
    """
    pairs = np.add.reduceat(weights, np.arange(0, len(weights), 2))
    largest = np.maximum(np.abs(weights).max(axis=0), np.abs(pairs).max(axis=0))
    scales = np.maximum(largest / 127, 1e-20)  # Rounding adds at most 1 to a sum.
    return np.rint(weights / scales).astype(np.int8), scales


def round_filters(weights: np.ndarray, levels: int) -> np.ndarray:
    """A convolution's weights on each filter's grid of ±`levels`, rounded so that errors cancel.

    Neighbouring pixels are alike, and channels are positive after a ReLU, so what harms is the sum
    of a kernel's errors, and of a filter's. Each is kept below one step. It needs no images.
    """

    def round_up(fractions: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Which are among the `counts` largest of their row."""
        return (-fractions).argsort(axis=-1).argsort(axis=-1) < counts[..., None]

    kernels = weights.reshape(*weights.shape[:2], -1).astype(np.float64)
    scales = np.maximum(np.abs(kernels).max(axis=(1, 2), keepdims=True), 1e-30) / levels
    floors, fractions = np.divmod((kernels / scales).round(6), 1)
    counts, rest = np.divmod(fractions.sum(axis=2), 1)
    counts += round_up(rest, np.rint(rest.sum(axis=1)))
    rounded = (floors + round_up(fractions, counts)) * scales
    return rounded.reshape(weights.shape).astype(weights.dtype)


class Quantized:
    """A float tensor as bytes, for one or more linear layers.

    Args:
        rows: Its name. It has two dimensions.
        kind: What is known of its values. Standard "normal" ones have a fixed scale. Otherwise each
            row has its own, and after a "gelu" few bytes are spent on negative values.
    """

    def __init__(self, op: Graph, rows: str, kind: Inputs) -> None:
        self._op, self._row_scales = op, ""
        self._zero = np.uint8(_GELU_ZERO if kind == "gelu" else 128)
        if kind == "normal":
            self._bytes = op("QuantizeLinear", rows, _DEVIATIONS / 127, self._zero)
            return
        least = _GELU_MINIMUM / _GELU_ZERO if kind == "gelu" else 1e-12
        largest = op("ReduceMax", rows if kind == "gelu" else op("Abs", rows), [1], keepdims=0)
        scales = op("Max", op("Mul", largest, 1 / (255 - int(self._zero))), least)
        zeros = op("Expand", self._zero, op("Shape", scales))
        self._bytes = op("QuantizeLinear", rows, scales, zeros, axis=0)
        self._row_scales = op("Unsqueeze", scales, [1])

    def linear(self, weights: np.ndarray, bias: np.ndarray | None = None) -> str:
        """The float product with `weights`, which are inputs × outputs, plus `bias`."""
        op, (integers, scales) = self._op, quantize_weights(weights)

        def product(scale: float, *fused_bias: np.ndarray | str) -> str:
            operands = self._bytes, integers, scale, scales, self._zero, *fused_bias
            return op("MatMulIntegerToFloat", *operands, domain=ONNXRUNTIME)

        if not self._row_scales:
            return product(_DEVIATIONS / 127, *(() if bias is None else ("", bias)))
        result = op("Mul", product(1.0), self._row_scales)
        return result if bias is None else op("Add", result, bias)
