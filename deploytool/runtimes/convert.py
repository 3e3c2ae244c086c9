"""From PyTorch to ONNX, with PyTorch's own exporters."""

import io
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch

from deploytool.errors import InputError
from deploytool.graph.opset import opset_of
from deploytool.runtimes.ort import OnnxModel
from deploytool.runtimes.packages import require
from deploytool.runtimes.pytorch import TorchModel, flatten, foreign_code

AXIS_NAMES = {0: "batch", 2: "height", 3: "width"}
TRACER_OPSET, NEWEST_TRACER_OPSET = 17, 20  # 17 is the newest that TensorRT 8.6 reads
PROGRAM_OPSET = 18  # the oldest that torch.export's translator writes


class _Flat(torch.nn.Module):
    """Returns a plain tuple of tensors, which is all that ONNX can."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.model = module
        self.training = False

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(flatten(self.model(images)).values())


def to_onnx(
    model: TorchModel, shape: Sequence[int], free_axes: Sequence[int], opset: int | None
) -> OnnxModel:
    """Tracing comes first: it is faster, and takes the Python that detector heads are written in."""
    if model.input_type == torch.bfloat16:
        raise InputError(
            f"'{model.label}' computes in bf16, whose layers ONNX Runtime cannot run on the CPU",
            hint="export the model after .float(); the bf16 one can still be the reference of verify",
        )
    example = torch.zeros(*shape, dtype=model.input_type)
    axes = {axis: AXIS_NAMES[axis] for axis in free_axes}
    module = model.prepare_for_export(dynamic=2 in axes)
    scripted = isinstance(module, torch.jit.ScriptModule)
    if scripted and opset and opset > NEWEST_TRACER_OPSET:
        raise InputError(
            f"PyTorch exports TorchScript only up to opset {NEWEST_TRACER_OPSET}",
            hint=f"--opset {NEWEST_TRACER_OPSET}",
        )
    if model.program or (opset and opset > NEWEST_TRACER_OPSET):
        proto = _translate(model, model.program or _Flat(module), example, axes, opset or PROGRAM_OPSET)
    else:
        try:
            proto = _trace(model, module if scripted else _Flat(module), example, axes, opset or TRACER_OPSET)
        except InputError:
            if scripted or (opset and opset < PROGRAM_OPSET):
                raise
            proto = _translate(model, _Flat(module), example, axes, opset or PROGRAM_OPSET)
    onnx.helper.set_model_props(proto, dict(model.metadata))
    return OnnxModel(model.label, proto, model.files)


def _trace(
    model: TorchModel, module: torch.nn.Module, example: torch.Tensor, axes: Mapping[int, str], opset: int
) -> onnx.ModelProto:
    buffer: Any = io.BytesIO()
    with (
        foreign_code(f"PyTorch cannot export '{model.label}' to ONNX", hint="another --opset"),
        torch.no_grad(),
    ):
        torch.onnx.export(
            module,
            (example,),
            buffer,
            dynamo=False,
            opset_version=opset,
            input_names=["images"],
            output_names=_output_names(model),
            dynamic_axes={"images": dict(axes)} if axes else None,
        )
    return onnx.load_model_from_string(buffer.getvalue())


def _output_names(model: TorchModel) -> list[str]:
    """The keys of a dictionary say what its tensors are, as DETR's `logits` and `pred_boxes` do."""
    keyed = all(name.partition(".")[0] not in ("output", "images") for name in model.output_names)
    return model.output_names if keyed and model.output_names else ["output0"]


def _translate(
    model: TorchModel,
    source: torch.nn.Module | torch.export.ExportedProgram,
    example: torch.Tensor,
    axes: Mapping[int, str],
    opset: int,
) -> onnx.ModelProto:
    require("onnxscript", f"'{model.label}'")
    if 0 in axes and len(example) == 1:
        example = torch.cat([example, example])  # torch.export takes a size of 1 for a constant
    with foreign_code(f"PyTorch cannot export '{model.label}' to ONNX", hint="another --opset"):
        program = torch.onnx.export(
            source,
            () if model.program else (example,),
            dynamo=True,
            opset_version=opset,
            output_names=None if _output_names(model) == ["output0"] else _output_names(model),
            input_names=["images"],
            dynamic_shapes=(dict(axes),) if axes and not model.program else None,
            verbose=False,
        )
    assert program is not None
    proto: onnx.ModelProto = program.model_proto
    if opset_of(proto) != opset:
        raise InputError(
            f"PyTorch cannot export '{model.label}' with opset {opset}", hint=f"--opset {opset_of(proto)}"
        )
    # Debugging notes hold paths of this machine, which must not ship or change the bytes.
    graph = proto.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
    return proto
