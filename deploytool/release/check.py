"""What `export` proves before it writes anything."""

from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from operator import itemgetter

import numpy as np
import onnx

from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.decode import decode_batch
from deploytool.boxes.detections import Anchors
from deploytool.boxes.geometry import Floats
from deploytool.boxes.outputs import FinalBoxes, Outputs, read_final
from deploytool.boxes.suppress import postprocess
from deploytool.boxes.table import joined
from deploytool.compare.closeness import close_boxes
from deploytool.compare.excuses import explain
from deploytool.compare.extras import close_extras, strays
from deploytool.compare.matching import match
from deploytool.errors import CheckFailedError, InputError
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import Spliced
from deploytool.heads.fitting import Fitter
from deploytool.release.crowd import CROWD, crowded_head
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.head import Head, Size
from deploytool.spec.suppression import TENSORRT_TOPK_LIMIT, Suppression
from deploytool.spec.tensors import Precision, bracketed
from deploytool.spec.tolerances import LAST_BITS, LAST_BITS_DECODED, REORDERED, TOLERANCES

WOKEN_ANCHORS, FAINTEST_ROOT = 50, 0.02
STEADY_SHARE, STEADY_IN_A_STRETCH, STRETCHES = 0.9, 0.3, 100
SHAPE_HINT = "leave out --dynamic or use --dynamic batch; tracing fixes sizes that Python code computes"


def check_whole_model(
    source: Model, spliced: Spliced, splice_again: Callable[[Suppression], Spliced], probes: Sequence[Floats]
) -> int:
    """On each probe, the head is the source's and the boxes are the reference's. Returns their number."""
    result, boxes = _with_head_exposed(spliced, source.label), 0
    for tensor in probes:
        outputs = _run_like_source(
            source, result, spliced.head, tensor, probes[0], itemgetter(spliced.head_tensor)
        )
        boxes += require_reference_boxes(outputs, outputs[spliced.head_tensor], spliced, _size_of(tensor))
    if boxes:
        return boxes
    woken = splice_again(woken_settings(outputs[spliced.head_tensor], spliced, _size_of(tensor)))
    outputs = _with_head_exposed(woken, source.label).run(tensor)
    return require_reference_boxes(outputs, outputs[woken.head_tensor], woken, _size_of(tensor))


def check_conversion(source: Model, network: Model, head: Head, probes: Sequence[Floats]) -> None:
    for tensor in probes:
        _run_like_source(
            source, network, head, tensor, probes[0], lambda outputs: joined(outputs, head, NUMPY)
        )


def woken_settings(table: Floats, spliced: Spliced, size: Size | None) -> Suppression:
    """A trained model finds nothing in a probe, and a runtime may fuse its last nodes with our first."""
    best = np.nan_to_num(decode_batch(table[:1], spliced.head, size)[0].scores).max(1)
    # Under this, a root of a sigmoid would be mostly its error.
    head = spliced.head
    floor = 0.0 if head.scores == "probabilities" or head.powers == (1, 1) else FAINTEST_ROOT
    conf = max(floor, float(np.sort(best)[-WOKEN_ANCHORS:][0]) * 0.99)
    return spliced.spec.model_copy(update={"conf": min(conf, spliced.spec.conf)})


def check_postprocessing(alone: Spliced, facts: HeadFacts) -> int:
    """The new nodes on a crowd of boxes around the real thresholds. Returns the number that they keep."""
    raw = crowded_head(alone.head, alone.spec.conf, facts.anchors or CROWD)
    outputs = OnnxModel("the post-processing", alone.model, allow_emulated=True).run(raw)
    return require_reference_boxes(outputs, raw, alone, facts.size)


def check_halved(network: Model, halved: Model, head: Head, tensor: Floats) -> None:
    """Both have the head's outputs and no others."""
    size = _size_of(tensor)
    table = next(_tables(halved.run(tensor), head, size, len(tensor)), None)
    if table is None or not _has_table(
        network.run(tensor), table, head, size, network.precision, halved.precision
    ):
        raise CheckFailedError(
            f"in half precision, '{network.label}' gives another head", hint="leave --precision out"
        )


def follows_contract(tail: OnnxModel, facts: HeadFacts, spec: Suppression) -> bool:
    """Whether a model's post-processing, cut out, gives the reference's boxes on a crowd."""
    # A fixed TopK needs that many anchors.
    raw = crowded_head(facts.head, spec.conf, facts.anchors or TENSORRT_TOPK_LIMIT)
    try:
        require_reference_boxes(tail.run(raw), raw, Spliced(tail.proto, facts.head, spec, ""), facts.size)
    except (CheckFailedError, InputError):
        return False
    return True


def _size_of(tensor: Floats) -> Size | None:
    return (tensor.shape[2], tensor.shape[3]) if tensor.ndim == 4 else None


def _with_head_exposed(spliced: Spliced, label: str) -> OnnxModel:
    model = deepcopy(spliced.model)
    model.graph.output.append(
        onnx.helper.make_tensor_value_info(spliced.head_tensor, onnx.TensorProto.FLOAT, None)
    )
    return OnnxModel(f"the export of {label}", model, allow_emulated=True)


