"""SWAD (Cha et al., 2021): ERM, with the weights averaged over the valley of the validation loss.

The averaging belongs to the trainer, so any method can have it: `--set average.kind=swad`.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

from afield.methods.erm import ERM


class SWAD(ERM):
    prefers: ClassVar[Mapping[str, Any]] = {"average.kind": "swad", "train.eval_every": None}
