"""Pairing the domains of a step."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

Part = TypeVar("Part")


def ring_pairs(parts: Sequence[Part], rng: np.random.Generator) -> list[tuple[Part, Part]]:
    """In a random order, each part with the next, and the last with the first."""
    ring = [parts[index] for index in rng.permutation(len(parts))]
    return list(zip(ring, ring[1:] + ring[:1], strict=True))
