"""The frames of a video file, through PyAV."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from afield.data.images.decode import MAX_PIXELS
from afield.data.images.read import open_binary, unreadable_as_error
from afield.errors import import_extra

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts"}
)
FRAME_COLUMNS = ("frame", "seconds")
# FFmpeg goes by content, and would follow a playlist to other files and addresses.
_CONTAINERS = "mov,matroska,avi,asf,flv,ogg,mpeg,mpegvideo,mpegts"


class Frame(NamedTuple):
    """`number` counts from 0, and `seconds` from the first frame. `pixels` are upright."""

    number: int
    seconds: float
    pixels: np.ndarray


def is_video(source: Any) -> bool:
    """Whether it is the path of a file that is named as a video."""
    is_path = isinstance(source, str | os.PathLike)
    return is_path and Path(source).suffix.lower() in VIDEO_SUFFIXES and not Path(source).is_dir()


def read_frames(path: Path) -> Iterator[Frame]:
    """Each frame of the first video stream. Raises `UnreadableImageError` where it is damaged."""
    av = import_extra("av", f"Reading the video {path}", "video")
    with (
        unreadable_as_error(os.fsdecode(path)),
        open_binary(path) as file,
        _open(av, file) as container,
    ):
        if not container.streams.video:
            raise ValueError("it has no video stream")
        stream = container.streams.video[0]
        stream.codec_context.options = {"max_pixels": str(MAX_PIXELS)}
        interval = 1 / float(stream.guessed_rate or 25)
        start, seconds, count = None, -interval, 0
        for count, frame in enumerate(container.decode(stream), 1):
            if frame.pts is not None and start is None:
                start = frame.time
            # AVI stores the order of decoding for times, and some streams store none.
            is_timed = frame.pts is not None and container.format.name != "avi"
            seconds = frame.time - (start or 0) if is_timed else seconds + interval
            yield Frame(count - 1, round(seconds, 6), _upright_pixels(frame))
        if not count:
            raise ValueError("it has no frames")
        # An edit list may hide some frames, so the stated duration is compared, not their number.
        stated = float((stream.duration or 0) * (stream.time_base or 0))
        if seconds + interval < stated - 1:
            raise ValueError(f"it is cut short after {seconds:.1f} of {stated:.1f} seconds")


def _open(av: Any, file: BinaryIO) -> Any:
    try:
        return av.open(file, "r", container_options={"format_whitelist": _CONTAINERS})
    except (av.FFmpegError, OSError) as error:
        raise ValueError("it is no video, or one whose recording was not finished") from error


def _upright_pixels(frame: Any) -> np.ndarray:
    """RGB bytes, or 16-bit values from a grey video of more than 8 bits, such as a thermal one."""
    is_deep_grey = frame.format.name.startswith("gray") and frame.format.components[0].bits > 8
    if is_deep_grey:
        pixels = frame.to_ndarray(format="gray16le") >> (16 - frame.format.components[0].bits)
    else:
        pixels = frame.to_ndarray(format="rgb24")
    return np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)))
