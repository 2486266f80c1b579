"""The `train`, `optim`, `average`, `head` and `tiles` sections of the settings."""

from dataclasses import dataclass
from typing import Literal

from afield.config.options import setting
from afield.data.loading.sampling import Sampling


@dataclass(frozen=True)
class TrainSettings:
    """The length, batch size and hardware of a run."""

    seed: int = setting(0, "Random seed, also of the data split", at_least=0, below=2**32)
    steps: int | None = setting(None, "Length of the run; overrides epochs", at_least=0)
    epochs: float | None = setting(
        None, "Length in passes over the sources, in place of steps; with neither, 1", above=0
    )
    batch_size: int = setting(
        32, "Images per source and step (per step when pooled)", at_least=1, at_most=65536
    )
    sampling: Sampling = setting(
        "balanced", "Passes over each source, draws with replacement, or passes over all pooled"
    )
    balance_classes: bool = setting(
        False, "Oversample each source's rarer classes, up to ten times"
    )
    max_domains: int = setting(8, "Max sources in one step", at_least=1)
    slice_size: int | None = setting(
        None, "Micro-batch size for gradient accumulation (ERM on a CPU)", at_least=3
    )
    eval_every: int | None = setting(None, "Steps between validations", at_least=1)
    evaluations: int | None = setting(
        None, "Number of validations, in place of eval_every; with neither, 1", at_least=1
    )
    eval_first: bool = setting(False, "Validate after step 1 and count on from it, like DomainBed")
    select: Literal["accuracy", "loss", "last"] = setting(
        "accuracy", "Which validation figure chooses the checkpoint"
    )
    track_holdout: bool = setting(
        False, "Record held-out accuracy at each validation, for reports. It chooses nothing"
    )
    precision: Literal["auto", "float32", "bfloat16", "float16"] = setting(
        "auto", "auto is bfloat16 where the hardware has it, and else float16 for ERM on CUDA"
    )
    threads: int | None = setting(
        None, "PyTorch's CPU threads, on which the last digits depend", at_least=1, at_most=1024
    )
    exact: bool = setting(False, "On CUDA, use only kernels that repeat to the bit (slower)")
    device: str = setting("auto", "auto, cpu, cuda, cuda:N or mps", affects_result=False)
    workers: int | None = setting(
        None, "Threads that decode images", at_least=0, at_most=256, affects_result=False
    )
    checkpoint_seconds: float = setting(
        300, "Max seconds between checkpoints", at_least=0, affects_result=False
    )
    tensorboard: bool = setting(False, "Log to RUN/tensorboard", affects_result=False)


@dataclass(frozen=True)
class OptimSettings:
    """The optimizer and its schedule."""

    name: Literal["adamw", "adam", "sgd"] = setting("adamw", "adam and sgd couple the decay")
    lr: float | None = setting(
        None,
        "Learning rate; unset, 0.002 of the pretrained weights' typical size, up to 1e-4",
        at_least=0,
    )
    fresh_lr: float | None = setting(
        None, "Learning rate of randomly initialised layers; unset, lr", at_least=0
    )
    weight_decay: float = setting(0.0, "Weight decay", at_least=0)
    decay_vectors: bool = setting(True, "Decay biases and norm scales too")
    momentum: float = setting(0.9, "SGD's momentum", at_least=0, below=1)
    schedule: Literal["constant", "cosine", "step"] = setting(
        "constant", "step cuts the rate tenfold at 80% of the run"
    )
    warmup: float = setting(0.0, "Fraction of the run for linear warmup", at_least=0, below=1)
    clip: float | None = setting(None, "Max gradient norm", above=0)


@dataclass(frozen=True)
class AverageSettings:
    """Weight averaging."""

    kind: Literal["none", "uniform", "ema", "swad"] = setting("none", "How weights are averaged")
    start: float = setting(0.25, "uniform, ema: fraction of the run left out", at_least=0, below=1)
    decay: float = setting(0.99, "ema: decay", at_least=0, below=1)
    optimum_patience: int = setting(3, "swad: validations that confirm the start (Ns)", at_least=1)
    overfit_patience: int = setting(6, "swad: bad validations that end the run (Ne)", at_least=1)
    tolerance: float = setting(0.3, "swad: rise of the loss that counts as bad (r)", at_least=0)
    batch_norm_batches: int = setting(
        500, "swad: batches on which unfrozen batch norm is estimated again", at_least=1
    )


@dataclass(frozen=True)
class HeadSettings:
    """Linear probing before fine-tuning (LP-FT), and refitting the head after it."""

    fit: bool = setting(False, "LP-FT: fit the head on frozen features before the first step")
    images: int = setting(500, "Images for that fit; at least ten per class are used", at_least=1)
    penalty: float = setting(1e-3, "Its L2 penalty, on features of total variance 1", above=0)
    whiten: float = setting(
        0.0,
        "Strength of within-class whitening; above 0, also refit at the end",
        at_least=0,
    )
    views: int = setting(250, "Augmented images added when fitting a whitened head", at_least=0)


@dataclass(frozen=True)
class TileSettings:
    """Scoring large images tile by tile."""

    size: int | None = setting(
        None, "Side of a tile, in the image's own pixels; unset, whole images", at_least=8
    )
    overlap: float = setting(
        0.0, "Least fraction of a tile that the next one shares", at_least=0, at_most=0.75
    )
    top: int | None = setting(
        None, "Best tiles that are averaged; 0 is all; unset, by cross-validation", at_least=0
    )
    skip_empty: bool = setting(True, "Leave out tiles of one colour, and a slide's bare glass")
    magnification: float | None = setting(
        None, "At which slides are read; unset, that of the training slides", above=0
    )
    annotations: bool = setting(True, "Let the data's boxes or masks mark the tiles")
    budget: int = setting(
        0, "Max source tiles for trying them where images shrink over eightfold", at_least=0
    )
    max_tiles: int = setting(
        500_000, "Max tiles of all the training images", at_least=1, affects_result=False
    )
