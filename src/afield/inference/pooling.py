"""Top-k pooling: from the features of an image's tiles to one feature of the same width."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from afield.data.images.tiles import Tiling
from afield.heads import Head


@dataclass(frozen=True, eq=False)
class TilePooling:
    """How a tiled model cuts an image, and which tiles it averages.

    The head is linear, so an image's logits are the same average of its tiles' logits.

    Attributes:
        top: How many tiles are averaged. 0 is all of them.
        scorer: What ranks the tiles, with a row for each class that is looked for.
        separately: Whether each row picks its own tiles, as for several labels an image. If not,
            a tile's score is its highest.
        background: The classes that an image has for want of any other, such as "good".
    """

    tiling: Tiling
    top: int
    scorer: Head
    separately: bool = False
    background: tuple[str, ...] = ()

    def ranked(self, features: np.ndarray, count: int) -> np.ndarray:
        """The places of the `count` best tiles, in a column for each ranking. Ties go in order."""
        scores = self.scorer(features)
        scores = scores if self.separately else scores.max(axis=1, keepdims=True)
        return np.argsort(-scores, axis=0, kind="stable")[:count]

    def chosen(self, features: np.ndarray) -> np.ndarray:
        """The places of the tiles to average. A tile that two rankings pick is there twice."""
        return self.ranked(features, self.top).ravel() if self.top else np.arange(len(features))

    def __call__(self, features: np.ndarray) -> np.ndarray:
        return features[self.chosen(features)].mean(axis=0)

    def to_json(self) -> dict[str, Any]:
        plain = {name: x for name, x in vars(self).items() if name != "scorer"}
        return plain | {"tiling": asdict(self.tiling)}

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {"tile_scorer": np.c_[self.scorer.weight, self.scorer.bias].astype(np.float32)}

    @classmethod
    def from_stored(
        cls, document: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
    ) -> "TilePooling":
        rows = arrays["tile_scorer"]
        return cls(
            Tiling(**document["tiling"]),
            document["top"],
            Head(rows[:, :-1], rows[:, -1]),
            document["separately"],
            tuple(document["background"]),
        )
