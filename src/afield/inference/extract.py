"""The one forward loop outside training: batches of pixels in, logits and features out."""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby, islice

import numpy as np
import timm
import torch
from torch import Tensor, nn

from afield.config.sizes import area
from afield.inference.cache import FeatureCache, cache_limit
from afield.inference.predictor import Batches, Tag
from afield.models.classifier import ClassifierModule
from afield.models.create import OWN_MODULE
from afield.models.spec import BackboneSpec
from afield.runtime.devices import batches_ahead
from afield.runtime.onednn import fast_linear, uses_onednn
from afield.runtime.tensors import to_device
from afield.seeds import stream
from afield.version import __version__

# Larger batches' tensors leave the caches, and the allocator maps them afresh for each layer.
_PIXELS_ON_CPU = 8 * 224**2
_PIXELS_ON_GPU = 128 * 224**2  # Enough to hide the cost of launching kernels.
_MOST_WAITING = 256  # Batches held back until their few misses fill a batch.
# A loaded model lacks the patch dropout that training had.
_INERT = ("Identity", "PatchDropout", "PatchDropoutWithIndices")

_Collect = Callable[[], tuple[np.ndarray, np.ndarray]]


def extract(
    model: ClassifierModule, batches: Batches[Tag], *, features: bool = True, cached: bool = False
) -> Iterator[tuple[Tag, np.ndarray, np.ndarray]]:
    """Each batch's tag, logits and features. A batch is a tag and height × width × 3 byte arrays.

    It may also be a tag and a tensor of normalised images, if it is not `cached`.

    Args:
        features: False spares a second pass through a method that has its own `forward`.
        cached: Use the feature cache, where it is possible and pays. The results are the same.
    """
    if cached and (cache := _cache_for(model)):
        for size, alike in groupby(batches, key=lambda batch: len(batch[1])):
            for tag, rows in _through_cache(model, alike, size, cache):
                with evaluating(model):
                    logits = model.head(to_device(rows, _device_of(model)))
                yield tag, logits.cpu().numpy(), rows
        return
    # A GPU is given the next batches before the oldest one is collected, so it never runs dry.
    started: deque[tuple[Tag, _Collect]] = deque()
    ahead = batches_ahead(_device_of(model))
    for tag, pixels in batches:
        started.append((tag, _start(model, pixels, features)))
        if len(started) > ahead:
            oldest, collect = started.popleft()
            yield oldest, *collect()
    yield from ((tag, *collect()) for tag, collect in started)


