"""The CPU time from a frame to a model's input, at 640 × 480 and 1920 × 1080.

python benchmarks/decoding.py PHOTO
"""

import io
import sys
import time
from typing import Any

import numpy as np
from PIL import Image

from afield.data.images.preprocess import Preprocessing


def as_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


FORMS = {
    "JPEG": as_jpeg,
    "array": np.array,
    "BGR view": lambda image: np.array(image)[..., ::-1],
    "PIL image": lambda image: image,
}


def milliseconds(how: Preprocessing, sources: list[Any]) -> np.ndarray:
    """The sources take turns, so that other work on the machine slows them alike."""
    times = np.zeros((60, len(sources)))
    for place in np.ndindex(times.shape):
        began = time.process_time()
        how(sources[place[1]])
        times[place] = time.process_time() - began
    return 1000 * np.median(times, axis=0)


def main(path: str) -> None:
    photo = Image.open(path).convert("RGB")
    frames = [photo.resize(size) for size in ((640, 480), (1920, 1080))]
    print(f"The large JPEG has {len(as_jpeg(frames[1])) // 1000} kB.")
    for size in (112, 224):
        for name, form in FORMS.items():
            small, large = milliseconds(Preprocessing(size), [form(each) for each in frames])
            print(f"{size} px, {name:9}: {small:4.1f} and {large:4.1f} ms, {large - small:+.1f}")


if __name__ == "__main__":
    main(sys.argv[1])
