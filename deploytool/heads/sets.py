"""Recognising heads that are trained to give each object one box, and so need no NMS."""

from collections.abc import Iterator

import numpy as np

from deploytool.boxes.geometry import Floats
from deploytool.boxes.outputs import Outputs
from deploytool.heads import evidence
from deploytool.heads.clues import Clues, Opinion
from deploytool.heads.families import forms_of
from deploytool.heads.fitting import Fit
from deploytool.runtimes.model import Model
from deploytool.spec.metadata import read_notes

MOST_QUERIES = 1000
NAMES = ("detr", "rtdetr", "rf-detr", "d-fine", "yolov10", "yolov10-seg", "yolov10-pose", "yolov10-obb")
# By the `model_type` of transformers.
MAKERS = {
    **dict.fromkeys(("detr", "yolos", "table-transformer"), "detr"),
    **dict.fromkeys(("rt_detr", "rt_detr_v2", "d_fine"), "rtdetr"),
    **dict.fromkeys(("conditional_detr", "deformable_detr", "dab-detr", "lw_detr", "rf_detr"), "rf-detr"),
}


def why_not_needed(model: Model, outputs: Outputs) -> str | None:
    """Only one-to-one training makes NMS needless. A TopK alone may be a mere filter."""
    if (rows := most_rows(outputs)) > MOST_QUERIES and "pred_boxes" not in outputs:
        return None
    if read_notes(model.metadata).end_to_end:
        return "its metadata says that it is end-to-end"
    if (kind := model.metadata.get("model_type")) in MAKERS:
        return f"its configuration says that it is a {kind}"
    if model.flow is None:
        return None
    steps = model.flow.after_the_network(model.flow.outputs.values())
    last_layers = {step.op for step in steps if model.flow.is_learned(step)}
    attention = any(step.op in ("Softmax", "Attention") for step in set(model.flow.steps) - set(steps))
    if last_layers and last_layers <= {"MatMul", "Gemm"} and attention:
        return f"linear layers after attention predict a set of {rows} boxes, as in DETR"
    if any(step.op == "TopK" for step in steps) and any("one2one" in name for name in model.flow.constants):
        return "it ranks the output of layers named one2one, as YOLOv10 and YOLO26 do"
    return None


def most_rows(outputs: Outputs) -> int:
    """The most boxes that the outputs could hold. Mask prototypes and other maps hold none."""
    boxes = [tensor.shape[1] for tensor in outputs.values() if tensor.shape[2:] == (4,)]
    lists = [max(tensor.shape) for tensor in outputs.values() if tensor.ndim in (2, 3)]
    return max(boxes or lists, default=MOST_QUERIES + 1)


def as_a_set(clues: Clues) -> Iterator[Opinion]:
    if not (why := why_not_needed(clues.model, clues.outputs)):
        return
    for fit in clues.fits(forms_of(*NAMES)):
        if doubts := evidence.objections(fit.table, fit.head, fit.size) or _of_boxes(clues, fit):
            yield Opinion(fit, tuple(doubts))
        elif "label" in fit.head.roles:
            yield Opinion(fit, evidence=(f"{fit} holds boxes, each with a score and a label", why))
        else:
            yield _with_its_activation_settled(clues, fit, why)


def _of_boxes(clues: Clues, fit: Fit) -> list[str]:
    head, boxes = fit.head, fit.values("box")
    if fit.anchors > MOST_QUERIES or ("label" in head.roles and not evidence.are_labels(fit.values("label"))):
        return ["it is no short list of labelled boxes"]
    if head.parts == ("box classes",) and head.classes == 2 and evidence.are_labels(fit.values("classes")[1]):
        return ["its last channel holds labels, not scores"]
    if head.needs_size and not evidence.are_probabilities(boxes):
        return ["its boxes are not in 0..1"]
    if not head.corners and "angle" not in head.roles and (boxes[2:] >= boxes[:2]).all(0).mean() > 0.98:
        return ["its boxes may be pairs of corners"]
    if (
        "keypoints" in head.roles
        and clues.notes.task != "pose"
        and not evidence.follow_their_boxes(fit.decoded)
    ):
        return ["what would be its keypoints do not follow its boxes"]
    if "keypoints" in head.roles and (
        clues.notes.task == "segment" or any(each.ndim == 4 for each in clues.outputs.values())
    ):
        return ["it has mask prototypes"]
    return []


def _with_its_activation_settled(clues: Clues, fit: Fit, why: str) -> Opinion:
    """A graph that ends in logits does not show whether its maker applies a softmax or a sigmoid."""
    head, values = fit.head, fit.values("classes")
    named = {*clues.outputs} & {"logits", "pred_logits", "labels"}
    if named and named.isdisjoint(head.output_names):
        return Opinion(fit, (f"'{named.pop()}' holds its scores",))
    if maker := MAKERS.get(clues.model.metadata.get("model_type", "")):
        reason = f"that kind is scored as {maker} is"
    elif evidence.background_class(values) == head.classes - 1:
        maker, reason = "detr", "its last class wins wherever nothing is, as a softmax's background does"
    elif _is_quiet_by_itself(values):
        rf_detr = "rfdetr_inference" in clues.model.metadata or head.outputs[-1] == ("labels",)
        maker, reason = (
            "rf-detr" if rf_detr else "rtdetr",
            "every class is low wherever nothing is, so each has its own sigmoid",
        )
    else:
        reason = "its logits do not show whether they go through a softmax or a sigmoid"
        return Opinion(fit, evidence=(f"{fit} holds a set of boxes", reason), unsure=True)
    if head.name != maker:
        return Opinion(fit, (reason,))
    return Opinion(
        fit, evidence=(f"{fit} holds normalised centres and sizes, and {evidence.scoring(head)}", why, reason)
    )


def _is_quiet_by_itself(values: Floats) -> bool:
    best = float(np.median(values.max(0)))
    if evidence.are_probabilities(values):
        return best < 0.3 and not evidence.sum_to_one(values)
    # A softmax takes no notice of a shift, so its logits can all be low too. Then the last one still wins.
    return best < -1 and (len(values) == 1 or (values.argmax(0) == len(values) - 1).mean() < 0.5)
