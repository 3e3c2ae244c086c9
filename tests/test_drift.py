"""The drift of a sample as a distribution: a tail with a budget and a ceiling, and no direction."""

from dataclasses import replace

import numpy as np
import pytest

from deploytool.boxes.detections import Anchors, Detections
from deploytool.compare.judging import Judge
from deploytool.compare.matching import match
from deploytool.parity.diagnosis.causes import best_theory
from deploytool.parity.diagnosis.sample import Case, Theory
from deploytool.parity.results import Cause
from deploytool.parity.tally import Tally
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import TOLERANCES, overridden, tolerances_for
from tests.test_judging import FAR, detections

FP16, SIZE = TOLERANCES["fp16"], (640, 640)


def photos(count, seed=0, lowest=0.3):
    """Six separate boxes an image, of five classes and of sides from 10 to 150 px."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        corners = np.stack(np.divmod(rng.permutation(16)[:6], 4), 1) * 160 + rng.uniform(0, 5, (6, 2))
        boxes = np.hstack([corners, corners + np.exp(rng.uniform(2.3, 5, (6, 1)))])
        scores = np.sort(rng.uniform(lowest, 0.95, 6))[::-1]
        yield Detections(boxes.astype(np.float32), scores.astype(np.float32), rng.integers(5, size=6))


def rounded(boxes, rng):
    """With long-tailed noise, as in fp16, of which an image's boxes share a part."""
    noise = (rng.standard_t(3, (len(boxes), 5)) + rng.standard_t(3, 5)).clip(-25, 25).astype(np.float32)
    return replace(
        boxes,
        boxes_xyxy=boxes.boxes_xyxy + noise[:, :4] * np.float32(0.03),
        scores=boxes.scores + noise[:, 4] * boxes.scores * (1 - boxes.scores) * np.float32(0.005),
    )


def tally_of(sample, fault=lambda boxes: boxes, tolerances=FP16, seed=0):
    judge, rng = Judge(Suppression(), tolerances), np.random.default_rng(seed)
    tally = Tally(judge, SIZE)
    for boxes in sample:
        tally.add(judge(boxes, fault(rounded(boxes, rng)), None))
    return tally


def codes(tally):
    return [finding.code for finding in tally.findings(proven=False)]


def moved(px, chosen=lambda boxes: boxes.scores > 0):
    return lambda boxes: replace(boxes, boxes_xyxy=boxes.boxes_xyxy + np.float32(px) * chosen(boxes)[:, None])


def scaled(factor, chosen=lambda boxes: boxes.scores > 0):
    return lambda boxes: replace(
        boxes, scores=np.where(chosen(boxes), boxes.scores * np.float32(factor), boxes.scores)
    )


@pytest.mark.parametrize(("images", "samples"), [(1, 60), (4, 60), (40, 10), (1000, 1)])
def test_a_long_tail_passes_on_a_sample_of_any_size(images, samples):
    tallies = [tally_of(photos(images, seed), seed=seed) for seed in range(samples)]
    assert [codes(tally) for tally in tallies] == [[]] * samples
    assert images < 1000 or tallies[0].counts.tail > 5


@pytest.mark.parametrize(
    ("fault", "phrase"),
    [
        (moved(0.3), "boxes, on 60 images"),
        (scaled(0.99), "the score is off by a median of -0.97%"),
        (lambda boxes: replace(boxes, boxes_xyxy=np.floor(boxes.boxes_xyxy)), "median of -0.5"),
        (moved(0.5, lambda boxes: boxes.classes == 3), "of class 3"),
        (scaled(0.985, lambda boxes: boxes.classes == 2), "of class 2"),
        (moved(0.5, lambda boxes: np.ptp(boxes.boxes_xyxy[:, ::2], axis=1) < 16), "of under 16 px"),
        (moved(-0.5, lambda boxes: boxes.boxes_xyxy[:, 1] > 320), "in the bottom half"),
    ],
)
def test_a_bias_within_the_tolerances_fails(fault, phrase):
    (finding,) = tally_of(photos(60), fault).findings(proven=False)
    assert (finding.code, phrase in finding.message) == ("systematic-drift", True), finding


def test_a_bias_is_tolerated_only_by_a_wider_tolerance():
    def outcome(**options):
        return codes(tally_of(photos(60), moved(0.5), overridden(FP16, options)))

    assert outcome(box_tolerance=2) == []
    assert outcome(box_tolerance=1.4) == outcome(score_tolerance=0.1) == ["systematic-drift"]


def test_keypoints_are_tested_for_a_bias_too():
    def with_points(boxes, px):
        return replace(boxes, extras={"keypoints": boxes.boxes_xyxy.reshape(-1, 2, 2) + np.float32([px, 0])})

    sample = (with_points(boxes, 0) for boxes in photos(20))
    (finding,) = tally_of(sample, lambda boxes: with_points(boxes, 1)).findings(proven=False)
    assert "keypoints' x is off by a median of +1 px" in finding.message


