"""Settings that name a step, such as the one at which a penalty starts.

Their defaults are DomainBed's, for its runs of 5,000 steps. Unset, one scales with the run.
"""

import dataclasses
import logging
from typing import TYPE_CHECKING, Any

from afield.config.options import Search, setting

if TYPE_CHECKING:
    from afield.methods.contract import Method

log = logging.getLogger(__name__)

DOMAINBED_STEPS = 5000


def milestone(default: int, help: str, search: Search | None = None) -> Any:
    """Declare a field of type `int | None`, to be read by `step_of`."""
    help += (
        f"; unless set or under the recipe domainbed, {default / DOMAINBED_STEPS:.0%} of the run"
    )
    metadata = setting(default, help, at_least=0, search=search).metadata
    return dataclasses.field(default=default, metadata={**metadata, "milestone": True})


def milestones_of(method: "type[Method]") -> dict[str, Any]:
    """The method's milestones, with their defaults."""
    fields = dataclasses.fields(method.Settings)
    return {each.name: each.default for each in fields if each.metadata.get("milestone")}


def step_of(method: "Method", name: str) -> int:
    """The step of the method's milestone in its run."""
    if (step := getattr(method.settings, name)) is not None:
        return step
    return round(milestones_of(type(method))[name] * method.task.steps / DOMAINBED_STEPS)


def preferred_settings(method: "type[Method]", recipe: str) -> dict[str, Any]:
    """What the method puts between the recipe's settings and the user's."""
    if recipe == "domainbed":
        return {**method.prefers, **method.prefers_in_domainbed}
    return {f"method.{name}": None for name in milestones_of(method)} | dict(method.prefers)


def warn_of_unreached(method: "Method", steps: int) -> None:
    for name in milestones_of(type(method)):
        if 0 < steps <= (step := step_of(method, name)):
            log.warning(
                f"method.{name} is {step:,}, so this run of {steps:,} steps never gets past it. "
                "Lower it, or set it to none to scale it with the run."
            )
