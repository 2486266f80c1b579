"""A method's pass over all the training images."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from afield.data.loading.sampling import Sampler
from afield.data.loading.threads import chunks
from afield.inference.extract import evaluating, scoring_order, to_input
from afield.inference.scoring import Loader
from afield.methods.contract import Method


class SourceImages:
    """The contract's `TrainingImages`. A run's processes share a pass, and all get its rows."""

    def __init__(self, method: Method, loader: Loader, sampler: Sampler) -> None:
        self.method, self.loader, self.sampler = method, loader, sampler
        self.steps_per_epoch = sampler.steps_for(1)

    def map(self, function: Callable[[Tensor], Tensor]) -> tuple[np.ndarray, np.ndarray]:
        runtime, spec = self.loader.runtime, self.method.backbone.spec
        images, distributed = np.unique(np.concatenate(self.sampler.pools)), runtime.distributed
        batches = list(chunks(images.tolist(), scoring_order(self.method, 0)[1]))
        own = []
        with runtime.progress.task("Passing over the sources", len(images)) as advance:
            for read, pixels in self.loader.pixels(batches[distributed.rank :: distributed.size]):
                with evaluating(self.method):
                    rows = function(to_input(pixels, spec, runtime.device))
                own.append((self.sampler.ids_of(read), rows.float().cpu().numpy()))
                advance(len(read) * distributed.size)
        done = [batch for share in distributed.gather(own) for batch in share]
        ids, found = map(np.concatenate, zip(*sorted(done, key=lambda x: x[0][0]), strict=True))
        return ids, found
