"""Where a model runs, and in what precision."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from afield.errors import AfieldError, unknown_name


def choose_device(name: str) -> torch.device:
    """The named device, or for "auto" the best there is."""
    name = name.strip().lower()
    if name == "auto":
        mps = torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if mps else "cpu"
    kind, colon, number = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (colon and not number.isdecimal()):
        raise unknown_name("device", name, ["auto", "cpu", "cuda", "cuda:0", "mps"])
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.mps.device_count()}[kind]
    if int(number or 0) >= present:
        raise AfieldError(
            f"There is no device '{name}': PyTorch sees {present} of that kind. Use --device auto."
        )
    return torch.device(kind, int(number)) if kind == "cuda" and number else torch.device(kind)


def choose_precision(name: str, device: torch.device, plain_loss: bool = False) -> str:
    """Resolve "auto". Emulated bfloat16 is slower than float32, so only the real thing counts.

    float16 is chosen only for a `plain_loss`: gradients that a method takes itself are not scaled.
    """
    if name != "auto":
        return name
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        if not native and plain_loss and torch.cuda.get_device_capability(device) >= (7, 0):
            return "float16"
    else:
        native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return "bfloat16" if native else "float32"


def batches_ahead(device: torch.device) -> int:
    """How many batches to prefetch. On a CPU, that would only take cores from the model."""
    return 0 if device.type == "cpu" else 2


@contextmanager
def repeatable(device: torch.device, exact: bool, threads: int | None) -> Iterator[None]:
    """Choose kernels that repeat, and give the host program its generators and switches back."""
    cudnn = torch.backends.cudnn
    switches = cudnn.benchmark, cudnn.deterministic
    was_exact = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    host_threads = torch.get_num_threads()
    forked = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(forked, device_type=device.type), torch.enable_grad():
        cudnn.benchmark, cudnn.deterministic = False, True
        if threads:
            torch.set_num_threads(threads)
        if exact := exact and device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        try:
            yield
        finally:
            cudnn.benchmark, cudnn.deterministic = switches
            if threads:
                torch.set_num_threads(host_threads)
            if exact:
                torch.use_deterministic_algorithms(was_exact, warn_only=warned_only)