def test_a_tail_that_is_too_long_fails_though_it_has_no_direction():
    def shaken(boxes):
        return replace(boxes, scores=boxes.scores + np.float32([0.03, -0.03, 0, 0, 0, 0]))

    tally = tally_of(photos(60), shaken)
    (finding,) = tally.findings(proven=False)
    assert (finding.code, tally.counts.differing_images, "beyond the tolerances" in finding.message) == (
        "boxes-differ",
        0,
        True,
    )


@pytest.mark.parametrize("with_raw", [True, False])
@pytest.mark.parametrize(("score", "counts"), [(0.77, (0, 1)), (0.685, (1, 0))])
def test_another_score_is_one_difference_and_the_ceiling_is_hard(score, counts, with_raw):
    expected, judge = detections(FAR, (0, 0, 50, 50, 0.8, 0)), Judge(Suppression(), FP16)
    head = Anchors(expected.boxes_xyxy, np.float32([[0, 0.9], [0.8, 0]])) if with_raw else None
    tally = Tally(judge, SIZE)
    tally.add(judge(expected, detections(FAR, (0, 0, 50, 50, score, 0)), head))
    assert (tally.counts.missing, tally.counts.extra, tally.counts.changed, tally.counts.tail) == (
        0,
        0,
        *counts,
    )
    assert tally.drift.score == pytest.approx(0.8 - score, abs=1e-6)
    messages = [finding.message for finding in tally.findings(with_raw)]
    assert ["the score fell by 0.115" in message for message in messages] == [True] * counts[0]


def test_a_stated_tolerance_is_a_hard_limit():
    sides = detections((0, 0, 50, 50, 0.8, 0)), detections((0, 0, 50, 50, 0.77, 0))
    assert Judge(Suppression(), overridden(FP16, {"score_tolerance": 0.02}))(*sides, None).real == 1


@pytest.mark.parametrize(("score", "reason"), [(0.05, "tail"), (0.4, "real")])
def test_only_a_faint_box_may_vanish(score, reason):
    judged = Judge(Suppression(conf=0.01), FP16)(
        detections(FAR, (0, 0, 50, 50, score, 0)), detections(FAR), None
    )
    assert judged.why_missing == [reason]


def test_a_one_to_one_head_may_answer_with_another_query_but_not_lose_the_object():
    judge, expected = Judge(Suppression(nms="none"), tolerances_for("fp16", True)), detections(FAR)
    assert judge(expected, detections((210, 205, 300, 300, 0.4, 1)), None).count("tail") == (0, 0, 1)
    assert judge(expected, detections(), None).count("real") == (1, 0, 0)


def test_a_match_needs_overlap_however_near_its_corners_are():
    assert not len(
        match(detections((0, 0, 3, 3, 0.9, 0)), detections((1.4, 1.4, 4.4, 4.4, 0.9, 0)), FP16).iou
    )
    assert len(match(detections((5, 5, 5, 5, 0.9, 0)), detections((5, 5, 5, 5, 0.9, 0)), FP16).iou)


def test_a_threshold_that_is_stricter_by_less_than_the_tolerance_fails():
    tally = tally_of(photos(100, lowest=0.25), lambda boxes: boxes[boxes.scores > 0.262])
    assert (codes(tally), tally.counts.differing_images) == (["excuses-lean"], 0)


@pytest.mark.parametrize(
    ("lost", "searched", "flips", "holds"),
    [
        (2, False, 0, False),
        (3, False, 0, True),
        (5, True, 0, False),
        (6, True, 0, True),
        (6, True, 100, False),
    ],
)
def test_a_theory_must_mend_more_boxes_than_chance_could(lost, searched, flips, holds):
    (boxes,) = photos(1)
    cases = [Case(None, None, boxes, boxes[:-1], None) for _ in range(lost)]
    noise = [Case(None, None, boxes, boxes[1:], None, excused=1) for _ in range(flips)]
    theory = Theory(
        Cause("x", "", ""),
        lambda case: case if case.excused else replace(case, expected=case.actual),
        None,
        searched,
    )
    assert (best_theory([theory], cases + noise, FP16) is theory) == holds


@pytest.mark.parametrize(("plain_mends", "winner"), [(19, "plain"), (10, "other")])
def test_the_plainer_theory_wins_unless_another_mends_clearly_more(plain_mends, winner):
    (boxes,) = photos(1)
    cases = [Case(None, None, boxes, boxes[:-1], None) for _ in range(22)]

    def mending(code, count):
        return Theory(
            Cause(code, "", ""),
            lambda case: replace(case, expected=case.actual) if case in cases[:count] else case,
        )

    assert (
        best_theory([mending("plain", plain_mends), mending("other", 20)], cases, FP16).cause.code == winner
    )
