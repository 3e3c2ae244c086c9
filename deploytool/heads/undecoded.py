"""Recognising dense heads whose boxes are still offsets, distances or distributions on a grid."""

from collections.abc import Callable, Iterator

import numpy as np

from deploytool.heads import evidence
from deploytool.heads.clues import Clues, Opinion
from deploytool.heads.families import FAMILIES, forms_of
from deploytool.heads.fitting import Fit
from deploytool.heads.locality import MISPLACED, misplaced
from deploytool.spec.head import BOX_CHANNELS

# A reading's verdict: True, False, or None where only the user can tell. Then the reason.
Sign = tuple[bool | None, str]
LARGEST_OFFSET = 30
MOST_LEVELS = 5


def on_a_grid(clues: Clues) -> Iterator[Opinion]:
    # Any anchors will do to see whether the shapes fit.
    anchored = [
        FAMILIES["yolov5-levels"][0].changed(anchors=[[(1, 1)] * 3] * levels)
        for levels in range(2, MOST_LEVELS + 1)
    ]
    for fit in clues.fits([*forms_of(*(name for name in SIGNS if name != "yolov5-levels")), *anchored]):
        if doubts := _doubts(clues, fit):
            yield Opinion(fit, tuple(doubts))
            continue
        verdict, reason = SIGNS[fit.head.name](clues, fit)
        if verdict is False:
            yield Opinion(fit, (reason,))
        elif misplaced(clues.model, fit, clues.batch):
            yield Opinion(fit, (MISPLACED,))
        else:
            head = fit.head
            grid = evidence.pyramid(head.anchors_per_cell, head.strides)
            seen = (
                f"{fit} holds undecoded boxes, and {evidence.scoring(head)}",
                grid,
                reason,
            )
            yield Opinion(fit, evidence=seen, unsure=verdict is None)


def _doubts(clues: Clues, fit: Fit) -> list[str]:
    head, boxes = fit.head, fit.values("box")
    if len(head.strides) < 2:
        return ["it has a single level"]
    if found := clues.unexplained(fit) or evidence.objections(fit.table, head, fit.size):
        return found
    if head.scores != "probabilities" and (
        found := evidence.logit_doubts(fit.values("objectness", "classes"), fit.decoded.scores)
    ):
        return found
    if not evidence.is_quiet(fit.decoded.scores):
        return ["it would find objects all over the background"]
    if evidence.probability_channels(boxes).mean() > 0.8 and "squash" not in head.uses:
        return ["its box channels lie in 0..1"]
    if any(
        evidence.correlation(channel, np.arange(len(channel))) > 0.95
        for channel in boxes[:BOX_CHANNELS, : head.anchors_by_level(fit.size or (0, 0))[0]]
    ):
        return ["its boxes already follow the grid"]
    return []


def _yolox(clues: Clues, fit: Fit) -> Sign:
    offsets, head = fit.values("box"), fit.head
    scores = evidence.as_probabilities(fit.values("objectness", "classes"), head)
    if np.abs(offsets).max() > LARGEST_OFFSET or np.median(np.abs(offsets[:2])) > 1.5:
        return False, "its first channels are too large for offsets within a cell"
    if (np.median(scores[1:], axis=1) > 0.25).sum() >= BOX_CHANNELS or np.median(scores[0]) > 0.1:
        return False, "its scores are not an objectness and classes"
    widths = clues.layer_widths(fit)
    has_objectness = (
        len(head.parts) > 1 or evidence.objectness_by_values(scores)[0] or {1, head.classes} <= widths
    )
    if not has_objectness or head.channels in widths or (offsets[:2] < 0).mean() < 0.01:
        return None, "it may be YOLOX, but its objectness or its signed offsets do not show"
    if len(head.parts) > 1 and head.classes == 1:
        return None, "YuNet takes the root of the scores' product, and YOLOX does not"
    return True, "its boxes are small signed offsets and it has an objectness, as in YOLOX"


def _yunet(_clues: Clues, fit: Fit) -> Sign:
    if np.abs(fit.values("box")).max() > LARGEST_OFFSET:
        return False, "YuNet has small offsets"
    if fit.head.keypoints != 5:
        return None, "YuNet takes the root of the scores' product, and YOLOX does not"
    return True, "it has two scores and five landmarks for each cell, as YuNet does"


def _with_anchors(_clues: Clues, fit: Fit) -> Sign:
    boxes, objectness = (
        evidence.as_probabilities(fit.values(role), fit.head) for role in ("box", "objectness")
    )
    if np.quantile(objectness, 0.8) > 0.1 or np.quantile(boxes[:2], 0.25) < 0.02:
        return False, "it has no objectness, or no centres within their cells"
    return None, "it looks like YOLOv5 or YOLOv7 before decoding, whose anchors are not in the file"


