"""Checking a fixed-size file in OpenCV, which reads some graphs wrongly with no error."""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from afield.config.sizes import height_width
from afield.errors import AfieldError
from afield.exporters.agreement import drawn_images
from afield.inference.backends.onnx import OnnxClassifier

_TOLERANCE = 1e-3
_CURE = "so nothing was written. Upgrade OpenCV, or export without --fixed-size."
# In a process of its own, since OpenCV crashes on some graphs.
_PROGRAM = """
import sys, cv2, numpy as np
folder, *names = sys.argv[1:]
print(cv2.__version__, flush=True)
network = cv2.dnn.readNetFromONNX(np.fromfile(f"{folder}/model.onnx", np.uint8))
network.setInput(cv2.dnn.blobFromImage(np.load(f"{folder}/image.npy")))
np.savez(f"{folder}/outputs.npz", *network.forward(names))
"""


def check_opencv(content: bytes, exported: OnnxClassifier) -> str | None:
    """Raise unless OpenCV gives every output rightly. Returns its version, if it is installed."""
    if not find_spec("cv2"):
        return None
    names = [each.name for each in exported.session.get_outputs()]
    (image,) = drawn_images(1, *height_width(exported.preprocessing.size))
    with TemporaryDirectory() as folder:
        Path(folder, "model.onnx").write_bytes(content)
        np.save(Path(folder, "image.npy"), image)
        command = [sys.executable, "-P", "-c", _PROGRAM, folder, *names]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if not (version := result.stdout.partition("\n")[0]):
            return None  # It cannot be imported, as on a server that lacks libGL.
        if result.returncode:
            node = re.search(r"Node \[(\w+)", result.stderr)
            part = f"this model's operator {node[1]}" if node else "this model"
            raise AfieldError(f"OpenCV {version} cannot run {part}, {_CURE}")
        with np.load(Path(folder, "outputs.npz")) as outputs:
            found = list(outputs.values())
    for name, theirs, ours in zip(names, found, exported.run(names, [image]), strict=True):
        limit = _TOLERANCE * max(1, np.abs(ours).max())
        if theirs.size != ours.size or not np.abs(theirs.ravel() - ours.ravel()).max() <= limit:
            raise AfieldError(f"OpenCV {version} computes this model's {name} wrongly, {_CURE}")
    return version
