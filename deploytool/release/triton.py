"""The `config.pbtxt` with which Triton Inference Server serves an export."""

from collections.abc import Sequence
from pathlib import Path

from google.protobuf.text_encoding import CEscape

from deploytool.errors import InputError
from deploytool.files import real
from deploytool.ownership import is_sealed, require_replaceable
from deploytool.spec.contract import Contract
from deploytool.spec.engine import USUAL_LARGEST_BATCH
from deploytool.spec.tensors import TensorInfo


def require_config_path(path: Path, model: Path) -> None:
    """No input has that suffix, so none can be overwritten."""
    if real(path).suffix != ".pbtxt" or real(path) == real(model):
        raise InputError(f"'{path}' is no name for --triton-config", hint="FOLDER/config.pbtxt")
    require_replaceable(path, "an unedited config that export wrote", is_sealed)


def triton_config(inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo], contract: Contract) -> str:
    """It has no `name`, so Triton takes its folder's."""
    # Triton batches only if every tensor has a free batch as its first axis.
    batched = contract.outputs != "flat" and all(
        each.shape and isinstance(each.shape[0], str) for each in inputs
    )
    on_tensorrt = contract.target in ("tensorrt", "efficientnms", "plugin")

    def listed(tensors: Sequence[TensorInfo]) -> str:
        return ",\n".join(_tensor(each, batched) for each in tensors)

    return (
        f'platform: "{"tensorrt_plan" if on_tensorrt else "onnxruntime_onnx"}"\n'
        f"max_batch_size: {USUAL_LARGEST_BATCH * batched}\n"
        f"input [\n{listed(inputs)}\n]\n"
        f"output [\n{listed(outputs)}\n]\n" + "dynamic_batching { }\n" * batched
    )


def _tensor(tensor: TensorInfo, batched: bool) -> str:
    dims = ", ".join(str(size if isinstance(size, int) else -1) for size in tensor.shape[batched:])
    name, kind = CEscape(tensor.name.encode(), as_utf8=False), tensor.dtype.replace("float", "fp").upper()
    return f'  {{ name: "{name}" data_type: TYPE_{kind} dims: [ {dims} ] }}'
