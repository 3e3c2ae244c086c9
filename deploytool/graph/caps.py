"""The limits that a graph puts on the number of boxes: before its NMS, in it and after it."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal

from deploytool.graph.audit import is_nms, nms_steps
from deploytool.graph.builder import DOMAIN
from deploytool.graph.counts import count_in_a_crowd
from deploytool.graph.flow import Flow, Step
from deploytool.graph.slicing import outline
from deploytool.spec.suppression import MOST_BOXES
from deploytool.spec.tensors import TensorInfo

Kind = Literal["max_det", "max_per_class", "max_candidates"]
Cap = tuple[Kind, float]

CAP_ATTRIBUTES: dict[Kind, tuple[str, ...]] = {
    "max_det": ("max_output_boxes", "keepTopK", "keep_topk", "keep_top_k", "max_detections", "max_det"),
    "max_per_class": ("topK", "topk", "top_k"),
    "max_candidates": ("max_candidates",),
}
WIDEST_ROW = 7  # a shorter slice of a table may be its columns


def read_caps(flow: Flow, outputs: Sequence[TensorInfo]) -> dict[str, int]:
    """Returns those of `max_det`, `max_per_class` and `max_candidates` that the graph shows for certain."""
    if not any(map(is_nms, flow.steps)):
        return {}
    flow = Flow(outline(flow.model))
    final = [step for step, node in nms_steps(flow, outputs).items() if node.final]
    return _lowest([cap for nms in final for cap in _caps_around(flow, nms)])


def cap_per_image(flow: Flow, nms: Step) -> int | None:
    """Returns the most boxes that an image has after this NMS and the steps that follow it."""
    return _lowest(list(_caps_around(flow, nms))).get("max_det")


def own_cap(flow: Flow, nms: Step) -> float | None:
    """The operator's. `NonMaxSuppression` applies it to each class, and takes none for 0."""
    if nms.op == "NonMaxSuppression":
        return flow.scalar(nms.input(2)) if nms.input(2) else 0
    return _attribute(nms, "max_det")


def constant_k(flow: Flow, topk: Step) -> float | None:
    """Returns the K of a `TopK`, if it is a constant."""
    return flow.scalar(topk.input(1)) if topk.input(1) else topk.attribute("k")


def _lowest(caps: Sequence[Cap]) -> dict[str, int]:
    usable = sorted(((kind, count) for kind, count in caps if 0 < count <= MOST_BOXES), reverse=True)
    return {kind: int(count) for kind, count in usable}


def _attribute(nms: Step, kind: Kind) -> int | None:
    for value in map(nms.attribute, CAP_ATTRIBUTES[kind]):
        match value:
            case int(count) | [int(count)]:
                return count
    return None


def _caps_around(flow: Flow, nms: Step) -> Iterator[Cap]:
    before, after = _selection_before(flow, nms), _selection_after(flow, nms)
    lengths = {own_cap(flow, nms), *(_rows_kept(flow, step) for step in (*before, *after))} - {None}
    entering: set[float | None] = {_attribute(nms, "max_candidates")}
    for step in (step for step in before if not _has_siblings(flow, step, nms)):
        if cap := _cap_of(flow, step, "max_candidates", lengths):
            yield cap
        if not cap or cap[0] == "max_candidates":
            entering.add(_rows_kept(flow, step))
    later = [(nms, cap) for cap in _operator_caps(flow, nms)]
    later += [(step, cap) for step in after if (cap := _cap_of(flow, step, "max_det", lengths))]
    for step, (kind, count) in later:
        if kind != "max_det":
            yield kind, count
        elif count not in entering:  # otherwise it only takes every row that is left
            # An NMS may be repeated for each class or for each image. Either way this bounds a class.
            yield "max_per_class" if _loops(step) or _has_siblings(flow, step) else kind, count


def _operator_caps(flow: Flow, nms: Step) -> Iterator[Cap]:
    if nms.op != "NonMaxSuppression":
        yield from ((kind, count) for kind in CAP_ATTRIBUTES if (count := _attribute(nms, kind)))
    elif nms.input(2):
        one_class = flow.shape(nms.input(1))[1:2] == (1,)
        yield "max_det" if one_class else "max_per_class", count_in_a_crowd(flow, nms.input(2))


def _selection_before(flow: Flow, nms: Step) -> list[Step]:
    """Returns the sorts that the scores pass through after the network, and the slices that follow them."""
    tail = flow.after_the_network([nms.input(1)])
    # Proposals and queries are selected before learned layers, though their boxes also go around them.
    network = set(flow.upstream(name for step in tail if flow.is_learned(step) for name in step.inputs))
    # What follows an earlier NMS limits that one's boxes.
    earlier = (name for step in tail if is_nms(step) for name in step.outputs)
    network.update(flow.downstream(earlier))
    steps = [step for step in tail if step not in network and _loops(step) in (0, _loops(nms))]
    sorts = [step for step in steps if step.op == "TopK"]
    ranked = set(flow.downstream(name for step in sorts for name in step.outputs))
    return [*sorts, *(step for step in steps if step.op == "Slice" and step in ranked)]


