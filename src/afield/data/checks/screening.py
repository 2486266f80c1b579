"""The cheap checks that run before training."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from afield.data.catalogue import Catalogue
from afield.data.checks.consistency import (
    class_problems,
    duplicate_problems,
    leak_problems,
    untrained_classes,
)
from afield.data.checks.inspection import Inspection, inspect_images
from afield.data.names import common_folder
from afield.data.problems import Problem, condense
from afield.data.settings import DataSettings
from afield.data.similarity.alignment import SIDE
from afield.data.similarity.fingerprints import FINGERPRINT_BYTES
from afield.data.similarity.groups import linked_digests
from afield.data.similarity.near_duplicates import MOST_ALIGNED, NearDuplicateFinder
from afield.errors import AfieldError
from afield.progress import Progress


@dataclass(frozen=True, eq=False)
class Screening:
    """The readable part of a catalogue, and what reading it showed."""

    catalogue: Catalogue
    problems: tuple[Problem, ...]
    fingerprints: dict[str, str]
    digests: np.ndarray  # Per image of `catalogue`. Equal for duplicates, 0 if not screened.
    listed: Catalogue  # With the unreadable files.
    unreadable: np.ndarray  # Indices into `listed`.
    finder: NearDuplicateFinder

    def image_fingerprints(self, domains: Sequence[str], intensity: str) -> np.ndarray:
        """A row per image of `catalogue`, as read under `intensity`. Other domains' are zeros."""
        found, finder = np.zeros((len(self.catalogue), FINGERPRINT_BYTES), np.uint8), self.finder
        if intensity != finder.settings.intensity:
            settings = replace(finder.settings, intensity=intensity, group_near_duplicates=False)
            finder = NearDuplicateFinder(settings, finder.progress)
        for domain in domains:
            own = finder.fingerprints(self.catalogue, self.digests, domain)
            found[self.catalogue.indices(domain)] = own
        return found

    def near_duplicates(self, domains: Sequence[str]) -> np.ndarray:
        """Pairs of indices into `catalogue`."""
        return self.finder.pairs(self.catalogue, self.digests, domains)

    def with_near_duplicates_linked(self, domains: Sequence[str]) -> "Screening":
        """These domains' near-duplicates get one digest, so they are split as equal files are."""
        return replace(self, digests=linked_digests(self.digests, self.near_duplicates(domains)))

    def with_cropped_copies_linked(self, domains: Sequence[str]) -> "Screening":
        """The same, by aligned thumbnails alone, as the splits of some stored runs were made."""
        indices = self.catalogue.indices_of(domains)
        if len(indices) > MOST_ALIGNED:
            return self.with_near_duplicates_linked(domains)
        finder = NearDuplicateFinder(self.finder.settings, self.finder.progress, 2 * SIDE)
        pairs = indices[finder.aligned(self.catalogue, self.digests, domains)]
        return replace(self, digests=linked_digests(self.digests, pairs))


@dataclass
class Screener:
    """Checks the domains of a catalogue. It reads each file once, however often it is asked.

    Images are decoded only if they look damaged, unless `decode_all`.
    """

    listed: Catalogue
    decode_all: bool = False
    _inspections: dict[tuple[str, str, tuple[int, ...]], Inspection] = field(default_factory=dict)
    _finders: dict[tuple, NearDuplicateFinder] = field(default_factory=dict)

    def screen(
        self, settings: DataSettings, domains: Sequence[str], progress: bool = True
    ) -> Screening:
        """Like `examine`, but it stops if too few can be read, and condenses the problems."""
        screening = self.examine(settings, domains, progress)
        if reason := why_unusable(screening, settings):
            raise AfieldError(reason)
        return replace(screening, problems=condense(screening.problems))

    def examine(
        self, settings: DataSettings, domains: Sequence[str], progress: bool = True
    ) -> Screening:
        """Every problem of the named domains, however bad."""
        listed, problems = self.listed, list(self.listed.problems)
        digests = np.zeros(len(listed), np.uint64)
        for domain in sorted(set(domains)):
            inspection = self._inspect(domain, settings, Progress(progress))
            digests[listed.indices(domain)] = inspection.digests
            problems += inspection.problems
        fingerprints = {domain: _fingerprint(listed, domain, digests) for domain in domains}
        indices = listed.indices_of(domains)
        unreadable = indices[digests[indices] == 0]
        catalogue, digests = listed.without(unreadable), np.delete(digests, unreadable)
        readable = catalogue.indices_of(domains)
        problems += class_problems(catalogue, domains)
        problems += duplicate_problems(catalogue, digests)
        problems += leak_problems(catalogue, digests, readable)
        problems += untrained_classes(catalogue, readable)
        key = settings.intensity, settings.channels, settings.links_near_duplicates
        finder = self._finders.setdefault(key, NearDuplicateFinder(settings, Progress(progress)))
        return Screening(
            catalogue, tuple(problems), fingerprints, digests, listed, unreadable, finder
        )

    def _inspect(self, domain: str, settings: DataSettings, progress: Progress) -> Inspection:
        key = domain, settings.intensity, settings.channels
        if key not in self._inspections:
            self._inspections[key] = inspect_images(
                self.listed, domain, settings, progress, decode_all=self.decode_all
            )
        return self._inspections[key]


def why_unusable(screening: Screening, settings: DataSettings) -> str | None:
    """The error to stop with when too many files are unreadable."""
    listed, unreadable = screening.listed, screening.unreadable
    reasons = {
        found.path: found.message for found in screening.problems if found.kind == "unreadable"
    }

    def example(index: int) -> str:
        return reasons[listed.name(index)].partition(" It is left out")[0]

    total = len(listed.indices_of(screening.fingerprints))
    if len(unreadable) > settings.max_unreadable * total:
        return (
            f"{len(unreadable):,} of {total:,} images cannot be read, which is more than the "
            f"{100 * settings.max_unreadable:g}% that data.max_unreadable allows. "
            f"{example(unreadable[0])} `afield check` lists them all; replace or remove them."
        )
    for domain in screening.fingerprints:
        if not len(screening.catalogue.indices(domain)):
            return (
                f"No image of domain '{domain}' can be read. "
                f"{example(listed.indices(domain)[0])} Replace the files or remove the domain."
            )
    return None


def _fingerprint(catalogue: Catalogue, domain: str, digests: np.ndarray) -> str:
    indices = catalogue.indices(domain)
    keys = [catalogue.key(index) for index in indices.tolist()]
    # The folder that all of a domain's paths start with is its location, not its content.
    location = len(common_folder(keys))
    digest = hashlib.sha256()
    for key, spelling in zip(keys, catalogue.rows["spelling"][indices].tolist(), strict=True):
        line = f"{key[location:]}\0{catalogue.spellings[spelling]}\0"
        digest.update(line.encode("utf-8", "surrogatepass"))
    for column in (digests, catalogue.groups, catalogue.parts):
        digest.update(column[indices].astype("<u8").tobytes())
    return digest.hexdigest()[:32]
