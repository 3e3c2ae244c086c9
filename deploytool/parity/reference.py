"""The side that is taken to be right, and the check that it is at least plausible."""

from collections.abc import Iterator, Sequence

import numpy as np

from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import postprocess
from deploytool.heads import evidence
from deploytool.parity.results import Finding
from deploytool.runs.subject import Crash, HeadOutput, Output, Subject
from deploytool.spec.suppression import Suppression

Expected = tuple[Detections, Anchors | None]  # the boxes, and those anchors of a raw head that a judge needs


class Reference:
    """Under one candidate's settings."""

    def __init__(self, subject: Subject, spec: Suppression, floor: float) -> None:
        """Anchors that score under `floor` are of no use to the judge."""
        subject.require_threshold(spec.conf)
        self.subject, self._spec, self._floor = subject, spec, floor
        self.shares_decoding = False
        self._objections: Sequence[str] = ()  # to the head of the busiest image
        self._most_boxes = -1
        self._extent = 0.0
        self._boxes = self._outside = 0
        self._defects: dict[str, None] = {}

    def read(self, output: HeadOutput | FinalBoxes) -> Expected:
        if isinstance(output, FinalBoxes):
            return output.detections, None
        anchors, own = output.above(self._floor), self.subject.makers_boxes(output, self._spec)
        self.shares_decoding |= own is None
        return postprocess(anchors, self._spec) if own is None else own, anchors

    def read_probe(self, output: Output | None) -> Expected | None:
        """Returns None for a probe that the reference crashes on or cannot be given."""
        return None if isinstance(output, Crash | None) else self.read(output)

    def note(self, output: HeadOutput | FinalBoxes, detections: Detections) -> None:
        if not isinstance(output, FinalBoxes) and len(detections) > self._most_boxes:
            self._objections, self._most_boxes = self.subject.objections(output), len(detections)
        boxes, (height, width) = detections.boxes_xyxy, self.subject.facts.input_size
        self._extent = max(self._extent, float(np.abs(boxes).max(initial=0)))
        self._boxes += len(boxes)
        self._outside += int(((boxes[:, 2:] < 0) | (boxes[:, :2] > (width, height))).any(1).sum())
        self._defects |= dict.fromkeys(f"it has {defect}" for defect in detections.defects())

    def implausibilities(self) -> Iterator[Finding]:
        """Two sides that share a wrong decoding agree perfectly, so agreement is not enough."""
        reasons = [*self._defects, *self._objections]
        if not reasons and (huddle := evidence.huddled(self._extent, self.subject.facts.input_size)):
            reasons.append(huddle)
        if self._outside > self._boxes / 2:
            reasons.append(f"{self._outside} of its {self._boxes} boxes lie outside the input")
        if reasons:
            message = f"the reference's boxes are implausible: {'; '.join(reasons)}"
            yield Finding(
                "implausible-boxes", message, "deploytool inspect on the reference; the head may be misread"
            )
