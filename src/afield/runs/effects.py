"""The effect of a run's settings: what trains, at which rate, and what does not apply."""

import logging
from typing import Any

from afield.errors import listing
from afield.methods.contract import Method
from afield.models.weight_files import stored_classes, weights_location
from afield.runs.settings import DEFAULTS, Settings, recipe_values
from afield.training.loop import has_linear_head
from afield.training.optimizers import fresh_parameters

log = logging.getLogger(__name__)

_OF_FINE_TUNING = ("optim.", "average.", "style.", "model.tune", "model.drop_patches")


def rates_in_use(settings: Settings, method: Method) -> dict[str, tuple[float, int]]:
    """By its key, each learning rate that applies, and the number of parameters that it moves."""
    optim = settings.optim
    fits_head = settings.head.fit and has_linear_head(method) and _is_pretrained(method)
    fresh = fresh_parameters(method, fits_head)
    rates: dict[str, tuple[float, int]] = {}
    for group in method.groups().values():
        for parameter in {
            p for each in group.modules for p in each.parameters() if p.requires_grad
        }:
            if group.lr is not None:
                key, rate = "the method's own rate", group.lr
            elif parameter in fresh and optim.fresh_lr is not None:
                key, rate = "optim.fresh_lr", optim.fresh_lr
            else:
                key, rate = "optim.lr", optim.lr or 0.0
            rates[key] = rate, rates.get(key, (0, 0))[1] + parameter.numel()
    return dict(sorted(rates.items(), key=lambda item: -item[1][1]))


def describe_tuning(settings: Settings, method: Method) -> str:
    """A sentence on how many parameters train, and at which rates."""
    sizes = [(each.numel(), each.requires_grad) for each in method.backbone.parameters()]
    tuned, total = sum(size for size, trains in sizes if trains), sum(size for size, _ in sizes)
    rates = [f"{key}={rate:g}" for key, (rate, _) in rates_in_use(settings, method).items()]
    part = " (attention and norms)" if 0 < tuned < total and settings.model.tune != "all" else ""
    return (
        f"Tuning {tuned:,} of the backbone's {total:,} parameters{part} and the head, "
        f"at {' and '.join(rates)}."
    )


def lower_rate_advice(settings: Settings, method: Method) -> str:
    """Advice after a divergence, which names only rates that the run uses."""
    rates = rates_in_use(settings, method)
    keys = [key for key in rates if key.startswith("optim.")]
    if not keys:
        return "Lower the method's own learning rate (--set method.KEY=...)."
    # Of two rates, one that the user has changed is the suspect.
    keys = [key for key in keys if _is_chosen(settings, key)] or keys
    lower = [f"below {rates[key][0]:g} (--set {key}=...)" for key in keys]
    return f"Try a learning rate {' or '.join(lower)}."


def ignored_settings(settings: Settings, method: Method, steps: int) -> dict[str, str]:
    """By key, the settings that do nothing in this run, and what happens instead."""
    ignored = dict(method.backbone.ignored)
    chosen = [
        key for key in sorted(settings.given) if key in DEFAULTS and _is_chosen(settings, key)
    ]
    if not steps:
        ignored = {
            key: x for key, x in ignored.items() if key in ("model.pool", "model.patch_grid")
        }
        tuning = (key for key in chosen if key.startswith(_OF_FINE_TUNING))
        return ignored | dict.fromkeys(tuning, "a run of 0 steps does not fine-tune; pass --steps")
    if settings.style.name == "none":
        styles = (key for key in chosen if key.startswith("style.") and key != "style.name")
        ignored |= dict.fromkeys(styles, "nothing is stylized without --stylize")
    rates = rates_in_use(settings, method)
    if _is_chosen(settings, "optim.lr") and "optim.lr" not in rates and "optim.fresh_lr" in rates:
        ignored["optim.lr"] = (
            f"layers that start at random train at optim.fresh_lr={settings.optim.fresh_lr:g}"
        )
    unused = settings.optim.fresh_lr is not None and "optim.fresh_lr" not in rates
    if _is_chosen(settings, "optim.fresh_lr") and unused:
        ignored["optim.fresh_lr"] = "no layer that it applies to starts at random"
    return ignored


def warn_of_ignored(settings: Settings, method: Method, ignored: dict[str, str]) -> None:
    """Only of what the user has set: a recipe has values for many kinds of backbone."""
    named = [
        f"{key}={_value(settings, key)} ({instead})"
        for key, instead in ignored.items()
        if _is_chosen(settings, key)
    ]
    if named:
        log.warning(f"No effect on {method.backbone.spec.name}: {'; '.join(named)}.")


def warn_of_lost_classes(settings: Settings, classes: tuple[str, ...]) -> None:
    """A run's backbone gets a new head, which knows only the classes of the new data."""
    if settings.model.weights is None:
        return
    known = stored_classes(weights_location(settings.model.weights))
    # With no class in common it is a new task, as after pretraining.
    if set(known) & set(classes) and (lost := [name for name in known if name not in classes]):
        log.warning(
            f"{settings.model.weights} knows {len(known)} classes, and the new model will know "
            f"only the {len(classes)} of its sources: it can never predict {listing(lost)}. Add "
            "images of those, or use `afield adapt`, which keeps every class."
        )


def _is_pretrained(method: Method) -> bool:
    return method.backbone.spec.pretraining != "none"


def _value(settings: Settings, key: str) -> Any:
    return next(value for name, _, value in settings.entries() if name == key)


def _is_chosen(settings: Settings, key: str) -> bool:
    """Whether the user has changed `key` from the recipe's value."""
    return key in settings.given and _value(settings, key) != recipe_values(settings.recipe)[key]
