"""Making networks and backbones from settings."""

import copy
import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from timm.models.beit import Beit
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from afield.config.options import build_section
from afield.config.sizes import ImageSize, is_square
from afield.errors import AfieldError
from afield.files import PathLike
from afield.models.architectures.from_transformers import without_text_tower
from afield.models.architectures.t2t import T2TViT
from afield.models.backbone import Backbone
from afield.models.detector import PatchBackbone
from afield.models.families import build_network
from afield.models.loading import load_weights
from afield.models.pretrained_spec import PretrainedSpec, find_pretrained_spec, spec_of_module
from afield.models.repository import Repository
from afield.models.settings import ConvTranSettings, ModelSettings
from afield.models.spec import OWN_MODULE, BackboneSpec
from afield.models.weight_files import read_weights, stored_size, weights_location

log = logging.getLogger(__name__)
# An attention pool, as ends CLIP's ResNets, does not make a network a transformer.
_POOL = re.compile(r"Attention\w*Pool")
_MLP = re.compile(r"(^|\.)(mlp|ffn|feed_forward)\w*$")


def create_model(
    name: str,
    num_classes: int = 1000,
    pretrained: bool = True,
    *,
    weights: PathLike | None = None,
    image_size: ImageSize | None = None,
    convtran: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Build any backbone as a module from normalised images to logits, with its published names.

    Args:
        name: What `--backbone` takes.
        num_classes: The width of the head, or 0 for none. The head is loaded only if the weights
            have one as wide. An afield run gives its backbone alone: `afield.load` has its head.
        pretrained: Start from the published weights, unless `weights` is given.
        weights: A file, a run folder or a transformers folder to load.
        image_size: The side of the input, or "WIDTHxHEIGHT"; by default the backbone's own.
        convtran: ConvTran's settings, such as `{"layers": 4, "mask": 3}`.
    """
    values = {
        "backbone": name,
        "pretrained": pretrained,
        "weights": weights,
        "image_size": image_size,
    }
    settings = build_section(ModelSettings, "model", values)
    encoder = build_section(ConvTranSettings, "convtran", convtran or {})
    return _start_named(settings, encoder, num_classes).network


def create_backbone(
    settings: ModelSettings,
    convtran: ConvTranSettings | None = None,
    module: nn.Module | None = None,
    stored: BackboneSpec | None = None,
) -> Backbone:
    """The backbone that a run starts from. A user's `module` is copied, never changed.

    Its `ignored` names the settings that cannot apply to it. `stored` is a resumed run's spec.
    """
    if module is None:
        start = _start_named(settings, convtran or ConvTranSettings(), 0, stored)
    else:
        start = _start_from_module(module, settings)
    network = start.network
    spec = stored or replace(start.spec, pool=_pool_of(network, settings.pool))
    filled = {id(p) for p in start.pretrained.parameters()} if start.pretrained else set()
    fresh = frozenset(name for name, p in network.named_parameters() if id(p) not in filled)

    backbone = Backbone(network, spec, dropout=settings.dropout, fresh=fresh)
    backbone.patch_size = start.patch_size
    if settings.patch_grid and not settings.image_size and start.patch_size is None:
        backbone.ignored["model.patch_grid"] = f"it takes {spec.image_size} pixels"
    if settings.pool != "native" and spec.pool == "native":
        backbone.ignored["model.pool"] = "it gives its own pooled feature"
    if settings.drop_patches and not backbone.drop_patches(settings.drop_patches):
        backbone.ignored["model.drop_patches"] = "it trains on whole images"
    if settings.freeze_batch_norm:
        backbone.freeze_batch_norm()
    if settings.tune == "head":
        network.requires_grad_(False)
    elif settings.tune == "attention":
        if not fresh and (tuned := attention_and_norms(network)):
            for parameter in set(network.parameters()) - tuned:
                parameter.requires_grad_(False)
        else:
            backbone.ignored["model.tune"] = "all its layers train"
    return backbone


def rebuild_backbone(spec: BackboneSpec, module: nn.Module | None = None) -> Backbone:
    """A backbone of the stored shape, ready for the stored weights."""
    kind = PatchBackbone if spec.coreset else Backbone
    if spec.architecture.family != OWN_MODULE:
        return kind(build_network(spec.architecture, spec.image_size), spec)
    if module is None:
        raise AfieldError(
            f"This model was trained on your own module ({spec.name}), and a model file holds no "
            "code. Pass the module again: afield.load(RUN, backbone=module)."
        )
    return kind(_own_copy(module), spec)


@dataclass(frozen=True)
class _Start:
    network: nn.Module
    spec: BackboneSpec
    pretrained: nn.Module | None  # The part of the network that is not random.
    patch_size: int | None


def _start_named(
    settings: ModelSettings,
    convtran: ConvTranSettings,
    num_classes: int,
    stored: BackboneSpec | None = None,
) -> _Start:
    found = find_pretrained_spec(settings.backbone, convtran)
    spec = stored or _with_input(found, settings)
    network = build_network(spec.architecture, spec.image_size, num_classes)
    start = _Start(network, replace(spec, pretraining="none"), None, found.patch_size)
    if settings.weights is not None:
        return _from_file(start, settings.weights)
    if settings.pretrained and found.published:
        # timm leaves positions as they are if an oblong input has as many patches as the square.
        own = found.spec.image_size
        weights = found.published(spec.image_size if is_square(spec.image_size) else own)
        filled = load_weights(network, weights, f"of {spec.name}", (own, spec.image_size))
        found.warn_of_size(spec.image_size)
        return replace(start, spec=spec, pretrained=filled)
    return start


def _start_from_module(module: nn.Module, settings: ModelSettings) -> _Start:
    found = spec_of_module(settings.backbone, module)
    module = _own_copy(module)
    start = _Start(module, _with_input(found, settings), None, found.patch_size)
    if settings.weights is not None:
        return _from_file(start, settings.weights)
    if settings.pretrained:
        spec = replace(start.spec, pretraining="the module's own weights")
        return replace(start, spec=spec, pretrained=module)
    return start


def _own_copy(module: nn.Module) -> nn.Module:
    return copy.deepcopy(without_text_tower(module)).cpu().float()


def _from_file(start: _Start, location: str) -> _Start:
    path = weights_location(location)
    weights = Repository(str(path)).read_weights() if path.is_dir() else read_weights(path)
    sizes = stored_size(path) or 1, start.spec.image_size
    filled = load_weights(start.network, weights, f"in {location}", sizes)
    spec = replace(start.spec, pretraining=f"the weights in {path.name}")
    return replace(start, spec=spec, pretrained=filled)


def _with_input(found: PretrainedSpec, settings: ModelSettings) -> BackboneSpec:
    """The spec with the size, mean and std that the settings ask for."""
    mean, std = settings.mean or found.spec.mean, settings.std or found.spec.std
    mean, std = mean * (3 // len(mean)), std * (3 // len(std))
    is_trained = settings.pretrained or settings.weights
    if found.guessed and is_trained and not (settings.mean and settings.std):
        log.warning(
            f"{found.spec.name} does not state the normalization that it expects, so afield "
            f"guesses a mean of {_numbers(mean)} and a std of {_numbers(std)}. Set model.mean and "
            "model.std to the values that it was trained with."
        )
    return replace(found.spec, image_size=found.image_size(settings), mean=mean, std=std)


def _numbers(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.3g}" for value in values)


def _pool_of(network: Any, wanted: str) -> str:
    """The spec's `pool` for the setting's, which needs a class token beside the patches."""
    kinds = VisionTransformer | T2TViT | Eva | Beit
    if wanted == "native" or not isinstance(network, kinds) or network.cls_token is None:
        return "native"
    averages = getattr(network, "global_pool", None) == "avg"
    return "token+native" if averages else "token+mean"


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
