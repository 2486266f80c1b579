"""What a run takes besides its settings, and which of its domains train and are held out."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from afield.data.catalogue import Catalogue
from afield.data.checks.screening import Screener
from afield.data.names import Part, match_domains
from afield.data.open import DataSource, open_data
from afield.data.settings import DataSettings
from afield.errors import AfieldError, listing
from afield.runs.settings import DomainSettings

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class RunInputs:
    """The data, and the user's own backbone if any. Runs that share it read each file once."""

    data: DataSource
    screener: Screener
    module: "nn.Module | None" = None

    @classmethod
    def open(
        cls, data: DataSource, settings: DataSettings, module: "nn.Module | None" = None
    ) -> "RunInputs":
        return cls(data, Screener(open_data(data, settings)), module)

    @property
    def catalogue(self) -> Catalogue:
        return self.screener.listed


def choose_domains(catalogue: Catalogue, settings: DomainSettings) -> tuple[list[str], list[str]]:
    """The sources and the held-out domains, each in the data's order.

    A domain that the data's own split never trains on is no source unless it is named, and is
    held out unless others are.
    """
    holdout = match_domains(settings.holdout, catalogue.domains)
    sources = match_domains(settings.sources, catalogue.domains)
    if both := [name for name in sources if name in holdout]:
        raise AfieldError(f"{listing(both)} cannot be both a --source and a --holdout. Choose one.")
    if not sources:
        scored_only = _without_training_images(catalogue)
        sources = [name for name in catalogue.domains if name not in {*holdout, *scored_only}]
        holdout = holdout or scored_only
    if not sources:
        raise AfieldError(
            f"Every domain ({listing(holdout)}) is held out, so none is left to train on. "
            "Hold out fewer, or leave out --holdout."
        )
    if len(classes := catalogue.classes_of(sources)) < 2:
        raise AfieldError(
            f"The sources ({listing(sources)}) have only the class '{classes[0]}', and a "
            "classifier needs two. `afield check` shows how the data is read."
        )
    return sources, holdout


def _without_training_images(catalogue: Catalogue) -> list[str]:
    trained = set(np.unique(catalogue.domain_ids[catalogue.parts <= Part.TRAIN]).tolist())
    return [name for i, name in enumerate(catalogue.domains) if trained and i not in trained]
