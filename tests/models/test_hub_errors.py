"""What the Hub's refusals and a damaged cache say, against a local stand-in for the Hub."""

import hashlib
import http.server
import json
import re
import threading
from pathlib import Path

import huggingface_hub.constants
import pytest
import safetensors.torch
import timm
import torch

import afield

REFUSALS = {
    "gated": (401, "GatedRepo"),
    "test_vit": (403, "GatedRepo"),
    "no": (401, "RepoNotFound"),
}


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """Every repository but those in REFUSALS holds a test_resnet with these weights."""
    state = timm.create_model("test_resnet").state_dict()
    files = {
        "config.json": json.dumps({"architecture": "test_resnet", "pretrained_cfg": {}}).encode(),
        "model.safetensors": safetensors.torch.save(state),
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            _, _, repository, *_, name = self.path.split("/")
            found = (200, "") if name in files else (404, "EntryNotFound")
            status, code = REFUSALS.get(repository.partition(".")[0], found)
            content = files[name] if status == 200 else b""
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", hashlib.sha256(content).hexdigest())
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *arguments):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}"
    for name, value in {
        "ENDPOINT": address,
        "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }.items():
        monkeypatch.setattr(huggingface_hub.constants, name, value)
    huggingface_hub.close_session()  # An earlier one may go through a proxy.
    yield state
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("lab/gated", "is a gated"), ("test_vit", "is a gated"), ("lab/no", "shows no model")],
)
def test_a_refusal_says_how_to_log_in(name, cause, weights):
    with pytest.raises(afield.AfieldError, match=f"{cause}.*hf auth login"):
        afield.create_model(name)


@pytest.mark.parametrize("name", ["lab/model", "test_resnet"])
def test_a_truncated_download_is_named_and_deleting_it_is_the_cure(name, weights, tmp_path):
    afield.create_model(name)
    (link,) = tmp_path.rglob("snapshots/*/model.safetensors")
    content = link.read_bytes()
    link.resolve().chmod(0o644)
    link.write_bytes(content[:-100])
    with pytest.raises(afield.AfieldError, match="downloaded again") as raised:
        afield.create_model(name)
    Path(re.search(r"delete (\S+) and", str(raised.value))[1]).unlink()
    assert torch.equal(afield.create_model(name).conv1[0].weight, weights["conv1.0.weight"])
