"""What a run takes besides its settings."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from afield.data.catalogue import Catalogue
from afield.data.checks.screening import Screener
from afield.data.open import DataSource, open_data
from afield.data.settings import DataSettings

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
