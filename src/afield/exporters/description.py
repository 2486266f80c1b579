"""The JSON file beside an ONNX file: what a program in any language needs to use it."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from afield.config.sizes import height_width
from afield.inference.backends.onnx import OnnxClassifier
from afield.inference.pooling import TilePooling
from afield.targets import MultiLabelTarget
from afield.version import __version__

FORMAT_VERSION = 1
_COLOUR = (200, 120, 40)  # Unlike a grey, it shows when red and blue are swapped.
_TYPES = {"tensor(float)": "float32", "tensor(uint8)": "uint8", "tensor(int64)": "int64"}
_TYPES["tensor(bool)"] = "bool"


def description_path(file: Path) -> Path:
    """With both suffixes, since users and runs have a model.json or config.json of their own."""
    return file.with_name(f"{file.name}.json")


def describe(model: OnnxClassifier) -> str:
    """The file's text. It is ASCII, so that no reader need know its encoding."""
    height, width = height_width(model.preprocessing.size)
    target, session = model.target, model.session
    plain = np.full((height, width, 3), _COLOUR, np.uint8)
    (logits,) = model.run(["logits"], [plain])
    rule = model.rule and {k: x for k, x in model.rule.to_json().items() if k != "about"}
    if isinstance(target, MultiLabelTarget):
        rule = {"thresholds": dict(zip(model.classes, np.ravel(target.thresholds), strict=True))}
    document = {
        "format_version": FORMAT_VERSION,
        "afield_version": __version__,
        "model_id": model.model_id,
        "precision": model.precision,
        "classes": model.classes,
        "multi_label": target.multi_label,
        "input": {
            "name": session.get_inputs()[0].name,
            **_tensor(session.get_inputs()[0]),
            "layout": "NCHW" if model.fixed_size else "NHWC",
            "channel_order": "RGB",
            "range": [0, 255],
        },
        "preprocessing": {
            "width": width,
            "height": height,
            "resize": "antialiased bilinear, with no crop",
            "resize_in_graph": not model.fixed_size,
            "normalization_in_graph": True,
            "intensity": model.preprocessing.intensity,
            "channels": model.preprocessing.channels or None,
        },
        **({"tiles": _tiles(pooling)} if (pooling := model.metadata.pooling) else {}),
        "outputs": {each.name: _tensor(each) for each in session.get_outputs()},
        "temperature": model.temperature,
        "rule": rule,
        "self_test": {"rgb": _COLOUR, "logits": logits[0].tolist()},
    }
    return json.dumps(document, indent=2) + "\n"


def _tiles(pooling: TilePooling) -> dict[str, Any]:
    return asdict(pooling.tiling) | {
        "batch": "all the tiles of one image, evenly spaced from edge to edge",
        "top": pooling.top,
        "background": pooling.background,
    }


def _tensor(port: Any) -> dict[str, Any]:
    """A dimension of any length is null."""
    shape = [each if isinstance(each, int) else None for each in port.shape]
    return {"dtype": _TYPES[port.type], "shape": shape}
