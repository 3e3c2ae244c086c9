"""What limits the number of boxes that an NMS returns."""

from deploytool.graph.flow import Flow, Step
from deploytool.spec.suppression import MOST_BOXES

CAP_ATTRIBUTES = ("max_output_boxes", "keepTopK", "keep_topk", "max_det")


def own_cap(flow: Flow, nms: Step) -> float | None:
    """The operator's. `NonMaxSuppression` applies it to each class, and takes none for 0."""
    if nms.op == "NonMaxSuppression":
        return flow.scalar(nms.input(2)) if nms.input(2) else 0
    return next((value for value in map(nms.attribute, CAP_ATTRIBUTES) if isinstance(value, int)), None)


def cap_per_image(flow: Flow, nms: Step) -> int | None:
    """The lowest of the operator's own, unless that is per class, and those of the steps after it."""
    per_class = nms.op == "NonMaxSuppression" and flow.shape(nms.input(1))[1:2] != (1,)
    later = flow.downstream(nms.outputs, stop=lambda step: rows_kept(flow, step) is not None)
    caps = [None if per_class else own_cap(flow, nms), *(rows_kept(flow, step) for step in later)]
    return min((int(cap) for cap in caps if cap and 0 < cap <= MOST_BOXES), default=None)


def rows_kept(flow: Flow, step: Step) -> float | None:
    """The K of a `TopK`, or of `rows[:K]`, where it is fixed."""
    if step.op == "TopK":
        return flow.scalar(step.input(1)) if step.input(1) else step.attribute("k")
    if step.op != "Slice" or len(flow.shape(step.input(0))) > 2:
        return None
    start, end, axis = (flow.scalar(step.input(index)) for index in (1, 2, 3))
    return end if start == 0 and not axis and end and 0 < end <= MOST_BOXES else None
