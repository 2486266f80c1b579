"""Merging the spellings of a manifest's domains, and inferring domains from paths."""

from collections import Counter
from pathlib import Path

from afield.data.catalogue import Entry
from afield.data.names import common_folder, name_key, tidy, value_key
from afield.data.problems import Problem, counted
from afield.data.readers.labels import is_placeholder
from afield.data.readers.layouts import find_class_roots
from afield.data.readers.tree import tree_of_paths
from afield.errors import listing

# The fraction of images whose label must go with their class folder. Chance gives up to a half.
_AGREEMENT = 0.6


def merge_domain_spellings(path: str, entries: list[Entry]) -> tuple[list[Entry], list[Problem]]:
    """Merge 'Site A' and 'site a', and 1 and 1.0, or holding out one would train on the other."""
    spellings: dict[str, list[str]] = {}
    counts = Counter(entry.domain for entry in entries)
    for name in sorted(counts, key=lambda name: (name.endswith(".0"), -counts[name], name)):
        spellings.setdefault(value_key(name), []).append(name)
    merged = [names for names in spellings.values() if len(names) > 1]
    usual = {name: names[0] for names in merged for name in names[1:]}
    problems = [
        Problem(
            "merged_domain",
            path,
            f"{path}: {listing(map(repr, names))} are read as one domain, '{names[0]}'. "
            "If they are different domains, rename them.",
        )
        for names in merged
    ]
    problems += [
        Problem(
            "placeholder",
            path,
            f"{path}: '{name}' looks like a missing value, and is read as the domain of "
            f"{counted(counts[name], 'image')}. Correct those cells.",
        )
        for name in sorted(filter(is_placeholder, counts))
    ]
    entries = [e._replace(domain=usual[e.domain]) if e.domain in usual else e for e in entries]
    return entries, problems


def domains_from_paths(entries: list[Entry]) -> list[Entry] | None:
    """Take the domains from paths like `domain/class/image`, if the labels match the folders."""
    keys = [entry.key for entry in entries]
    start = len(common_folder(keys))
    class_roots = find_class_roots(tree_of_paths(key[start:] for key in keys), "auto")
    places = {
        folder.parts: (class_root, name_key(class_folder.name))
        for class_root in class_roots
        for class_folder in class_root.folder.children
        for folder in class_folder.descendants()
    }
    found = [place for key in keys if (place := places.get(tuple(key[start:].split("/")[:-1])))]
    pairs = Counter((name, e.label) for (_, name), e in zip(found, entries, strict=False))
    if len(found) < len(entries) or _agreement(pairs) < _AGREEMENT * len(entries):
        return None
    only_domain = tidy(Path(keys[0][:start]).name).strip(".")
    return [
        entry._replace(
            domain=class_root.domain or only_domain or entry.domain,
            part=entry.part or class_root.part,
        )
        for (class_root, _), entry in zip(found, entries, strict=True)
    ]


def _agreement(pairs: Counter[tuple[str, str]]) -> int:
    """How many images a one-to-one pairing of folder names and labels explains."""
    folders: set[str] = set()
    labels: set[str] = set()
    explained = 0
    for (folder, label), count in sorted(pairs.items(), key=lambda item: (-item[1], item[0])):
        if folder not in folders and label not in labels:
            folders.add(folder)
            labels.add(label)
            explained += count
    return explained
