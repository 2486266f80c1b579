"""After training: what the sources say of a model's confidence, and then the held-out scores."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from afield.data.splits.split import Split
from afield.inference.model_file import ModelMetadata
from afield.inference.novelty import FeatureStatistics
from afield.inference.scoring import Answers, Outputs, judge, run_over
from afield.methods.contract import Method
from afield.metrics.calibration import fit_temperature
from afield.progress import Progress
from afield.seeds import stream
from afield.training.head import even_sample
from afield.training.loader import Loader

_MOST_VALIDATION_IMAGES = 3000
_LEAST_IMAGES, _LEAST_PER_CLASS = 300, 5
_EMBEDDING_WIDTH = 64


def calibrate(
    method: Method, card: ModelMetadata, loader: Loader, split: Split, progress: Progress
) -> tuple[ModelMetadata, dict[str, Answers]]:
    """The card with a temperature and a reference, and the answers on source validation.

    The reference takes training images as well where there are few validation images.
    """
    classes, rng = len(card.classes), stream("calibration")
    share = _MOST_VALIDATION_IMAGES / max(sum(map(len, split.validation.values())), 1)
    validation = {
        domain: np.sort(rng.permutation(indices)[: int(np.ceil(share * len(indices)))])
        for domain, indices in split.validation.items()
    }
    lacking = max(_LEAST_IMAGES, _LEAST_PER_CLASS * classes) - sum(map(len, validation.values()))
    training = even_sample(split.train, loader.labels, max(lacking, 0), rng)

    def outputs(parts: Mapping[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        def both(batch: Outputs, labels: Tensor) -> Tensor:
            return torch.cat([batch.logits, batch.features], dim=1)

        return run_over(method, both, loader, parts, progress, "Calibrating")

    validated = outputs(validation)
    everything = [*validated.values(), *outputs(training).values()]
    indices, rows = (np.concatenate(column) for column in zip(*everything, strict=True))
    labels, count = loader.labels[indices], sum(len(each) for each, _ in validated.values())
    temperature = loader.distributed.on_main(
        lambda: fit_temperature(rows[:count, :classes], labels[:count])
    )
    reference = loader.distributed.on_main(
        lambda: FeatureStatistics.fit(rows[:, classes:], labels, classes)
    )

    answers = {}
    for domain, (scored, own) in validated.items():
        logits, features = torch.from_numpy(own).tensor_split([classes], dim=1)
        truth = loader.labels[scored]
        judged = judge(logits / temperature, torch.from_numpy(truth), embed(features))
        answers[domain] = Answers.of(scored, truth, judged.numpy())
    return replace(card, temperature=temperature, reference=reference), answers


def embed(features: Tensor) -> Tensor:
    """A short random projection: it keeps distances, and a large domain's rows fit in memory."""
    shape = features.shape[1], _EMBEDDING_WIDTH
    return features @ torch.from_numpy(stream("embed").standard_normal(shape, np.float32)).to(
        features
    )
