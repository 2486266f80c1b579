"""Choosing among GPUs, with torch's view of them replaced."""

from contextlib import nullcontext

import pytest
import torch
from torch.testing import assert_close

import afield
from afield.models.architectures.alexnet import AlexNet
from afield.runtime.devices import choose_device, full_float32, repeatable
from afield.runtime.distributed import backend_for
from afield.studies.sweep.workers import local_devices

CUDA = torch.device("cuda")


@pytest.fixture
def install(monkeypatch):
    def install(*cards, driver=True):
        for name, function in {
            "is_available": lambda: driver,
            "device_count": lambda: len(cards),
            "current_device": lambda: 0,
            "get_device_capability": lambda at: cards[at if isinstance(at, int) else 0],
            "get_device_name": lambda at: "Tesla V100",
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90a", "sm_120", "compute_120"],
        }.items():
            monkeypatch.setattr(torch.cuda, name, function)

    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    return install


@pytest.mark.parametrize(
    ("card", "driver", "cause"),
    [((8, 0), False, "driver is too old"), ((7, 0), True, "no kernels for the Tesla V100")],
)
def test_a_gpu_that_cannot_run_is_passed_over_or_refused(card, driver, cause, install, caplog):
    install(card, driver=driver)
    assert choose_device("auto").type == "cpu" and cause in caplog.text
    assert local_devices(None, 2) == [None, None]
    with pytest.raises(afield.AfieldError, match=cause):
        choose_device("cuda")


def test_only_gpus_with_kernels_get_runs(install):
    install((7, 0), (8, 9), (10, 0), (9, 0), (13, 0))
    assert choose_device("auto") == torch.device("cuda:1")
    assert local_devices(None, None) == ["cuda:1", "cuda:3", "cuda:4"]


def test_gloo_stands_in_where_there_is_no_nccl(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    assert backend_for(CUDA) == "gloo"


def test_tf32_is_turned_off_and_given_back():
    cudnn = torch.backends.cudnn
    with full_float32(CUDA), full_float32(CUDA):
        assert not cudnn.allow_tf32 and cudnn.conv.fp32_precision != "tf32"
    assert cudnn.allow_tf32 and cudnn.conv.fp32_precision == "tf32"


@pytest.mark.parametrize("side", [2, 6, 9])
def test_alexnets_repeatable_pooling_is_adaptive_pooling(side, monkeypatch):
    maps, network = torch.randn(2, 3, side, side + 1), object.__new__(AlexNet)
    vars(network)["avgpool"] = pool = torch.nn.AdaptiveAvgPool2d((6, 6))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert_close(network._pool(maps), pool(maps))


def test_an_operation_that_cannot_repeat_is_named(monkeypatch):
    monkeypatch.setattr(torch.random, "fork_rng", lambda *_, **__: nullcontext())
    monkeypatch.setattr(torch, "use_deterministic_algorithms", lambda *_, **__: None)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    with pytest.raises(afield.AfieldError, match="needs put_, which"), repeatable(CUDA, True, None):
        raise RuntimeError("put_ does not have a deterministic implementation, but you set")
