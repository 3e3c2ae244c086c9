"""From an ONNX file to the graph that an engine is built from."""

import shlex
from dataclasses import dataclass

import onnx

from deploytool.errors import InputError
from deploytool.graph.audit import differences, find_nms
from deploytool.graph.half import in_precision
from deploytool.graph.load import describe
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import embed_contract, splice
from deploytool.graph.strip import without_postprocessing
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.contract import Contract, read_contract
from deploytool.spec.engine import Backend
from deploytool.spec.suppression import TENSORRT_TOPK_LIMIT
from deploytool.spec.targets import Target
from deploytool.spec.tensors import OUTPUT_NAMES, Precision

# The first is the one to lower to. TensorRT-RTX has no NMS layer and no plugins.
BUILDABLE: dict[Backend, tuple[Target, ...]] = {
    "tensorrt": ("tensorrt", "efficientnms", "portable", "plugin"),
    "rtx": ("portable",),
}


@dataclass(frozen=True)
class Prepared:
    graph: OnnxModel
    contract: Contract | None
    lowered_from: Target | None


def prepare(
    source: OnnxModel, backend: Backend, target: Target | None = None, precision: Precision | None = None
) -> Prepared:
    contract, proto = read_contract(source.metadata, source.label), source.proto
    if target and target not in BUILDABLE[backend]:
        raise InputError(
            f"--backend {backend} cannot build --target {target}",
            hint=f"--target {' or '.join(BUILDABLE[backend])}",
        )
    if target and contract is None:
        raise InputError(
            f"--target needs a contract, and '{source.label}' has none",
            hint=f"deploytool export MODEL -o OUT.onnx --target {target}",
        )
    lowered_from = None
    if contract and contract.target not in ([target] if target else BUILDABLE[backend]):
        lowered_from = contract.target
        contract = contract.model_copy(update={"target": target or BUILDABLE[backend][0]})
        proto = _lowered_again(source, contract)
    graph = OnnxModel(source.label, in_precision(proto, precision, source.label), source.files)
    return Prepared(graph, contract, lowered_from)


def _lowered_again(source: OnnxModel, contract: Contract) -> onnx.ModelProto:
    spec = contract.suppression
    if spec.max_candidates > TENSORRT_TOPK_LIMIT:
        reason = f"it has more candidates than TensorRT's limit of {TENSORRT_TOPK_LIMIT}"
        raise export_again(source, contract, reason)
    network = without_postprocessing(source.proto)
    found = find_nms(source.flow, source.outputs)
    # The contract would silently undo an edit of the graph.
    if (
        network is None
        or any(any(differences(node.settings, spec)) for node in found if node.final)
        or tuple(output.name for output in source.outputs) != OUTPUT_NAMES
        or source.outputs[1].shape[1:] != (spec.max_det, 4)
    ):
        raise export_again(source, contract)
    (head,) = describe(network.graph.output)
    anchors = head.shape[3 - contract.head.channel_axis] if len(head.shape) == 3 else None
    # Exporters leave stale sizes behind, so only a fixed image makes the number of anchors certain.
    fixed = all(isinstance(size, int) for size in source.input.shape[1:])
    facts = HeadFacts(contract.head, anchors if fixed and isinstance(anchors, int) else None)
    model = splice(network, head.name, facts, contract.target, spec).model
    embed_contract(model, contract)
    return model


def export_again(
    source: OnnxModel, contract: Contract, reason: str = "it or its contract was edited after the export"
) -> InputError:
    path, target = source.files[0], contract.target
    words = [
        "deploytool",
        "export",
        str(path),
        "-o",
        str(path.with_stem(f"{path.stem}-{target}")),
        "--replace",
    ]
    cap = f" --max-candidates {TENSORRT_TOPK_LIMIT}" * (
        contract.suppression.max_candidates > TENSORRT_TOPK_LIMIT
    )
    return InputError(
        f"cannot lower '{source.label}' again for --target {target}: {reason}",
        hint=f"{shlex.join(words)} --target {target}{cap}",
    )
