"""The backbone of an unfinished run of editions 1 and 2, which recorded only its name."""

from typing import Any

UNRECORDED = {"spec": None, "trainable": None}


def as_first_built(spec: dict[str, Any], network: Any, tune: str | None) -> dict[str, Any]:
    """What config.json would hold, from today's spec and network. The checkpoint fits only that."""

    def is_a(module: Any, *names: str) -> bool:
        return any(kind.__name__ in names for kind in type(module).__mro__)

    for key in ("model_args", "pooled"):
        spec["architecture"]["arguments"].pop(key, None)
    if spec["pool"] != "native":
        spec["pool"] = "token+mean" if is_a(network, "VisionTransformer", "T2TViT") else "native"
    layers = [each for each in network.modules() if "Attention" in type(each).__name__]
    if tune == "attention" and layers:
        layers += [m for m in network.modules() if is_a(m, "LayerNorm", "RMSNorm", "GroupNorm")]
    else:
        layers = [] if tune == "head" else [network]
    tuned = {parameter for layer in layers for parameter in layer.parameters()}
    names = [name for name, parameter in network.named_parameters() if parameter in tuned]
    return {"spec": spec, "trainable": names}
