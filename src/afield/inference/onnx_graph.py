"""Writing ONNX nodes as function calls."""

from typing import Any

import numpy as np
from onnx import ModelProto, helper, numpy_helper

OPSET = 18  # The first whose Resize has antialiasing.
ONNXRUNTIME = "com.microsoft"  # The domain of onnxruntime's own operators.
IR_VERSION = 8


class Graph:
    """Appends nodes to a model. Inputs are tensors' names, or constants as numbers or arrays."""

    def __init__(self, model: ModelProto | None = None, prefix: str = "afield") -> None:
        if model is None:
            model = helper.make_model(
                helper.make_graph([], "afield", [], []),
                opset_imports=[helper.make_opsetid("", OPSET)],
                ir_version=IR_VERSION,
            )
        self.model, self._prefix, self._count = model, prefix, 0

    def __call__(self, operator: str, *inputs: Any, output: str = "", **attributes: Any) -> str:
        """Add a node, and return the name of its output."""
        return self._add([output or self._name(operator)], operator, inputs, **attributes)[0]

    def several(self, count: int, operator: str, *inputs: Any, **attributes: Any) -> list[str]:
        """Add a node that has `count` outputs."""
        return self._add(
            [self._name(operator) for _ in range(count)], operator, inputs, **attributes
        )

    def constant(self, value: Any) -> str:
        """Store a constant. Floats become float32."""
        array, name = np.asarray(value), self._name("constant")
        array = array.astype(np.float32) if array.dtype.kind == "f" else array
        self.model.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def _add(
        self, outputs: list[str], operator: str, inputs: tuple, domain: str = "", **attributes: Any
    ) -> list[str]:
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        node = helper.make_node(
            operator, names, outputs, self._name(operator), domain=domain, **attributes
        )
        self.model.graph.node.append(node)
        if all(each.domain != domain for each in self.model.opset_import):
            self.model.opset_import.append(helper.make_opsetid(domain, 1))
        return outputs

    def _name(self, kind: str) -> str:
        self._count += 1
        return f"{self._prefix}_{kind}_{self._count}"