def _distributions(clues: Clues, fit: Fit) -> Sign:
    """Nothing in a graph shows whether distances start at a cell's centre or its corner. Only habit does."""
    head, levels = fit.head, len(fit.head.strides)
    if head.parts == ("box classes",):
        sides = fit.values("box").reshape(BOX_CHANNELS, -1)
        own_layer = {BOX_CHANNELS * head.bins, head.classes} <= clues.layer_widths(fit)
        if not own_layer and (sides.mean(1).min() < -1.5 or head.scores == "probabilities"):
            return False, "its first channels are not distance bins"
    if head.parts == ("classes box",):
        makers = ["nanodet-plus"] if levels > 3 else ["nanodet", "nanodet-plus"]
    elif head.bins == 17:
        makers = ["yolov8-levels", "gfl"]
    elif head.bins == 8 and levels > 3:
        makers = ["picodet", "nanodet-plus"]
    else:
        makers = ["nanodet" if head.bins == 8 and head.axes[0] == "BNC" else "yolov8-levels"]
    if head.name.replace("-seg", "") not in makers or head.bins < 4:
        return False, f"{head.name} is not known to have {head.bins} bins in this layout"
    if len(makers) > 1:
        return (
            None,
            f"with {head.bins} bins, some makers measure from a cell's centre and some from its corner",
        )
    return True, f"each side of a box is a distribution over {head.bins} bins, {_origin(fit)}"


def _origin(fit: Fit) -> str:
    place = "centre" if "0.5" in fit.head.box_formulas[0] else "corner"
    return f"and taken to start at the cell's {place}, as this layout's makers have it"


def _third_map(clues: Clues, fit: Fit) -> Sign:
    third = fit.values("keypoints", "angle")
    if evidence.are_probabilities(third) or any(clues.fits(FAMILIES["yolov8-seg-levels"])):
        return False, "its third map holds scores or mask coefficients"
    if "angle" in fit.head.roles:
        return None, "its third map may be an angle, or a centreness"
    return None, "its third map may hold keypoints, of two values or three"


def _distances(clues: Clues, fit: Fit) -> Sign:
    head, distances = fit.head, fit.values("box")
    assert fit.size
    if (distances < 0).mean() > 0.3:
        return False, "many of its distances are negative"
    scores = evidence.as_probabilities(fit.values("classes"), head)
    if len(head.parts) == 1 and len(scores) > 1 and evidence.objectness_by_values(scores)[0]:
        return False, "its first score is an objectness"
    stride = head.strides[-1]
    reach = np.quantile(distances[:, -head.anchors_by_level(fit.size)[-1] :].mean(0), 0.9)
    # In strides, a box does not reach across the whole map. In pixels, one on this level is not tiny.
    in_strides = reach <= max(fit.size) / stride
    in_pixels = reach > stride / 4 and (
        not in_strides or not clues.model.flow or "Mul" in clues.operators(fit)
    )
    makers = ["rtmdet"] * bool(in_pixels)
    if in_strides or not in_pixels:
        like_scrfd = head.classes == 1 and head.axes[0] in ("BNC", "NC") and len(head.outputs[0]) > 1
        usual = like_scrfd and (head.per_cell, len(head.strides)) in ((2, 3), (1, 5))
        makers = ["scrfd"] if usual else [*makers, "yolo26-levels", *["scrfd"] * like_scrfd]
    if head.name not in makers:
        return False, f"its distances are not those of {head.name}"
    seen = f"its boxes are distances to four sides, up to about {reach:.2g} at stride {stride}"
    if len(makers) > 1 or len(head.parts) == 1:
        return None, f"{seen}, which leaves their unit or their origin open"
    return True, f"{seen}, so in {'pixels' if head.name == 'rtmdet' else 'strides'}, {_origin(fit)}"


def _priors(_clues: Clues, fit: Fit) -> Sign:
    if evidence.background_class(fit.values("classes")) != 0 or (fit.values("box") < 0).mean() < 0.05:
        return False, "it has no background class, or no signed offsets"
    if fit.head.name == "retinaface" and fit.head.keypoints != 5:
        return None, "it has as many anchors as RetinaFace, but not its five landmarks"
    return True, f"it has exactly as many anchors as {fit.head.name} has priors"


SIGNS: dict[str, Callable[[Clues, Fit], Sign]] = {
    "yolox": _yolox,
    "yunet": _yunet,
    "yolov5-levels": _with_anchors,
    **dict.fromkeys(
        ("yolov8-levels", "yolov8-seg-levels", "nanodet", "nanodet-plus", "picodet", "gfl"), _distributions
    ),
    **dict.fromkeys(("yolov8-pose-levels", "yolov8-obb-levels"), _third_map),
    **dict.fromkeys(("yolo26-levels", "rtmdet", "scrfd"), _distances),
    **dict.fromkeys(("retinaface", "ultraface-priors"), _priors),
}
