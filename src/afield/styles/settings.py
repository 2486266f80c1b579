"""The `style` section of the settings."""

from dataclasses import dataclass
from typing import Literal

from afield.config.options import setting

Select = Literal["random", "high", "low", "all", "regions"]
StyleName = Literal["auto", "none", "tfs", "atfs", "low", "all", "regions", "mixstyle"]

SELECT_OF_STYLE: dict[str, Select] = {
    "tfs": "random",
    "atfs": "high",
    "low": "low",
    "all": "all",
    "regions": "regions",
}


@dataclass(frozen=True)
class StyleSettings:
    """Feature stylization during training."""

    name: StyleName = setting("none", "auto is atfs where the backbone allows it, and else none")
    layers: int = setting(3, "Blocks stylized in each step, the paper's n", at_least=0)
    rate: float = setting(0.5, "Fraction of tokens stylized, the paper's d", at_least=0, at_most=1)
    beta: float = setting(0.1, "Mixing weights are drawn from Beta(beta, beta)", above=0)
    fixed: bool = setting(False, "Stylize the first blocks instead of random ones")
    probability: float = setting(
        0.5, "MixStyle: probability that a stage is stylized", at_least=0, at_most=1
    )
    stages: int = setting(3, "MixStyle: how many stages, from the first", at_least=1, at_most=3)
