"""Compare results with a release's, allowing for the last digits of another CPU."""

import json
import re
from pathlib import Path

import pytest

# Timings, advice in prose, and intervals, whose method may improve.
_UNPINNED = re.compile(r"seconds|problems|warnings|format_version|\w*interval")
_CHANGELOG = Path(__file__).parents[2] / "CHANGELOG.md"
_TOLERANCE = 1e-3


def read_json(path):
    return json.loads(Path(path).read_text())


def assert_matches(actual, expected, where=""):
    """`actual` has all of `expected`, and may have more keys."""
    if isinstance(expected, dict):
        for key in (key for key in expected if not _UNPINNED.fullmatch(key)):
            if key not in actual and is_announced(key):
                continue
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


def is_announced(name):
    """Whether CHANGELOG.md has `name` in backticks, or a pattern for it such as `section.*`."""
    spans = re.findall(r"`([^`]+)`", _CHANGELOG.read_text("utf-8"))
    words = {word for span in spans for word in re.findall(r"[\w.*-]+", span)}
    words |= {word.removeprefix("afield.") for word in words}
    return name in words or f"{name.rpartition('.')[0]}.*" in words
