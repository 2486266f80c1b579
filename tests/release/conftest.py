import json
import shutil
from pathlib import Path

import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.json"))
assert RELEASES, "The pinned releases are missing."


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request, tmp_path, monkeypatch):
    """What a release recorded. The test runs in a copy of its files, whose paths are relative."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))
    monkeypatch.setenv("AFIELD_HOME", str(tmp_path / "home"))
    read = {path.stem: json.loads(path.read_text()) for path in request.param.glob("*.json")}
    return read.pop("expected") | read
