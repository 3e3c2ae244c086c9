"""The output tensors, in the form that their consumer reads."""

import math
from collections.abc import Sequence

import numpy as np

from deploytool.graph.builder import Value
from deploytool.graph.geometry import to_cxcywh
from deploytool.spec.head import Head
from deploytool.spec.suppression import Suppression
from deploytool.spec.tensors import OUTPUT_NAMES, PACKED_NAMES, PROTOTYPES, OutputForm


def in_form(
    form: OutputForm,
    packed: Sequence[Value],
    prototypes: Value | None,
    head: Head,
    spec: Suppression,
    batch: int | str,
) -> dict[str, Value]:
    """By name, each declaring its shape. `packed` is what `pack` gives."""
    count, boxes, scores, classes, *extras = packed
    rows, widths = [batch, spec.max_det], [math.prod(shape) for shape in head.extras.values()]
    if form == "flat":
        return {PACKED_NAMES[0]: _declared(_flat(boxes, scores, classes), ["boxes", 7])}
    if form == "packed":
        table = _table(
            to_cxcywh(boxes, axis=2) if "angles" in head.extras else boxes, scores, classes, *extras
        )
        named = {PACKED_NAMES[0]: _declared(table, [*rows, 6 + sum(widths)])}
    else:
        shapes = [[batch, 1], [*rows, 4], rows, rows]
        named = dict(zip(OUTPUT_NAMES, map(_declared, (count, boxes, scores, classes), shapes), strict=True))
        parts = count.builder.split(extras[0], widths, axis=2) if len(widths) > 1 else extras
        for (name, shape), part in zip(head.extras.items(), parts, strict=True):
            named[f"det_{name}"] = _declared(part.reshape([0, 0, *shape]), [*rows, *shape])
    if prototypes:
        own = prototypes.tensor.shape or ()
        sides = own[2:] if len(own) == 4 else ["mask_height", "mask_width"]
        named[PACKED_NAMES[1] if form == "packed" else PROTOTYPES] = _declared(
            prototypes.cast(np.float32).apply("Identity"), [batch, head.mask_coefficients or 0, *sides]
        )
    return named


def _declared(value: Value, shape: Sequence[int | str]) -> Value:
    value.tensor.shape = list(shape)
    return value


def _table(boxes: Value, scores: Value, classes: Value, *extras: Value) -> Value:
    columns = [boxes, scores.unsqueeze(2), classes.cast(np.float32).unsqueeze(2), *extras]
    return boxes.builder.concat(columns, axis=2)


def _flat(boxes: Value, scores: Value, classes: Value) -> Value:
    builder = boxes.builder
    image = builder.count_to(scores.size(0)).cast(np.float32).unsqueeze(1).expand(scores.shape())
    table = builder.concat([image.unsqueeze(2), _table(boxes, scores, classes)], axis=2)
    return table.reshape([-1, 7]).compress((scores > 0).reshape([-1]))
