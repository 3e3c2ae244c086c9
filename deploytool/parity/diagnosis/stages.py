"""Whether a fault lies in the network or in the post-processing."""

from collections.abc import Sequence

from deploytool.boxes.detections import Anchors
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import postprocess
from deploytool.compare.budgets import Budgets
from deploytool.compare.judging import Judge, Judgement
from deploytool.data.batches import stream
from deploytool.parity.diagnosis.residue import strangers
from deploytool.parity.diagnosis.sample import Case
from deploytool.parity.halves import Halves
from deploytool.parity.results import Stage
from deploytool.runs.subject import Crash, Subject
from deploytool.spec.preprocess import Preprocess

IMAGES_RUN_AGAIN = 8


def fault_in(
    differing: Sequence[Case], halves: Halves, judge: Judge, preprocess: Preprocess
) -> tuple[Stage, ...]:
    """Returns the stages that the probes of the two halves, or the images that differ, show a fault in."""
    on_images = _on_images(differing, halves, judge, preprocess)
    probed: dict[Stage, object] = {"network": halves.heads, "post-processing": halves.scenes}
    return tuple(stage for stage, failed in probed.items() if failed or stage in on_images)


def _on_images(
    differing: Sequence[Case], halves: Halves, judge: Judge, preprocess: Preprocess
) -> tuple[Stage, ...]:
    """Tells by the candidate's own raw head if that can be had, and otherwise by the reference's."""
    cases = differing[:IMAGES_RUN_AGAIN]
    heads = _heads(halves.network, cases, judge, preprocess)
    if not heads:
        has_head = bool(cases) and cases[0].anchors is not None and any(len(case.actual) for case in cases)
        return ("post-processing",) if has_head and strangers(differing, judge) == 0 else ()
    references = [case.anchors for case in cases]
    if references[0] is None:
        references = [*_heads(halves.references_network, cases, judge, preprocess)] or references
    budgets: dict[Stage, Budgets] = {"network": Budgets(judge), "post-processing": Budgets(judge)}
    real = dict.fromkeys(budgets, 0)
    for case, head, reference in zip(cases, heads, references, strict=True):
        boxes = postprocess(head, judge.spec)
        judged: dict[Stage, Judgement] = {"post-processing": judge(boxes, case.actual, head)}
        if reference:
            judged["network"] = judge(postprocess(reference, judge.spec), boxes, reference)
        for stage, judgement in judged.items():
            budgets[stage].add(judgement)
            real[stage] += judgement.real
    # An honest network has a tail too, and these are the images that hold it.
    return tuple(
        stage for stage in budgets if real[stage] > max(real.values()) / 4 or budgets[stage].long_tail()
    )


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