def _run_like_source(
    source: Model,
    result: Model,
    head: Head,
    tensor: Floats,
    first: Floats,
    table_in: Callable[[Outputs], Floats],
) -> Outputs:
    hint = "another --opset" if result.precision == source.precision else "leave --precision out"
    hint = hint if tensor is first else SHAPE_HINT
    expected = source.run(tensor)
    at = bracketed(tensor.shape)
    problem = f"on an input of {at}, the {result.precision} ONNX model differs from '{source.label}'"
    try:
        outputs = result.run(tensor)
    except InputError as error:
        raise CheckFailedError(problem, *error.details[:1], hint=hint) from error
    if not _has_table(
        expected, table_in(outputs), head, _size_of(tensor), source.precision, result.precision
    ):
        raise CheckFailedError(problem, hint=hint)
    return outputs


def _tables(outputs: Outputs, head: Head, size: Size | None, batch: int) -> Iterator[Floats]:
    """Every one that the outputs could make, since PyTorch's have other names."""
    known = set(head.output_names) <= set(outputs)
    for fit in Fitter(outputs, size, batch).fits(
        head if known else head.changed(outputs=(), prototypes=None)
    ):
        yield joined(outputs, fit.head, NUMPY)


def _has_table(
    outputs: Outputs,
    table: Floats,
    head: Head,
    size: Size | None,
    was: Precision | None,
    now: Precision | None,
) -> bool:
    actual = decode_batch(table, head, size)
    same = _same_set if head.one_to_one else _same_head
    return any(
        all(same(*pair, was, now) for pair in zip(decode_batch(each, head, size), actual, strict=True))
        for each in _tables(outputs, head, size, len(table))
        if each.shape == table.shape
    )


def _same_head(expected: Anchors, actual: Anchors, was: Precision | None, now: Precision | None) -> bool:
    # This looks for a broken conversion. `verify` holds detections to tighter limits.
    tolerances = TOLERANCES["fp16" if now == "fp32" else "int8"]
    scores = np.isclose(actual.scores, expected.scores, tolerances.score, tolerances.score, equal_nan=True)
    boxes = close_boxes(expected.boxes_xyxy, actual.boxes_xyxy, tolerances)
    for name, values in expected.extras.items():
        boxes &= close_extras(name, values, actual.extras[name], expected.boxes_xyxy, tolerances)
    same = np.asarray(scores.all(1) & (boxes | ~np.isfinite(expected.boxes_xyxy).all(1)))
    if now == was:
        return bool(same.all())
    # A probe is unlike any photo, and rounding can move a few of its anchors a long way.
    # But anchors lie level by level, and the level that finds large objects is a small part of them.
    parts = np.array_split(same, min(STRETCHES, len(same)))
    return bool(same.mean() >= STEADY_SHARE and min(part.mean() for part in parts) >= STEADY_IN_A_STRETCH)


def _same_set(expected: Anchors, actual: Anchors, was: Precision | None, now: Precision | None) -> bool:
    """A TopK inside the model picks among near ties on a probe, so rows change places, and some change."""
    if _same_head(expected, actual, was, now):
        return True
    tolerances = TOLERANCES["fp16" if now == "fp32" else "int8"]
    ranked = [np.sort(np.nan_to_num(each.scores).max(1)) for each in (expected, actual)]
    if not np.allclose(ranked[0], ranked[1], tolerances.score, tolerances.score):
        return False
    all_tied = ranked[0][-1] - ranked[0][0] < tolerances.score
    return bool(
        all_tied
        or close_boxes(expected.boxes_xyxy[:, None], actual.boxes_xyxy, tolerances).any(1).mean() > 0.5
    )


def require_reference_boxes(outputs: Outputs, raw: Floats, spliced: Spliced, size: Size | None) -> int:
    own = {name: tensor for name, tensor in outputs.items() if name != spliced.head_tensor}
    results = read_final(own, len(raw), spliced.head.extras) or []
    images = decode_batch(raw, spliced.head, size)
    if len(results) != len(images) or not all(
        _conforms(*pair, spliced) for pair in zip(results, images, strict=True)
    ):
        raise CheckFailedError(
            "the spliced nodes do not give the reference's boxes, so nothing was written",
            hint="report this as a bug in deploytool, with your version of onnxruntime",
        )
    return sum(len(result.detections) for result in results)


def _conforms(result: FinalBoxes, anchors: Anchors, spliced: Spliced) -> bool:
    if result.layout_defects:
        return False
    spec, actual = spliced.spec, result.detections
    expected = postprocess(anchors, spec)
    if spliced.head.is_plain and not spliced.moved and spec.nms in ("hard", "none"):
        return actual.same_as(expected)
    # Exp, Pow and the order of a product differ in the last bits, which can swap near ties.
    tolerances = REORDERED if spliced.moved else LAST_BITS if spliced.head.is_plain else LAST_BITS_DECODED
    pairs = match(expected, actual, tolerances)
    reasons = explain((expected, actual), pairs.leftovers(expected, actual), anchors, spec, tolerances)
    astray = strays(expected, actual, pairs, anchors, replace(TOLERANCES["fp32"], score=tolerances.score))
    return not any("real" in side for side in reasons) and not any(count for _, count in astray)
