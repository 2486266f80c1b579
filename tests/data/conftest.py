import socket

import pytest
from data.making import local_server

from afield.data import transfer


@pytest.fixture
def server(monkeypatch, tmp_path):
    """A local server, a cache of the test's own, and no way to any other host."""
    resolve = socket.getaddrinfo

    def only_local(host, *arguments, **options):
        if host != "127.0.0.1":
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_local)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "*")
    monkeypatch.setenv("AFIELD_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(transfer, "FIRST_PAUSE_SECONDS", 0)
    with local_server() as running:
        yield running
