"""The cheap checks that run before training."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from afield.data.catalogue import Catalogue
from afield.data.checks.consistency import (
    class_problems,
    duplicate_problems,
    leak_problems,
    untrained_classes,
)
from afield.data.checks.inspection import inspect_images
from afield.data.names import common_folder
from afield.data.problems import Problem, condense
from afield.data.settings import DataSettings
from afield.errors import AfieldError


@dataclass(frozen=True, eq=False)
class Screening:
    """The readable part of a catalogue, and what reading it showed."""

    catalogue: Catalogue
    problems: tuple[Problem, ...]
    fingerprints: dict[str, str]
    digests: np.ndarray  # Per image of `catalogue`. Equal for duplicates, 0 if not screened.
    listed: Catalogue  # With the unreadable files.
    unreadable: np.ndarray  # Indices into `listed`.


def screen(catalogue: Catalogue, settings: DataSettings, domains: Sequence[str]) -> Screening:
    """Check the named domains without decoding every image, and stop if too few can be read.

    Of each kind of problem, the first few are kept and the others are counted.
    """
    screening = examine(catalogue, settings, domains, decode_all=False)
    if reason := why_unusable(screening, settings):
        raise AfieldError(reason)
    return replace(screening, problems=condense(screening.problems))


def examine(
    listed: Catalogue, settings: DataSettings, domains: Sequence[str], *, decode_all: bool
) -> Screening:
    """Every problem of the named domains, however bad."""
    indices = listed.indices_of(domains)
    inspection = inspect_images(listed, indices, settings.intensity, decode_all=decode_all)
    catalogue = listed.without(inspection.unreadable)
    digests = np.delete(inspection.digests, inspection.unreadable)
    readable = catalogue.indices_of(domains)
    problems = (
        *listed.problems,
        *inspection.problems,
        *class_problems(catalogue, domains),
        *duplicate_problems(catalogue, digests),
        *leak_problems(catalogue, digests, readable),
        *untrained_classes(catalogue, readable),
    )
    fingerprints = {domain: _fingerprint(listed, domain, inspection.digests) for domain in domains}
    return Screening(catalogue, problems, fingerprints, digests, listed, inspection.unreadable)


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
