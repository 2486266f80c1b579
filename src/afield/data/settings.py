"""The `data.*` settings."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, fields
from string import Formatter
from typing import Literal

from afield.config.options import Assignments, build_section, parse_assignments, setting
from afield.data.images.channels import parse_channels
from afield.data.images.intensity import DEFAULT_INTENSITY, parse_intensity
from afield.data.names import part_named
from afield.errors import AfieldError, listing

NO_COLUMN = "-"
SKIP = "skip"
_NAMED_ROLES = ("label", "domain", "group")


@dataclass(frozen=True)
class DataSettings:
    """How data is read and split."""

    split: Literal["stratified", "domainbed", "official"] = setting(
        "stratified",
        "How validation images are chosen: by class, keeping groups and duplicates together; "
        "as DomainBed does; or by a benchmark's official protocol.",
    )
    validation: float = setting(
        0.2, "Fraction of each source domain used for validation.", at_least=0, below=1
    )
    max_validation: int | None = setting(
        150, "Max validation images per source in a stratified split.", at_least=1
    )
    group_near_duplicates: bool = setting(
        True, "Keep resized, recompressed and cropped copies together in every split and fold."
    )
    lists: str | None = setting(
        None, "Folder of PACS's official lists. Without it they are downloaded."
    )
    intensity: str = setting(
        DEFAULT_INTENSITY,
        "How images of more than 8 bits become 8-bit: auto, full, stretch, or LOW:HIGH.",
    )
    channels: tuple[int, ...] = setting(
        (), "The channels or bands to use as red, green and blue, counted from 1; one is grey."
    )
    max_unreadable: float = setting(
        0.05,
        "Fraction of unreadable files above which a run stops.",
        at_least=0,
        at_most=1,
        affects_result=False,
    )
    cache_gb: float = setting(
        8,
        "Max size in GB of the temporary cache of images that are slow to decode.",
        at_least=0,
        at_most=10**6,
        affects_result=False,
    )
    layout: Literal["auto", "domains", "classes"] = setting(
        "auto", "Whether the top-level folders are domains or classes."
    )
    exact_names: bool = setting(
        False, "Keep class names apart that differ only in case, spaces or Unicode form."
    )
    root: str | None = setting(
        None,
        "Base folder of a manifest's relative paths. Default: the manifest's folder.",
        affects_result=False,
    )
    encoding: str | None = setting(
        None, "Text encoding of a manifest, such as utf-8 or cp1250. Default: detected."
    )
    sheet: str | None = setting(None, "The sheet to read in an xlsx manifest.")
    path_column: str | None = setting(None, "The manifest's column of image paths.")
    label_column: str | None = setting(
        None, "The manifest's column of classes, or several one-hot columns."
    )
    domain_column: str | None = setting(None, "The manifest's column of domains; - for none.")
    group_column: str | None = setting(
        None, "The manifest's column of groups, such as patients; - for none."
    )
    groups_from_names: bool = setting(
        True, "Find groups, such as clips, patients and augmented copies, in file names."
    )
    split_column: str | None = setting(
        None, "The manifest's column of train, val and test; - for none."
    )
    split_names: tuple[str, ...] = setting(
        (), "What the values of the split column mean, as in 0=train,1=val."
    )
    path_template: str | None = setting(
        None, "Builds each path from a manifest's columns, as in images/{patient}/{id}.png."
    )
    name_pattern: str | None = setting(
        None,
        "A regular expression over file names whose group is the label; "
        "or with groups named label, domain and group.",
    )
    include: tuple[str, ...] = setting((), "Use only paths that match one of these patterns.")
    exclude: tuple[str, ...] = setting((), "Leave out paths that match one of these patterns.")
    keep_masks: bool = setting(False, "Use the files of a folder that look like masks as images.")
    blank_label: str = setting("", "The class of rows without a label, or skip to leave them out.")
    blank_domain: str = setting("", "The domain of rows without one, or skip to leave them out.")
    rename: tuple[str, ...] = setting(
        (), "New names of classes, as in mel=malignant,bcc=malignant. Equal names merge."
    )
    drop: tuple[str, ...] = setting((), "Classes to leave out.")
    positive: str = setting("", "Train on this label against all the others.")
    multi_label: Literal["auto", "always", "never"] = setting(
        "auto",
        "Whether an image has any number of labels. auto: if a table gives one image several. "
        "never: each combination is a class.",
    )

    @property
    def links_near_duplicates(self) -> bool:
        """DomainBed's split knows no groups of any kind."""
        return self.group_near_duplicates and self.split != "domainbed"

    @property
    def name_groups(self) -> dict[str, str | int]:
        """By role, the group of `name_pattern` that gives it."""
        if not self.name_pattern:
            return {}
        return {role: role for role in re.compile(self.name_pattern).groupindex} or {"label": 1}

    def __post_init__(self) -> None:
        parse_intensity(self.intensity)
        parse_channels(self.channels)
        _check_template(self.path_template or "")
        _check_name_pattern(self.name_pattern)
        pairs_of("rename", self.rename)
        if wrong := [
            n for n in pairs_of("split_names", self.split_names).values() if not part_named(n)
        ]:
            raise AfieldError(f"In data.split_names, '{wrong[0]}' must be train, val or test.")
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise AfieldError(
                f"Unknown data.encoding {self.encoding!r}. Use a Python codec name, such as cp1250."
            ) from None


