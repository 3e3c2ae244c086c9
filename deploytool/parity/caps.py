"""What the caps did to the sample: how often each was reached, and whether a target's limit cost boxes."""

from collections.abc import Iterator
from functools import cached_property

from deploytool.boxes.caps import CapsReached, rows_at_caps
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
    def __init__(self, reference: Subject, claims: Claims, judge: Judge) -> None:
        self._reference, self._contract, self._judge = reference, claims.contract, judge
        self._spec = claims.suppression_as_run
        # A limit is a cap that nobody chose. One that the command states is accepted.
        self.limit = None if judge.spec.max_candidates else self._spec.max_candidates
        self.reached = CapsReached()
        self._lost_boxes = self._images_with_losses = 0

    def add(
        self,
        image: Batch,
        truth: HeadOutput | FinalBoxes,
        anchors: Anchors | None,
        output: Output,
        judged: Judgement,
    ) -> None:
        """`anchors` is the reference's decoded head, if `truth` is a raw one."""
        earlier = self.reached.max_candidates
        counted = [side for side in (output, truth) if isinstance(side, FinalBoxes) and side.rows_at_caps]
        source = anchors or (counted[0] if counted else FinalBoxes(judged.expected))
        self.reached.add(rows_at_caps(source, judged.expected, self._spec), self._spec)
        # A reference's final boxes may have been cut by the same limit, so its network has to tell.
        suspect = self.reached.max_candidates > earlier or (anchors is None and len(judged.missing))
        if self.limit and suspect and not isinstance(output, Crash):
            self._count_losses(anchors or self._head_of_reference(image), judged, self.limit)

    def findings(self) -> Iterator[Finding]:
        if self._lost_boxes and self._contract:
            message = (
                f"--target {self._contract.target} suppresses only the best {self.limit} candidates, "
                f"which cost {self._lost_boxes} boxes on {self._images_with_losses} images"
            )
            yield Finding("candidate-limit", message, self._hint)

    def causes(self, counts: Counts) -> list[Cause]:
        """Returns the limit as the cause, if it accounts for every box that differs."""
        if not self._lost_boxes or counts.missing > self._lost_boxes or counts.extra or counts.changed:
            return []
        return [
            Cause(
                "max-candidates", f"only its best {self.limit} candidates enter NMS", self._hint, self.limit
            )
        ]

    @property
    def _hint(self) -> str:
        return f"--target onnxruntime, a higher --conf, or --max-candidates {self.limit} to accept the loss"

    def _count_losses(self, anchors: Anchors | None, judged: Judgement, limit: int) -> None:
        if anchors is None:
            return
        rows, kept = emitted(candidates(anchors, self._judge.spec), self._judge.spec)
        beyond = kept[rows >= limit]
        # Rounding may have ranked one of them within the limit.
        lost = len(beyond) - len(match(beyond, judged.actual, self._judge.tolerances).iou)
        self._lost_boxes += lost
        self._images_with_losses += bool(lost)

    def _head_of_reference(self, image: Batch) -> Anchors | None:
        output = self._network.run(image)[0] if self._network else None
        return (
            None
            if output is None or isinstance(output, FinalBoxes | Crash)
            else output.above(self._spec.conf)
        )

    @cached_property
    def _network(self) -> Subject | None:
        return self._reference.network()
