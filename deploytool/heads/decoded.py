"""Recognising dense heads whose boxes the model has decoded itself."""

from collections.abc import Iterator

from deploytool.boxes.geometry import Floats
from deploytool.heads import evidence
from deploytool.heads.clues import Clues, Opinion
from deploytool.heads.families import DECODINGS, FAMILIES, forms_of, recoded
from deploytool.heads.fitting import Fit
from deploytool.spec.head import BOX_CHANNELS, Family

TASKS = {"segment": "mask", "pose": "keypoints", "obb": "angle"}


def in_one_tensor(clues: Clues) -> Iterator[Opinion]:
    for fit in clues.fits([*DECODINGS, *forms_of("yolov5-seg", "yolov8-seg", "yolov8-pose", "yolov8-obb")]):
        fit = _as(fit, FAMILIES[fit.head.name][0])
        if doubts := _of_boxes(fit) or _of_extras(clues, fit) or _of_labels(clues, fit):
            yield Opinion(fit, tuple(doubts))
        else:
            yield _with_objectness_settled(clues, fit)


def in_two_tensors(clues: Clues) -> Iterator[Opinion]:
    for fit in clues.fits(FAMILIES["boxes-scores"]):
        scores = fit.values("classes")
        background = (
            _background(scores) if fit.head.scores == "probabilities" else evidence.background_class(scores)
        )
        fit = _as(fit, FAMILIES[_maker(clues, fit) if background is None else "ssd"][0], background)
        doubts = _of_boxes(fit) or clues.unexplained(fit)
        if not doubts and fit.head.scores != "probabilities":
            doubts = evidence.logit_doubts(fit.values("classes"), fit.decoded.scores)
        if not doubts and background is None and _starts_with_an_objectness(clues, fit):
            doubts = [
                'its first score seems to be an objectness, as in parts = ["box", "objectness classes"]'
            ]
        yield Opinion(fit, tuple(doubts), () if doubts else tuple(_seen(fit)))


def _starts_with_an_objectness(clues: Clues, fit: Fit) -> bool:
    scores = evidence.as_probabilities(fit.values("classes"), fit.head)
    if len(scores) == 1:
        return False
    by_values = evidence.objectness_by_values(scores)[0]
    widths = clues.layer_widths(fit)
    by_layers = len(scores) not in widths and (
        {1, len(scores) - 1} <= widths or 3 * (len(scores) + BOX_CHANNELS) in widths
    )
    return by_layers if by_values is None else by_values


def with_labels(clues: Clues) -> Iterator[Opinion]:
    for fit in clues.fits(FAMILIES["d-fine"]):
        if evidence.are_labels(fit.values("label")) and not evidence.objections(
            fit.table, fit.head, fit.size
        ):
            reason = f"{fit} is a list of labelled boxes; add --nms hard unless it is trained to need none"
            yield Opinion(fit, evidence=(reason,), unsure=True)
    for fit in clues.fits(FAMILIES["deepstream"]):
        fit, labels, operators = (
            _as(fit, FAMILIES["deepstream"][0]),
            fit.values("label"),
            clues.operators(fit),
        )
        if evidence.are_labels(labels) and (
            "ArgMax" in operators or "TopK" in operators or not labels.all() or labels.max() > 1
        ):
            # A few rows may have been through an NMS of plain operators, or come from a one-to-one head.
            if "TopK" in operators or (fit.size and evidence.grid_of(fit.anchors, fit.size) is None):
                reason = f"{fit} is a selection of labelled boxes, which may or may not hold doubles"
                others = (Opinion(each, unsure=True) for each in clues.fits(FAMILIES["yolov10"]))
                yield from (Opinion(fit, evidence=(reason,), unsure=True), *others)
            else:
                yield Opinion(
                    fit, tuple(_of_boxes(fit)), (*_seen(fit), "its last channel holds whole numbers")
                )


def _as(fit: Fit, family: Family, background: int | None = None) -> Fit:
    """With that family's name and habits, and its boxes read in the way that their values suggest."""
    family = recoded(family, evidence.coding(fit.values("box")))
    own = {"name", "centre", "size", "top_left", "bottom_right", "preprocess"}
    head = fit.head.changed(**{key: getattr(family, key) for key in own}, background=background)
    if background is not None and head.scores == "sigmoid":
        head = head.changed(scores="softmax")
    return Fit(head, fit.outputs, fit.size)


def _maker(clues: Clues, fit: Fit) -> str:
    """These decode alike, and differ in their preprocessing."""
    (boxes,), (scores,) = fit.head.outputs
    if any(each.name == "scale_factor" for each in clues.model.inputs):
        return "ppyoloe"
    scores_first = [*clues.outputs].index(scores) < [*clues.outputs].index(boxes)
    return "damo-yolo" if scores_first and BOX_CHANNELS * 17 in clues.layer_widths(fit) else "boxes-scores"


def _of_boxes(fit: Fit) -> list[str]:
    assert fit.size
    if found := evidence.objections(fit.table, fit.head, fit.size):
        return found
    doubt = evidence.coverage_doubt(fit.decoded.boxes_xyxy, fit.size)
    # Offsets within a cell also lie in 0..1.
    if not doubt and fit.head.needs_size and not evidence.go_down_the_image(fit.decoded.boxes_xyxy):
        doubt = "its boxes are small numbers that do not follow the grid, so they are undecoded"
    return [doubt] if doubt else []


