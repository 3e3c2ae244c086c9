"""The side that is taken to be right, and the check that it is at least plausible."""

from collections.abc import Iterator

import numpy as np

from deploytool.boxes.decode import channels_first
from deploytool.boxes.detections import Detections
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import postprocess
from deploytool.heads import evidence
from deploytool.heads.detector import Detector, RawHead
from deploytool.parity.results import Finding
from deploytool.spec.suppression import Suppression


class Reference:
    def __init__(self, detector: Detector) -> None:
        self.detector = detector
        self.shared_decoding: set[Suppression] = set()
        self._sample: RawHead | None = None
        self._sample_boxes = -1
        self._extent = 0.0
        self._boxes = self._outside = 0
        self._defects: dict[str, None] = {}

    def boxes(self, result: RawHead | FinalBoxes, spec: Suppression) -> Detections:
        if isinstance(result, FinalBoxes):
            detections = result.detections
        elif (own := self.detector.model.makers_postprocessing(result.tensor, spec)) is not None:
            detections = own
        else:
            self.shared_decoding.add(spec)
            detections = postprocess(result.anchors, spec)
        self._note(result, detections)
        return detections

    def implausibilities(self) -> Iterator[Finding]:
        """Two sides that share a wrong decoding agree perfectly, so agreement is not enough."""
        size, reasons = self.detector.size, list(self._defects)
        if self._sample:
            reasons += evidence.objections(
                channels_first(self._sample.tensor[None], self._sample.head)[0], size
            )
        if not reasons and (huddle := evidence.huddled(self._extent, size)):
            reasons.append(huddle)
        if self._outside > self._boxes / 2:
            reasons.append(f"{self._outside} of its {self._boxes} boxes lie outside the input")
        if reasons:
            message = f"the reference's boxes are implausible: {'; '.join(reasons)}"
            yield Finding(
                "implausible-boxes", message, "deploytool inspect on the reference; the head may be misread"
            )

    def _note(self, result: RawHead | FinalBoxes, detections: Detections) -> None:
        if isinstance(result, RawHead) and len(detections) > self._sample_boxes:
            self._sample, self._sample_boxes = result, len(detections)
        boxes, (height, width) = detections.boxes_xyxy, self.detector.size
        self._extent = max(self._extent, float(np.abs(boxes).max(initial=0)))
        self._boxes += len(boxes)
        self._outside += int(((boxes[:, 2:] < 0) | (boxes[:, :2] > (width, height))).any(1).sum())
        self._defects |= dict.fromkeys(f"it has {defect}" for defect in detections.defects())
