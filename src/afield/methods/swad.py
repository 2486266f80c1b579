"""SWAD (Cha et al., 2021): ERM, with the weights averaged over the valley of the validation loss.

The averaging belongs to the trainer, so any method can have it: `--set average.kind=swad`.
"""

from afield.methods.erm import ERM


class SWAD(ERM):
    prefers = {"average.kind": "swad", "train.eval_every": None}
