"""What the caps did to the sample: how often each was reached, and whether a target's limit cost boxes."""

from collections.abc import Iterator
from functools import cached_property

from deploytool.boxes.caps import CapsReached, caps_in, rows_at_caps
from deploytool.boxes.detections import Anchors
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import candidates, emitted
from deploytool.compare.judging import Judge, Judgement
from deploytool.compare.matching import match
from deploytool.data.batches import Batch
from deploytool.parity.claims import Claims
from deploytool.parity.results import Cause, Counts, Finding
from deploytool.runs.subject import Crash, HeadOutput, Output, Subject


class CapTally:
    def __init__(self, reference: Subject, candidate: Subject, claims: Claims, judge: Judge) -> None:
        self._sides, self._contract, self._judge = (reference, candidate), claims.contract, judge
        self._spec = claims.suppression_as_run
        # A limit is a cap that nobody chose. One that the command states is accepted.
        self._limit = None if judge.spec.max_candidates else self._spec.max_candidates
        self.in_force, self.reached = caps_in(candidate.facts.caps, dict(self._spec)), CapsReached()
        self._lost_boxes = self._images_with_losses = self._images_in_doubt = 0

    def add(
        self,
        image: Batch,
        truth: HeadOutput | FinalBoxes,
        anchors: Anchors | None,
        output: Output,
        judged: Judgement,
    ) -> None:
        """`anchors` is the reference's decoded head, if `truth` is a raw one."""
        counted = [side for side in (output, truth) if isinstance(side, FinalBoxes) and side.rows_at_caps]
        source = anchors or (counted[0] if counted else FinalBoxes(judged.expected))
        rows = rows_at_caps(source, judged.expected, self._spec)
        self.reached.add(rows, self.in_force)
        if not self._limit or isinstance(output, Crash):
            return
        is_full = rows["max_candidates"] >= self._limit
        # A reference's final boxes may have been cut by the same limit, so a network has to tell.
        if is_full or (anchors is None and len(judged.missing)):
            if head := anchors or self._raw_head(image):
                self._count_losses(head, judged, self._limit)
            else:
                self._images_in_doubt += is_full and len(judged.actual) < self._spec.max_det

    def findings(self) -> Iterator[Finding]:
        if self._contract and (self._lost_boxes or self._images_in_doubt):
            effect = (
                f"which cost {self._lost_boxes} boxes on {self._images_with_losses} images"
                if self._lost_boxes
                else f"and {self._images_in_doubt} images reach that before --max-det, so boxes may be lost"
            )
            limit = f"--target {self._contract.target} suppresses only the best {self._limit} candidates"
            yield Finding("candidate-limit", f"{limit}, {effect}", self._hint)

    def causes(self, counts: Counts) -> list[Cause]:
        """Returns the limit as the cause, if it accounts for every box that differs."""
        if not self._lost_boxes or counts.missing > self._lost_boxes or counts.extra or counts.changed:
            return []
        return [
            Cause(
                "max-candidates", f"only its best {self._limit} candidates enter NMS", self._hint, self._limit
            )
        ]

    @property
    def _hint(self) -> str:
        accept = f"--max-candidates {self._limit} to accept the loss"
        return f"export it with --target onnxruntime, with a higher --conf, or with {accept}"

    def _count_losses(self, anchors: Anchors, judged: Judgement, limit: int) -> None:
        rows, kept = emitted(candidates(anchors, self._judge.spec), self._judge.spec)
        beyond = kept[rows >= limit]
        # Rounding may have ranked one of them within the limit.
        lost = len(beyond) - len(match(beyond, judged.actual, self._judge.tolerances).iou)
        self._lost_boxes += lost
        self._images_with_losses += bool(lost)

    def _raw_head(self, image: Batch) -> Anchors | None:
        output = self._network.run(image)[0] if self._network else None
        if output is None or isinstance(output, FinalBoxes | Crash):
            return None
        return output.above(self._spec.conf)

    @cached_property
    def _network(self) -> Subject | None:
        return next(filter(None, (side.network() for side in self._sides)), None)
