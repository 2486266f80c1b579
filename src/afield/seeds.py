"""Random streams named by their purpose, so that resuming needs no saved generator state."""

import hashlib

import numpy as np


def derive_seed(*parts: int | str) -> int:
    """A 63-bit seed that depends on `parts` alone, on every platform."""
    text = "\0".join(str(part) for part in parts).encode("utf-8", "surrogatepass")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big") >> 1


def domainbed_seed(*parts: int | str) -> int:
    """DomainBed's seed for a tuple of plain Python values."""
    return int(hashlib.md5(str(parts).encode(), usedforsecurity=False).hexdigest(), 16) % 2**31


def stream(*parts: int | str) -> np.random.Generator:
    """An independent random generator, seeded by `parts`."""
    return np.random.default_rng(derive_seed(*parts))
