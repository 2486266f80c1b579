"""The device, processes and progress display of a piece of work."""

from dataclasses import dataclass, field

import torch

from afield.progress import Progress
from afield.runtime.distributed import Distributed


@dataclass(frozen=True)
class Runtime:
    """Where work runs. `workers` is the number of decoding threads; None chooses it."""

    device: torch.device
    progress: Progress = field(default_factory=Progress)
    distributed: Distributed = field(default_factory=Distributed)
    workers: int | None = None
