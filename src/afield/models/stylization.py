"""Giving a backbone the stylization that the settings name."""

from afield.errors import AfieldError
from afield.models.backbone import Backbone
from afield.styles.choice import eligible_blocks
from afield.styles.layout import find_layout
from afield.styles.mixstyle import MixStyle
from afield.styles.settings import SELECT_OF_STYLE, StyleSettings
from afield.styles.tokens import stylization_of, stylize


def attach_stylization(backbone: Backbone, settings: StyleSettings) -> str:
    """Attach it, and return its name, with `auto` resolved."""
    name = _automatic(backbone) if settings.name == "auto" else settings.name
    if name == "mixstyle":
        if not (stages := backbone.convolution_stages()):
            raise AfieldError(
                f"--stylize mixstyle needs a timm CNN's feature maps, and {backbone.spec.name} has "
                "none. On a transformer, --stylize all is its counterpart."
            )
        MixStyle(settings.probability, settings.beta).attach(stages[: settings.stages])
    elif name != "none":
        try:
            layers = settings.layers
            if settings.name == "auto":  # Under auto, clamp without a warning.
                layers = min(layers, eligible_blocks(len(find_layout(backbone.network).blocks)))
            stylize(
                backbone.network,
                layers,
                settings.rate,
                SELECT_OF_STYLE[name],
                beta=settings.beta,
                fixed=settings.fixed,
            )
        except AfieldError as error:
            possible = "mixstyle or none" if backbone.convolution_stages() else "none"
            raise AfieldError(
                f"--stylize {name} cannot work on {backbone.spec.name}. {error} "
                f"To train this backbone anyway, use --stylize {possible}."
            ) from error
    return name


def _automatic(backbone: Backbone) -> str:
    try:
        unavailable = find_layout(backbone.network).unsupported_reason or stylization_of(
            backbone.network
        )
    except AfieldError:
        return "none"
    return "none" if unavailable else "atfs"
