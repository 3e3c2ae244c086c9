"""What `export` proves before it writes anything."""

from collections.abc import Callable, Sequence
from itertools import repeat

import numpy as np
import onnx

from deploytool.boxes.closeness import close_boxes
from deploytool.boxes.decode import decode_batch
from deploytool.boxes.detections import Anchors
from deploytool.boxes.excuses import explain
from deploytool.boxes.geometry import Floats
from deploytool.boxes.matching import match
from deploytool.boxes.outputs import FinalBoxes, Outputs, read_final
from deploytool.boxes.suppress import postprocess
from deploytool.errors import CheckFailedError, InputError
from deploytool.graph.splice import Spliced
from deploytool.heads.probe import probe_tensor
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.head import BOX_CHANNELS, Head
from deploytool.spec.suppression import TENSORRT_TOPK_LIMIT, Suppression
from deploytool.spec.tensors import Precision, bracketed
from deploytool.spec.tolerances import LAST_BITS, TOLERANCES

CROWD = 400
WOKEN_ANCHORS = 50
STEADY_SHARE, STEADY_IN_A_STRETCH, STRETCHES = 0.9, 0.3, 100
SHAPE_HINT = "leave out --dynamic or use --dynamic batch; tracing fixes sizes that Python code computes"


def check_whole_model(
    source: Model,
    spliced: Spliced,
    splice_again: Callable[[Suppression], Spliced],
    shapes: Sequence[tuple[int, ...]],
) -> int:
    """At each shape, the head is the source's and the boxes are the reference's. Returns their number."""
    result, boxes = _with_head_exposed(spliced, source.label), 0
    hint = "another --opset" if result.precision == source.precision else "leave --precision out"
    for dims in shapes:
        tensor = probe_tensor(dims)
        outputs = _run_like_source(source, result, spliced, tensor, hint if dims == shapes[0] else SHAPE_HINT)
        boxes += _require_reference_boxes(outputs, outputs[spliced.head_tensor], spliced)
    if boxes:
        return boxes
    # A trained model finds nothing in a probe, and a runtime may fuse its last nodes with our first.
    best = np.nan_to_num(decode_batch(outputs[spliced.head_tensor], spliced.head)[0].scores).max(1)
    conf = max(0.0, float(np.sort(best)[-WOKEN_ANCHORS:][0]) * 0.99)
    woken = splice_again(spliced.spec.model_copy(update={"conf": min(conf, spliced.spec.conf)}))
    outputs = _with_head_exposed(woken, source.label).run(tensor)
    return _require_reference_boxes(outputs, outputs[woken.head_tensor], woken)


def check_postprocessing(alone: Spliced) -> int:
    """The new nodes on a crowd of boxes around the real thresholds. Returns the number that they keep."""
    raw = _crowded_head(alone.head, alone.spec.conf)
    return _require_reference_boxes(
        OnnxModel("the post-processing", alone.model, allow_emulated=True).run(raw), raw, alone
    )


def check_halved(network: Model, halved: Model, head: Head, dims: tuple[int, ...]) -> None:
    """Both have the head as their only output."""
    before, after = (
        decode_batch(each.run(probe_tensor(dims))[each.outputs[0].name], head) for each in (network, halved)
    )
    if not all(
        _same_head(*pair, network.precision, halved.precision) for pair in zip(before, after, strict=True)
    ):
        raise CheckFailedError(
            f"in half precision, '{network.label}' gives another head", hint="leave --precision out"
        )


def follows_contract(tail: OnnxModel, head: Head, spec: Suppression) -> bool:
    """Whether a model's post-processing, cut out, gives the reference's boxes on a crowd."""
    padding = [(0, 0)] * 3
    padding[3 - head.channel_axis] = (0, TENSORRT_TOPK_LIMIT)  # a fixed TopK needs that many anchors
    raw = np.pad(_crowded_head(head, spec.conf), padding)
    try:
        _require_reference_boxes(tail.run(raw), raw, Spliced(tail.proto, head, spec, ""))
    except (CheckFailedError, InputError):
        return False
    return True


def _with_head_exposed(spliced: Spliced, label: str) -> OnnxModel:
    model = onnx.ModelProto()
    model.CopyFrom(spliced.model)
    model.graph.output.append(
        onnx.helper.make_tensor_value_info(spliced.head_tensor, onnx.TensorProto.FLOAT, None)
    )
    return OnnxModel(f"the export of {label}", model, allow_emulated=True)


def _run_like_source(source: Model, result: Model, spliced: Spliced, tensor: Floats, hint: str) -> Outputs:
    expected = source.run(tensor)
    at = bracketed(tensor.shape)
    problem = f"on an input of {at}, the {result.precision} ONNX model differs from '{source.label}'"
    try:
        outputs = result.run(tensor)
    except InputError as error:
        raise CheckFailedError(problem, *map(str.strip, str(error).splitlines()[1:2]), hint=hint) from error
    actual = outputs[spliced.head_tensor]
    for raw in (each for each in expected.values() if each.shape == actual.shape):
        images = zip(decode_batch(raw, spliced.head), decode_batch(actual, spliced.head), strict=True)
        if all(_same_head(*pair, source.precision, result.precision) for pair in images):
            return outputs
    raise CheckFailedError(problem, hint=hint)


def _same_head(expected: Anchors, actual: Anchors, was: Precision | None, now: Precision | None) -> bool:
    # This looks for a broken conversion. `verify` holds detections to tighter limits.
    tolerances = TOLERANCES["fp16" if now == "fp32" else "int8"]
    scores = np.isclose(actual.scores, expected.scores, tolerances.score, tolerances.score, equal_nan=True)
    boxes = close_boxes(expected.boxes_xyxy, actual.boxes_xyxy, tolerances)
    same = np.asarray(scores.all(1) & (boxes | ~np.isfinite(expected.boxes_xyxy).all(1)))
    if now == was:
        return bool(same.all())
    # A probe is unlike any photo, and rounding can move a few of its anchors a long way.
    # But anchors lie level by level, and the level that finds large objects is a small part of them.
    parts = np.array_split(same, min(STRETCHES, len(same)))
    return bool(same.mean() >= STEADY_SHARE and min(part.mean() for part in parts) >= STEADY_IN_A_STRETCH)


def _require_reference_boxes(outputs: Outputs, raw: Floats, spliced: Spliced) -> int:
    results = read_final(outputs) or []
    images = decode_batch(raw, spliced.head)
    if len(results) != len(images) or not all(map(_conforms, results, images, repeat(spliced.spec))):
        raise CheckFailedError(
            "the spliced nodes do not give the reference's boxes, so nothing was written",
            hint="report this as a bug in deploytool, with your version of onnxruntime",
        )
    return sum(len(result.detections) for result in results)


def _conforms(result: FinalBoxes, anchors: Anchors, spec: Suppression) -> bool:
    if result.layout_defects:
        return False
    actual, expected = result.detections, postprocess(anchors, spec)
    if spec.nms in ("hard", "none"):
        return actual.same_as(expected)
    # Exp, Pow and the order of a product differ in the last bits, which can swap near ties.
    unmatched = match(expected, actual, LAST_BITS).leftovers(expected, actual)
    return not any(
        "real" in side for side in explain((expected, actual), unmatched, anchors, spec, LAST_BITS)
    )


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
