"""Conditional CAD (Ruan et al., 2022): CAD with each image's softmax over its own class."""

from torch import Tensor

from afield.methods.cad import CAD


class CondCAD(CAD):
    def compared(self, labels: Tensor) -> Tensor:
        return super().compared(labels) & (labels[:, None] == labels)
