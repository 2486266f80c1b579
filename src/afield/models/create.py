"""Making networks and backbones from settings."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from timm.models.vision_transformer import VisionTransformer
from torch import nn

from afield.errors import AfieldError
from afield.files import PathLike
from afield.models.architectures.t2t import T2TViT
from afield.models.backbone import Backbone
from afield.models.families import build_network
from afield.models.loading import load_weights
from afield.models.pretrained_spec import find_pretrained_spec
from afield.models.repository import Repository
from afield.models.settings import ConvTranSettings, ModelSettings
from afield.models.spec import Architecture, BackboneSpec
from afield.models.weight_files import read_weights, weights_location
from afield.options import build_section

OWN_MODULE = "module"
_NORMS = (nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)


def create_model(
    name: str,
    num_classes: int = 1000,
    pretrained: bool = True,
    *,
    weights: PathLike | None = None,
    image_size: int | None = None,
    convtran: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Build any backbone as a module from normalised images to logits, with its published names.

    Args:
        name: What `--backbone` takes.
        num_classes: The width of the head, or 0 for none. The head is loaded only if the weights
            have one as wide. An afield run gives its backbone alone: `afield.load` has its head.
        pretrained: Start from the published weights, unless `weights` is given.
        weights: A file, a run folder or a transformers folder to load.
        image_size: The side of the input; by default the backbone's own.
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
) -> Backbone:
    """The backbone that a run starts from. A user's `module` is copied, never changed."""
    if module is None:
        start = _start_named(settings, convtran or ConvTranSettings(), num_classes=0)
    else:
        start = _start_from_module(copy.deepcopy(module), settings)
    network, spec = start.network, start.spec
    if isinstance(network, VisionTransformer | T2TViT) and network.cls_token is not None:
        spec = replace(spec, pool=settings.pool)
    filled = {id(p) for p in start.pretrained.parameters()} if start.pretrained else set()
    fresh = frozenset(name for name, p in network.named_parameters() if id(p) not in filled)

    backbone = Backbone(network, spec, dropout=settings.dropout, fresh=fresh)
    backbone.drop_patches(settings.drop_patches)
    if settings.freeze_batch_norm:
        backbone.freeze_batch_norm()
    if settings.tune == "head":
        network.requires_grad_(False)
    elif settings.tune == "attention" and start.pretrained is network:
        _freeze_all_but_attention(network)
    return backbone


def rebuild_backbone(spec: BackboneSpec, module: nn.Module | None = None) -> Backbone:
    """A backbone of the stored shape, ready for the stored weights."""
    if spec.architecture.family != OWN_MODULE:
        return Backbone(build_network(spec.architecture, spec.image_size), spec)
    if module is None:
        raise AfieldError(
            f"This model was trained on your own module ({spec.name}), and a model file holds no "
            "code. Pass the module again: afield.load(RUN, backbone=module)."
        )
    return Backbone(copy.deepcopy(module).cpu().float(), spec)


@dataclass(frozen=True)
class _Start:
    network: nn.Module
    spec: BackboneSpec
    pretrained: nn.Module | None  # The part of the network that is not random.


def _start_named(settings: ModelSettings, convtran: ConvTranSettings, num_classes: int) -> _Start:
    found = find_pretrained_spec(settings.backbone, convtran)
    spec = replace(found.spec, image_size=found.image_size(settings))
    network = build_network(spec.architecture, spec.image_size, num_classes)
    if settings.weights is not None:
        return _start_from_file(network, spec, settings.weights)
    if settings.pretrained and found.published:
        weights = found.published(spec.image_size)
        return _Start(network, spec, load_weights(network, weights, f"of {spec.name}"))
    return _Start(network, replace(spec, pretraining="none"), None)


def _start_from_module(module: Any, settings: ModelSettings) -> _Start:
    module = module.cpu().float()
    stated = getattr(module, "pretrained_cfg", {})
    own_size = getattr(getattr(module, "patch_embed", None), "img_size", None)
    spec = BackboneSpec(
        settings.backbone,
        Architecture(OWN_MODULE),
        image_size=settings.image_size or (own_size or stated.get("input_size", [224]))[-1],
        pretraining="the module's own weights" if settings.pretrained else "none",
        **{key: tuple(stated[key]) for key in ("mean", "std") if key in stated},  # type: ignore[arg-type]
    )
    if settings.weights is not None:
        return _start_from_file(module, spec, settings.weights)
    return _Start(module, spec, module if settings.pretrained else None)


def _start_from_file(network: nn.Module, spec: BackboneSpec, location: str) -> _Start:
    path = weights_location(location)
    weights = Repository(str(path)).read_weights() if path.is_dir() else read_weights(path)
    filled = load_weights(network, weights, f"in {location}")
    return _Start(network, replace(spec, pretraining=f"the weights in {path.name}"), filled)


def _freeze_all_but_attention(network: nn.Module) -> None:
    """Train only attention and norm layers. A network without attention stays fully trainable."""
    modules = list(network.modules())
    attentions = [module for module in modules if "Attention" in type(module).__name__]
    if attentions:
        norms = [module for module in modules if isinstance(module, _NORMS)]
        tuned = {id(p) for module in attentions + norms for p in module.parameters()}
        for parameter in network.parameters():
            if id(parameter) not in tuned:
                parameter.requires_grad_(False)
