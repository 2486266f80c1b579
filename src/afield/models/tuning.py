"""Which parameters `model.tune=attention` trains."""

import re

from torch import nn

# An attention pool, as ends CLIP's ResNets, does not make a network a transformer.
_POOL = re.compile(r"Attention\w*Pool")
_MLP = re.compile(r"(^|\.)(mlp|ffn|feed_forward)\w*$")


def attention_and_norms(network: nn.Module) -> set[nn.Parameter]:
    """The parameters of a transformer's attention and norm layers; none for any other network."""
    modules = list(network.modules())
    pooling = {
        p for each in modules if _POOL.search(type(each).__name__) for p in each.parameters()
    }
    attention = {p for each in modules if _is_attention(each) for p in each.parameters()}
    if not attention - pooling:
        return set()
    return (
        attention | pooling | {p for each in modules if _is_norm(each) for p in each.parameters()}
    )


def _is_attention(module: nn.Module) -> bool:
    """A layer with heads, but not a whole block or network, which would hold an MLP too."""
    has_heads = "num_heads" in vars(module) or "Attention" in type(module).__name__
    return has_heads and not any(_MLP.search(name) for name, _ in module.named_modules())


def _is_norm(module: nn.Module) -> bool:
    """timm and transformers write norms of their own, which share no base class with torch's."""
    named = any("Norm" in kind.__name__ for kind in type(module).__mro__)
    return named and not any(True for part in module.children() for _ in part.parameters())