def scoring_order(model: ClassifierModule, count: int) -> tuple[Sequence[int], int]:
    """The order in which `count` images meet the model, and the size of its batches.

    Where an output depends on the batch, a fixed shuffle keeps a batch from being of one class.
    """
    if model.depends_on_batch:
        return stream("batch mates").permutation(count).tolist(), 64
    on_cuda = _device_of(model).type == "cuda"
    pixels, most = (_PIXELS_ON_GPU, 512) if on_cuda else (_PIXELS_ON_CPU, 32)
    return range(count), min(most, max(2, pixels // area(model.backbone.spec.image_size)))


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients, for the length of the block."""
    was_training = model.training
    try:
        with torch.no_grad(), fast_linear():
            model.eval()
            yield
    finally:
        model.train(was_training)


def to_input(pixels: Sequence[np.ndarray], spec: BackboneSpec, device: torch.device) -> Tensor:
    """Normalised images from height × width × 3 bytes, which alone travel to the device."""
    shape, pinned = (len(pixels), *pixels[0].shape), device.type == "cuda"
    staged = torch.empty(shape, dtype=torch.uint8, pin_memory=pinned)
    np.stack(pixels, out=staged.numpy())
    images = staged.to(device, non_blocking=pinned).permute(0, 3, 1, 2).contiguous()
    return normalise(images.float().div_(255), spec)


def normalise(images: Tensor, spec: BackboneSpec) -> Tensor:
    """Images from 0 to 1, normalised in place."""
    statistics = np.array([spec.mean, spec.std], np.float32)
    mean, std = to_device(statistics, images.device).view(2, 3, 1, 1)
    return images.sub_(mean).div_(std)


def _device_of(model: ClassifierModule) -> torch.device:
    return next(model.parameters()).device


def _start(
    model: ClassifierModule, pixels: Sequence[np.ndarray] | Tensor, wants_features: bool = True
) -> _Collect:
    """Queue a batch on the device. The function that it returns waits for that batch alone."""
    if not len(pixels):
        return lambda: (np.zeros((0, 0)), np.zeros((0, 0)))
    device, spec = _device_of(model), model.backbone.spec
    with evaluating(model):
        images = pixels if isinstance(pixels, Tensor) else to_input(pixels, spec, device)
        if model.ends_in_head():
            logits = model.head(features := model.features(images))
        else:
            logits = model(images)
            features = model.features(images) if wants_features else logits
    features = features if wants_features else features[:, :0]
    if device.type != "cuda":
        return lambda: (logits.cpu().numpy(), features.cpu().numpy())
    logits, features = (each.to("cpu", non_blocking=True) for each in (logits, features))
    copied = torch.cuda.current_stream(device).record_event()

    def collect() -> tuple[np.ndarray, np.ndarray]:
        copied.synchronize()
        return logits.numpy().copy(), features.numpy().copy()  # Pinned memory is scarce.

    return collect


def _through_cache(
    model: ClassifierModule, batches: Batches[Tag], size: int, cache: FeatureCache
) -> Iterator[tuple[Tag, np.ndarray]]:
    """The features of batches of one `size`. Misses are pooled into batches of that same size."""
    waiting: deque[tuple[Tag, list[list[np.ndarray]]]] = deque()
    missing: dict[bytes, tuple[np.ndarray, list[np.ndarray]]] = {}  # Pixels, and a cell to fill.

    def compute() -> None:
        keys = list(islice(missing, size))
        pixels, cells = zip(*map(missing.pop, keys), strict=True)
        _, rows = _start(model, [*pixels, *[pixels[0]] * (size - len(keys))])()
        cache.put(dict(zip(keys, rows, strict=False)))
        for cell, row in zip(cells, rows, strict=False):
            cell.append(row)

    def ready() -> Iterator[tuple[Tag, np.ndarray]]:
        while waiting and all(waiting[0][1]):
            tag, cells = waiting.popleft()
            yield tag, np.concatenate(cells)

    for tag, pixels in batches:
        if not size:
            yield tag, np.zeros((0, model.backbone.num_features), np.float32)
            continue
        keys = [cache.key(each, size) for each in pixels]
        found = cache.get(keys)
        cells = [
            [found[key]] if key in found else missing.setdefault(key, (each, []))[1]
            for key, each in zip(keys, pixels, strict=True)
        ]
        waiting.append((tag, cells))
        if len(missing) >= size or (missing and len(waiting) > _MOST_WAITING):
            compute()
        yield from ready()
    if missing:
        compute()
    yield from ready()


def _cache_for(model: ClassifierModule) -> FeatureCache | None:
    """None if the cache is off, or if a user's code has a part in the features.

    Also on a GPU, which computes features faster than the host can hash and look up their images.
    """
    if _device_of(model).type != "cpu":
        return None
    backbone = model.backbone
    modules = list(backbone.modules())
    hooks = [
        h for m in modules for h in (*m._forward_hooks.values(), *m._forward_pre_hooks.values())
    ]
    foreign = any(not str(getattr(each, "__module__", "")).startswith("afield.") for each in hooks)
    own_code = foreign or backbone.spec.architecture.family == OWN_MODULE or not model.is_plain()
    if own_code or not (limit := cache_limit()):
        return None
    hardware = torch.backends.cpu.get_cpu_capability(), torch.get_num_threads(), uses_onednn()
    description = (
        replace(backbone.spec, name="", pretraining=""),
        [name for each in modules if (name := type(each).__name__) not in _INERT],
        (backbone.autocast_dtype, torch.get_float32_matmul_precision()),
        hardware,
        (__version__, torch.__version__, timm.__version__),
    )
    digest = hashlib.sha256(repr(description).encode())
    for tensor in backbone.state_dict().values():
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy())
    return FeatureCache(digest.hexdigest(), limit)
