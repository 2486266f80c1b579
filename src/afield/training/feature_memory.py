"""The features that a backbone's starting weights give, kept so that each is computed once."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from afield.data.catalogue import Catalogue
from afield.methods.contract import Method

_MOST_BYTES = 2**30  # Features beyond this are computed again when they are needed.


@dataclass(frozen=True)
class Shelf:
    """One backbone's features by an image's place in the listing, which screening leaves alone."""

    features: dict[int, np.ndarray]
    places: np.ndarray

    def __contains__(self, index: int) -> bool:
        return int(self.places[index]) in self.features

    def take(self, indices: Sequence[int]) -> np.ndarray:
        return np.stack([self.features[place] for place in self.places[indices].tolist()])

    def put(self, indices: Sequence[int], features: np.ndarray) -> None:
        if (len(self.features) + len(features)) * features[0].nbytes <= _MOST_BYTES:
            self.features.update(zip(self.places[indices].tolist(), features.copy(), strict=True))


class FeatureMemory:
    """For runs on one listing of the data with the same preprocessing: a cross-validation's."""

    def __init__(self) -> None:
        self._shelves: dict[tuple[str, object], dict[int, np.ndarray]] = {}

    def shelf(self, method: Method, catalogue: Catalogue) -> Shelf | None:
        """For the backbone as it is now. None if the method has features or logits of its own."""
        if type(method).features is not Method.features or not method.ends_in_head():
            return None
        digest = hashlib.sha256()
        for tensor in method.backbone.state_dict().values():
            digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
        key = digest.hexdigest(), method.backbone.autocast_dtype
        return Shelf(self._shelves.setdefault(key, {}), catalogue.rows["key"])
