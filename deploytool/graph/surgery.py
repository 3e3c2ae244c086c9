"""From graphsurgeon's form back to a model, without losing what graphsurgeon drops."""

from collections.abc import Sequence

import onnx
import onnx.inliner
import onnx_graphsurgeon as gs

from deploytool.graph.builder import DOMAIN

FIRST_IR_WITH_CONSTANTS = 4  # before it, every weight had to be an input too
FIRST_IR_WITH_FUNCTIONS = 8


def empty_model(passed: Sequence[onnx.ValueInfoProto], opset: int) -> onnx.ModelProto:
    """Its inputs are its outputs."""
    return onnx.helper.make_model_gen_version(
        onnx.helper.make_graph([], "postprocessing", passed, passed),
        opset_imports=[onnx.helper.make_opsetid("", opset)],
    )


def export_like(source: onnx.ModelProto, graph: gs.Graph) -> onnx.ModelProto:
    """The graph without its dead nodes, with the source's metadata and functions."""
    model: onnx.ModelProto = gs.export_onnx(graph.cleanup(recurse_subgraphs=False, recurse_functions=False))
    model.domain, model.model_version = source.domain, source.model_version
    model.doc_string = source.doc_string
    model.ir_version = max(model.ir_version, FIRST_IR_WITH_CONSTANTS)
    model.metadata_props.extend(source.metadata_props)
    model.graph.metadata_props.extend(source.graph.metadata_props)

    called = {node.op_type for node in model.graph.node if node.domain == DOMAIN}
    functions = {
        (each.domain, each.name, each.overload): each for each in (*model.functions, *source.functions)
    }
    kept = [each for each in functions.values() if each.domain != DOMAIN or each.name in called]
    del model.functions[:]
    model.functions.extend(kept)
    if kept:
        model.ir_version = max(model.ir_version, FIRST_IR_WITH_FUNCTIONS)
    for domain in sorted(
        {node.domain for node in model.graph.node} - {"", *(each.domain for each in model.opset_import)}
    ):
        model.opset_import.append(onnx.helper.make_opsetid(domain, 1))
    return model


def inlined(model: onnx.ModelProto, ours_too: bool) -> onnx.ModelProto:
    """With the bodies of functions in place of their calls."""
    chosen = [(each.domain, each.name) for each in model.functions if ours_too or each.domain != DOMAIN]
    return onnx.inliner.inline_selected_functions(model, chosen) if chosen else model
