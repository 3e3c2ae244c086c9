"""Choosing among the theories."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import postprocess
from deploytool.compare.judging import Judge
from deploytool.data.batches import stream
from deploytool.graph import audit
from deploytool.parity.diagnosis.outputs import output_theories
from deploytool.parity.diagnosis.residue import describe, strangers
from deploytool.parity.diagnosis.sample import Case, Sample, Theory, count_unmatched, unmatched
from deploytool.parity.diagnosis.suppression import Suspects
from deploytool.parity.results import Cause, Stage
from deploytool.parity.tally import Tally
from deploytool.runs.subject import Crash, Facts, Subject
from deploytool.spec.contract import Contract
from deploytool.spec.frozen import flag
from deploytool.spec.preprocess import Preprocess
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import Tolerances

LEAST_SHARE = 0.4  # of the differences that a theory must explain
LEFTOVER_SHARE = 0.1  # that may stay unexplained without a word
MOST_SETTINGS = 2
IMAGES_RUN_AGAIN = 8

# By a phrase in the defect.
MALFORMATIONS = {
    "NaN": ("not-a-number", "look for an overflow or a division by 0, most often in fp16"),
    "outside 0..1": (
        "scores-out-of-range",
        "return probabilities. EfficientNMS_TRT gives -32768 under a score threshold of 0.007, "
        "and negative scores in fp16 on TensorRT 8.2",
    ),
    "inverted": ("box-format", "return x1, y1, x2, y2"),
    "padding": ("dirty-padding", "zero the rows from num_dets on"),
    "num_dets": ("wrong-count", "return the number of valid rows"),
    "falling": ("unsorted", "sort by score after NMS, which orders by class on ONNX Runtime"),
    "not in the batch": ("wrong-count", "number the images of a batch from 0"),
    "negative classes": ("classes-shifted", "return the model's own class index"),
}


def likely_causes(
    sample: Sample, judge: Judge, tally: Tally, stages: Sequence[Stage], candidate: Facts
) -> list[Cause]:
    cases, spec, tolerances = sample.cases(), judge.spec, judge.tolerances
    at_first = count_unmatched(cases, tolerances)
    causes: list[Cause] = []

    def unexplained() -> bool:
        real = sum(replace(judge, spec=spec)(case.expected, case.actual, None).real for case in cases)
        return count_unmatched(cases, tolerances) > LEFTOVER_SHARE * at_first and (
            not causes or real > LEFTOVER_SHARE * at_first
        )

    # A class, a score and a box can each be wrong, but then no pairs are left to learn from.
    if theory := _best(output_theories(cases, tolerances, candidate.input_size), cases, tolerances):
        cases, causes = list(map(theory.undo, cases)), [theory.cause]
    for _ in range(MOST_SETTINGS if stages != ("network",) else 0):
        if not unexplained() or not (
            theory := _best(Suspects(cases, spec, tolerances, tally.candidate), cases, tolerances)
        ):
            break
        cases, spec = list(map(theory.undo, cases)), theory.spec or spec
        causes.append(theory.cause)
    if unexplained() and not any(case.actual.defects() for case in cases):
        causes.append(describe(cases, replace(judge, spec=spec), stages))
    return causes


def other_settings(reference: Facts, spec: Suppression) -> list[Cause]:
    """Final boxes are taken as they are, so settings that made them otherwise need no theory."""
    own = reference.built_in()
    changes = [
        f"{flag(name)} {own[name]}, not {getattr(spec, name)}"
        for name in audit.differences(own, spec)
        if name not in spec.idle_fields()
    ]
    if reference.head or not changes:
        return []
    return [
        Cause(
            "reference-settings",
            f"the reference has {'; '.join(changes)}",
            "the same settings on both sides, or a raw reference",
        )
    ]


def other_head(reference: Facts, contract: Contract | None) -> list[Cause]:
    """Tensors of one shape that the two sides decode differently."""
    if not (contract and reference.head):
        return []
    ours, theirs = reference.head, contract.head
    if ours.widths != theirs.widths or ours.decoding == theirs.decoding:
        return []
    message = f"the contract reads the outputs as {theirs.name}, but the reference is read as {ours.name}"
    return [
        Cause(
            "head-differs",
            message,
            "export it again without --head, or give the same --head here if it is right",
        )
    ]


def _best(theories: Iterable[Theory], cases: Sequence[Case], tolerances: Tolerances) -> Theory | None:
    before = unmatched(cases, tolerances)
    best, most = None, LEAST_SHARE * before.sum() - 1e-9
    for theory in theories:
        change = unmatched(list(map(theory.undo, cases)), tolerances) - before
        explained, introduced = -change[change < 0].sum(), change[change > 0].sum()
        # One that mends some images and spoils others only resembles the truth.
        if explained - introduced > max(most, 0) and introduced <= LEFTOVER_SHARE * explained:
            best, most = theory, explained - introduced
        if most == before.sum():
            break
    return best


def fault_in(sample: Sample, candidate: Subject, judge: Judge, preprocess: Preprocess) -> tuple[Stage, ...]:
    """By the candidate's own head if that can be had, and otherwise by the reference's."""
    cases = sample.differing()[:IMAGES_RUN_AGAIN]
    network = candidate.network() if cases else None
    if network is None:
        has_head = bool(cases) and cases[0].anchors is not None and any(len(case.actual) for case in cases)
        return ("post-processing",) if has_head and strangers(sample.differing(), judge) == 0 else ()
    stages: dict[Stage, int] = {"network": 0, "post-processing": 0}
    images = stream([case.file for case in cases], candidate.facts.input_size, preprocess, 1, None)
    for case, (output,) in zip(cases, map(network.run, images), strict=True):
        if isinstance(output, FinalBoxes | Crash):
            return ()
        own = postprocess(output.above(judge.spec.conf), judge.spec)
        if case.anchors:
            stages["network"] += count_unmatched([replace(case, actual=own)], judge.tolerances)
        else:
            # Final boxes had a post-processing of their own, so only their values can blame the network.
            reverse = replace(
                case,
                expected=own,
                actual=case.expected,
                anchors=output.above(case.expected.scores.min(initial=1) / 2),
            )
            stages["network"] += round(
                strangers([reverse], judge) * count_unmatched([reverse], judge.tolerances)
            )
        stages["post-processing"] += count_unmatched([replace(case, expected=own)], judge.tolerances)
    # Rounding in the network always moves a few boxes.
    return tuple(stage for stage, count in stages.items() if count > max(stages.values()) / 4)


def malformations(defects: Iterable[str], known: Sequence[Cause]) -> Iterator[Cause]:
    """A box that was misread is often inverted too, which is no news."""
    codes = {cause.code for cause in known}
    for defect in defects:
        code, hint = next(each for phrase, each in MALFORMATIONS.items() if phrase in defect)
        if code not in codes:
            codes.add(code)
            yield Cause(code, f"it returns {defect}", hint)