def _of_extras(clues: Clues, fit: Fit) -> list[str]:
    roles, task = fit.head.roles, clues.notes.task
    if task and (
        task not in (*TASKS, "detect")
        or any((role in roles) != (task == name) for name, role in TASKS.items())
    ):
        return [f"its metadata gives the task as {task}"]
    turned = task == "obb" or {"Sin", "Cos"} <= clues.operators(fit)
    if turned != ("angle" in roles):
        return [
            "its decoding has Sin and Cos, so the boxes are oriented"
            if turned
            else "no Sin and Cos turn its boxes"
        ]
    if "mask" in roles and evidence.probability_channels(fit.values("mask")).all():
        return ["what would be its mask coefficients are all probabilities"]
    if "keypoints" in roles and not evidence.follow_their_boxes(fit.decoded):
        return ["what would be its keypoints do not follow its boxes"]
    if not (fit.head.extras or fit.head.objectness or clues.model.flow) and evidence.stands_out(
        fit.values("classes")
    ):
        return ["its last channel is far higher on background than the other scores, as an angle may be"]
    return []


def _of_labels(clues: Clues, fit: Fit) -> list[str]:
    """The labels of one or two classes lie in 0..1 as well."""
    last = fit.values("classes")[-1]
    if fit.head.channels == 6 and evidence.are_labels(last):
        mixed = last.any() and not last.all()
        if (
            (mixed and fit.head.corners)
            or (fit.head.objectness and not last.any() and fit.values("objectness").any())
            or {"ArgMax", "TopK"} & clues.operators(fit)
        ):
            return ["its last channel holds labels, not scores"]
    return []


def _with_objectness_settled(clues: Clues, fit: Fit) -> Opinion:
    head, scores, seen = fit.head, fit.values("objectness", "classes"), list(_seen(fit))
    if (background := _background(scores)) is not None:
        if head.objectness or head.extras or not evidence.sum_to_one(scores):
            return Opinion(
                fit, (f"its score {background} is certain wherever nothing is, as a background class is",)
            )
        fit = _as(fit, FAMILIES["ssd"][1], background)
        return Opinion(fit, evidence=tuple(_seen(fit)))
    if len(scores) == 1:
        return Opinion(fit, evidence=(*seen, "it has a single score"))
    by_values, reason = evidence.objectness_by_values(scores)
    by_structure, structure = _objectness_by_structure(clues, fit, len(scores))
    seen += [reason, *structure]
    verdict = by_structure if by_values is None else by_values
    # Every maker with channels first has no objectness. With channels last, both kinds are common.
    if head.channel_axis == 1:
        certain = verdict is False or (verdict is None and "Exp" not in clues.operators(fit))
    else:
        certain = verdict is True or (verdict is False and by_structure is False)

    if certain and head.objectness != bool(verdict):
        return Opinion(fit, (reason,))
    return Opinion(_by_its_maker(clues, fit), evidence=tuple(seen), unsure=not certain)


def _background(scores: Floats) -> int | None:
    """YOLOv6's objectness is always certain too, and so is the only class beside an objectness."""
    background = evidence.background_class(scores)
    if (scores[0] == 1).all() or background is None:
        return None
    gives_way = scores[background].min() < 0.99 and evidence.sum_to_one(scores)
    return None if (background, len(scores)) == (1, 2) and not gives_way else background


def _objectness_by_structure(clues: Clues, fit: Fit, scores: int) -> tuple[bool | None, list[str]]:
    operators, widths = clues.operators(fit), clues.layer_widths(fit)
    if "Pow" in operators:
        return True, ["its decoding has a Pow, as YOLOv5's sizes do"]
    if {1, scores - 1} <= widths and scores not in widths and not fit.head.extras:
        return True, ["its first score has a convolution of its own"]
    if "Exp" in operators:
        return None, ["its decoding has an Exp, as heads with and without an objectness do"]
    if "Softmax" in operators:
        return False, ["its decoding has a Softmax, as YOLOv8's distance bins do"]
    grid = evidence.grid_of(fit.anchors, fit.size) if fit.size else None
    return (True if grid and grid.anchors_per_cell == 3 else None), []


def _by_its_maker(clues: Clues, fit: Fit) -> Fit:
    if fit.head.name != "yolov5" or not fit.size:
        return fit
    grid, operators = evidence.grid_of(fit.anchors, fit.size), clues.operators(fit)
    if "Exp" in operators and grid and grid.anchors_per_cell == 1:
        return _as(fit, FAMILIES["yolox-decoded"][0])
    classes = fit.values("classes")
    untrained = (
        fit.head.classes == 1 and classes.min() < 0.999 and classes.std() < 0.02 and classes.mean() > 0.4
    )
    if untrained and "stride" not in clues.model.metadata:
        return Fit(fit.head.changed(name="yolov7", powers=(1, 0)), fit.outputs, fit.size)
    return fit


def _seen(fit: Fit) -> Iterator[str]:
    assert fit.size
    head = fit.head
    boxes = (
        f"{'normalised' if head.needs_size else 'pixel'} {'corners' if head.corners else 'centres and sizes'}"
    )
    height, width = fit.size
    yield f"{fit} holds {boxes} that cover the {height}x{width} input, and {evidence.scoring(head)}"
    if grid := evidence.grid_of(fit.anchors, fit.size):
        yield evidence.pyramid([grid.anchors_per_cell], grid.strides)
