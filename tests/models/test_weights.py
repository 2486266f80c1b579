import argparse
import hashlib
import http.server
import io
import os
import threading
from functools import partial

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

import afield
from afield.models import repository
from afield.models.create import create_backbone
from afield.models.pretrained_spec import find_pretrained_spec
from afield.models.settings import ConvTranSettings, ModelSettings


@pytest.fixture(scope="module")
def state():
    torch.manual_seed(0)
    return timm.create_model("test_resnet").state_dict()


def load(path, name="test_resnet", **options):
    return afield.create_model(name, 5, weights=path, **options)


def prefixed(state):
    return {f"module.{key}": tensor for key, tensor in state.items()}


def zeroed(state):
    return {key: torch.zeros_like(tensor) for key, tensor in state.items()}


CONTAINERS = {
    "bare": lambda state: state,
    "model": lambda state: {"model": state},
    "state_dict": lambda state: {"state_dict": prefixed(state), "epoch": 3},
    "ema first": lambda state: {
        "state_dict": zeroed(state),
        "state_dict_ema": prefixed(state),
        "args": argparse.Namespace(lr=0.1),
        "metric": np.float64(81.7),
    },
    "no head or counters": lambda state: {
        key: tensor for key, tensor in state.items() if not key.startswith("fc.") and tensor.ndim
    },
}


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_loads(container, zipped, state, tmp_path):
    content = CONTAINERS[container](state)
    torch.save(content, tmp_path / "w.pth.tar", _use_new_zipfile_serialization=zipped)
    assert torch.equal(load(tmp_path / "w.pth.tar").conv1[0].weight, state["conv1.0.weight"])


def test_content_decides_the_format(state, tmp_path):
    safetensors.torch.save_file(state, tmp_path / "really-safetensors.pth")
    with (tmp_path / "really-torch.safetensors").open("wb") as file:
        torch.save(state, file)
    for path in tmp_path.iterdir():
        assert torch.equal(load(path).conv1[0].weight, state["conv1.0.weight"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda s: s.pop("bn1.weight"), r"1 missing \(bn1.weight\)"),
        (lambda s: s.update(extra=torch.ones(1)), r"1 unexpected \(extra\)"),
        (lambda s: s.update({"bn1.bias": torch.ones(3)}), r"another shape \(bn1.bias \[3\]"),
        (lambda s: s.update({"bn1.bias": s["bn1.bias"] / 0}), "NaN or infinity, in bn1.bias"),
        (lambda s: s.clear(), "no named tensors"),
    ],
)
@pytest.mark.parametrize("name", ["test_resnet", "convtran:test_resnet"])
def test_weights_that_do_not_fit_are_refused_by_name(name, change, cause, state, tmp_path):
    change(changed := dict(state))
    torch.save(changed, tmp_path / "w.pth")
    with pytest.raises(afield.AfieldError, match=cause):
        load(tmp_path / "w.pth", name)


def test_pickled_code_is_refused_and_not_run(state, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": state, "extra": Payload()}, tmp_path / "w.pth")
    with pytest.raises(afield.AfieldError, match="could run code"):
        load(tmp_path / "w.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"", b"<html>quota</html>", b"PK\x03\x04 cut short"])
def test_other_files_are_refused(content, tmp_path):
    (tmp_path / "w.pth").write_bytes(content)
    with pytest.raises(afield.AfieldError, match=r"w\.pth: it is damaged"):
        load(tmp_path / "w.pth")


def test_positions_are_resampled_in_the_plane(tmp_path):
    state = afield.create_model("vit_micro", image_size=64).state_dict()
    state["pos_embed"][0, 0] = 99
    state["pos_embed"][0, 1:] = torch.arange(8.0).repeat_interleave(8).unsqueeze(1)
    torch.save(state, tmp_path / "w.pth")
    table = load(tmp_path / "w.pth", "vit_micro", image_size=32).pos_embed[0, :, 0].detach()
    assert table[0] == 99
    rows = torch.tensor([0.5, 2.5, 4.5, 6.5]).repeat_interleave(4)
    assert torch.allclose(table[1:], rows, atol=0.15)


def test_a_size_between_patches_is_rounded_with_a_warning(caplog):
    assert create_backbone(ModelSettings("vit_micro", image_size=30)).spec.image_size == 32
    assert "Using 32 pixels, not 30" in caplog.text


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serve a file in place of a backbone's published one. Returns the list of requests."""
    requests, site = [], tmp_path / "site"
    site.mkdir()

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_message(self, *arguments):
            requests.append(self.path)

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=site))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("AFIELD_HOME", str(tmp_path / "home"))

    def publish(name, content, sha256=None):
        torch.save(content, buffer := io.BytesIO())
        (site / "w.pth").write_bytes(buffer.getvalue())
        digest = sha256 or hashlib.sha256(buffer.getvalue()).hexdigest()[:8]
        url = f"http://127.0.0.1:{server.server_port}/w.pth"
        monkeypatch.setitem(repository.PUBLISHED, name, repository.PublishedFile(url, digest))
        return requests

    yield publish
    server.shutdown()
    server.server_close()


@pytest.fixture
def hub_is_down(monkeypatch, tmp_path):
    import huggingface_hub.constants

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.mark.parametrize(
    ("name", "file", "entry", "key"),
    [
        ("restran18", "resnet18_ibn_b", None, "layer1.1.IN.weight"),
        ("t2t_vit_14", "t2t_vit_14", "state_dict_ema", "tokens_to_token.attention1.w"),
        ("deit_small_patch16_224", "deit_small_patch16_224.fb_in1k", "model", "cls_token"),
    ],
)
def test_published_weights_are_downloaded_once(name, file, entry, key, publish, hub_is_down):
    state = afield.create_model(file, pretrained=False).state_dict()
    state[key] = torch.rand_like(state[key])
    requests = publish(file, {entry: state} if entry else state)
    for _ in range(2):
        model = afield.create_model(name, 7, image_size=64)
        assert torch.equal(getattr(model, "trunk", model).state_dict()[key], state[key])
    assert requests == ["/w.pth"]


def test_a_wrong_hash_is_refused_with_the_cure(publish, state, tmp_path):
    publish("resnet18_ibn_b", state, sha256="00000000")
    with pytest.raises(afield.AfieldError, match="--weights FILE"):
        afield.create_model("resnet18_ibn_b")
    assert not (tmp_path / "home/weights/w.pth").exists()


@pytest.mark.parametrize(
    ("name", "cure"),
    [
        ("test_resnet", "--weights FILE"),
        ("facebook/dinov2-small", "--backbone FOLDER"),
        ("restrn18", "Did you mean 'restran18'"),
        ("resnet18.a1_in1", "Did you mean 'resnet18.a1_in1k'"),
        ("./no/such/folder", "does not exist"),
    ],
)
def test_there_is_no_silent_random_start(name, cure, hub_is_down):
    with pytest.raises(afield.AfieldError, match=cure):
        afield.create_model(name)


@pytest.mark.parametrize(
    ("name", "size", "warns"),
    [
        *[("vit_base_patch16_siglip_224", 112, True), ("vit_base_patch16_siglip_224", 256, False)],
        *[("vit_small_patch14_dinov2", 112, False), ("vit_small_patch14_dinov2", 28, True)],
        *[("resnet18", 112, False), ("resnet18", 64, True), ("resnet18", 512, True)],
    ],
)
def test_a_size_far_from_the_backbones_own_gets_a_warning(caplog, name, size, warns):
    find_pretrained_spec(name, ConvTranSettings()).warn_of_size(size)
    assert ("much less accurate" in caplog.text) == warns
