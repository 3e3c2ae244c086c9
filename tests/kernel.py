"""The `plugin` target's graph, with the real kernel in place of its node."""

from functools import lru_cache

import onnx
import onnx_graphsurgeon as gs
import onnxruntime
import pytest
import torch

from deploytool.spec.fused import FUSED_NAMES, KernelSettings

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # on the CPU, Triton's interpreter runs it
METHOD_OF = {name: method for method, name in FUSED_NAMES.items()}


def part(content, inputs, outputs):
    graph = gs.import_onnx(onnx.load_from_string(content))
    tensors = graph.tensors()
    for name, dtype in (inputs | outputs).items():
        tensors[name].dtype = dtype
    for name in inputs:
        tensors[name].inputs.clear()
    graph.inputs, graph.outputs = [tensors[name] for name in inputs], [tensors[name] for name in outputs]
    return onnxruntime.InferenceSession(
        gs.export_onnx(graph.cleanup()).SerializeToString(), providers=["CPUExecutionProvider"]
    )


@lru_cache(maxsize=32)
def around_the_kernel(content):
    pytest.importorskip("triton")
    from deploytool.plugins.pytorch import launch

    graph = onnx.load_from_string(content).graph
    (node,) = (node for node in graph.node if node.op_type in METHOD_OF)
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    settings = KernelSettings(*(attributes[name] for name in KernelSettings._fields))
    head, kept = {"head": "float32"}, dict(zip(node.output[1:3], ["float32", "int32"], strict=True))
    before = part(content, head, dict(zip(node.input, ["float32", "float32", "int32"], strict=True)))
    results = zip(graph.output, ["int32", "float32", "float32", "int32"], strict=True)
    after = part(content, head | kept, {output.name: dtype for output, dtype in results})

    def run(raw):
        inputs = [torch.from_numpy(each).to(DEVICE) for each in before.run(None, {"head": raw})]
        counts, scores, rows = (
            each.cpu().numpy() for each in launch(*inputs, METHOD_OF[node.op_type], settings)
        )
        assert counts[:, 0].tolist() == (scores > 0).sum(1).tolist()
        assert not rows[scores == 0].any()
        return after.run(None, {"head": raw, **dict(zip(kept, (scores, rows), strict=True))})

    return run
