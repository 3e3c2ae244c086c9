"""Choosing among the theories."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from deploytool.compare.budgets import Budgets
from deploytool.compare.judging import Judge
from deploytool.graph import audit
from deploytool.parity.claims import Claims
from deploytool.parity.diagnosis.biases import bias_cause
from deploytool.parity.diagnosis.outputs import output_theories
from deploytool.parity.diagnosis.residue import describe, network_drift
from deploytool.parity.diagnosis.sample import FEWEST_EXPLAINED, Case, Theory, count_unmatched, unmatched
from deploytool.parity.diagnosis.suppression import Suspects
from deploytool.parity.halves import Halves
from deploytool.parity.results import Cause, Stage
from deploytool.parity.tally import Tally
from deploytool.runs.subject import Facts
from deploytool.spec.contract import Contract
from deploytool.spec.frozen import flag, stated_value
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import Tolerances

LEAST_SHARE = 0.4  # of the differences that a theory must explain
LEFTOVER_SHARE = 0.1  # that may stay unexplained without a word
FEWEST_FOR_A_SEARCH = 6  # boxes, for a value that is the best of many
SIMPLER_WINS_BY = 1.15  # a later, less plain theory must explain this much more
MOST_SETTINGS = 2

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


@dataclass(frozen=True, eq=False)
class Evidence:
    claims: Claims
    reference: Facts
    candidate: Facts
    judge: Judge
    cases: Sequence[Case]  # none if the sample's boxes agree
    tally: Tally
    stages: Sequence[Stage]
    halves: Halves


def likely_causes(evidence: Evidence) -> list[Cause]:
    """Returns what the graph shows, then the theories that hold on the sample or on the planted scenes."""
    judge, reference, halves = evidence.judge, evidence.reference, evidence.halves
    known = other_settings(reference, judge.spec) or other_head(reference, evidence.claims.contract)
    if known and (evidence.cases or halves.heads):
        return known
    inquiry = _Inquiry(evidence, evidence.cases, judge, evidence.tally)
    if not evidence.cases and not halves.scenes:
        return [*inquiry.causes, *([network_drift([], judge)] if halves.heads else [])]

    # Any theory that removes boxes would seem to explain a candidate that has none.
    has_boxes = not evidence.cases or any(len(case.actual) for case in evidence.cases)
    if has_boxes:
        inquiry.try_theories()
    if halves.scenes and not inquiry.causes and has_boxes and not inquiry.has_malformed_boxes():
        planted = _on_planted_scenes(evidence)
        # Identical duplicates and a grid of equal boxes fit more theories than photos do.
        if not evidence.cases or (planted.causes and not planted.unexplained()):
            inquiry = planted
    if inquiry.unexplained() and not inquiry.has_malformed_boxes():
        inquiry.causes += filter(None, [describe(inquiry.cases, inquiry.judge, evidence.stages)])
    return inquiry.causes


def _on_planted_scenes(evidence: Evidence) -> "_Inquiry":
    judge, cases = evidence.halves.scene_judge, []
    tally = Tally(judge, evidence.candidate.input_size)
    for anchors, judged in evidence.halves.scenes:
        tally.add(judged)
        cases.append(Case(None, None, judged.expected, judged.actual, anchors, judged.excused))
    inquiry = _Inquiry(evidence, cases, judge, tally)
    inquiry.try_theories()
    return inquiry


class _Inquiry:
    """Accepts theories one after another, each on the differences that the earlier ones leave."""

    def __init__(self, evidence: Evidence, cases: Sequence[Case], judge: Judge, tally: Tally) -> None:
        self._evidence, self._tally = evidence, tally
        self.cases, self.judge = cases, judge
        self.causes: list[Cause] = []
        self._at_first = count_unmatched(cases, judge.tolerances)
        self._bias_explains_all = False
        candidate = evidence.candidate
        shown = {name: candidate.in_graph[name] for name in audit.differences(candidate.in_graph, judge.spec)}
        for name, value in {**shown, **evidence.claims.low_caps}.items():
            self._accept(self._suspects().in_the_graph(name, value))

    def try_theories(self) -> None:
        evidence, tolerances = self._evidence, self.judge.tolerances
        if not self.cases or not self.unexplained():
            return
        # A class, a score and a box can each be wrong, but then no pairs are left to learn from.
        theories = output_theories(self.cases, self.judge, evidence.candidate.input_size)
        theories = (theory for theory in theories if self._fits_the_heads(theory.cause))
        # A group that is only partly biased fits no simple change, but a purer one may.
        names, biases = evidence.claims.settings.names or (), self._tally.biases
        fits = ((bias_cause(bias, names, tolerances), bias) for bias in biases)
        biased, bias = next(
            ((cause, bias) for cause, bias in fits if cause and self._fits_the_heads(cause)), (None, None)
        )
        in_part = bool(bias and (bias.group or bias.class_index is not None))
        theory = best_theory(theories, self.cases, tolerances)
        # Most of a bias can be within the tolerances, where no theory sees it.
        if biased and (
            not theory or (biased.code != theory.cause.code and not in_part and self._is_slight())
        ):
            self.causes.append(biased)
            self._bias_explains_all = True
        elif theory:
            self._accept(theory)
        for _ in range(MOST_SETTINGS if tuple(evidence.stages) != ("network",) else 0):
            if not self.unexplained() or not (
                theory := best_theory(self._suspects(), self.cases, tolerances)
            ):
                break
            self._accept(theory)

    def unexplained(self) -> bool:
        if not self.causes or self._bias_explains_all:
            return bool(self.cases) and not self.causes
        left = LEFTOVER_SHARE * self._at_first
        if count_unmatched(self.cases, self.judge.tolerances) <= left:
            return False
        budgets, real = Budgets(self.judge), 0
        for case in self.cases:
            judged = self.judge(case.expected, case.actual, case.anchors)
            budgets.add(judged)
            real += judged.real
        return real > max(left, FEWEST_EXPLAINED - 1) or budgets.long_tail() is not None

    def has_malformed_boxes(self) -> bool:
        return any(case.actual.defects() for case in self.cases)

    def _fits_the_heads(self, cause: Cause) -> bool:
        """A change of the boxes cannot be all the fault of a network whose scores differ, nor the reverse."""
        heads = self._evidence.halves.heads
        if heads and cause.code.startswith("box-"):
            return not heads.classes
        return not (heads and heads.parts and cause.code == "scores-changed")

    def _is_slight(self) -> bool:
        return self._tally.counts.matched > self._tally.counts.reference / 2

    def _suspects(self) -> Suspects:
        return Suspects(self.cases, self.judge.spec, self.judge.tolerances, self._tally.candidate)

    def _accept(self, theory: Theory) -> None:
        self.cases = list(map(theory.undo, self.cases))
        self.judge = replace(self.judge, spec=theory.spec or self.judge.spec)
        self.causes.append(theory.cause)


def other_settings(reference: Facts, spec: Suppression) -> list[Cause]:
    """Final boxes are taken as they are, so settings that made them otherwise need no theory."""
    own = reference.built_in()
    changes = [
        f"{flag(name)} {stated_value(own[name])}, not {stated_value(getattr(spec, name))}"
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


def best_theory(theories: Iterable[Theory], cases: Sequence[Case], tolerances: Tolerances) -> Theory | None:
    """Returns the plainest theory that mends enough boxes, and more than chance could among the flips."""
    before = unmatched(cases, tolerances)
    flips = np.minimum([case.excused for case in cases], before.sum(1))
    unexcused = before.sum(1) - flips
    if not unexcused.any():  # then the flips are too many, and are what must be explained
        unexcused, flips = flips, unexcused
    chance = math.sqrt(flips.sum())
    best, most = None, 0.0
    for theory in theories:
        change = unmatched(list(map(theory.undo, cases)), tolerances) - before
        mended, introduced = -np.minimum(change, 0), np.maximum(change, 0).sum()
        # To drop a missing box does not explain the extra one that stands in its place.
        explained = np.minimum(mended, np.maximum(before - before[:, ::-1], 0) + mended[:, ::-1]).sum(1)
        gain = explained.sum() - introduced
        fewest = FEWEST_FOR_A_SEARCH if theory.searched else FEWEST_EXPLAINED
        holds = (
            gain >= fewest + chance
            and np.minimum(explained, unexcused).sum() >= LEAST_SHARE * unexcused.sum()
            # One that mends some images and spoils others only resembles the truth.
            and introduced <= LEFTOVER_SHARE * explained.sum() + chance
        )
        refines = best is not None and (theory.cause.code == best.cause.code or gain == before.sum())
        if holds and gain > (most if refines else most * SIMPLER_WINS_BY + chance * bool(best)):
            best, most = theory, gain
        if most == before.sum():
            break
    return best


def malformations(defects: Iterable[str], known: Sequence[Cause]) -> Iterator[Cause]:
    """A box that was misread is often inverted too, which is no news."""
    codes = {cause.code for cause in known}
    for defect in defects:
        code, hint = next(each for phrase, each in MALFORMATIONS.items() if phrase in defect)
        if code not in codes:
            codes.add(code)
            yield Cause(code, f"it returns {defect}", hint)
