"""The heads that have names. Each is a description that a config file could hold as well."""

from typing import Any

from deploytool.spec.head import Family

# How a decoded box may be written. The name of a family that reads one may end in any of these.
CODINGS: dict[str, dict[str, str | None]] = {
    f"{form}{suffix}": {"centre": None, "size": None, "top_left": None, "bottom_right": None}
    | dict.fromkeys(pair, formula)
    for suffix, formula in (("", "t"), ("-normalised", "t * image"))
    for form, pair in (("cxcywh", ("centre", "size")), ("xyxy", ("top_left", "bottom_right")))
}
XYXY, NORMALISED = CODINGS["xyxy"], CODINGS["cxcywh-normalised"]
FIRST, LAST = {"layout": "channels-first"}, {"layout": "channels-last"}
PROBABILITIES = {"scores": "probabilities"}
SETS = {"one_to_one": True}

OFFSETS = {"centre": "(t + cell) * stride", "size": "exp(t) * stride", "per_cell": 1}
FROM_CENTRES = {"top_left": "(cell + 0.5 - t) * stride", "bottom_right": "(cell + 0.5 + t) * stride"}
FROM_CORNERS = {"top_left": "(cell - t) * stride", "bottom_right": "(cell + t) * stride"}
POSE = {"keypoint": "(2 * t + cell) * stride", "visibility": "sigmoid(t)", "bins": 16, "per_cell": 1}
BINS = {"bins": None, "per_cell": 1}
PRIORS = {
    "centre": "(cell + 0.5) * stride + 0.1 * t * anchor",
    "size": "exp(0.2 * t) * anchor",
    "background": 0,
}


def _family(name: str, *forms: str, **description: Any) -> tuple[Family, ...]:
    """One description for each form that its exporters write. A bar parts the outputs."""
    return tuple(Family(name=name, parts=tuple(form.split(" | ")), **description) for form in forms)


def _squares(*levels: tuple[int, ...]) -> list[list[tuple[int, int]]]:
    return [[(side, side) for side in level] for level in levels]


_DECODED = (
    *_family("yolov5", "box objectness classes", **LAST, **PROBABILITIES),
    *_family("yolov8", "box classes", **FIRST, **PROBABILITIES),
    *_family("yolov5-transposed", "box objectness classes", **FIRST, **PROBABILITIES),
    *_family("yolov8-transposed", "box classes", **LAST, **PROBABILITIES),
    # With one class, its loss never trains the class channel.
    *_family("yolov7", "box objectness classes", classes=1, powers=(1, 0), **LAST, **PROBABILITIES),
    *_family("yolov7", "box objectness classes", **LAST, **PROBABILITIES),
    *_family("yolox-decoded", "box objectness classes", preprocess="yolox", **LAST, **PROBABILITIES),
    *_family("yolov5-seg", "box objectness classes mask", **LAST, **PROBABILITIES),
    *_family("yolov8-seg", "box classes mask", **FIRST, **PROBABILITIES),
    *_family("yolov8-pose", "box classes keypoints", **FIRST, **PROBABILITIES),
    *_family("yolov8-obb", "box classes angle", **FIRST, **PROBABILITIES),
    *_family("boxes-scores", "box | classes", **XYXY),
    *_family("yolo-nas", "box | classes", preprocess="yolo-nas", **XYXY),
    *_family("ppyoloe", "box | classes", "box classes", preprocess="imagenet", **XYXY),
    *_family("damo-yolo", "box | classes", preprocess="damo-yolo", **XYXY),
    *_family(
        "ssd", "box | classes", "box classes", background=0, preprocess="ssd", **CODINGS["xyxy-normalised"]
    ),
    *_family("deepstream", "box score label", **XYXY, **LAST, **PROBABILITIES),
)

