"""A run's ONNX export beside afield itself: equal labels, and the time for one decoded image.

python benchmarks/onnx_latency.py RUN IMAGES
"""

import json
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import torch

import afield
from afield.inference.prediction import expand_images


def timed(function, *arguments):
    began = time.perf_counter()
    return function(*arguments), time.perf_counter() - began


def main(run, images):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    with TemporaryDirectory() as folder:
        afield.export(run, path := Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(path, options)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    model = afield.load(run, device="cpu")
    pixels = [np.asarray(afield.read_image(path)) for path in expand_images(images)]
    own = [timed(model.predict, each) for each in pixels]
    exported = [timed(session.run, None, {"image": each[None]}) for each in pixels]
    same = [
        answer.label == classes[probabilities.argmax()]
        for ((answer,), _), ((probabilities,), _) in zip(own, exported, strict=True)
        if answer.confidence > 0.5
    ]
    print(f"The same label for {sum(same)} of the {len(same)} images above 0.5 confidence.")
    for name, results in (("afield", own), ("onnxruntime", exported)):
        print(f"{name}: {1000 * median(seconds for _, seconds in results):.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
