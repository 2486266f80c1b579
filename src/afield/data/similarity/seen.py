"""The record of the images and groups that a model has seen, kept in its metadata."""

import hashlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

import numpy as np

from afield.data.problems import counted
from afield.data.similarity.fingerprints import (
    FINGERPRINT_BYTES,
    digests_of,
    find_altered_copies,
    find_copies,
)

Role = Literal["training", "validation", "adapting", "distilling", "calibration"]
_USES: dict[Role, str] = {
    "training": "train",
    "validation": "validate",
    "adapting": "adapt",
    "distilling": "distill",
    "calibration": "calibrate",
}
_PREFIX = "seen."
# A name's hash is cut so short that one in this many other names has a stored hash too. So trying
# all the ids of a hospital does not single out its patients.
_NAMES_PER_MATCH = 2**16
# Names such as 7, p07, patient_7 or case7_2, which any site may give out.
_NUMBERED = re.compile(r"\D*0*\d{1,4}(\D+0*\d{1,4})?\D*|\D{1,2}")


class _Batch(NamedTuple):
    role: Role
    fingerprints: np.ndarray
    groups: np.ndarray  # Hashes of the distinct names.


@dataclass(frozen=True, eq=False)
class Overlap:
    """By role, masks of the images that a model has seen, and of the others in their groups."""

    size: int
    images: dict[Role, np.ndarray]
    groups: dict[Role, np.ndarray]

    def mask(self, roles: Collection[Role] = tuple(_USES)) -> np.ndarray:
        """The images that are not independent of those used in these roles."""
        masks = (each[r] for each in (self.images, self.groups) for r in each if r in roles)
        return np.logical_or.reduce([np.zeros(self.size, bool), *masks])

    def describe(self, roles: Collection[Role] = tuple(_USES)) -> list[str]:
        """A sentence for each kind of overlap. No image is counted twice."""
        sentences, left = [], np.ones(self.size, bool)
        for masks, relation in ((self.images, "the same as"), (self.groups, "in a group with")):
            for role in (role for role in _USES if role in masks and role in roles):
                if count := int((masks[role] & left).sum()):
                    sentences.append(
                        f"{count:,} of the {counted(self.size, 'image')} "
                        f"{'is' if count == 1 else 'are'} {relation} images that were used to "
                        f"{_USES[role]} the model."
                    )
                left &= ~masks[role]
        return sentences


@dataclass(frozen=True, eq=False)
class SeenImages:
    """Fingerprints of images and hashes of their groups' names, by the role that they had."""

    batches: tuple[_Batch, ...] = ()

    def add(self, role: Role, fingerprints: np.ndarray, groups: Sequence[str] = ()) -> "SeenImages":
        """A record with these images too. `groups` has their groups' names; "" is none."""
        fingerprints = np.unique(fingerprints[digests_of(fingerprints) != 0], axis=0)
        if not len(fingerprints):
            return self
        names = sorted(set(groups) - {""})
        hashes = np.sort(_hashes(names, fingerprints, len(names)))
        return SeenImages((*self.batches, _Batch(role, fingerprints, hashes)))

    def has(self, role: Role) -> bool:
        return any(batch.role == role for batch in self.batches)

    def without(self, role: Role) -> "SeenImages":
        """The record of a model from which all that these images decided is gone."""
        return SeenImages(tuple(batch for batch in self.batches if batch.role != role))

    def find(
        self,
        fingerprints: np.ndarray,
        groups: Sequence[str] = (),
        same_site: Callable[[Role, np.ndarray], bool] = lambda role, rows: True,
    ) -> Overlap:
        """Which of one site's images the model has seen, or has seen other images of the group of.

        Two sites may both number their patients 1, 2, 3. So where no image is a copy, such a name
        counts only if `same_site(role, rows)` says that these rows come from where the images of
        that role did.
        """
        count = len(fingerprints)
        names, name_of = np.unique(
            np.array(list(groups) or [""] * count, object), return_inverse=True
        )
        images: dict[Role, np.ndarray] = {}
        related: dict[Role, np.ndarray] = {}
        for batch, seen in zip(self.batches, self._copies(fingerprints), strict=True):
            known = _known_names(names.tolist(), batch)
            numbered = known & np.array([bool(_NUMBERED.fullmatch(n)) for n in names], bool)
            doubtful = numbered.any() and not known[name_of[seen]].any()
            if doubtful and not same_site(batch.role, np.flatnonzero(numbered[name_of])):
                known &= ~numbered
            known[name_of[seen]] = True
            images[batch.role] = images.get(batch.role, False) | seen
            in_group = (known & (names != ""))[name_of] & ~seen
            related[batch.role] = related.get(batch.role, False) | in_group
        return Overlap(count, images, related)

    def _copies(self, fingerprints: np.ndarray) -> np.ndarray:
        """Batches × images: whether the image is a copy of one in the batch."""
        seen = np.zeros((len(self.batches), len(fingerprints)), bool)
        if not self.batches:
            return seen
        known = [batch.fingerprints for batch in self.batches]
        for number, each in enumerate(known):
            seen[number, find_copies(fingerprints, each)[:, 0]] = True
        # Identical files say nothing of whether the others are altered copies.
        joined = np.concatenate(known)
        rows = np.flatnonzero(~np.isin(digests_of(fingerprints), digests_of(joined)))
        query, original = find_altered_copies(fingerprints[rows], joined).T
        batch_of = np.repeat(np.arange(len(known)), list(map(len, known)))
        seen[batch_of[original], rows[query]] = True
        return seen

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {
            f"{_PREFIX}{number}.{batch.role}.{part}": getattr(batch, part)
            for number, batch in enumerate(self.batches)
            for part in ("fingerprints", "groups")
            if len(getattr(batch, part))
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "SeenImages":
        """The inverse of `to_arrays`. Other keys are ignored."""
        keys = {tuple(key.split(".")[1:3]) for key in arrays if key.startswith(_PREFIX)}
        batches = (
            _Batch(
                cast(Role, role),
                arrays[f"{_PREFIX}{number}.{role}.fingerprints"].reshape(-1, FINGERPRINT_BYTES),
                arrays.get(f"{_PREFIX}{number}.{role}.groups", np.zeros(0, np.int64)),
            )
            for number, role in sorted(keys, key=lambda key: int(key[0]))
        )
        return cls(tuple(batches))


def _hashes(names: Sequence[str], fingerprints: np.ndarray, stored: int) -> np.ndarray:
    salt = hashlib.blake2b(fingerprints.tobytes(), digest_size=16).digest()
    texts = (name.encode("utf-8", "surrogatepass") for name in names)
    digests = b"".join(hashlib.blake2b(text, digest_size=8, salt=salt).digest() for text in texts)
    return (np.frombuffer(digests, "<u8") % np.uint64(stored * _NAMES_PER_MATCH or 1)).astype("<i8")


def _known_names(names: Sequence[str], batch: _Batch) -> np.ndarray:
    """Which names the batch has. None, if no more of them match than short hashes do by chance."""
    from scipy.special import pdtrc

    if not len(batch.groups):
        return np.zeros(len(names), bool)
    known = np.isin(_hashes(names, batch.fingerprints, len(batch.groups)), batch.groups)
    return known & bool(
        known.any() and pdtrc(known.sum() - 1, len(names) / _NAMES_PER_MATCH) < 0.01
    )
