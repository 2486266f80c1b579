"""Compare results with a release's, allowing for the last digits of another CPU."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

# Timings, and advice in prose.
_UNPINNED = ("seconds", "problems")
_TOLERANCE = 1e-3


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_matches(actual, expected, where=""):
    """`actual` has all of `expected`, and may have more keys."""
    if isinstance(expected, dict):
        for key in (key for key in expected if key not in _UNPINNED):
            assert key in actual, f"{where}/{key} is gone"
            assert_matches(actual[key], expected[key], f"{where}/{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), where
        for index, (one, other) in enumerate(zip(actual, expected, strict=True)):
            assert_matches(one, other, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=_TOLERANCE, abs=1e-4), where
    else:
        assert actual == expected, where


def assert_same_settings(actual, expected):
    for title, section in expected.items():
        assert {key: actual[title][key] for key in section} == section, title


def assert_same_weights(actual, expected):
    actual, expected = load_file(actual), load_file(expected)
    for name, tensor in expected.items():
        found = actual[name]
        if name.endswith("qkv.bias"):
            # The keys' bias has no true gradient, so Adam moves it by rounding noise.
            found, tensor = (each.view(3, -1)[::2] for each in (found, tensor))
        # A few steps move the backbone by about 1e-4. The rest is fitted, and far larger.
        atol = 2e-6 if name.startswith("backbone.") else _TOLERANCE * float(tensor.abs().max())
        torch.testing.assert_close(found, tensor, rtol=0, atol=atol, msg=f"{name}: {{}}".format)


def assert_same_run(folder, expected):
    """The run in `folder` has the release's settings, loss curve, scores and weights."""
    folder = Path(folder)
    lines = (folder / "results.jsonl").read_text().splitlines()
    assert_matches([json.loads(line) for line in lines], expected["records"], "records")
    assert_matches(read_json(folder / "summary.json"), expected["summary"], "summary")
    assert_same_weights(folder / "model.safetensors", expected["weights"])
    assert_same_settings(read_json(folder / "config.json")["settings"], expected["settings"])
