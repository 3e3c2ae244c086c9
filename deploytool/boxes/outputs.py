"""Reading the outputs of a model that returns final boxes, ours or another exporter's."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.detections import Detections, named_extras
from deploytool.boxes.geometry import Floats, from_cxcywh, well_formed
from deploytool.spec.suppression import Cap
from deploytool.spec.tensors import OUTPUT_NAMES, PROTOTYPES, Extra, ExtraShapes, OutputForm, bracketed

Outputs = Mapping[str, NDArray[Any]]
# Of [M,7] after the image's number: the first column of the box, the score's and the class's.
OUR_FLAT_ORDER = "box, score, class"
FLAT_ORDERS = {OUR_FLAT_ORDER: (1, 5, 6), "box, class, score": (1, 6, 5), "class, score, box": (3, 2, 1)}
SAMPLED_SIDE = 16
WRONG_COUNT = "a num_dets that is not a number of rows"
CAP_OUTPUTS: dict[Cap, str] = {cap: f"deploytool/scores_at_{cap}" for cap in get_args(Cap)}


@dataclass(frozen=True)
class FinalBoxes:
    detections: Detections
    capacity: int | None = None  # rows, padding included, where the layout fixes them
    layout_defects: tuple[str, ...] = ()
    prototypes: Floats | None = None  # [P,H,W], of which the masks are weighted sums
    rows_at_caps: Mapping[Cap, int] = field(default_factory=dict)  # that passed each, where that is known

    def defects(self) -> list[str]:
        return [*self.layout_defects, *self.detections.defects()]


def listing(outputs: Outputs) -> str:
    return "outputs: " + ", ".join(f"'{name}' {bracketed(tensor.shape)}" for name, tensor in outputs.items())


def sampled(maps: Floats) -> Floats:
    """A few points of each, which is enough to compare and small enough to record. Again changes nothing."""
    down, across = (-(-side // SAMPLED_SIDE) for side in maps.shape[-2:])
    return np.ascontiguousarray(maps[..., down // 2 :: down, across // 2 :: across], np.float32)


def read_final(
    outputs: Outputs, images: int, packed: ExtraShapes | None = None, *, form: OutputForm | None = None
) -> list[FinalBoxes] | None:
    """One entry per image, or None when the outputs are in no layout that is known to hold final boxes.

    `packed` says what follows the sixth column of a table. `form` is the one that a contract states, and
    "flat" fixes the order of seven columns.
    """
    tensors = list(outputs.values())
    if set(OUTPUT_NAMES) <= set(outputs):
        tensors = [outputs[name] for name in OUTPUT_NAMES]
    match [tensor.shape for tensor in tensors]:
        case [(b0, 1) | (b0,), (b1, k1, 4), (b2, k2), (b3, k3)] if b0 == b1 == b2 == b3 and k1 == k2 == k3:
            return _four_tensors(tensors, outputs)
        case [(_, _, _)]:
            return _packed(tensors[0], packed or {})
        case [(b0, _, _), (b1, count, _, _)] if b0 == b1:
            return _packed(tensors[0], {"mask_coefficients": (count,)}, tensors[1])
        case [(b0, k0, 5), (b1, k1)] if (b0, k0) == (b1, k1) and tensors[1].dtype.kind == "i":
            return _packed(np.dstack(tensors), {})
        case [(_, 6)] if _whole(tensors[0][:, 5]):
            table = tensors[0]
            return [FinalBoxes(_detections(table[:, :4], table[:, 4], table[:, 5]))]
        case [(_, 7)]:
            return _flat(tensors[0], images, [OUR_FLAT_ORDER] if form == "flat" else flat_orders(tensors[0]))
        case [(m0, 4), (m1,), (m2,), *others] if {m0} == {m1, m2, *(each[:1] and each[0] for each in others)}:
            return _torchvision(tensors[0], tensors[1:3], tensors[3:])
    return None


def _four_tensors(tensors: Sequence[NDArray[Any]], outputs: Outputs) -> list[FinalBoxes] | None:
    extras = {name: outputs[f"det_{name}"] for name in get_args(Extra) if f"det_{name}" in outputs}
    prototypes = outputs.get(PROTOTYPES)
    if any(each.shape[:2] != tensors[2].shape for each in extras.values()) or (
        prototypes is not None and (prototypes.ndim != 4 or len(prototypes) != len(tensors[0]))
    ):
        return None
    counted = (
        _counted(count, columns, {name: each[image].astype(np.float32) for name, each in extras.items()})
        for image, (count, *columns) in enumerate(zip(*tensors, strict=True))
    )
    return _with_prototypes(list(counted), prototypes)


def _counted(count: NDArray[Any], columns: Sequence[NDArray[Any]], extras: dict[Extra, Floats]) -> FinalBoxes:
    padded = replace(_detections(*columns), extras=extras)
    valid = int(count.item()) if 0 <= count.item() <= len(padded) else 0
    checks = {
        WRONG_COUNT: valid == count.item(),
        "padding that is not zero": not any(each[valid:].any() for each in (*columns, *extras.values())),
        "scores that are not in falling order": not (np.diff(padded.scores[:valid]) > 0).any(),
    }
    return FinalBoxes(padded[:valid], len(padded), tuple(name for name, sound in checks.items() if not sound))


def _packed(
    tables: NDArray[Any], shapes: ExtraShapes, prototypes: NDArray[Any] | None = None
) -> list[FinalBoxes] | None:
    if tables.shape[2] != 6 + sum(map(math.prod, shapes.values())) or not _whole(tables[..., 5]):
        return None
    found = []
    for table in tables.astype(np.float32, copy=False):
        rows = table[table[:, 4] != 0]
        boxes = rows[:, :4]
        if "angles" in shapes:
            boxes = from_cxcywh(boxes)
        detections = _detections(boxes, rows[:, 4], rows[:, 5])
        found.append(FinalBoxes(replace(detections, extras=named_extras(rows[:, 6:], shapes)), len(table)))
    return _with_prototypes(found, prototypes)


def flat_orders(table: NDArray[Any]) -> list[str]:
    """Returns the orders of columns that the values of a table [M,7] allow, each giving other boxes."""
    readings = {
        order: _in_order(table, order)
        for order, (_, score, kind) in FLAT_ORDERS.items()
        if _whole(table[:, kind]) and not (np.abs(table[:, score]) > 1.001).any()
    }
    padding = ~table[:, 1:].any(1)
    sound = {
        order: rows
        for order, rows in readings.items()
        if (padding | (well_formed(rows.boxes_xyxy) & (rows.scores > 0) & (rows.classes >= 0))).all()
    }
    # Where no reading is sound the model is at fault, and its boxes are read so that the fault is named.
    distinct: dict[str, Detections] = {}
    for order, rows in (sound or readings).items():
        if not any(map(rows.same_as, distinct.values())):
            distinct[order] = rows
    return list(distinct)


def _in_order(table: NDArray[Any], order: str) -> Detections:
    box, score, kind = FLAT_ORDERS[order]
    return _detections(table[:, box : box + 4], table[:, score], table[:, kind])


def _flat(table: NDArray[Any], images: int, orders: Sequence[str]) -> list[FinalBoxes] | None:
    if len(orders) != 1 or not _whole(table[:, [0, FLAT_ORDERS[orders[0]][2]]]):
        return None
    rows = _in_order(table, orders[0])
    strays = ("rows of an image that is not in the batch",) * bool(
        np.isin(table[:, 0], range(images), invert=True).any()
    )
    return [FinalBoxes(rows[table[:, 0] == image], None, strays) for image in range(images)]


def _torchvision(
    boxes: NDArray[Any], pair: Sequence[NDArray[Any]], others: Sequence[NDArray[Any]]
) -> list[FinalBoxes] | None:
    """Its models differ in whether labels or scores come first."""
    scores, classes = sorted(pair, key=lambda tensor: tensor.dtype.kind != "f")
    extras: dict[Extra, Floats] = {}
    match [each.shape[1:] for each in others]:
        case [(1, _, _)]:
            extras["mask_samples"] = sampled(others[0][:, 0])
        case [(_, 3), (_,)]:
            extras["keypoints"] = others[0].astype(np.float32)
        case [_, *_]:
            return None
    if scores.dtype.kind != "f" or classes.dtype.kind != "i":
        return None
    return [FinalBoxes(replace(_detections(boxes, scores, classes), extras=extras))]


def _with_prototypes(images: list[FinalBoxes], prototypes: NDArray[Any] | None) -> list[FinalBoxes]:
    if prototypes is None:
        return images
    pairs = zip(images, prototypes.astype(np.float32, copy=False), strict=True)
    return [replace(image, prototypes=own) for image, own in pairs]


def _whole(values: NDArray[Any]) -> bool:
    return bool((np.isfinite(values) & (values == values.round())).all())


def _detections(boxes: NDArray[Any], scores: NDArray[Any], classes: NDArray[Any]) -> Detections:
    with np.errstate(all="ignore"):
        return Detections(boxes.astype(np.float32), scores.astype(np.float32), classes.astype(np.intp))
