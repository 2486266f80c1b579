"""Where a model runs, and in what precision."""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from afield.errors import AfieldError, unknown_name

log = logging.getLogger(__name__)


def choose_device(name: str) -> torch.device:
    """The named device, or for "auto" the best that works."""
    name = name.strip().lower()
    if name == "auto":
        if gpus := usable_gpus():
            name = "cuda" if torch.cuda.current_device() in gpus else f"cuda:{gpus[0]}"
        else:
            name = "mps" if torch.backends.mps.is_available() else "cpu"
            if torch.cuda.device_count():
                log.warning(f"The GPU is not used. {_why_unusable(0)}")
    kind, colon, number = name.partition(":")
    if kind not in ("cpu", "cuda", "mps") or (colon and not number.isdecimal()):
        raise unknown_name("device", name, ["auto", "cpu", "cuda", "cuda:0", "mps"])
    present = {"cpu": 1, "cuda": torch.cuda.device_count(), "mps": torch.mps.device_count()}[kind]
    if int(number or 0) >= present:
        raise AfieldError(
            f"There is no device '{name}': PyTorch sees {present} of that kind. Use --device auto."
        )
    if kind == "cuda":
        index = int(number or (torch.cuda.is_available() and torch.cuda.current_device()))
        if index not in usable_gpus():
            raise AfieldError(f"The device '{name}' cannot be used. {_why_unusable(index)}")
    return torch.device(kind, int(number)) if kind == "cuda" and number else torch.device(kind)


def usable_gpus() -> list[int]:
    """The GPUs that this PyTorch can run on. `device_count` also counts those that it cannot."""
    if not torch.cuda.is_available():
        return []
    return [index for index in range(torch.cuda.device_count()) if _has_kernels(index)]


def _has_kernels(index: int) -> bool:
    """Machine code serves the later GPUs of its generation, and PTX all later GPUs."""
    own = torch.cuda.get_device_capability(index)
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not built or any(  # ROCm names its GPUs otherwise.
        (int(major), int(minor)) <= own and (kind == "compute" or int(major) == own[0])
        for kind, major, minor in built
    )


def _why_unusable(index: int) -> str:
    fix = "install a PyTorch build that suits it, from https://pytorch.org/get-started"
    if not torch.cuda.is_available():
        return (
            f"CUDA {torch.version.cuda} does not start, most likely because the NVIDIA driver is "
            f"too old. Update the driver, or {fix}. Or pass --device cpu."
        )
    major, minor = torch.cuda.get_device_capability(index)
    return (
        f"This PyTorch has no kernels for the {torch.cuda.get_device_name(index)} (compute "
        f"capability {major}.{minor}). To use it, {fix}. Or pass --device cpu."
    )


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
        native = device.type == "cpu" and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return "bfloat16" if native else "float32"


def batches_ahead(device: torch.device) -> int:
    """How many batches to prefetch. On a CPU, that would only take cores from the model."""
    return 0 if device.type == "cpu" else 2


@contextmanager
def full_float32(device: torch.device) -> Iterator[None]:
    """cuDNN rounds float32 convolutions to TF32's ten bits, unless it is told not to."""
    cudnn: Any = torch.backends.cudnn
    if device.type != "cuda" or cudnn.conv.fp32_precision != "tf32":
        yield
        return
    # torch refuses to read this older switch once it disagrees with the newer ones. It sets them.
    recurrent, cudnn.allow_tf32 = cudnn.rnn.fp32_precision, False
    try:
        yield
    finally:
        cudnn.allow_tf32, cudnn.rnn.fp32_precision = True, recurrent


@contextmanager
def repeatable(device: torch.device, exact: bool, threads: int | None) -> Iterator[None]:
    """Choose kernels that repeat, and give the host program its generators and switches back."""
    cudnn = torch.backends.cudnn
    switches = cudnn.benchmark, cudnn.deterministic
    was_exact = torch.are_deterministic_algorithms_enabled()
    warned_only = torch.is_deterministic_algorithms_warn_only_enabled()
    host_threads = torch.get_num_threads()
    forked = [] if device.type == "cpu" else [device]
    with (
        torch.random.fork_rng(forked, device_type=device.type),
        torch.enable_grad(),
        full_float32(device),
    ):
        cudnn.benchmark, cudnn.deterministic = False, True
        if threads:
            torch.set_num_threads(threads)
        if exact := exact and device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        try:
            yield
        except RuntimeError as error:
            operation, found, _ = str(error).partition(" does not have a deterministic")
            if not (found and exact):
                raise
            raise AfieldError(
                f"This model needs {operation}, which does not repeat to the bit on CUDA. "
                "Leave out train.exact and pass --overwrite, or use --device cpu."
            ) from error
        finally:
            cudnn.benchmark, cudnn.deterministic = switches
            if threads:
                torch.set_num_threads(host_threads)
            if exact:
                torch.use_deterministic_algorithms(was_exact, warn_only=warned_only)
