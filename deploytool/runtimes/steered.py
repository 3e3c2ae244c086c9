"""An export with a sparse head, made to take the path that it is told to."""

from copy import deepcopy
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from deploytool.graph.builder import DOMAIN
from deploytool.graph.strip import sparse_head_in
from deploytool.runtimes.ort import OnnxModel

PATH = f"{DOMAIN}/sparse"


class Steered(OnnxModel):
    sparse = True

    def __init__(self, label: str, source: onnx.ModelProto) -> None:
        model, place = deepcopy(source), sparse_head_in(source)
        assert place is not None
        model.graph.node[place].input[0] = PATH
        # With a default, it does not count as an input of the model.
        model.graph.input.append(onnx.helper.make_tensor_value_info(PATH, onnx.TensorProto.BOOL, []))
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(True), PATH))
        super().__init__(label, model)

    def feed(self, tensor: NDArray[Any]) -> dict[str, NDArray[Any]]:
        return {**super().feed(tensor), PATH: np.array(self.sparse)}
