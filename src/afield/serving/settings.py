"""What a server accepts."""

from dataclasses import dataclass

from afield.errors import AfieldError


@dataclass(frozen=True)
class Limits:
    """Bounds on requests, and with them on the server's memory.

    Attributes:
        max_megabytes: Of a request's body.
        max_megapixels: Of an image, as its header states them. Every 4 bytes of bands count as one.
        queue: The requests that may be under way at once.
        max_files: In one request.
        upload_seconds: For a body to arrive, so that a stalled client gives up its place.
        max_tiles: Of an image, for a tiled model.
    """

    max_megabytes: float = 32
    max_megapixels: float = 64
    queue: int = 64
    max_files: int = 32
    upload_seconds: float = 60
    max_tiles: int = 2048

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not value > 0:
                raise AfieldError(f"--{name.replace('_', '-')} must be above 0, not {value}.")