_AFTER_LISTING = {"split", "validation", "max_validation", "group_near_duplicates", "lists"}
_AFTER_LISTING |= {"intensity", "channels", "max_unreadable", "cache_gb"}
# These decide the whole catalogue, groups and parts included.
LISTING_SETTINGS = tuple(x.name for x in fields(DataSettings) if x.name not in _AFTER_LISTING)
# These decide which images there are, and their classes and domains.
READING_SETTINGS = tuple(
    name for name in LISTING_SETTINGS if not name.startswith(("group", "multi_label"))
)


def pairs_of(name: str, pairs: Sequence[str]) -> dict[str, str]:
    """A setting's items OLD=NEW as a mapping."""
    split = [[side.strip() for side in pair.rpartition("=")] for pair in pairs]
    if wrong := [pair for pair, sides in zip(pairs, split, strict=True) if not all(sides)]:
        raise AfieldError(f"Setting data.{name} takes pairs OLD=NEW, not '{wrong[0]}'.")
    return {old: new for old, _, new in split}


def _check_template(template: str) -> None:
    try:
        named = [(n, d) for _, n, d, _ in Formatter().parse(template) if n is not None]
    except ValueError:
        named = []
    is_valid = named and all(n and re.fullmatch(r"(0\d\d?d?)?", d or "") for n, d in named)
    if template and not is_valid:
        raise AfieldError(
            "Setting data.path_template names columns in braces, as in images/{id}.jpg, or "
            f"{{id:05}} for five digits; not '{template}'."
        )


def _check_name_pattern(text: str | None) -> None:
    try:
        pattern = re.compile(text or "()")
    except (re.error, OverflowError, RecursionError) as error:
        raise AfieldError(f"Setting data.name_pattern is no regular expression: {error}.") from None
    if not pattern.groups or not set(pattern.groupindex) <= set(_NAMED_ROLES):
        raise AfieldError(
            r"Setting data.name_pattern needs a group around the label, as in (.+)_\d+, or groups "
            f"named {listing(_NAMED_ROLES)}, as in (?P<group>patient\\d+)."
        )


def data_settings(assignments: Assignments, purpose: str) -> DataSettings:
    """Parse `--set` for a command that takes only `data.*`. `purpose` names it in errors."""
    values = parse_assignments(assignments)
    if foreign := [key for key in values if not key.startswith("data.")]:
        raise AfieldError(f"Only data.* settings apply to {purpose}, not {listing(foreign)}.")
    own = {key.removeprefix("data."): value for key, value in values.items()}
    return build_section(DataSettings, "data", own)
