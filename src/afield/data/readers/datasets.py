"""Listing the items of PyTorch-style data sets, one per domain."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from afield.data.catalogue import Entry
from afield.data.images.arrays import NormalisedPixelsError
from afield.data.images.read import UnreadableImageError, read_image
from afield.data.problems import Problem
from afield.data.readers.listing import Listing
from afield.data.settings import DataSettings
from afield.data.stores import DatasetStore, MapDataset
from afield.errors import AfieldError, first_line

RANDOM_TRANSFORM = "random_transform"
_PROBES = 24


def read_datasets(datasets: Mapping[str, MapDataset], settings: DataSettings) -> Listing:
    """List data sets whose items are (image, label)."""
    named = {str(domain): dataset for domain, dataset in datasets.items()}
    if not named:
        raise AfieldError("The dict of data sets is empty. Give one data set per domain.")
    entries: list[Entry] = []
    problems: list[Problem] = []
    numbered: dict[bool, str] = {}
    for domain, dataset in named.items():
        size = _size(domain, dataset)
        probes = np.unique(np.linspace(0, size - 1, _PROBES, dtype=int)).tolist()
        labels = _labels(domain, dataset, size, probes)
        names = _class_names(dataset)
        for index, label in enumerate(labels):
            name = _class_name(f"{domain}[{index}]", label, names)
            entries.append(Entry(domain, name, f"{index:010d}"))
        numbered[all(entry.label.lstrip("-").isdecimal() for entry in entries[-size:])] = domain
        problems += _probe_images(domain, dataset, probes, settings)
    if len(numbered) > 1:
        raise AfieldError(
            f"The classes of '{numbered[False]}' have names, those of '{numbered[True]}' only "
            "numbers, so they cannot be matched. Give each data set a list `classes`."
        )
    return Listing(entries, DatasetStore(named), ["each data set as a domain"], problems)


def _size(domain: str, dataset: Any) -> int:
    is_map = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if not is_map or isinstance(dataset, str | bytes):
        raise AfieldError(
            f"Domain '{domain}' is a {type(dataset).__name__}. Give a data set that has a length "
            "and whose items are (image, label); of a DataLoader, give its `dataset`."
        )
    if not len(dataset):
        raise AfieldError(f"The data set of domain '{domain}' is empty. Leave it out.")
    return len(dataset)


def _labels(domain: str, dataset: Any, size: int, probes: list[int]) -> list[Any]:
    """The labels, without loading every image where the data set lists them."""

    def label_at(index: int) -> Any:
        try:
            item = dataset[index]
        except Exception as error:
            raise AfieldError(
                f"Cannot load {domain}[{index}]: {first_line(error)}. Fix or remove that item."
            ) from error
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise AfieldError(
                f"{domain}[{index}] is a {type(item).__name__}. Items must be (image, label)."
            )
        return _plain(item[1])

    listed = getattr(dataset, "targets", None)
    is_untouched = getattr(dataset, "target_transform", None) is None
    if is_untouched and isinstance(listed := _plain(listed), list) and len(listed) == size:
        labels = [_plain(label) for label in listed]
        try:
            if all(label_at(index) == labels[index] for index in probes):
                return labels
        except AfieldError as error:
            if isinstance(error.__cause__, OSError):  # A bad file, which screening will report.
                return labels
            raise
    return [label_at(index) for index in range(size)]


def _plain(value: Any) -> Any:
    """Convert a tensor or an array to a Python number or list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _class_names(dataset: Any) -> Sequence[Any] | None:
    if getattr(dataset, "classes", None) is not None:
        return list(dataset.classes)
    if hasattr(dataset, "dataset"):  # A Subset.
        return _class_names(dataset.dataset)
    lists = [_class_names(member) for member in getattr(dataset, "datasets", ())]
    if any(names != lists[0] for names in lists):
        raise AfieldError(
            "A ConcatDataset joins data sets whose `classes` differ, so one number means several "
            "classes. Give them the same classes, or give each as a domain of its own."
        )
    return lists[0] if lists else None


def _class_name(item: str, label: Any, names: Sequence[Any] | None) -> str:
    if isinstance(label, str) and label.strip():
        return label
    if not isinstance(label, numbers.Real) or not float(label).is_integer():
        raise AfieldError(
            f"The label of {item} is {label!r:.60}. A label is one whole number or a class name."
        )
    number = int(float(label))
    if names is None:
        return str(number)
    if not 0 <= number < len(names):
        raise AfieldError(
            f"The label of {item} is {number}, but the data set's `classes` has "
            f"{len(names)} names. Labels must count from 0."
        )
    return str(names[number])


def _probe_images(
    domain: str, dataset: Any, probes: list[int], settings: DataSettings
) -> list[Problem]:
    for index in probes:
        name = f"{domain}[{index}]"
        try:
            first, second = (
                read_image(
                    dataset[index][0],
                    intensity=settings.intensity,
                    name=name,
                    channels=settings.channels,
                )
                for _ in range(2)
            )
        except (UnreadableImageError, OSError) as error:
            if isinstance(error.__cause__, NormalisedPixelsError):
                raise AfieldError(str(error)) from error
            continue
        if first != second:
            message = (
                f"The data set of '{domain}' returns another image each time, so results cannot "
                "be repeated. Remove its random transforms: afield augments the training images."
            )
            return [Problem(RANDOM_TRANSFORM, domain, message)]
    return []
