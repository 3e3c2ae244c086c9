"""Ways to break a detector's export. Each takes the network, and gives a model with the usual outputs."""

import json
import zipfile
from dataclasses import replace

import numpy as np
import onnx
import onnx_graphsurgeon as gs

import deploytool
from benchmarks.rounding import as_part_of_the_network, rounded_to_half, through_half
from deploytool.boxes.table import joined
from deploytool.graph.builder import Builder, Value
from deploytool.graph.geometry import box_table
from deploytool.graph.methods import Rule, suppress
from deploytool.graph.one_by_one import suppress_one_by_one
from deploytool.graph.pack import finish
from deploytool.graph.rounds import suppress_in_rounds
from deploytool.graph.select import HeadFacts, decode_by_data, select_by_data
from deploytool.graph.splice import embed_contract
from deploytool.graph.standard_nms import suppress_by_operator
from deploytool.graph.surgery import export_like
from deploytool.runs.manifest import MANIFEST
from deploytool.spec.suppression import Suppression
from deploytool.spec.tensors import OUTPUT_NAMES


def unchanged(value, *_):
    return value


def honest_nms(candidates, spec, classes):
    return suppress_by_operator(candidates, classes, spec, suppress_in_rounds)


def planted(head=unchanged, nms=honest_nms, outputs=None, network=unchanged, **settings):
    """`outputs` changes the four outputs, given by their short names beside the input's `size`."""

    def build(source, facts: HeadFacts, spec):
        spec, source = spec.model_copy(update=settings), network(source)
        graph = gs.import_onnx(source)
        builder = Builder(graph)
        values = {tensor.name: Value(builder, tensor, np.dtype(np.float32)) for tensor in graph.outputs}
        raw = joined(values, facts.head, builder) if facts.head.outputs else next(iter(values.values()))
        candidates = select_by_data(decode_by_data(head(raw), facts, spec), facts.head, spec)
        results = finish(nms(candidates, spec, facts.head.classes), spec)
        named = dict(zip(("count", "boxes", "scores", "classes"), results, strict=True))
        named |= outputs(**named, size=facts.size) if outputs else {}
        graph.outputs = [value.apply("Identity").tensor for value in named.values()]
        rows = [[1], [spec.max_det, 4], [spec.max_det], [spec.max_det]]
        for tensor, name, value, shape in zip(graph.outputs, OUTPUT_NAMES, named.values(), rows, strict=True):
            tensor.name, tensor.dtype, tensor.shape = name, value.dtype, ["batch", *shape]
        return export_like(source, graph)

    return build


def valid_rows(name, function):
    """Changes one output, and leaves its padding at zero."""

    def change(**outputs):
        valid = outputs["scores"] > 0
        return {name: function(outputs[name]).where(valid.unsqueeze(2) if name == "boxes" else valid)}

    return planted(outputs=change)


def some_rows(name, chosen, function):
    """Changes one output in the rows that `chosen` picks from the outputs."""

    def change(**outputs):
        rows = chosen(**outputs) & (outputs["scores"] > 0)
        return {
            name: function(outputs[name]).where(rows.unsqueeze(2) if name == "boxes" else rows, outputs[name])
        }

    return planted(outputs=change)


def first_class(classes, **_):
    return classes < 1


def narrow(boxes, **_):
    return boxes.pick(2, axis=2) - boxes.pick(0, axis=2) < 32


def on_the_left(boxes, size, **_):
    return boxes.pick(0, axis=2) + boxes.pick(2, axis=2) < size[1]


def corners(function):
    return valid_rows(
        "boxes", lambda b: b.builder.concat(function(*b.builder.split(b, [2, 2], axis=2)), axis=2)
    )


def capped_per_class(cap):
    return planted(
        nms=lambda rows, spec, classes: honest_nms(rows, spec.model_copy(update={"max_det": cap}), classes)
    )


def wrapped_batch(boxes, **_):
    """The fifth image gets the first one's boxes."""
    return {"boxes": boxes.pick(boxes.builder.count_to(boxes.size(0)).apply("Mod", 4), axis=0)}


