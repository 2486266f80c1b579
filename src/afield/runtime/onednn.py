"""Faster float32 matrix products where PyTorch's usual library leaves half of the CPU idle.

On AMD's CPUs, MKL does without AVX-512, while oneDNN uses it. The choice follows from the CPU's
features and never from a timing, so that results repeat.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_LEAST_WEIGHTS = 2**16  # Below that, the copies cost more than the product saves.


def fast_linear() -> AbstractContextManager[Any]:
    """Within the context, large linear layers over tokens use oneDNN where that pays."""
    return _LinearByOneDnn() if uses_onednn() else nullcontext()


@cache
def uses_onednn() -> bool:
    # Nearly all of Intel's CPUs that have bfloat16 have AMX too, and there MKL does well.
    features = torch.cpu.get_capabilities()
    zen = features.get("avx512_bf16", False) and not features.get("amx_tile", False)
    return zen and torch.backends.mkldnn.is_available()


class _LinearByOneDnn(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and not kwargs and _suits(*args):
            return F.linear(args[0].contiguous().to_mkldnn(), *args[1:]).to_dense()
        return function(*args, **kwargs or {})


def _suits(tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    plain = not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    large = tokens.ndim > 2 and tokens.numel() > 0 and weight.numel() >= _LEAST_WEIGHTS
    return plain and large and tokens.is_cpu and tokens.dtype == weight.dtype == torch.float32
