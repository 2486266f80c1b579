"""The `data.*` settings."""

from dataclasses import dataclass
from typing import Literal

from afield.data.images.channels import parse_channels
from afield.data.images.intensity import DEFAULT_INTENSITY, parse_intensity
from afield.errors import AfieldError, listing
from afield.options import Assignments, build_section, parse_assignments, setting

# These decide which images there are, and their classes and domains.
READING_SETTINGS = (
    "layout",
    "exact_names",
    "root",
    "encoding",
    "sheet",
    "path_column",
    "label_column",
    "domain_column",
)
# These decide the whole catalogue, groups and parts included.
LISTING_SETTINGS = (*READING_SETTINGS, "group_column", "split_column")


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
        None, "Max validation images per source in a stratified split.", at_least=1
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
    label_column: str | None = setting(None, "The manifest's column of classes.")
    domain_column: str | None = setting(None, "The manifest's column of domains; - for none.")
    group_column: str | None = setting(
        None, "The manifest's column of groups, such as patients; - for none."
    )
    split_column: str | None = setting(
        None, "The manifest's column of train, val and test; - for none."
    )

    def __post_init__(self) -> None:
        parse_intensity(self.intensity)
        parse_channels(self.channels)
        try:
            "".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise AfieldError(
                f"Unknown data.encoding {self.encoding!r}. Use a Python codec name, such as cp1250."
            ) from None


def data_settings(assignments: Assignments, purpose: str) -> DataSettings:
    """Parse `--set` for a command that takes only `data.*`. `purpose` names it in errors."""
    values = parse_assignments(assignments)
    if foreign := [key for key in values if not key.startswith("data.")]:
        raise AfieldError(f"Only data.* settings apply to {purpose}, not {listing(foreign)}.")
    own = {key.removeprefix("data."): value for key, value in values.items()}
    return build_section(DataSettings, "data", own)
