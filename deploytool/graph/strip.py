"""Taking deploytool's own nodes off a model again."""

from collections.abc import Iterable
from copy import deepcopy

import numpy as np
import onnx
import onnx_graphsurgeon as gs

from deploytool.graph.builder import DOMAIN
from deploytool.graph.surgery import export_like
from deploytool.spec.contract import METADATA_KEY
from deploytool.spec.head import Head, Size
from deploytool.spec.tensors import PACKED_NAMES, PROTOTYPES

TABLE, IMAGE_SIZE, SPARSE_HEAD = (f"{DOMAIN}/{name}" for name in ("table", "image_size", "sparse_head"))
MOVED_ASIDE = f"{DOMAIN}/source/"  # before the name of a tensor whose own an input or output has taken


def sparse_head_in(model: onnx.ModelProto) -> int | None:
    """The place of its `If`, which is known by its branch's name: other tools rename nodes."""
    places = (place for place, node in enumerate(model.graph.node) if node.op_type == "If")
    return next(
        (
            place
            for place in places
            if any(each.g.name == SPARSE_HEAD for each in model.graph.node[place].attribute)
        ),
        None,
    )


def as_dense(source: onnx.ModelProto) -> onnx.ModelProto:
    """With a sparse head's dense branch in place of its `If`, as if it had never been optimised."""
    model = with_dense_branch(source)
    return source if model is source else export_like(source, gs.import_onnx(model))


def with_dense_branch(source: onnx.ModelProto) -> onnx.ModelProto:
    """Does the same, but leaves in the nodes that only the sparse branch needed."""
    place = sparse_head_in(source)
    if place is None:
        return source
    model = deepcopy(source)
    nodes, graph = source.graph.node, model.graph
    branch = next(
        (each.g for each in nodes[place].attribute if each.name == "else_branch"), onnx.GraphProto()
    )
    links = (
        onnx.helper.make_node("Identity", [inner.name], [outer], outer)
        for inner, outer in zip(branch.output, nodes[place].output, strict=False)
    )
    del graph.node[place:]
    graph.node.extend([*branch.node, *links, *nodes[place + 1 :]])
    known = {each.name for each in graph.initializer}
    graph.initializer.extend(each for each in branch.initializer if each.name not in known)
    graph.value_info.extend(branch.value_info)
    return model


def without_postprocessing(source: onnx.ModelProto, head: Head) -> onnx.ModelProto | None:
    """The network, with its own inputs and the head's outputs. None if the graph was rewritten."""
    graph = gs.import_onnx(onnx.shape_inference.infer_shapes(as_dense(source)))
    ours, theirs = ([node for node in graph.nodes if _is_ours(node) == wanted] for wanted in (True, False))
    if not all(tensor.inputs and _is_ours(tensor.inputs[0]) for tensor in graph.outputs):
        return None
    taken = _made_by(theirs, (tensor for node in ours for tensor in node.inputs))
    names = head.output_names or list(taken)[:1]
    if {*taken} != {*names} or any(tensor.dtype is None for tensor in taken.values()):
        return None
    if embedded := _made_by(ours, (tensor for node in theirs for tensor in node.inputs)):
        if not any(tensor.name.startswith(MOVED_ASIDE) for tensor in embedded.values()):
            return None
        graph.inputs = sorted(embedded.values(), key=lambda tensor: not tensor.name.startswith(MOVED_ASIDE))
    graph.outputs = [taken[name] for name in names]
    for node in ours:
        node.inputs, node.outputs = [], []
    graph.nodes = theirs
    for tensor in graph.tensors().values():
        tensor.name = tensor.name.removeprefix(MOVED_ASIDE)
    model = export_like(source, graph)
    onnx.helper.set_model_props(
        model, {entry.key: entry.value for entry in source.metadata_props if entry.key != METADATA_KEY}
    )
    return model


def postprocessing_of(source: onnx.ModelProto, output: str, size: Size | None) -> onnx.ModelProto:
    """The other half: a model that takes the table, which may be the network's `output` itself."""
    graph = gs.import_onnx(onnx.shape_inference.infer_shapes(as_dense(source)))
    tensors = graph.tensors()
    for tensor in tensors.values():
        if isinstance(tensor, gs.Variable):
            tensor.shape = None
    start = next(tensors[name] for name in (TABLE, MOVED_ASIDE + output, output) if name in tensors)
    start.dtype = np.dtype(np.float32) if start.dtype is None else start.dtype
    start.inputs.clear()
    if size and IMAGE_SIZE in tensors:
        tensors[IMAGE_SIZE].inputs.clear()
        tensors[IMAGE_SIZE].to_constant(np.array(size[::-1], np.int64))
    graph.inputs = [start]
    graph.outputs = [each for each in graph.outputs if each.name not in (PROTOTYPES, PACKED_NAMES[1])]
    return export_like(source, graph)


def _is_ours(node: gs.Node) -> bool:
    return bool(node.name.startswith(f"{DOMAIN}/"))


def _made_by(nodes: Iterable[gs.Node], tensors: Iterable[gs.Tensor]) -> dict[str, gs.Tensor]:
    """Those of the tensors that one of the nodes makes, by their names in the source."""
    made = {tensor.name for node in nodes for tensor in node.outputs}
    return {
        tensor.name.removeprefix(MOVED_ASIDE): tensor
        for tensor in tensors
        if tensor.name and tensor.name in made
    }
