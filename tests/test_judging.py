"""Matching, and which differences rounding can excuse."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings

from deploytool.boxes.decode import decode_above, decode_batch
from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.outputs import read_final
from deploytool.boxes.suppress import postprocess
from deploytool.compare.judging import Judge
from deploytool.compare.matching import match
from deploytool.compare.validity import is_valid_suppression
from deploytool.parity.diagnosis.causes import malformations
from deploytool.parity.tally import Tally
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import TOLERANCES
from tests.heads import head_of, lay_out, raw_heads, single, specs

FP16 = replace(TOLERANCES["fp16"], tail_share=0)  # test_drift.py has the tail
FAR = (200, 200, 300, 300, 0.9, 1)


def detections(*rows):
    table = np.array(rows, np.float32).reshape(-1, 6)
    return Detections(table[:, :4], table[:, 4], table[:, 5].astype(np.intp))


def judged(anchor_rows, output_rows, with_raw=True, **options):
    """The reasons for the missing boxes and for the extra ones."""
    spec = Suppression(**options)
    (anchors,) = decode_batch(single(*anchor_rows), head_of())
    result = Judge(spec, FP16)(
        postprocess(anchors, spec), detections(*output_rows), anchors if with_raw else None
    )
    return " ".join([*(f"-{why}" for why in result.why_missing), *(f"+{why}" for why in result.why_extra)])


def test_matching_is_one_to_one():
    box = (0, 0, 50, 50, 0.9, 0)
    assert len(match(detections(box), detections(box, box), FP16).iou) == 1


def test_matching_finds_the_most_pairs_where_greed_would_not():
    expected = detections((0, 0, 50, 50, 0.9, 0), (1.8, 0, 51.8, 50, 0.9, 0))
    actual = detections((0.2, 0, 50.2, 50, 0.9, 0), (-1.5, 0, 48.5, 50, 0.9, 0))
    pairs = match(expected, actual, FP16)
    assert dict(zip(pairs.expected, pairs.actual, strict=True)) == {0: 1, 1: 0}


either_reference = pytest.mark.parametrize("with_raw", [True, False])


@either_reference
@pytest.mark.parametrize(("score", "verdict"), [(0.255, "-score-threshold"), (0.28, "-real")])
def test_a_missing_box_is_excused_only_on_the_score_threshold(score, verdict, with_raw):
    assert judged([FAR, (0, 0, 50, 50, score, 0)], [FAR], with_raw) == verdict


@either_reference
@pytest.mark.parametrize(("height", "verdict"), [(46, "+iou-threshold"), (50, "+real")])
def test_an_extra_box_is_excused_only_on_the_iou_threshold(height, verdict, with_raw):
    rows = [(0, 0, 100, 100, 0.9, 0), (0, 0, 100, height, 0.8, 0)]
    assert judged(rows, rows, with_raw) == verdict


@either_reference
def test_a_flip_passes_on_to_the_box_that_the_flipped_one_suppresses(with_raw):
    rows = [(0, 0, 100, 100, 0.9, 0), (0, 0, 100, 46, 0.8, 0), (0, 0, 100, 35, 0.7, 0)]
    assert judged(rows, rows[:2], with_raw) == "-iou-threshold +iou-threshold"


@either_reference
def test_a_clear_duplicate_is_not_excused_by_another_overlap_on_the_threshold(with_raw):
    rows = [(0, 0, 100, 100, 0.9, 0), (0, 0, 100, 40, 0.85, 0), (0, 0, 100, 45.5, 0.8, 0)]
    assert judged(rows, rows, with_raw) == "+real"


@either_reference
@pytest.mark.parametrize(("score", "verdict"), [(0.895, "-near-tie +near-tie"), (0.8, "-real +real")])
def test_a_swap_is_excused_only_for_a_near_tie(score, verdict, with_raw):
    rows = [(0, 0, 100, 100, 0.9, 0), (10, 0, 110, 100, score, 0)]
    assert judged(rows, rows[1:], with_raw) == verdict


def test_an_invented_box_is_not_excused_by_its_low_score():
    assert judged([FAR], [FAR, (0, 0, 50, 50, 0.251, 0)]) == "+real"


def test_a_box_on_the_threshold_is_not_blamed_for_another_s_fault():
    assert judged([FAR, (0, 0, 50, 50, 0.255, 0)], []) == "-real -score-threshold"


@either_reference
def test_a_cap_excuses_only_when_it_was_reached(with_raw):
    rows = [FAR, (0, 0, 50, 50, 0.5, 0), (60, 0, 90, 50, 0.499, 0)]
    assert judged(rows, rows[::2], with_raw, max_det=2) == "-cap +cap"
    assert judged(rows, rows[::2], with_raw, max_det=3) == "-real"


@either_reference
@pytest.mark.parametrize(
    ("score", "verdict"),
    [(0.42, "-iou-threshold +iou-threshold"), (0.5, "-real +real"), (0.8, "-real +real")],
)
def test_a_decayed_score_may_drift_as_far_as_its_overlap_can(score, verdict, with_raw):
    rows = [(0, 0, 100, 100, 0.9, 0), (0, 0, 100, 50, 0.8, 0)]
    assert judged(rows, [rows[0], (0, 0, 100, 50, score, 0)], with_raw, nms="soft-linear") == verdict


@either_reference
def test_a_dropped_box_is_not_excused_where_it_should_have_decayed(with_raw):
    rows = [(0, 0, 100, 100, 0.9, 0), (0, 0, 100, 50, 0.8, 0)]
    assert judged(rows, rows[:1], with_raw, nms="soft-gaussian") == "-real"


@pytest.mark.parametrize(("right", "real"), [(150, 0), (160, 3)])
def test_a_merge_is_excused_only_on_its_threshold(right, real):
    rows = [(0, 0, 100, 100, 0.9, 0), (0, 0, right, 100, 0.8, 0)]
    verdict = judged(rows, rows, nms="none", merge_iou=0.66 if right == 150 else 0.5)
    assert (len(verdict.split()), verdict.count("real")) == (3, real)


@settings(max_examples=300)
@given(raw_heads(), specs())
def test_decoding_only_promising_anchors_changes_nothing(case, spec):
    head, raw = case
    for image, anchors in zip(raw, decode_batch(raw, head), strict=True):
        assert postprocess(decode_above(image, head, spec.conf), spec).same_as(postprocess(anchors, spec))


@settings(max_examples=500)
@given(raw_heads(), specs())
def test_rounding_noise_is_never_a_difference(case, spec):
    spec = spec.model_copy(update={"merge_iou": None})
    rng, judge = np.random.default_rng(0), Judge(spec, FP16)
    for anchors in decode_batch(case[1], case[0]):
        noise = rng.uniform(0.99, 1.01, anchors.scores.shape).astype(np.float32)
        noisy = Anchors(
            anchors.boxes_xyxy * np.float32(1.0001),
            np.where(anchors.scores < 0.99, anchors.scores * noise, anchors.scores),
        )
        assert not judge(postprocess(anchors, spec), postprocess(noisy, spec), anchors).real


def test_two_anchors_on_one_object_are_not_confused():
    spec, boxes = Suppression(), [[50, 50, 20, 20], [50.4, 50, 20, 20], [200, 50, 20, 20]]
    (anchors,) = decode_batch(
        lay_out(head_of(), [boxes], [[[0.49, 0, 0.5], [0.5, 0, 0], [0, 0.255, 0]]]), head_of()
    )
    # The second anchor's box has drifted onto the first's, and the third has dropped out.
    output = detections((40.1, 40, 60.1, 60, 0.502, 0), (40, 40, 60, 60, 0.5, 2))
    assert is_valid_suppression(output, anchors, spec, FP16)


@pytest.mark.parametrize(("share", "findings"), [(0.01, []), (0, ["too-many-excuses"])])
def test_a_few_boxes_are_excused_unless_none_may_be(share, findings):
    judge = Judge(Suppression(), replace(FP16, excused_share=share))
    tally = Tally(judge, (320, 320))
    tally.add(judge(detections(FAR, (0, 0, 50, 50, 0.255, 0)), detections(FAR), None))
    assert [finding.code for finding in tally.findings(proven=False)] == findings


def test_rows_of_an_image_beyond_the_batch_have_a_cause():
    (found,) = read_final({"output0": np.array([[1, 0.5, 0.5, 9.5, 9.5, 0.5, 2]], np.float32)}, 1)
    assert [cause.code for cause in malformations(found.layout_defects, [])] == ["wrong-count"]
