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
from deploytool.compare.extras import strays
from deploytool.compare.heads import HeadTable, compare_heads
from deploytool.compare.judging import Judge
from deploytool.errors import CheckFailedError, InputError
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import Spliced
from deploytool.heads.evidence import levels_of
from deploytool.heads.fitting import Fitter
from deploytool.release.crowd import CROWD, crowded_head
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.head import Head, Size
from deploytool.spec.precision import coarsest
from deploytool.spec.suppression import TENSORRT_TOPK_LIMIT, Suppression
from deploytool.spec.tensors import Precision, bracketed
from deploytool.spec.tolerances import LAST_BITS, LAST_BITS_DECODED, REORDERED, TOLERANCES, tolerances_for

WOKEN_ANCHORS, FAINTEST_ROOT = 50, 0.02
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
        if not boxes:
            settings = woken_settings(outputs[spliced.head_tensor], spliced, _size_of(tensor))
        del outputs  # the next run needs the room
    if boxes:
        return boxes
    woken = splice_again(settings)
    outputs = _with_head_exposed(woken, source.label).run(tensor)
    return require_reference_boxes(outputs, outputs[woken.head_tensor], woken, _size_of(tensor))


def check_conversion(source: Model, network: Model, head: Head, probes: Sequence[Floats]) -> None:
    for tensor in probes:
        _run_like_source(
            source, network, head, tensor, probes[0], lambda outputs: joined(outputs, head, NUMPY)
        )


def woken_settings(table: Floats, spliced: Spliced, size: Size | None) -> Suppression:
    """A trained model finds nothing in a probe, and a runtime may fuse its last nodes with our first."""
    scores = decode_batch(table[:1], spliced.head, size)[0].scores
    best = np.nan_to_num(np.fmax.reduce(scores, axis=1))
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
    problem, hint = f"in half precision, '{network.label}' gives another head", "leave --precision out"
    if table is None:
        raise CheckFailedError(problem, hint=hint)
    if reason := _head_difference(
        network.run(tensor), table, head, size, [network.precision, halved.precision]
    ):
        raise CheckFailedError(problem, reason, hint=hint)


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
    at = bracketed(tensor.shape)
    problem = f"on an input of {at}, the {result.precision} ONNX model differs from '{source.label}'"
    # The result needs more memory than its source, so it runs while no other head is kept.
    try:
        outputs = result.run(tensor)
    except InputError as error:
        source.run(tensor)  # if it fails too, the fault is its own
        raise CheckFailedError(problem, *error.details[:1], hint=hint) from error
    precisions = [source.precision, result.precision]
    if reason := _head_difference(source.run(tensor), table_in(outputs), head, _size_of(tensor), precisions):
        raise CheckFailedError(problem, reason, hint=hint)
    return outputs


def _tables(outputs: Outputs, head: Head, size: Size | None, batch: int) -> Iterator[Floats]:
    """Every one that the outputs could make, since PyTorch's have other names."""
    known = set(head.output_names) <= set(outputs)
    for fit in Fitter(outputs, size, batch).fits(
        head if known else head.changed(outputs=(), prototypes=None)
    ):
        yield joined(outputs, fit.head, NUMPY)


def _head_difference(
    outputs: Outputs, table: Floats, head: Head, size: Size | None, precisions: Sequence[Precision | None]
) -> str | None:
    """Says how the table differs from the head in the outputs, by the comparison that `verify` makes."""
    tolerances = tolerances_for(coarsest(precision or "fp32" for precision in precisions), head.one_to_one)
    actual = [HeadTable(image, head, size) for image in table]
    levels, reason = levels_of(head, size, actual[0].anchors), "the outputs have other shapes"
    for candidate in _tables(outputs, head, size, len(table)):
        if candidate.shape == table.shape:
            pairs = zip((HeadTable(image, head, size) for image in candidate), actual, strict=True)
            differences = (compare_heads([pair], levels, tolerances) for pair in pairs)
            if (difference := next(filter(None, differences), None)) is None:
                return None
            reason = difference.describe()
    return reason


def require_reference_boxes(outputs: Outputs, raw: Floats, spliced: Spliced, size: Size | None) -> int:
    own = {name: tensor for name, tensor in outputs.items() if name != spliced.head_tensor}
    results = read_final(own, len(raw), spliced.head.extras, form="flat") or []
    if len(results) != len(raw) or not all(
        _conforms(result, decode_batch(table[None], spliced.head, size)[0], spliced)
        for result, table in zip(results, raw, strict=True)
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
    judged = Judge(spec, tolerances)(expected, actual, anchors)
    astray = strays(
        expected, actual, judged.pairs, anchors, replace(TOLERANCES["fp32"], score=tolerances.score)
    )
    return not judged.real and not any(count for _, count in astray)
