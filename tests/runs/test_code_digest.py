import hashlib
import importlib
import inspect
import linecache
import sys

import pytest

from afield.methods.registry import find_method
from afield.runs.code_digest import code_digest
from afield.runs.provenance import changed_inputs, input_digests
from afield.runs.settings import resolve_settings

FILES = {
    "mine.py": '''
import own_helpers
import torch.nn.functional as F
from afield.methods.erm import ERM
from own_helpers import SCALE

WEIGHT = 0.1
TABLE = {}
TABLE["key"] = 7

def penalty(x):
    return WEIGHT * own_helpers.square(x) * SCALE * TABLE["key"]

def unused():
    return 11

class Base(ERM):
    offset = 13

class Mine(Base):
    """A docstring."""

    def updates(self, batch):
        from own_package.late import late
        seed = F.relu(penalty(late(batch)))  # A comment.
        yield seed

for seed in (0, 1):
    pass
''',
    "own_helpers.py": "SCALE = 3\ndef square(x): return x ** 2\ndef other(): return 17\n",
    "own_package/late.py": "from . import deep\ndef late(x): return deep.VALUE\n",
    "own_package/deep.py": "VALUE = 19\n",
}


@pytest.fixture
def method(tmp_path, monkeypatch):
    (tmp_path / "own_package").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def method(old="", new=""):
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (tmp_path / name).write_text(text.replace(old, new))
        linecache.clearcache()
        importlib.invalidate_caches()
        return f"{tmp_path}/mine.py:Mine"

    yield method
    sys.modules.pop("own_helpers", None)


@pytest.mark.parametrize(
    ("old", "new", "seen"),
    [
        ("WEIGHT * ", "WEIGHT + ", True),
        ("0.1", "0.2", True),
        ("= 7", "= 8", True),
        ("13", "14", True),
        ("SCALE = 3", "SCALE = 4", True),
        ("** 2", "** 3", True),
        ("19", "20", True),
        ("torch.nn.functional as", "torch as", True),
        ("A comment.", "Another.\n\n", False),
        ("A docstring.", "Another.", False),
        ('["key"]', "[ 'key' ]", False),
        ("11", "12", False),
        ("17", "18", False),
        ("(0, 1)", "(0, 1, 2)", False),
    ],
)
def test_only_code_that_the_method_reaches_counts(old, new, seen, method):
    before = code_digest(find_method(method()))
    assert (code_digest(find_method(method(old, new))) != before) == seen
    assert "own_package" not in sys.modules


def test_a_run_that_stored_its_classs_text_is_still_compared_by_that(method):
    def digests(*change):
        return input_digests(resolve_settings({"method": method(*change)}), None)

    text = inspect.getsource(find_method(method()))
    stored = {"method's code": hashlib.sha256(text.encode()).hexdigest()}
    assert changed_inputs(stored, digests()) == []
    assert changed_inputs(stored, digests("relu", "gelu")) == ["method's code"]