def dead_last_class(source, facts, spec):
    """The last class scores next to nothing, as after a wrong load of the class layers' weights."""
    head, graph = facts.head, gs.import_onnx(source)
    builder, (part,) = Builder(graph), (i for i, roles in enumerate(head.roles_by_part) if "classes" in roles)
    roles, axes = (
        head.roles_by_part[part],
        head.axes[part] if head.axes else "BCN" if head.channel_axis == 1 else "BNC",
    )
    alive = np.ones(sum(head.widths[role] for role in roles), np.bool_)
    alive[sum(head.widths[role] for role in roles[: roles.index("classes") + 1]) - 1] = False
    alive = alive.reshape(-1, *[1] * (len(axes) - 1 - axes.index("C")))
    for output in (tensor for tensor in graph.outputs if tensor.name in head.outputs[part]):
        before = gs.Variable(f"{output.name}/alive")
        producer = output.inputs[0]
        producer.outputs[producer.outputs.index(output)] = before
        dead = 0 if head.scores == "probabilities" else -50
        values = Value(builder, before, np.dtype(np.float32)) * alive + dead * ~alive
        values.tensor.inputs[0].outputs = [output]
    return planted()(as_part_of_the_network(source, graph), facts, spec)


def twice(**second):
    def nms(candidates, spec, classes):
        first = honest_nms(candidates, spec, classes).best(spec.max_det)
        return suppress(first, classes, spec.model_copy(update=second), suppress_one_by_one)

    return planted(nms=nms)


def on_other_boxes(function, **settings):
    def nms(candidates, spec, classes):
        seen = replace(candidates, boxes_xyxy=function(candidates))
        return replace(candidates, scores=honest_nms(seen, spec.model_copy(update=settings), classes).scores)

    return planted(nms=nms)


def class_offset_in_half(candidates):
    return through_half(candidates.boxes_xyxy + candidates.classes.cast(np.float32).unsqueeze(2) * 7680)


def corners_as_sizes(candidates):
    boxes = candidates.boxes_xyxy
    return boxes + boxes.pick([0, 1, 0, 1], axis=2) * [0, 0, 1, 1]


def areas_in_half(candidates, spec, _classes):
    class Overflowing(Rule):
        def influence(self, emitted, others):
            return super().influence(emitted, others).where(through_half(emitted.area + others.area) < np.inf)

    limits = {
        name: candidates.scores.builder.constant(getattr(spec, name), np.float32) for name in ("conf", "iou")
    }
    table = box_table(candidates.boxes_xyxy, candidates.scores, candidates.classes, False)
    return replace(
        candidates, scores=suppress_one_by_one(table, candidates.scores, Overflowing(spec, limits))
    )


def first_images(count):
    return lambda raw: raw * (raw.builder.count_to(raw.size(0)) < count).cast(np.float32).reshape([-1, 1, 1])


def maximum_of_no_boxes(candidates, spec, classes):
    """As the offset by class does, which is taken from the boxes that passed."""
    scores = candidates.scores.reshape([-1])
    first = scores.compress(scores > 0).pick([0], axis=0)
    return honest_nms(replace(candidates, scores=candidates.scores + first * 0), spec, classes)


def one_int8_scale(raw):
    step = raw.builder.constant(640 / 127, np.float32)
    return raw.apply("QuantizeLinear", step, dtype=np.uint8).apply("DequantizeLinear", step, dtype=np.float32)


def negative_with_a_twin(count, boxes, scores, classes, size):
    rows = [0, *range(299)]
    valid = scores.pick(rows, axis=1) > 0
    return {
        "count": valid.cast(np.int32).sum(1),
        "boxes": boxes.pick(rows, axis=1),
        "scores": (scores.pick(rows, axis=1) - 1).where(valid),
        "classes": classes.pick(rows, axis=1),
    }


def lower_first_class(candidates, spec, classes):
    kept = honest_nms(candidates, spec, classes)
    return replace(kept, scores=(kept.scores * 0.98).where(kept.classes < 1, kept.scores))


def noisy_weights(share):
    def change(source):
        model, rng = onnx.ModelProto(), np.random.default_rng(0)
        model.CopyFrom(source)
        for tensor in (each for each in model.graph.initializer if len(each.dims) == 4):
            values = onnx.numpy_helper.to_array(tensor)
            noise = rng.normal(1, share, values.shape).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(values * noise, tensor.name))
        return model

    return change


