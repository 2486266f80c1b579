import pytest
from data.making import local_server

from afield.data import transfer


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A local server, and a cache of the test's own."""
    monkeypatch.setenv("AFIELD_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(transfer, "FIRST_PAUSE_SECONDS", 0)
    with local_server() as running:
        yield running
