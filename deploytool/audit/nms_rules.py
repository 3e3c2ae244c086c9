"""Rules for what an NMS lacks, and for boxes that are suppressed twice or repeated."""

from deploytool.audit.findings import REPLACE, Audited, Fault, Faults, Rule
from deploytool.graph.audit import is_nms, own_settings
from deploytool.graph.caps import cap_per_image, own_cap
from deploytool.graph.class_count import classes_of_pairs
from deploytool.graph.filters import may_filter_scores
from deploytool.graph.flow import Flow, Step
from deploytool.spec.suppression import MOST_BOXES


def _no_score_threshold(model: Audited) -> Faults:
    if model.contract:
        return
    for step in model.nms:
        conf = own_settings(model.flow, step).get("conf")
        left_out = step.op == "NonMaxSuppression" and not step.input(4)
        if (left_out or (isinstance(conf, float) and conf <= 0)) and not may_filter_scores(model.flow, step):
            found = "no score threshold" if left_out else f"a score threshold of {conf:g}"
            yield Fault(
                step.location,
                f"{step.op} has {found} and nothing else filters, so background comes out as boxes",
            )


def _no_iou_threshold(model: Audited) -> Faults:
    for step, node in model.nms.items():
        iou = node.settings.get("iou")
        if step.op == "NonMaxSuppression" and not step.input(3):
            yield Fault(
                step.location,
                "the IoU threshold is left out, which means 0: the least overlap drops a box",
                certain=True,
            )
        elif isinstance(iou, float) and iou >= 1:
            asked_for = model.contract is not None and model.contract.suppression.iou >= 1
            yield Fault(
                step.location,
                f"the IoU threshold is {iou:g}, so no box is ever suppressed",
                certain=not asked_for and own_cap(model.flow, step) != 1,
            )


def _no_cap(model: Audited) -> Faults:
    for step in model.nms:
        cap = own_cap(model.flow, step)
        if cap is not None and cap <= 0 and step.op == "NonMaxSuppression":
            yield Fault(
                step.location,
                "max_output_boxes_per_class is left out or 0, so no box is ever selected",
                certain=True,
                fix="export it from its framework with a cap, or without NMS",
            )
        elif cap and cap > MOST_BOXES and not _bounded_elsewhere(model.flow, step):
            yield Fault(
                step.location,
                f"it may keep {cap:.3g} boxes and nothing after it caps them, so the output has no bound",
            )


def _bounded_elsewhere(flow: Flow, nms: Step) -> bool:
    around = (*flow.after_the_network(nms.inputs), *flow.downstream(nms.outputs))
    return cap_per_image(flow, nms) is not None or any(step.op == "TopK" for step in around)


def _double_nms(model: Audited) -> Faults:
    for step in model.nms:
        for earlier in model.flow.upstream(
            step.inputs, stop=lambda each: is_nms(each) or model.flow.is_learned(each)
        ):
            if earlier in model.nms:
                yield Fault(
                    step.location,
                    f"its boxes have already been through the {earlier.op} at {earlier.location}",
                )


def _topk_over_pairs(model: Audited) -> Faults:
    """With an NMS after it, this is plain multi-label selection."""
    if model.nms or model.contract:
        return
    flow = model.flow
    for step in flow.after_the_network(flow.outputs.values()):
        if step.op == "TopK" and (classes := classes_of_pairs(flow, step)):
            yield Fault(
                step.location,
                f"it ranks (box, class) pairs of {classes:g} classes, so one box can come out under several",
            )


NO_SCORE_THRESHOLD = Rule("no-score-threshold", _no_score_threshold, f"{REPLACE} --conf 0.25")
NO_IOU_THRESHOLD = Rule("no-iou-threshold", _no_iou_threshold, f"{REPLACE} --iou 0.45")
NO_CAP = Rule("no-cap", _no_cap, f"{REPLACE} --max-det 300")
RULES = (
    NO_SCORE_THRESHOLD,
    NO_IOU_THRESHOLD,
    NO_CAP,
    Rule("double-nms", _double_nms),
    Rule(
        "topk-over-pairs",
        _topk_over_pairs,
        "keep only the best class of each box; --ignore it if that is meant",
    ),
)
