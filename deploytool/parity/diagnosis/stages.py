"""Whether a fault lies in the network or in the post-processing."""

from collections.abc import Sequence

from deploytool.boxes.detections import Anchors
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import postprocess
from deploytool.compare.judging import Judge
from deploytool.data.batches import stream
from deploytool.parity.diagnosis.residue import strangers
from deploytool.parity.diagnosis.sample import Case, Sample
from deploytool.parity.results import Stage
from deploytool.runs.subject import Crash, Subject
from deploytool.spec.preprocess import Preprocess

IMAGES_RUN_AGAIN = 8


def fault_in(
    sample: Sample,
    network: Subject | None,
    references_network: Subject | None,
    judge: Judge,
    preprocess: Preprocess,
) -> tuple[Stage, ...]:
    """Tells by the candidate's own raw head if its `network` can be had, and otherwise by the reference's."""
    cases = sample.differing()[:IMAGES_RUN_AGAIN]
    heads = _heads(network, cases, judge, preprocess)
    if not heads:
        has_head = bool(cases) and cases[0].anchors is not None and any(len(case.actual) for case in cases)
        return ("post-processing",) if has_head and strangers(sample.differing(), judge) == 0 else ()
    references = [case.anchors for case in cases]
    if references[0] is None:
        references = [*_heads(references_network, cases, judge, preprocess)] or references
    differences: dict[Stage, int] = {"network": 0, "post-processing": 0}
    for case, head, reference in zip(cases, heads, references, strict=True):
        boxes = postprocess(head, judge.spec)
        if reference:
            judged = judge(postprocess(reference, judge.spec), boxes, reference)
            differences["network"] += judged.real + judged.tail
        judged = judge(boxes, case.actual, head)
        differences["post-processing"] += judged.real + judged.tail
    # Rounding in the network always moves a few boxes.
    return tuple(stage for stage, count in differences.items() if count > max(differences.values()) / 4)


def _heads(
    network: Subject | None, cases: Sequence[Case], judge: Judge, preprocess: Preprocess
) -> list[Anchors]:
    """Returns the network's raw head for every case, or none."""
    files = [case.file for case in cases if case.file]
    if network is None or not files:
        return []
    heads = []
    for image in stream(files, network.facts.input_size, preprocess, 1, None):
        (output,) = network.run(image)
        if isinstance(output, FinalBoxes | Crash):
            return []
        heads.append(output.above(judge.spec.conf / 2))
    return heads
