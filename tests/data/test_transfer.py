import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from data.making import noise, write

from afield.data.transfer import fetch_file
from afield.errors import AfieldError
from afield.home import cache_folder

CONTENT = noise(0, 200).tobytes()
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def fetch(server, tmp_path):
    server.files["/file"] = CONTENT
    return lambda **options: fetch_file(f"{server.url}/file", tmp_path / "in/file", **options)


def test_a_file_is_fetched_once(fetch, server):
    for checksum in (SHA256, SHA256[:8].upper(), None):
        assert fetch(sha256=checksum).read_bytes() == CONTENT
    assert fetch(md5=hashlib.md5(CONTENT).hexdigest()).read_bytes() == CONTENT
    assert len(server.requests) == 1


def test_a_damaged_copy_is_fetched_again(fetch, tmp_path):
    write(tmp_path / "in/file", CONTENT[:-1])
    assert fetch(sha256=SHA256).read_bytes() == CONTENT


def test_a_broken_connection_is_resumed(fetch, server):
    server.faults = ["cut", 503, "cut"]
    assert fetch().read_bytes() == CONTENT
    ranges = [None, "bytes=60000-", "bytes=60000-", "bytes=90000-"]
    assert [wanted for _, wanted in server.requests] == ranges


def test_a_later_call_resumes(fetch, server, tmp_path):
    server.faults = ["cut", 503, 503, 503, 503]
    with pytest.raises(AfieldError, match="503"):
        fetch()
    assert not (tmp_path / "in/file").exists()
    assert fetch().read_bytes() == CONTENT
    assert server.requests[-1] == ("/file", "bytes=60000-")


def test_a_server_without_ranges_starts_again(fetch, server):
    server.faults = ["cut", "no ranges"]
    assert fetch().read_bytes() == CONTENT


@pytest.mark.parametrize("stale", [b"part of another file", bytes(len(CONTENT) + 1)], ids=len)
def test_a_stale_part_is_thrown_away(fetch, tmp_path, stale):
    write(tmp_path / "in/.file.download", stale)
    assert fetch(sha256=SHA256).read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("content", "fault", "message"),
    [
        (b"other bytes", None, "checksum is"),
        (b"\n<!DOCTYPE html><html>Quota exceeded</html>", None, "web page"),
        (b"x", 404, "404"),
        (b"x", "huge", "limit of 32 GiB"),
    ],
)
def test_a_lasting_failure_is_not_retried(fetch, server, tmp_path, content, fault, message):
    server.files["/file"], server.faults = content, [fault]
    with pytest.raises(AfieldError, match=f"Cannot download {server.url}/file: .*{message}"):
        fetch(sha256=SHA256)
    assert len(server.requests) == 1
    assert {path.name for path in (tmp_path / "in").iterdir()} <= {".file.lock"}


def test_an_unknown_host_fails_at_once(server, tmp_path, caplog):
    with pytest.raises(AfieldError, match="cannot be resolved"):
        fetch_file("http://afield.invalid/file", tmp_path / "file")
    assert "Trying again" not in caplog.text


def test_an_unwritable_target(fetch, tmp_path):
    write(tmp_path / "in", "a file, not a folder")
    with pytest.raises(AfieldError, match="Cannot write"):
        fetch()


def test_simultaneous_callers_share_one_download(fetch, server):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: fetch(sha256=SHA256).read_bytes(), range(4)))
    assert results == [CONTENT] * 4
    assert len(server.requests) == 1


def test_the_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("AFIELD_HOME", str(tmp_path / "mine"))
    assert cache_folder() == tmp_path / "mine"
    monkeypatch.delenv("AFIELD_HOME")
    for name in ("XDG_CACHE_HOME", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(tmp_path))
    assert cache_folder() == tmp_path / "afield"
