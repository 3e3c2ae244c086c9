"""`inspect --images`: which preprocessing makes a model confident, and whether it doubles its boxes."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from deploytool.audit.findings import Finding
from deploytool.boxes.detections import Detections
from deploytool.boxes.geometry import Floats, iou, well_formed
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import candidates, postprocess
from deploytool.boxes.twins import count_twins, too_many_twins
from deploytool.data.decoding import read_bgr
from deploytool.data.images import ImageFile
from deploytool.data.pixels import Pixels, tensor_of
from deploytool.data.preprocess import to_canvas
from deploytool.heads.detector import Detector
from deploytool.heads.survey import NmsState
from deploytool.progress import Progress
from deploytool.spec.preprocess import PRESETS, Preprocess
from deploytool.spec.suppression import Suppression

MOST_IMAGES = 24
BEST_BOXES = 5
SCALINGS = ("yolo", "yolox", "imagenet", "ssd", "retinaface")  # presets, for their mean and std
CLEAR_SIGMAS = 2
FAINT = 0.02


@dataclass(frozen=True)
class Tried:
    preprocess: Preprocess
    flags: str
    confidence: float  # the mean of an image's five best scores, of boxes that its mirror image has too
    clearly_worse: bool  # than the best, by more than the images vary


@dataclass(frozen=True)
class Tryout:
    images: int
    tried: tuple[Tried, ...]  # best first
    assumed_is_worse: bool
    inconclusive: bool  # the model found next to nothing with any
    boxes: int  # that score above 0.25 with the best, before any NMS of ours
    twins: int  # of those, the ones that lie on a better box of their class

    def findings(self, nms: NmsState) -> Iterator[Finding]:
        if self.assumed_is_worse:
            message = f"the model is clearly more confident with {self.tried[0].preprocess}"
            yield Finding("preprocess-doubtful", None, message, self.tried[0].flags)
        if nms.status == "not-needed" and (doubled := too_many_twins(self.twins, self.boxes)):
            yield Finding("nms-missing", None, doubled, "deploytool export MODEL -o OUT.onnx --nms hard")


def try_out(
    detector: Detector, assumed: Preprocess, files: Sequence[ImageFile], progress: Progress | None
) -> Tryout:
    """First the scalings, then the other channel order of the best. Resizing hardly shows in the scores."""
    chosen = [files[index] for index in np.unique(np.linspace(0, len(files) - 1, MOST_IMAGES).astype(int))]
    canvases = [
        to_canvas(read_bgr(file.path, file.pixel_range), detector.size, assumed)[0] for file in chosen
    ]
    if bare := detector.model.takes_bare_pixels:
        assumed = _scaled_like(assumed, PRESETS["yolo"])
    options = (
        [] if bare or detector.model.embedded else [_scaled_like(assumed, PRESETS[name]) for name in SCALINGS]
    )
    options = [assumed, *(each for each in options if not _alike(each, assumed))]
    confidences: dict[Preprocess, Floats] = {}

    def measure(preprocess: Preprocess) -> None:
        confidences[preprocess] = np.array(
            [_confidence(detector, each, preprocess) for each in canvases], np.float32
        )
        if progress:
            progress(len(confidences), len(options) + 1)

    def best() -> Preprocess:
        return max(confidences, key=lambda each: confidences[each].mean())

    for preprocess in options:
        measure(preprocess)
    if not detector.model.embedded:
        measure(_in_the_other_order(best()))
    tried = {
        each: Tried(each, each.flags, float(own.mean()), _clearly_below(own, confidences[best()]))
        for each, own in sorted(confidences.items(), key=lambda pair: -pair[1].mean())
    }
    faint = tried[best()].confidence < FAINT
    outputs = (detector.run(tensor_of(each[None], best()))[0] for each in canvases)
    spec = Suppression()
    found = (
        each.detections if isinstance(each, FinalBoxes) else candidates(each.above(spec.conf), spec)
        for each in outputs
    )
    twins = sum(map(count_twins, found), Counter[bool]())
    return Tryout(
        images=len(chosen),
        tried=tuple(tried.values()),
        assumed_is_worse=tried[assumed].clearly_worse and not faint,
        inconclusive=faint,
        boxes=twins.total(),
        twins=twins[True],
    )


def _scaled_like(preprocess: Preprocess, other: Preprocess) -> Preprocess:
    other = other if other.channels == preprocess.channels else _in_the_other_order(other)
    return preprocess.model_copy(update={"mean": other.mean, "std": other.std})


def _in_the_other_order(preprocess: Preprocess) -> Preprocess:
    order = "bgr" if preprocess.channels == "rgb" else "rgb"
    return preprocess.model_copy(
        update={"channels": order, "mean": preprocess.mean[::-1], "std": preprocess.std[::-1]}
    )


def _alike(first: Preprocess, second: Preprocess) -> bool:
    return np.allclose([*first.mean, *first.std], [*second.mean, *second.std], rtol=0.02)


def _confidence(detector: Detector, canvas: Pixels, preprocess: Preprocess) -> float:
    """A wrong scale can saturate a model into certain nonsense, which does not mirror with the image."""
    spec = Suppression(conf=0.1, max_det=4 * BEST_BOXES, max_candidates=1000)
    seen, mirrored = (
        _sound(each.detections if isinstance(each, FinalBoxes) else postprocess(each.above(spec.conf), spec))
        for each in detector.run(tensor_of(np.stack([canvas, canvas[:, ::-1]]), preprocess))
    )
    x1, y1, x2, y2 = mirrored.boxes_xyxy.T
    mirrored = replace(
        mirrored, boxes_xyxy=np.column_stack([canvas.shape[1] - x2, y1, canvas.shape[1] - x1, y2])
    )
    seen = seen[:BEST_BOXES]
    again = (iou(seen.boxes_xyxy[:, None], mirrored.boxes_xyxy) > 0.7) & (
        seen.classes[:, None] == mirrored.classes
    )
    return float(np.minimum(seen.scores, (again * mirrored.scores).max(1, initial=0)).sum() / BEST_BOXES)


def _sound(found: Detections) -> Detections:
    return found[well_formed(found.boxes_xyxy) & (found.scores <= 1)].ranked()[: 4 * BEST_BOXES]


def _clearly_below(own: Floats, best: Floats) -> bool:
    gaps = best - own
    return len(gaps) > 2 and bool(gaps.mean() > CLEAR_SIGMAS * gaps.std(ddof=1) / np.sqrt(len(gaps)))
