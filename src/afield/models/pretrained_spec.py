"""From a backbone's name to its architecture, its input and its published weights."""

import logging
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import timm

from afield.errors import AfieldError, first_line, unknown_name
from afield.models.architectures import t2t
from afield.models.families import timm_network
from afield.models.names import BACKBONES, CONVTRAN_PREFIX, CONVTRAN_TRUNKS, OWN_ARCHITECTURES
from afield.models.published import PUBLISHED
from afield.models.repository import Repository
from afield.models.settings import ConvTranSettings, ModelSettings
from afield.models.spec import Architecture, BackboneSpec
from afield.models.transformers_format import architecture_from_config, input_from_config
from afield.models.weight_files import Weights, read_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PretrainedSpec:
    """A named backbone. `published` fetches its weights for an image size, if it has any."""

    spec: BackboneSpec
    published: Callable[[int], Weights] | None
    patch_size: int | None = None

    def image_size(self, settings: ModelSettings) -> int:
        """The input size under `settings`, rounded to whole patches."""
        size, patch = settings.image_size or self.spec.image_size, self.patch_size
        if patch is None:
            return size
        if settings.image_size is None and settings.patch_grid:
            size = min(size, settings.patch_grid * patch)
        whole = max(1, (size + patch // 2) // patch) * patch
        if whole != size:
            log.warning(f"Using {whole} pixels, not {size}: the patches are {patch} pixels wide.")
        return whole


def find_pretrained_spec(name: str, convtran: ConvTranSettings) -> PretrainedSpec:
    """Look a name up: afield's own, timm's, then a folder or a Hub repository."""
    if name in CONVTRAN_TRUNKS or name.startswith(CONVTRAN_PREFIX):
        return _convtran(name, convtran)
    if name in OWN_ARCHITECTURES:
        return _own(name)
    location = re.sub(r"^hf[-_]hub:", "", name)
    if timm.is_model(location.removeprefix("timm/")):
        return _from_timm(location.removeprefix("timm/"))
    folder = Path(location).expanduser()
    if folder.is_dir():
        return _from_repository(name, Repository(str(folder)))
    if folder.is_file():
        raise AfieldError(f"{name} is a file. Pass it as --weights, and its model as --backbone.")
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", location):
        return _from_repository(name, Repository(location))
    if re.search(r"[/\\]", location):
        raise AfieldError(f"The backbone folder {name} does not exist.")
    raise unknown_name("backbone", name, [*BACKBONES, *timm.list_models()])


def _own(name: str) -> PretrainedSpec:
    spec = BackboneSpec(name, OWN_ARCHITECTURES[name])
    if name not in PUBLISHED:
        return PretrainedSpec(
            replace(spec, image_size=32), None, spec.architecture.arguments["patch_size"]
        )
    return PretrainedSpec(
        replace(spec, pretraining="ImageNet-1k"),
        lambda size: read_weights(PUBLISHED[name].fetch()),
        t2t.STRIDE if spec.architecture.family == "t2t" else None,
    )


def _convtran(name: str, settings: ConvTranSettings) -> PretrainedSpec:
    trunk = find_pretrained_spec(
        CONVTRAN_TRUNKS.get(name, name.removeprefix(CONVTRAN_PREFIX)), settings
    )
    architecture = trunk.spec.architecture
    if architecture.family == "alexnet":
        architecture = Architecture("alexnet", {"trunk_only": True})
    arguments = {"trunk": asdict(architecture), "encoder": asdict(settings)}
    spec = replace(trunk.spec, name=name, architecture=Architecture("convtran", arguments))
    return PretrainedSpec(spec, trunk.published)


def _from_timm(name: str) -> PretrainedSpec:
    try:
        config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_models(name.partition(".")[0], include_tags=True)
        raise unknown_name("backbone", name, tagged) from None
    if config.tag and "." not in name:
        name = f"{name}.{config.tag}"  # timm's default tag may change; a stored model's must not.

    def published(image_size: int) -> Weights:
        if not config.has_weights:
            raise AfieldError(
                f"timm has no pretrained weights for {name}. Pass --weights FILE, "
                "or --set model.pretrained=false for random initialisation."
            )
        try:
            return timm_network(image_size, config.num_classes, name, pretrained=True).state_dict()
        except AfieldError:
            raise
        except Exception as error:  # timm passes on whatever the download raised.
            if name in PUBLISHED:
                return read_weights(PUBLISHED[name].fetch())
            raise AfieldError(
                f"Cannot download the weights of {name} from the Hugging Face Hub "
                f"({first_line(error)}). Check the network, or fetch model.safetensors of "
                f"timm/{name} on another machine and pass it as --weights FILE."
            ) from error

    spec = BackboneSpec(
        name,
        Architecture("timm", {"name": name}),
        image_size=config.input_size[-1],
        mean=tuple(config.mean),
        std=tuple(config.std),
        pretraining=f"timm's {config.tag or 'default'} weights",
    )
    patch = re.match(r"(?:vit|deit|beit|eva)\w*?_patch(\d+)", name)
    return PretrainedSpec(spec, published, int(patch[1]) if patch else None)


def _from_repository(name: str, repository: Repository) -> PretrainedSpec:
    if (config := repository.read_json("config.json")) is None:
        raise AfieldError(
            f"{name} has no config.json, so it is no model in the transformers format."
        )
    if "afield_version" in config:
        raise AfieldError(f"{name} is a run. Pass it as --weights, and its model as --backbone.")
    if "model_type" not in config and timm.is_model(str(config.get("architecture"))):
        found = _from_timm(config["architecture"])
        stated = config.get("pretrained_cfg", {})
        inputs = {key: tuple(stated[key]) for key in ("mean", "std") if key in stated}
    else:
        architecture = architecture_from_config(config, name)
        patch_size = architecture.arguments["patch_size"]
        found = PretrainedSpec(BackboneSpec(name, architecture), None, patch_size)
        inputs = input_from_config(config, repository.read_json("preprocessor_config.json") or {})
    pretraining = _KNOWN_PRETRAINING.get(name, f"the weights of {name}")
    spec = replace(found.spec, name=name, pretraining=pretraining, **inputs)  # type: ignore[arg-type]
    return PretrainedSpec(spec, lambda size: repository.read_weights(), found.patch_size)


_KNOWN_PRETRAINING = {
    f"facebook/dinov2-{size}": "DINOv2, self-supervised on LVD-142M" for size in ("small", "base")
}
