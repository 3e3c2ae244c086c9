"""An export that also returns what reaches its caps, which its final boxes do not show."""

from copy import deepcopy

import onnx

from deploytool.boxes.outputs import CAP_OUTPUTS
from deploytool.graph.builder import DOMAIN
from deploytool.graph.merge import FUNCTION_NAME as MERGE
from deploytool.graph.methods import FUNCTION_NAMES
from deploytool.graph.targets.efficientnms import OPERATOR
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.fused import FUSED_NAMES
from deploytool.spec.suppression import Cap

SUPPRESSING = ("NonMaxSuppression", OPERATOR, *FUNCTION_NAMES.values(), *FUSED_NAMES.values())
# The second input of each of these nodes holds a score above 0 for each row that the cap let through.
CAP_BEFORE: dict[str, Cap] = {**dict.fromkeys(SUPPRESSING, "max_candidates"), MERGE: "max_det"}


def with_cap_outputs(export: OnnxModel) -> OnnxModel:
    """Returns a copy with the scores that enter its NMS, and any merge, as outputs named by `CAP_OUTPUTS`."""
    model = deepcopy(export.proto)
    scores = {
        CAP_BEFORE[node.op_type]: node.input[1]
        for node in model.graph.node
        if node.op_type in CAP_BEFORE and node.name.startswith(f"{DOMAIN}/")
    }
    for cap, tensor in scores.items():
        model.graph.node.append(onnx.helper.make_node("Identity", [tensor], [CAP_OUTPUTS[cap]]))
        model.graph.output.append(
            onnx.helper.make_tensor_value_info(CAP_OUTPUTS[cap], onnx.TensorProto.FLOAT, None)
        )
    # An export that needs emulation has run already, so that is allowed.
    return OnnxModel(export.label, model, export.files, allow_emulated=True)
