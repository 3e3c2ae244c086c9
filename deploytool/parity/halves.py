"""Probes of a candidate's two halves: its raw head against the reference's, and its NMS on planted boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

from deploytool.boxes.detections import Anchors
from deploytool.boxes.outputs import FinalBoxes
from deploytool.boxes.suppress import postprocess
from deploytool.compare.heads import HeadDifference, HeadTable, compare_heads
from deploytool.compare.judging import Judge, Judgement
from deploytool.data.batches import Batch
from deploytool.errors import DeploytoolError
from deploytool.heads.detector import RawHead
from deploytool.heads.evidence import levels_of
from deploytool.heads.settings import Settings
from deploytool.parity.claims import promised_caps
from deploytool.parity.cutting import SplitModel, split_at_head
from deploytool.parity.probes import Outcome, describe_fault
from deploytool.parity.results import Finding, Probe
from deploytool.release.scenes import borderline, class_rivals, crowd, every_class_and_size, graded_overlaps
from deploytool.runs.live import Live
from deploytool.runs.subject import Facts, Subject
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.suppression import MOST_BOXES
from deploytool.spec.tolerances import Tolerances

HEAD_IMAGES = 2
FEW_BOXES = 12  # of one class, at most, in the scenes that are no crowd
SHALLOW_CROWD = 64  # duplicates, where nobody has said how many candidates must enter the NMS

Planted = tuple[Anchors, Judgement]


@dataclass(frozen=True, eq=False)
class Halves:
    """What was found by cutting the two models at their heads."""

    network: Subject | None  # the candidate up to its raw head
    references_network: Subject | None
    heads: HeadDifference | None  # None if they could not be compared
    scene_judge: Judge
    scenes: Sequence[Planted]  # none unless the post-processing failed on some
    outcomes: tuple[Outcome, Outcome]  # of the probes `heads` and `crowd`


def probe_halves(
    reference: Subject,
    candidate: Subject,
    settings: Settings,
    images: Sequence[Batch],
    judge: Judge,
    exact_judge: Judge,
) -> Halves:
    """Runs both probes. `exact_judge` is for a post-processing that does not round."""
    split = _split_of(candidate)
    references_split = _split_of(reference) if split or candidate.facts.head else None
    network = _network_of(candidate, split)
    references_network = network and _network_of(reference, references_split)
    heads = None
    if network and references_network:
        heads = _compare_networks(references_network, network, images, judge.tolerances)

    judge = exact_judge if split and split.is_exact else judge
    scenes = _planted_scenes(split, settings, candidate.facts, judge) if split else []
    outcome = _crowd_outcome(scenes, judge)
    # A reference's own post-processing is taken as it is, and may filter or clip as the candidate's does.
    if outcome.finding and not reference.facts.head:
        if references_split:
            references_scenes = _planted_scenes(references_split, settings, candidate.facts, judge)
            shared = _same_outputs(references_scenes, scenes, judge)
        else:
            shared = candidate.facts.contract is None
        outcome = Outcome(replace(outcome.probe, status="inconclusive")) if shared else outcome
    outcomes = _heads_outcome(heads, settings.names or ()), outcome
    return Halves(network, references_network, heads, judge, scenes if outcome.finding else [], outcomes)


def _same_outputs(expected: Sequence[Planted], actual: Sequence[Planted], judge: Judge) -> bool:
    return len(expected) == len(actual) and not any(
        judge(ours.actual, theirs.actual, None).real
        for (_, ours), (_, theirs) in zip(expected, actual, strict=True)
    )


def _split_of(subject: Subject) -> SplitModel | None:
    """Returns a model with final boxes cut at its head, where it is a graph that allows that."""
    if isinstance(subject, Live) and isinstance(subject.survey.model, OnnxModel) and not subject.facts.head:
        return split_at_head(subject.survey.model, subject.survey.shape)
    return None


def _network_of(subject: Subject, split: SplitModel | None) -> Subject | None:
    """Returns what gives the model's whole raw head. A recording keeps too little of one."""
    if not isinstance(subject, Live):
        return None
    try:
        return subject.cut_to(split.network, split.head) if split else subject if subject.facts.head else None
    except DeploytoolError:
        return None