_UNDECODED = (
    *_family("yolox", "box objectness classes", "box | objectness | classes", preprocess="yolox", **OFFSETS),
    *_family(
        "yunet",
        "box | objectness | classes | keypoints",
        "box | objectness | classes",
        classes=1,
        powers=(0.5, 0.5),
        keypoint_values=2,
        keypoint="(t + cell) * stride",
        preprocess="yunet",
        **OFFSETS,
    ),
    *_family(
        "yolov5-levels",
        "box objectness classes",
        centre="(2 * squash(t) - 0.5 + cell) * stride",
        size="(2 * squash(t)) ^ 2 * anchor",
        per_cell=3,
        order="by-anchor",
    ),
    *_family("yolov8-levels", "box | classes", **FROM_CENTRES, **BINS),
    *_family("yolov8-levels", "box classes", bins=16, per_cell=1, **FROM_CENTRES),
    *_family("yolov8-seg-levels", "box | classes | mask", **FROM_CENTRES, **BINS),
    *_family("yolov8-pose-levels", "box | classes | keypoints", keypoint_values=3, **POSE, **FROM_CENTRES),
    *_family("yolov8-pose-levels", "box | classes | keypoints", keypoint_values=2, **POSE, **FROM_CENTRES),
    *_family(
        "yolov8-obb-levels",
        "box | classes | angle",
        centre="(cell + 0.5 + turn((other - t) / 2)) * stride",
        size="(t + other) * stride",
        angle="(sigmoid(t) - 0.25) * pi",
        **BINS,
    ),
    *_family("yolo26-levels", "box | classes", "box classes", per_cell=1, **FROM_CENTRES),
    *_family(
        "rtmdet",
        "box | classes",
        top_left="cell * stride - t",
        bottom_right="cell * stride + t",
        per_cell=1,
        preprocess="rtmdet",
    ),
    *_family("nanodet", "classes box", "box | classes", preprocess="nanodet", **FROM_CENTRES, **BINS),
    *_family("nanodet-plus", "classes box", "box | classes", preprocess="nanodet", **FROM_CORNERS, **BINS),
    # Among logits, nothing shows where the classes end.
    *_family("nanodet", "classes box", preprocess="nanodet", bins=8, per_cell=1, **FROM_CENTRES),
    *_family("nanodet-plus", "classes box", preprocess="nanodet", bins=8, per_cell=1, **FROM_CORNERS),
    *_family("picodet", "box | classes", preprocess="imagenet", **FROM_CENTRES, **BINS),
    *_family("gfl", "box | classes", preprocess="imagenet", **FROM_CORNERS, **BINS),
    *_family(
        "scrfd",
        "box | classes | keypoints",
        "box | classes",
        classes=1,
        keypoint_values=2,
        keypoint="(cell + t) * stride",
        preprocess="scrfd",
        **FROM_CORNERS,
    ),
    *_family("ssd-priors", "box | classes", preprocess="ssd", **PRIORS),
    *_family(
        "retinaface",
        "box | classes | keypoints",
        "box | classes",
        classes=2,
        strides=(8, 16, 32),
        anchors=_squares((16, 32), (64, 128), (256, 512)),
        keypoint_values=2,
        keypoint=PRIORS["centre"],
        preprocess="retinaface",
        **PRIORS,
    ),
    # Its cells share out the image evenly, and no prior is larger than the image.
    *_family(
        "ultraface-priors",
        "box | classes",
        centre="(cell + 0.5) / cells * image + 0.1 * t * min(anchor, image)",
        size="exp(0.2 * t) * min(anchor, image)",
        classes=2,
        background=0,
        strides=(8, 16, 32, 64),
        anchors=_squares((10, 16, 24), (32, 48), (64, 96), (128, 192, 256)),
        preprocess="ssd",
    ),
)

_SETS = (
    *_family("detr", "box | classes", background=-1, preprocess="imagenet", **NORMALISED, **LAST, **SETS),
    *_family("rtdetr", "box score label", preprocess="stretch", **NORMALISED, **LAST, **SETS),
    *_family(
        "rtdetr",
        "box | classes",
        "box classes",
        multi_label=True,
        preprocess="stretch",
        **NORMALISED,
        **LAST,
        **SETS,
    ),
    *_family(
        "rf-detr", "box | classes", multi_label=True, preprocess="imagenet", **NORMALISED, **LAST, **SETS
    ),
    *_family("d-fine", "box | score | label", preprocess="stretch", **XYXY, **LAST, **PROBABILITIES, **SETS),
    *_family("yolov10", "box score label", **XYXY, **LAST, **PROBABILITIES, **SETS),
    *_family("yolov10-seg", "box score label mask", **XYXY, **LAST, **PROBABILITIES, **SETS),
    *_family("yolov10-pose", "box score label keypoints", **XYXY, **LAST, **PROBABILITIES, **SETS),
    *_family("yolov10-obb", "box score label angle", **LAST, **PROBABILITIES, **SETS),
)

_EVERY = (*_DECODED, *_UNDECODED, *_SETS)
FAMILIES = {each.name: tuple(form for form in _EVERY if form.name == each.name) for each in _EVERY}
ALIASES = {"yolov6": "yolov5", "yolov9": "yolov8", "yolo11": "yolov8", "yolo12": "yolov8"}

# The four ways to read one tensor of pixel boxes and probabilities.
DECODINGS = _DECODED[:4]
YOLOV5, YOLOV8 = DECODINGS[:2]


def forms_of(*names: str) -> list[Family]:
    return [form for name in names for form in FAMILIES[name]]


def recoded(family: Family, coding: str) -> Family:
    """With its decoded boxes written that way, and named for it if they were not already."""
    same = all(getattr(family, key) == formula for key, formula in CODINGS[coding].items())
    return family if same else family.changed(name=f"{family.name}-{coding}", **CODINGS[coding])
