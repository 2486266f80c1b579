"""findings.json: what a report shows of a model's predictions."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path

from afield.errors import AfieldError, first_line, require_known_format
from afield.files import read_json_object, write_json
from afield.metrics.calibration import Bin

FORMAT_VERSION = 2
MISTAKES_SHOWN = 12


@dataclass(frozen=True)
class Findings:
    """The contents of findings.json.

    `confusion` and `mistakes` are of the held-out images, or without any, of source validation.

    Attributes:
        confusion: True class, predicted class and count.
        mistakes: The most confident, each with its image and map as a data URL.
        reliability: Bins of confidence, under "sources" and "holdout".
        points: x and y from 0 to 1, domain and class of a sample of images.
        projection: How the points were laid out.
    """

    confusion: list[tuple[str, str, int]]
    mistakes: list[dict]
    reliability: dict[str, list[Bin]]
    points: list[tuple[float, float, str, str]]
    projection: str

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": FORMAT_VERSION, **asdict(self)}, indent=None)

    @classmethod
    def read(cls, path: Path) -> "Findings":
        document = read_json_object(path)
        try:
            require_known_format(path, document.pop("format_version"), FORMAT_VERSION)
            return cls(**{each.name: document[each.name] for each in fields(cls)})
        except (KeyError, TypeError) as error:
            raise AfieldError(f"{path} is damaged ({first_line(error)}).") from error
