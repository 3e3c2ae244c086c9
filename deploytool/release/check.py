"""What `export` proves before it writes anything."""

from collections.abc import Sequence

import numpy as np
import onnx

from deploytool.boxes.closeness import close_boxes
from deploytool.boxes.decode import decode_batch
from deploytool.boxes.detections import Anchors
from deploytool.boxes.geometry import Floats
from deploytool.boxes.outputs import Outputs, read_final
from deploytool.boxes.suppress import postprocess
from deploytool.errors import CheckFailedError, InputError
from deploytool.graph.opset import opset_of
from deploytool.graph.splice import Spliced, postprocessing_alone
from deploytool.heads.probe import probe_tensor
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.contract import Contract
from deploytool.spec.head import BOX_CHANNELS, Head
from deploytool.spec.tensors import bracketed
from deploytool.spec.tolerances import TOLERANCES

CROWD = 400
REPORT_IT = "report this as a bug in deploytool; nothing was written"
SHAPE_HINT = "leave out --dynamic or use --dynamic batch; tracing fixes sizes that Python code computes"


def check_whole_model(
    source: Model, spliced: Spliced, contract: Contract, shapes: Sequence[tuple[int, ...]]
) -> None:
    """At each shape, the head equals the source's, and the boxes are the reference's for that head."""
    graph = spliced.model.graph
    graph.output.append(onnx.helper.make_tensor_value_info(spliced.head_tensor, onnx.TensorProto.FLOAT, None))
    try:
        result = OnnxModel(f"the export of {source.label}", spliced.model)
        for index, dims in enumerate(shapes):
            _check_shape(
                source,
                result,
                spliced.head_tensor,
                contract,
                dims,
                SHAPE_HINT if index else "another --opset",
            )
    finally:
        graph.output.pop()


def check_postprocessing(spliced: Spliced, contract: Contract, probabilities: bool) -> int:
    """A trained model finds nothing in a probe, so the new nodes also get a crowd. Returns its boxes."""
    alone = postprocessing_alone(
        contract.head, contract.suppression, contract.target, opset_of(spliced.model), probabilities
    )
    raw = _crowded_head(contract.head, contract.suppression.conf)
    outputs = OnnxModel("the post-processing", alone).run(raw)
    return _require_reference_boxes(outputs, decode_batch(raw, contract.head), contract)


def _check_shape(
    source: Model, result: Model, head: str, contract: Contract, dims: tuple[int, ...], hint: str
) -> None:
    tensor = probe_tensor(dims)
    expected = source.run(tensor)
    problem = f"on an input of {bracketed(dims)}, the ONNX model does not compute what '{source.label}' does"
    try:
        outputs = result.run(tensor)
    except InputError as error:
        raise CheckFailedError(problem, *str(error).splitlines()[1:2], hint=hint) from error
    anchors = decode_batch(outputs[head], contract.head)
    same_shape = [
        decode_batch(raw, contract.head) for raw in expected.values() if raw.shape == outputs[head].shape
    ]
    if not any(all(map(_same_head, each, anchors, [source] * len(anchors))) for each in same_shape):
        raise CheckFailedError(problem, hint=hint)
    _require_reference_boxes(outputs, anchors, contract)


def _same_head(expected: Anchors, actual: Anchors, source: Model) -> bool:
    # This looks for a broken conversion in every anchor. `verify` holds detections to tighter limits.
    tolerances = TOLERANCES["fp16" if source.precision == "fp32" else "int8"]
    finite = np.isfinite(expected.boxes_xyxy).all(1)
    return bool(
        np.allclose(actual.scores, expected.scores, tolerances.score, tolerances.score, equal_nan=True)
        and close_boxes(expected.boxes_xyxy[finite], actual.boxes_xyxy[finite], tolerances).all()
    )


def _require_reference_boxes(outputs: Outputs, images: Sequence[Anchors], contract: Contract) -> int:
    results = read_final(outputs) or []
    expected = [postprocess(anchors, contract.suppression) for anchors in images]
    if len(results) != len(expected) or not all(
        result.detections.same_as(boxes) and not result.layout_defects
        for result, boxes in zip(results, expected, strict=True)
    ):
        raise CheckFailedError("the spliced nodes do not give the reference's boxes", hint=REPORT_IT)
    return sum(map(len, expected))


def _crowded_head(head: Head, conf: float) -> Floats:
    """An empty image, then one with clusters of boxes whose scores lie on both sides of `conf`."""
    rng = np.random.default_rng(0)
    channels = np.zeros((2, head.channels, CROWD), np.float32)
    clusters = rng.uniform(30, 200, (BOX_CHANNELS, 12))
    channels[:, :BOX_CHANNELS] = clusters[:, rng.integers(12, size=CROWD)] + rng.uniform(-12, 12, (4, CROWD))
    channels[1, BOX_CHANNELS : head.first_class_channel] = 1
    for kinds in rng.choice([0, head.classes // 2, head.classes - 1], (2, CROWD)):
        scores = np.clip(conf + (1 - conf) * rng.uniform(-0.3, 1, CROWD), 0, 1)
        channels[1, head.first_class_channel + kinds, np.arange(CROWD)] = scores
    return np.ascontiguousarray(np.moveaxis(channels, 1, head.channel_axis))
