"""The NumPy reference: by hand, and against implementations that are not ours."""

import cv2
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.reference import ReferenceEvaluator

from deploytool.heads.families import YOLOV5
from deploytool.spec.suppression import Suppression
from tests.heads import by_reference, head_of, lay_out, raw_heads, single, specs

ONNX_NMS = ReferenceEvaluator(
    onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
    nms (float[1,N,4] boxes, float[1,C,N] scores, int64[1] most, float[1] iou, float[1] conf)
    => (int64[M,3] kept)
    { kept = NonMaxSuppression(boxes, scores, most, iou, conf) }""")
)


def kept(raw, **options):
    (found,) = by_reference(raw, head_of(), Suppression(**options))
    return [(*box, pytest.approx(score), kind) for box, score, kind in table(found)]


def table(found):
    return list(zip(found.boxes_xyxy.tolist(), found.scores.tolist(), found.classes.tolist(), strict=True))


def ranked_by_hand(rows, head, spec):
    """The specification's candidates, one number at a time."""
    offers = []
    for anchor, row in enumerate(rows):
        with np.errstate(all="ignore"):
            box = np.concatenate([row[:2] - row[2:4] / 2, row[:2] + row[2:4] / 2])
            scores = row[5:] * row[4] if head.objectness else row[4:]
        if not np.isfinite(box).all() or box[2] < box[0] or box[3] < box[1]:
            continue
        if not spec.multi_label and not np.isfinite(scores).all():
            continue
        for kind in range(head.classes) if spec.multi_label else [list(scores).index(max(scores))]:
            if np.isfinite(scores[kind]) and scores[kind] > spec.conf:
                offers.append((-float(scores[kind]), anchor, kind, box.tolist()))
    return [(box, -score, kind) for score, _, kind, box in sorted(offers)[: spec.max_candidates]]


def by_onnx(ranked, spec):
    boxes = np.array([[box for box, _, _ in ranked]], np.float32)
    scores = np.zeros((1, 3, len(ranked)), np.float32)
    for rank, (_, _, kind) in enumerate(ranked):
        scores[0, 0 if spec.agnostic else kind, rank] = (
            len(ranked) - rank
        )  # its own order of ties is not defined
    feed = {"boxes": boxes, "scores": scores, "most": np.array([1000]), "iou": np.float32([spec.iou])}
    return sorted(ONNX_NMS.run(None, feed | {"conf": np.float32([0.5])})[0].reshape(-1, 3)[:, 2])


def by_opencv(ranked, spec):
    boxes = [(x1, y1, x2 - x1, y2 - y1) for (x1, y1, x2, y2), _, _ in ranked]
    classes = [0 if spec.agnostic else kind for _, _, kind in ranked]
    rows = []
    for kind in set(classes):
        own = [row for row, each in enumerate(classes) if each == kind]
        chosen = cv2.dnn.NMSBoxes([boxes[row] for row in own], [ranked[row][1] for row in own], 0, spec.iou)
        rows += [own[index] for index in chosen]
    return sorted(rows)


@settings(max_examples=250)
@given(raw_heads(), specs(["hard"], plain=True))
def test_agrees_with_onnx_and_opencv(case, spec):
    head, raw = case
    for rows, found in zip(
        np.moveaxis(raw, head.channel_axis, 2), by_reference(raw, head, spec), strict=True
    ):
        ranked = ranked_by_hand(rows, head, spec)
        # OpenCV takes two zero-area boxes for duplicates.
        flat = any(x1 == x2 or y1 == y2 for (x1, y1, x2, y2), _, _ in ranked)
        for oracle in [by_onnx] if flat else [by_onnx, by_opencv]:
            assert (
                table(found)
                == [ranked[row] for row in (oracle(ranked, spec) if ranked else [])][: spec.max_det]
            )


def test_a_score_on_the_threshold_is_dropped():
    raw = single((0, 0, 4, 4, 0.25, 0), (8, 8, 12, 12, np.nextafter(np.float32(0.25), 1), 0))
    assert kept(raw) == [(8, 8, 12, 12, 0.25, 0)]


def test_an_overlap_on_the_threshold_is_kept():
    raw = single((0, 0, 8, 8, 0.9, 0), (0, 0, 8, 4, 0.8, 0))
    assert len(kept(raw, iou=0.5)) == 2
    assert len(kept(raw, iou=0.4999)) == 1


def test_a_suppressed_box_suppresses_nothing():
    raw = single((0, 0, 10, 10, 0.9, 0), (3, 0, 13, 10, 0.8, 0), (6, 0, 16, 10, 0.7, 0))
    assert [row[0] for row in kept(raw)] == [0, 6]


def test_classes_compete_only_when_agnostic():
    raw = single((0, 0, 10, 10, 0.9, 0), (0, 0, 10, 10, 0.8, 2))
    assert [row[5] for row in kept(raw)] == [0, 2]
    assert [row[5] for row in kept(raw, agnostic=True)] == [0]


def test_ties_go_to_the_lower_anchor_then_the_lower_class():
    raw = lay_out(head_of(), [[[50, 5, 10, 10], [5, 5, 10, 10]]], [[[0, 0.5, 0.5], [0.5, 0, 0]]])
    assert [(row[0], row[5]) for row in kept(raw)] == [(45, 1), (0, 0)]
    assert [(row[0], row[5]) for row in kept(raw, multi_label=True)] == [(45, 1), (45, 2), (0, 0)]


def test_zero_area_boxes_stay_and_broken_ones_take_no_place():
    broken = [(9, 0, 1, 5, 1, 0), (0, 0, np.nan, 5, 1, 0), (0, 0, 5, 5, np.nan, 0)]
    raw = single(*broken, (5, 5, 5, 5, 0.9, 0), (5, 5, 5, 5, 0.8, 0))
    assert kept(raw, max_candidates=2) == [(5, 5, 5, 5, 0.9, 0), (5, 5, 5, 5, 0.8, 0)]


def test_a_yolov5_score_is_objectness_times_class():
    head = head_of(YOLOV5)
    raw = lay_out(head, [[[5, 5, 10, 10], [50, 5, 10, 10]]], [[[0, 0.5, 0], [0.4, 0, 0]]], [[[0.75], [0.5]]])
    assert table(by_reference(raw, head, Suppression())[0]) == [([0, 0, 10, 10], 0.375, 1)]


@settings(max_examples=150)
@given(st.integers(0, 2**32 - 1), specs(["soft-linear", "soft-gaussian"], plain=True))
def test_soft_nms_agrees_with_opencv(seed, spec):
    rng = np.random.default_rng(seed)
    # OpenCV takes whole pixels. Prime sides keep overlaps off the thresholds, where it differs.
    xywh = np.hstack([rng.integers(0, 60, (40, 2)), rng.choice([23, 29, 31, 37, 41], (40, 2))])
    scores = rng.uniform(0.06, 1, 40).astype(np.float32)
    spec = spec.model_copy(update={"max_candidates": 40, "conf": spec.conf or 0.01, "iou": spec.iou + 1e-4})
    raw = single(*[(x, y, x + w, y + h, score, 0) for (x, y, w, h), score in zip(xywh, scores, strict=True)])
    (found,) = by_reference(raw, head_of(), spec)
    kind = (
        cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_LINEAR
        if spec.nms == "soft-linear"
        else cv2.dnn.SOFT_NMSMETHOD_SOFTNMS_GAUSSIAN
    )
    decayed, rows = cv2.dnn.softNMSBoxes(
        xywh.tolist(), scores.tolist(), spec.conf, spec.iou, spec.max_det, spec.sigma, kind
    )
    np.testing.assert_array_equal(found.boxes_xyxy[:, :2], xywh[list(rows), :2])
    np.testing.assert_allclose(found.scores, decayed, atol=1e-5)


# IoU 60 / 140. The centres are 4 apart and the enclosing box is 14 by 10, so the penalty is 16 / 296.
NEIGHBOURS = single((0, 0, 10, 10, 0.9, 0), (4, 0, 14, 10, 0.8, 0))


@pytest.mark.parametrize(
    ("options", "score"),
    [
        ({"iou": 0.42}, None),
        ({"nms": "diou", "iou": 0.375}, 0.8),
        ({"nms": "diou", "iou": 0.374}, None),
        ({"nms": "diou", "iou": 0.197, "diou_beta": 0.5}, 0.8),
        ({"nms": "diou", "iou": 0.196, "diou_beta": 0.5}, None),
        ({"nms": "soft-linear", "iou": 0.43}, 0.8),
        ({"nms": "soft-linear", "iou": 0.42}, 0.8 * 4 / 7),
        ({"nms": "soft-linear", "iou": 0.42, "conf": 0.46}, None),
        ({"nms": "soft-gaussian", "sigma": 0.25}, 0.8 * np.exp(-9 / 49 / 0.25)),
        ({"small_box": 10, "small_box_iou": 0.1}, 0.8),
        ({"small_box": 10.5, "small_box_iou": 0.1}, None),
        ({"pixel_offset": True, "iou": 0.467}, 0.8),  # 77 / 165
        ({"pixel_offset": True, "iou": 0.466}, None),
        ({"min_area": 100}, 0.8),
    ],
    ids=str,
)
def test_what_becomes_of_a_neighbour(options, score):
    assert kept(NEIGHBOURS, **options) == [
        (0, 0, 10, 10, 0.9, 0),
        *([(4, 0, 14, 10, score, 0)] if score else []),
    ]


def test_a_box_under_the_least_area_suppresses_nothing():
    assert kept(single((0, 0, 9, 9, 0.9, 0), (0, 0, 10, 10, 0.8, 0)), min_area=90) == [(0, 0, 10, 10, 0.8, 0)]


def test_the_small_box_threshold_needs_both_to_be_small():
    raw = single((0, 0, 90, 9, 0.9, 0), (0, 0, 90, 12, 0.8, 0))
    assert len(kept(raw, small_box=13, small_box_iou=0.9)) == 2
    assert len(kept(raw, small_box=10, small_box_iou=0.9)) == 1


def test_a_group_competes_within_itself_only():
    raw = single((0, 0, 9, 9, 0.9, 2), (0, 0, 9, 9, 0.8, 1), (0, 0, 9, 9, 0.7, 0))
    assert [row[5] for row in kept(raw, class_group=[[2, 0]])] == [2, 1]


def test_soft_nms_ranks_by_the_decayed_score():
    raw = single((0, 0, 10, 10, 0.9, 0), (0, 0, 10, 5, 0.8, 0), (50, 0, 60, 10, 0.5, 0))
    assert [row[4] for row in kept(raw, nms="soft-linear")] == [0.9, 0.5, 0.4]
    assert [row[4] for row in kept(raw, nms="soft-linear", max_det=2)] == [0.9, 0.5]


def test_merging_compares_with_the_original_box_and_minds_class_and_size():
    raw = single(
        (0, 0, 10, 10, 0.9, 0),
        (3, 0, 13, 10, 0.8, 0),
        (4, 0, 14, 10, 0.7, 0),  # overlaps enough only with the absorbed box, or the enclosing one
        (0, 0, 10, 10, 0.6, 1),
        (0, 0, 10, 6, 0.5, 0),
    )
    assert kept(raw, nms="none", merge_iou=0.5) == [
        (0, 0, 13, 10, 0.9, 0),
        (4, 0, 14, 10, 0.7, 0),
        (0, 0, 10, 10, 0.6, 1),
        (0, 0, 10, 6, 0.5, 0),
    ]