def inner_input(function):
    def change(source):
        graph = gs.import_onnx(source)
        image, users = graph.inputs[0], list(graph.inputs[0].outputs)
        changed = function(Value(Builder(graph), image, np.dtype(np.float32))).tensor
        for node in (node for node in users if node.op != "Shape"):
            node.inputs = [changed if each is image else each for each in node.inputs]
        return as_part_of_the_network(source, graph)

    return change


def write(fault, network, contract, spec, path):
    """Saves the network with the fault, under a contract that claims `spec`."""
    model = fault(network, HeadFacts(contract.head, size=contract.input_size), spec)
    embed_contract(model, contract.model_copy(update={"suppression": spec}))
    onnx.save(model, path)
    return path


def as_boxes_alone(model, images, path):
    """Returns a recording that shows nothing of its graph, as another tool's engine would not."""
    with zipfile.ZipFile(deploytool.record(model, images, path).path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(members[MANIFEST])
    manifest["model"] |= {"in_graph": {}, "caps": {}}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (members | {MANIFEST: json.dumps(manifest)}).items():
            archive.writestr(name, content)
    return path


HARD, SOFT = Suppression(), Suppression(nms="soft-gaussian")
# The contract's settings, the fault, the causes that must be named, and the value of the first.
FAULTS = {
    "no NMS": (HARD, planted(nms=unchanged), "nms-missing", None),
    "an NMS that never suppresses": (
        HARD,
        on_other_boxes(lambda rows: rows.boxes_xyxy * 0),
        "nms-missing",
        None,
    ),
    "Soft-NMS twice": (SOFT, twice(), "nms-twice", None),
    "hard NMS after Soft-NMS": (
        Suppression(nms="soft-gaussian"),
        twice(nms="hard", iou=0.2),
        "nms-twice",
        0.2,
    ),
    "a higher score threshold": (HARD, planted(conf=0.4), "score-threshold", 0.4),
    "a lower score threshold": (HARD, planted(conf=0.1), "score-threshold", 0.1),
    "a baked threshold at validation": (Suppression(conf=0.001), planted(conf=0.25), "score-threshold", 0.25),
    "a higher IoU threshold": (HARD, planted(iou=0.7), "iou-threshold", 0.7),
    "a lower IoU threshold": (Suppression(iou=0.7), planted(iou=0.45), "iou-threshold", 0.45),
    "agnostic": (HARD, planted(agnostic=True), "agnostic", None),
    "agnostic ignored": (Suppression(agnostic=True), planted(agnostic=False), "per-class", None),
    "multi-label": (HARD, planted(multi_label=True), "multi-label", None),
    "best-class": (Suppression(multi_label=True), planted(multi_label=False), "best-class", None),
    "hard for soft": (
        SOFT,
        planted(nms=lambda rows, _, n: honest_nms(rows, HARD, n)),
        "other-method",
        None,
    ),
    "a cap of 100": (Suppression(conf=0.005), planted(max_det=100), "max-det", 100),
    "few candidates": (HARD, planted(max_candidates=30), "max-candidates", 30),
    "a background class": (HARD, valid_rows("classes", lambda classes: classes + 1), "classes-shifted", 1),
    "other ids": (
        HARD,
        valid_rows(
            "classes", lambda c: c + (c > 0).cast(np.int32) + (c > 1).cast(np.int32) + (c > 23).cast(np.int32)
        ),
        "classes-shifted",
        None,
    ),
    "centre and size": (HARD, corners(lambda low, high: [(low + high) / 2, high - low]), "box-format", None),
    "corner and size": (HARD, corners(lambda low, high: [low, high - low]), "box-format", None),
    "y before x": (
        HARD,
        valid_rows("boxes", lambda boxes: boxes.pick([1, 0, 3, 2], axis=2)),
        "box-format",
        None,
    ),
    "normalised": (HARD, valid_rows("boxes", lambda boxes: boxes / 640), "box-scale", 1 / 640),
    "another input size": (HARD, valid_rows("boxes", lambda boxes: boxes * 0.65), "box-scale", 0.65),
    "rectangular padding": (
        HARD,
        valid_rows("boxes", lambda boxes: boxes - [0, 80, 0, 80]),
        "box-offset",
        -80,
    ),
    "half a pixel": (HARD, valid_rows("boxes", lambda boxes: boxes + 0.5), "box-offset", 0.5),
    "clipped": (
        HARD,
        planted(outputs=lambda boxes, size, **_: {"boxes": boxes.apply("Relu").minimum([*size[::-1]] * 2)}),
        "box-clipped",
        None,
    ),
    "floored corners": (HARD, valid_rows("boxes", lambda boxes: boxes.apply("Floor")), "box-rounded", None),
    "half a percent larger": (HARD, valid_rows("boxes", lambda boxes: boxes * 1.005), "box-scale", 1.005),
    "one class moved": (HARD, some_rows("boxes", first_class, lambda boxes: boxes + 0.5), "box-offset", 0.5),
    "narrow boxes moved": (HARD, some_rows("boxes", narrow, lambda boxes: boxes + 0.5), "box-offset", 0.5),
    "the left half moved": (
        HARD,
        some_rows("boxes", on_the_left, lambda boxes: boxes - 0.5),
        "box-offset",
        -0.5,
    ),
    "scores a percent lower": (
        HARD,
        valid_rows("scores", lambda scores: scores * 0.99),
        "scores-changed",
        0.99,
    ),
    "one class scored lower": (HARD, planted(nms=lower_first_class), "scores-changed", 0.98),
    "a cap per class": (HARD, capped_per_class(20), "max-per-class", 20),
    "a cap that no photo reaches": (HARD, planted(max_candidates=1000), "max-candidates", 1000),
    "a batch that wraps": (HARD, planted(outputs=wrapped_batch), "batch-position", None),
    "a class that never fires": (HARD, dead_last_class, "network-drift", None),
    "percent": (
        HARD,
        valid_rows("scores", lambda scores: scores * 100),
        "scores-changed scores-out-of-range",
        100,
    ),
    "a second sigmoid": (
        HARD,
        valid_rows("scores", lambda scores: scores.apply("Sigmoid")),
        "scores-changed",
        None,
    ),
    "negative scores and a twin": (
        HARD,
        planted(outputs=negative_with_a_twin),
        "scores-changed duplicates-survive scores-out-of-range",
        -1,
    ),
    "a coordinate as the score": (
        HARD,
        planted(outputs=lambda boxes, **_: {"scores": boxes.pick(2, axis=2) + 1}),
        "dirty-padding scores-out-of-range unsorted",
        None,
    ),
    "NaN": (HARD, valid_rows("boxes", lambda boxes: boxes / 0 * 0), "not-a-number", None),
    "dirty padding": (
        HARD,
        planted(outputs=lambda classes, scores, **_: {"classes": classes.where(scores > 0, -1)}),
        "dirty-padding",
        None,
    ),
    "a class offset in fp16": (
        HARD,
        on_other_boxes(class_offset_in_half, agnostic=True),
        "duplicates-survive",
        None,
    ),
    "areas in fp16": (HARD, planted(nms=areas_in_half), "duplicates-survive", None),
    "corners for an xywh NMS": (HARD, on_other_boxes(corners_as_sizes), "nms-box-format", None),
    "only the first image": (HARD, planted(head=first_images(1)), "batch-position", None),
    "unrolled for two images": (HARD, planted(head=first_images(2)), "batch-position", None),
    "a crash on nothing": (HARD, planted(nms=maximum_of_no_boxes), "empty-image", None),
    "one int8 scale": (HARD, planted(head=one_int8_scale), "shared-int8-scale", None),
    "other weights": (HARD, planted(network=noisy_weights(0.02)), "network-drift", None),
    "fp16 that is not declared": (HARD, planted(network=rounded_to_half), "network-drift", None),
    "BGR inside": (
        HARD,
        planted(network=inner_input(lambda image: image.pick([2, 1, 0], axis=1))),
        "network-drift",
        None,
    ),
    "another resize filter inside": (
        HARD,
        planted(
            network=inner_input(
                lambda image: image.apply("AveragePool", kernel_shape=[2, 2], pads=[0, 0, 1, 1])
            )
        ),
        "network-drift",
        None,
    ),
}
