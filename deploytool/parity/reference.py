"""The side that is taken to be right, and the check that it is at least plausible."""

from collections.abc import Iterator

import numpy as np

from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import postprocess
from deploytool.heads import evidence
from deploytool.parity.results import Finding
from deploytool.runs.subject import HeadOutput, Subject
from deploytool.spec.suppression import Suppression


class Reference:
    """Under one candidate's settings."""

    def __init__(self, subject: Subject, spec: Suppression, floor: float) -> None:
        """Anchors that score under `floor` are of no use to the judge."""
        subject.require_threshold(spec.conf)
        self.subject, self._spec, self._floor = subject, spec, floor
        self.shares_decoding = False
        self._sample: HeadOutput | None = None
        self._sample_boxes = -1
        self._extent = 0.0
        self._boxes = self._outside = 0
        self._defects: dict[str, None] = {}

    def read(self, output: HeadOutput | FinalBoxes) -> tuple[Detections, Anchors | None]:
        if isinstance(output, FinalBoxes):
            return output.detections, None
        anchors, own = output.above(self._floor), self.subject.makers_boxes(output, self._spec)
        self.shares_decoding |= own is None
        return postprocess(anchors, self._spec) if own is None else own, anchors

    def note(self, output: HeadOutput | FinalBoxes, detections: Detections) -> None:
        if not isinstance(output, FinalBoxes) and len(detections) > self._sample_boxes:
            self._sample, self._sample_boxes = output, len(detections)
        boxes, (height, width) = detections.boxes_xyxy, self.subject.facts.input_size
        self._extent = max(self._extent, float(np.abs(boxes).max(initial=0)))
        self._boxes += len(boxes)
        self._outside += int(((boxes[:, 2:] < 0) | (boxes[:, :2] > (width, height))).any(1).sum())
        self._defects |= dict.fromkeys(f"it has {defect}" for defect in detections.defects())

    def implausibilities(self) -> Iterator[Finding]:
        """Two sides that share a wrong decoding agree perfectly, so agreement is not enough."""
        reasons = [*self._defects, *(self.subject.objections(self._sample) if self._sample else ())]
        if not reasons and (huddle := evidence.huddled(self._extent, self.subject.facts.input_size)):
            reasons.append(huddle)
        if self._outside > self._boxes / 2:
            reasons.append(f"{self._outside} of its {self._boxes} boxes lie outside the input")
        if reasons:
            message = f"the reference's boxes are implausible: {'; '.join(reasons)}"
            yield Finding(
                "implausible-boxes", message, "deploytool inspect on the reference; the head may be misread"
            )