def _compare_networks(
    reference: Subject, candidate: Subject, images: Sequence[Batch], tolerances: Tolerances
) -> HeadDifference | None:
    """Returns None if the two heads do not have the same anchors and classes."""
    pairs = []
    for image in islice(images, HEAD_IMAGES):
        (ours,), (theirs,) = reference.run(image), candidate.run(image)
        if not (isinstance(ours, RawHead) and isinstance(theirs, RawHead)):
            return None
        expected, actual = (HeadTable(raw.tensor, raw.head, raw.size) for raw in (ours, theirs))
        if (expected.anchors, expected.head.classes) != (actual.anchors, actual.head.classes):
            return None
        pairs.append((expected, actual))
    return compare_heads(pairs, levels_of(expected.head, expected.size, expected.anchors), tolerances)


def _heads_outcome(difference: HeadDifference | None, names: Sequence[str]) -> Outcome:
    if difference is None:
        return Outcome(Probe("heads", "skipped", "the raw heads of both sides cannot be had"))
    if not difference:
        return Outcome(Probe("heads", "passed", "every class and level, in logits"))
    message = f"in the raw heads, {difference.describe(names)}"
    finding = Finding("raw-outputs-differ", message, "export it again from the reference's own weights")
    return Outcome(Probe("heads", "failed", message), finding, may_echo=True)


def _planted_scenes(split: SplitModel, settings: Settings, candidate: Facts, judge: Judge) -> list[Planted]:
    """Returns each scene that the post-processing could be run on, with its judgement."""
    spec = settings.suppression
    # A cap that nobody has stated otherwise is the graph's own choice, so no scene goes beyond it.
    promised = promised_caps(settings, candidate.contract)
    setting_of = {"max_per_class": "max_det", "max_candidates": "max_candidates"}
    unstated = {name: cap for name, cap in candidate.caps.items() if setting_of[name] not in promised}
    room = min(unstated.values(), default=MOST_BOXES)
    runs: list[tuple[Anchors, FinalBoxes] | None] = []
    if room >= FEW_BOXES:
        runs.append(split.run_scene(borderline, spec))
        fewer = spec.model_copy(
            update={"max_det": min(spec.max_det, unstated.get("max_candidates", MOST_BOXES))}
        )
        runs.append(split.run_scene(every_class_and_size, fewer))
    if candidate.contract:  # nothing else says exactly how boxes and classes are to compete
        runs += [split.run_scene(scene, spec) for scene in (graded_overlaps, class_rivals)]
    if settings.is_stated("max_det") and room >= spec.max_det:
        depth = promised.get("max_candidates", spec.max_det + SHALLOW_CROWD)
        depth = int(min(depth, unstated.get("max_candidates", MOST_BOXES)))
        runs.append(split.run_scene(crowd, spec.model_copy(update={"max_candidates": depth})))
    scenes = []
    for anchors, output in filter(None, runs):
        actual = output.detections
        if candidate.contract is None:  # returning more than was asked for costs no box
            actual = actual[actual.scores != 0].ranked()[: spec.max_det]
        scenes.append((anchors, judge(postprocess(anchors, spec), replace(actual, extras={}), anchors)))
    return scenes


def _crowd_outcome(scenes: Sequence[Planted], judge: Judge) -> Outcome:
    if not scenes:
        return Outcome(Probe("crowd", "skipped", "its post-processing cannot be run by itself"))
    for _, judged in scenes:
        if fault := describe_fault(judged, judge.tolerances):
            message = f"fed {len(judged.expected)} made-up objects, its post-processing {fault}"
            finding = Finding("crowd-differs", message, "see the diagnosis")
            return Outcome(Probe("crowd", "failed", message), finding, may_echo=True)
    objects = sum(len(judged.expected) for _, judged in scenes)
    return Outcome(Probe("crowd", "passed", f"{objects} made-up objects"))
