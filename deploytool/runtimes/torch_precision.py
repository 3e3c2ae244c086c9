"""The precision that a PyTorch model really computes in, seen by watching the operators of one run."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from deploytool.spec.precision import coarsest, finest
from deploytool.spec.tensors import Precision

LAYER = re.compile(r"conv(?!ert)|linear(?!\dd)|::(addmm|mm)$|_mm$")
QUANTISER = re.compile("dequantize|fake_quant")
HALF_TYPES: dict[torch.dtype, Precision] = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class LayerWatch(TorchDispatchMode):
    """Notes the precision of every layer that runs while it is entered.

    Parameters would not do: some are never used, frozen and quantised modules have none, and autocast
    computes in another type than theirs.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.layers: list[Precision] = []
        self.first_weight_type: torch.dtype | None = None
        # For each tensor: what it was rounded to since the last layer.
        self._rounded = WeakIdKeyDictionary()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keeps PyTorch from importing its compiler, which takes seconds."""
        return False

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, operands = func.name().partition(".")[0], _tensors(args)
        if LAYER.search(name) and operands:
            self._note_layer(name, operands)
            return func(*args, **(kwargs or {}))
        result = func(*args, **(kwargs or {}))
        if operands:
            precision = "int8" if QUANTISER.search(name) else self._carried(operands)
            for tensor in _tensors([result]):
                self._rounded[tensor] = precision
        return result

    def _note_layer(self, name: str, operands: Sequence[torch.Tensor]) -> None:
        if name.startswith("quantized::"):  # its weights are packed in an object
            self.layers.append("fp16" if "fp16" in name else "int8")
            return
        matrices = [tensor for tensor in operands if tensor.ndim > 1] or operands
        self.first_weight_type = self.first_weight_type or matrices[-1].dtype
        self.layers.append(coarsest(map(self._precision, matrices)))

    def _carried(self, operands: Sequence[torch.Tensor]) -> Precision:
        """Returns the finest precision of the largest operands, so that scales and residuals do not count."""
        size = max(tensor.numel() for tensor in operands)
        return finest(self._precision(tensor) for tensor in operands if tensor.numel() == size)

    def _precision(self, tensor: torch.Tensor) -> Precision:
        if tensor.is_quantized or (tensor.element_size() == 1 and tensor.dtype != torch.bool):
            return "int8"
        rounded = self._rounded.get(tensor, "fp32")  # type: ignore[no-untyped-call]
        return coarsest([HALF_TYPES.get(tensor.dtype, "fp32"), rounded])


def _tensors(values: Sequence[Any]) -> list[torch.Tensor]:
    parts = (part for value in values for part in (value if isinstance(value, list | tuple) else [value]))
    return [part for part in parts if isinstance(part, torch.Tensor)]
