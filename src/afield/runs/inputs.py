"""What a run takes besides its settings, and which of its domains train and are held out."""

from collections.abc import Sequence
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
    return sources, holdout


def good_class(catalogue: Catalogue, sources: Sequence[str]) -> str | None:
    """The class of the sources' training images, if they have only one. It makes a detector."""
    indices = catalogue.indices_of(sources)
    labels = np.unique(catalogue.label_ids[indices[catalogue.parts[indices] <= Part.TRAIN]])
    return catalogue.classes[labels[0]] if len(labels) == 1 and not catalogue.multi_label else None


def classifier_sources(catalogue: Catalogue, settings: DomainSettings) -> list[str]:
    """The sources of a run in a study, which compares classifiers."""
    sources = choose_domains(catalogue, settings)[0]
    if (name := good_class(catalogue, sources)) is not None:
        raise AfieldError(
            f"The sources ({listing(sources)}) have only the class '{name}', and a study needs "
            "two. `afield check` shows how the data is read, and `afield train` makes an anomaly "
            "detector from one class."
        )
    return sources


def _without_training_images(catalogue: Catalogue) -> list[str]:
    trained = set(np.unique(catalogue.domain_ids[catalogue.parts <= Part.TRAIN]).tolist())
    return [name for i, name in enumerate(catalogue.domains) if trained and i not in trained]
