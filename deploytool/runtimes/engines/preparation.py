"""From an ONNX file to the graph that an engine is built from."""

import shlex
from dataclasses import dataclass

import onnx

from deploytool.errors import InputError
from deploytool.graph.audit import differences, find_nms
from deploytool.graph.half import in_precision
from deploytool.graph.load import describe
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import under_contract
from deploytool.graph.strip import without_postprocessing
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.contract import Contract
from deploytool.spec.engine import Backend
from deploytool.spec.frozen import flag
from deploytool.spec.head import Head
from deploytool.spec.suppression import TENSORRT_TOPK_LIMIT
from deploytool.spec.targets import Target, beyond_limit, require_room
from deploytool.spec.tensors import OUTPUT_NAMES, PACKED_NAMES, Precision, Shape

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
    require_one_input(source)
    contract, proto = source.contract, source.proto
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


def require_one_input(model: Model) -> None:
    if others := [each.name for each in model.inputs if each is not model.input]:
        raise InputError(
            f"'{model.label}' also takes '{others[0]}', and deploytool gives an engine only the image",
            hint="export it with --embed-preprocess, which works that input out in the graph",
        )


def _lowered_again(source: OnnxModel, contract: Contract) -> onnx.ModelProto:
    spec = contract.suppression
    if setting := beyond_limit(contract.target, spec):
        reason = f"its {flag(setting)} is above TensorRT's limit of {TENSORRT_TOPK_LIMIT} candidates"
        raise export_again(source, contract, reason)
    require_room(contract.target, contract.head, contract.outputs)
    rows = {output.name: output.shape[1:2] for output in source.outputs}
    network = without_postprocessing(source.proto, contract.head)
    found = find_nms(source.flow, source.outputs)
    # The contract would silently undo an edit of the graph.
    if (
        network is None
        or any(any(differences(node.settings, spec)) for node in found if node.final)
        or rows.get(PACKED_NAMES[0] if contract.outputs == "packed" else OUTPUT_NAMES[1]) != (spec.max_det,)
        or (contract.outputs == "tensors" and tuple(rows)[:4] != OUTPUT_NAMES)
    ):
        raise export_again(source, contract)
    facts = head_facts(network, contract)
    # Exporters leave stale sizes behind, so only a fixed image makes the number of anchors certain.
    fixed = all(isinstance(size, int) for size in source.input.shape[1:])
    return under_contract(network, facts if fixed else HeadFacts(facts.head), contract).model


def head_facts(network: onnx.ModelProto, contract: Contract) -> HeadFacts:
    """At the contract's input size."""
    first = describe(network.graph.output)[0]
    head = contract.head if contract.head.outputs else contract.head.as_one_table(first.name)
    return HeadFacts(head, _anchors(head, first.shape, contract), size=contract.input_size)


def _anchors(head: Head, first_output: Shape, contract: Contract) -> int | None:
    if head.has_grid and contract.input_size:
        return sum(head.anchors_by_level(contract.input_size))
    axes = head.axes[0] if head.axes else "BCN" if head.channel_axis == 1 else "BNC"
    anchors = first_output[axes.index("N")] if len(first_output) == len(axes) else None
    return anchors if isinstance(anchors, int) else None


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
    setting = beyond_limit(target, contract.suppression)
    cap = f" {flag(setting)} {TENSORRT_TOPK_LIMIT}" if setting else ""
    return InputError(
        f"cannot lower '{source.label}' again for --target {target}: {reason}",
        hint=f"{shlex.join(words)} --target {target}{cap}",
    )
