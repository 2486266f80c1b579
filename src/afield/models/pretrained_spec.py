"""From a backbone's name to its architecture, its input and its published weights."""

import logging
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import timm
from timm.models._hub import load_model_config_from_path

from afield.config.sizes import ImageSize, area, size_of, width_height
from afield.errors import AfieldError, first_line, unknown_name
from afield.models.architectures import t2t
from afield.models.architectures.from_transformers import image_tower, is_transformers_model
from afield.models.families import timm_network
from afield.models.names import BACKBONES, CONVTRAN_PREFIX, CONVTRAN_TRUNKS, OWN_ARCHITECTURES
from afield.models.repository import PUBLISHED, Repository, download_error
from afield.models.settings import ConvTranSettings, ModelSettings
from afield.models.spec import OWN_MODULE, Architecture, BackboneSpec
from afield.models.transformers_format import (
    architecture_from_config,
    per_channel,
    read_processor,
    stated_input,
    usual_normalization,
)
from afield.models.weight_files import Weights, read_weights
from afield.runtime.memory import is_out_of_memory

log = logging.getLogger(__name__)

_DINO_SIZES = 96, 518  # Every DINO is trained on small crops beside the large ones.
_SOURCE = r"^(hf[-_]hub|local-dir):"


@dataclass(frozen=True)
class PretrainedSpec:
    """A named backbone. `published` fetches its weights for an image size, if it has any.

    `guessed` says that no file states the mean and std.
    """

    spec: BackboneSpec
    published: Callable[[ImageSize], Weights] | None
    patch_size: int | None = None
    guessed: bool = False

    def image_size(self, settings: ModelSettings) -> ImageSize:
        """The input size under `settings`, rounded to whole patches."""
        size, patch = settings.image_size or self.spec.image_size, self.patch_size
        if patch is None:
            return size
        if settings.image_size is None and settings.patch_grid and isinstance(size, int):
            size = min(size, settings.patch_grid * patch)
        whole = size_of(*(max(1, (x + patch // 2) // patch) * patch for x in width_height(size)))
        if whole != size:
            log.warning(f"Using {whole} pixels, not {size}: the patches are {patch} pixels wide.")
        return whole

    def warn_of_size(self, size: ImageSize) -> None:
        """Say so if the published weights were trained at a very different input size."""
        own, described = self.spec.image_size, f"{self.spec.name} {self.spec.architecture}".lower()
        # Position embeddings suffer sooner than convolutions do.
        factor = 1.5 if self.patch_size or "patch" in described else 2
        is_dino = re.search(r"(?<![a-z])dino", described)
        smallest, largest = _DINO_SIZES if is_dino else (area(own) ** 0.5,) * 2
        if not smallest / factor <= area(size) ** 0.5 <= largest * factor:
            log.warning(
                f"{self.spec.name} was trained on images of {own} pixels, and may be much less "
                f"accurate at {size}. Compare it with a run at --image-size {own}."
            )


def find_pretrained_spec(name: str, convtran: ConvTranSettings) -> PretrainedSpec:
    """Look a name up: afield's own, timm's, then a folder or a Hub repository."""
    if name in CONVTRAN_TRUNKS or name.startswith(CONVTRAN_PREFIX):
        return _convtran(name, convtran)
    if name in OWN_ARCHITECTURES:
        return _own(name)
    location = re.sub(_SOURCE, "", name)
    if timm.is_model(registered := location.removeprefix("timm/")):
        return _from_timm(_current_name(registered))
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


def backbone_folder(name: str) -> Path | None:
    """The local folder that a backbone's name stands for, if it is one."""
    location = re.sub(_SOURCE, "", name.removeprefix(CONVTRAN_PREFIX))
    known = location in (*OWN_ARCHITECTURES, *CONVTRAN_TRUNKS)
    if known or timm.is_model(location.removeprefix("timm/")):
        return None
    return folder if (folder := Path(location).expanduser()).is_dir() else None


def spec_of_module(name: str, module: Any) -> PretrainedSpec:
    """The input of a user's module, as far as timm or transformers knows it."""
    architecture = Architecture(OWN_MODULE, {"pooled": True})
    if is_transformers_model(module):
        origin, processor = getattr(module, "name_or_path", ""), {}
        with suppress(AfieldError):  # The module may have outlived its folder.
            processor = read_processor(Repository(origin)) if origin else {}
        config = image_tower(module).config.to_dict()
        return _with_processor(BackboneSpec(name, architecture), config, processor)
    stated = getattr(module, "pretrained_cfg", {})
    own_size = getattr(getattr(module, "patch_embed", None), "img_size", None)
    size = _from_timm_size(own_size or stated.get("input_size", 224))
    normalization: Any = {key: tuple(stated[key]) for key in ("mean", "std") if key in stated}
    spec = BackboneSpec(name, architecture, size, **normalization)
    return PretrainedSpec(spec, None, guessed=len(normalization) < 2)


def _from_timm_size(size: Any) -> ImageSize:
    return size if isinstance(size, int) else size_of(size[-1], size[-2])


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
    return PretrainedSpec(spec, trunk.published, guessed=trunk.guessed)


def _current_name(name: str) -> str:
    """timm's present name for a model that it has renamed."""
    old, dot, tag = name.partition(".")
    current = timm.models.get_deprecated_models().get(old) or old
    return f"{current.partition('.')[0]}.{tag}" if dot else current


def _from_timm(name: str) -> PretrainedSpec:
    try:
        config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_models(name.partition(".")[0], include_tags=True)
        raise unknown_name("backbone", name, tagged) from None
    if config.tag and "." not in name:
        name = f"{name}.{config.tag}"  # timm's default tag may change; a stored model's must not.

    def published(image_size: ImageSize) -> Weights:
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
            if is_out_of_memory(error):
                raise
            if name in PUBLISHED:
                return read_weights(PUBLISHED[name].fetch())
            repository = config.hf_hub_id or f"timm/{name}"
            Repository(repository).check_cached_weights()
            use = "its weights as --weights FILE"
            raise download_error(repository, "the weights", error, use) from error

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
        raise AfieldError(f"{name} has no config.json, so it is no model of timm or transformers.")
    if "afield_version" in config:
        raise AfieldError(f"{name} is a run. Pass it as --weights, and its model as --backbone.")
    if "model_type" not in config and "architecture" in config:
        found = _from_timm_repository(name, repository, config)
    else:
        spec = BackboneSpec(name, architecture_from_config(config, name))
        found = _with_processor(spec, config, read_processor(repository))
        if spec.architecture.family == "vit":
            found = replace(found, patch_size=spec.architecture.arguments["patch_size"])
    pretraining = _KNOWN_PRETRAINING.get(name, f"the weights of {name}")
    spec = replace(found.spec, name=name, pretraining=pretraining)
    return replace(found, spec=spec, published=lambda size: repository.read_weights())


def _with_processor(
    spec: BackboneSpec, config: dict[str, Any], processor: dict[str, Any]
) -> PretrainedSpec:
    stated = stated_input(config, processor, spec.name)
    spec = replace(spec, **usual_normalization(str(config.get("model_type"))) | stated)
    tower = config.get("vision_config", config)
    is_flat = "num_attention_heads" in tower and "depths" not in tower  # Swin's grid shrinks.
    patch_size = tower.get("patch_size") if is_flat else None
    guessed = not {"mean", "std"} <= stated.keys()
    return PretrainedSpec(spec, None, patch_size if isinstance(patch_size, int) else None, guessed)


def _from_timm_repository(
    name: str, repository: Repository, config: dict[str, Any]
) -> PretrainedSpec:
    """What `timm.create_model("hf-hub:…")` builds."""
    if not timm.is_model(str(config["architecture"])):
        raise AfieldError(
            f"{name} is a {config['architecture']}, which the installed timm ({timm.__version__}) "
            "does not have. Run: pip install --upgrade timm"
        )
    file = repository.find("config.json")
    assert file is not None
    try:
        stated, architecture, given = load_model_config_from_path(file.parent)
    except (AttributeError, TypeError, ValueError) as error:
        raise AfieldError(f"timm cannot read {file}: {first_line(error)}.") from error
    architecture = _current_name(architecture)
    if "init_values" in config:  # Beside `model_args`, it is left for timm's caller to pass.
        given = {"init_values": config["init_values"], **given}
    found = _from_timm(architecture)
    keys = [key for key in ("mean", "std") if key in stated]
    inputs: Any = {key: per_channel(stated[key], key, name) for key in keys}
    if size := given.get("img_size") or stated.get("input_size"):
        inputs["image_size"] = _from_timm_size(size)
    arguments = found.spec.architecture.arguments | ({"model_args": given} if given else {})
    spec = replace(found.spec, architecture=Architecture("timm", arguments), **inputs)
    patch_size = found.patch_size and given.get("patch_size", found.patch_size)
    patch_size = patch_size[-1] if isinstance(patch_size, list) else patch_size
    return PretrainedSpec(spec, None, patch_size, guessed=len(keys) < 2)


_KNOWN_PRETRAINING = {
    f"facebook/dinov2-{size}": "DINOv2, self-supervised on LVD-142M" for size in ("small", "base")
}