def _selection_after(flow: Flow, nms: Step) -> list[Step]:
    """Returns the sorts and slices after the NMS that every output of boxes or scores depends on."""

    def tables_after(step: Step) -> set[str]:
        reached = {name for later in (step, *flow.downstream(step.outputs)) for name in later.outputs}
        return {
            name
            for name in reached.intersection(flow.outputs.values())
            if flow.dtype(name).startswith("float") and flow.shape(name)[1:] not in ((), (1,))
        }

    tables = tables_after(nms)
    feeding = set(flow.upstream(flow.outputs.values()))
    return [
        step
        for step in flow.downstream(nms.outputs, stop=flow.is_learned)
        if step in feeding
        and _loops(step) in (0, _loops(nms))
        and _rows_kept(flow, step) is not None
        and tables_after(step) == tables
    ]


def _loops(step: Step) -> int:
    return sum(outer in ("Loop", "Scan") for outer in step.inside)


def _has_siblings(flow: Flow, step: Step, nms: Step | None = None) -> bool:
    """Tells whether its rows are joined with those of other levels or classes, before `nms` if given."""
    later = flow.downstream(step.outputs)
    selected = {name for follower in (step, *later) for name in follower.outputs}
    way = set(flow.upstream([nms.input(1)] if nms else flow.outputs.values()))
    joins = (join for join in later if join.op == "Concat" and join in way)
    return flow.depends_on_input(name for join in joins for name in join.inputs if name not in selected)


def _rows_kept(flow: Flow, step: Step) -> float | None:
    """Returns the K of a `TopK` or of `[:K]`, if it has a bound."""
    count = math.inf
    if step.op == "TopK":
        count = count_in_a_crowd(flow, step.input(1)) if step.input(1) else step.attribute("k")
    elif step.op == "Slice" and flow.scalar(step.input(1)) == 0:
        count = count_in_a_crowd(flow, step.input(2))
        count = count if not step.input(4) or flow.scalar(step.input(4)) == 1 else math.inf
    return count if count and 0 < count <= MOST_BOXES else None


def _cap_of(flow: Flow, step: Step, kind: Kind, lengths: set[float | None]) -> Cap | None:
    """Returns what a sort or slice limits. `lengths` are the numbers of rows that other steps leave."""
    count, shape = _rows_kept(flow, step), flow.shape(step.input(0))
    axis = _axis(flow, step)
    if count is None or axis is None or (shape and not -len(shape) <= axis < len(shape)):
        return None
    length = shape[axis] if shape else "?"
    if isinstance(length, int) and count >= length:
        return None
    if step.op == "Slice":
        return (kind, count) if _slices_rows(flow, step, count, lengths) else None
    if isinstance(length, str) and _may_take_every_anchor(flow, step, kind):
        return None
    others = [size for place, size in enumerate(shape) if place != axis % len(shape)]
    lists = math.prod(size for size in others if isinstance(size, int))
    if others and others[0] in _batch_sizes(flow):
        lists //= int(others[0])
    if lists > 1:
        # It ranks the anchors of each class, or the classes of each anchor.
        return ("max_per_class", count) if isinstance(length, int) and length > lists else None
    return (kind, count) if count > 1 or kind == "max_det" else None


def _axis(flow: Flow, step: Step) -> int | None:
    if step.op == "TopK":
        return -1 if step.attribute("axis") is None else int(step.attribute("axis"))
    axis = flow.scalar(step.input(3)) if step.input(3) else 0
    return None if axis is None else int(axis)


def _batch_sizes(flow: Flow) -> set[int]:
    shapes = map(flow.shape, flow.inputs)
    return {shape[0] for shape in shapes if shape and isinstance(shape[0], int)}


def _may_take_every_anchor(flow: Flow, topk: Step, kind: Kind) -> bool:
    """At a fixed size, deploytool writes the number of anchors as K where that is below the cap."""
    fixed = all(isinstance(size, int) for name in flow.inputs for size in flow.shape(name))
    ours = topk.name.startswith(f"{DOMAIN}/") and constant_k(flow, topk) is not None
    return kind == "max_candidates" and fixed and ours


def _slices_rows(flow: Flow, step: Step, count: float, lengths: set[float | None]) -> bool:
    """Tells a slice of rows from one of columns or of the batch."""
    shape, axis = flow.shape(step.input(0)), _axis(flow, step) or 0
    axis += len(shape) if axis < 0 else 0
    sources = flow.origins(step.input(0))
    if len(sources) == 1 and (source := sources[0]).op == "TopK" and step.input(0) in source.outputs:
        sorted_axis = _axis(flow, source) or 0
        return axis == sorted_axis + (len(shape) if sorted_axis < 0 else 0)
    if shape and isinstance(shape[axis], int) and shape[axis] not in lengths:
        return False
    if axis == 0 and len(shape) <= 2 and sources and all(map(is_nms, sources)):
        return True
    batched = len(shape) > 2 or (len(shape) == 2 and shape[0] in _batch_sizes(flow))
    return bool(shape) and count > WIDEST_ROW and axis == batched
