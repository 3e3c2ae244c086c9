"""No default costs a box in a crowd, and a cap that is reached is reported."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import deploytool
from deploytool.boxes import neighbours
from deploytool.boxes.decode import decode_batch
from deploytool.boxes.detections import Anchors, Detections
from deploytool.boxes.geometry import iou
from deploytool.boxes.neighbours import BoxIndex, reach_of
from deploytool.boxes.pairs import find_pairs
from deploytool.boxes.suppress import candidates, postprocess
from deploytool.compare.matching import match
from deploytool.compare.validity import is_valid_suppression
from deploytool.errors import InputError
from deploytool.graph import rounds
from deploytool.heads.families import FAMILIES
from deploytool.runtimes.suppressor import Suppressor
from deploytool.spec.suppression import Suppression
from deploytool.spec.tolerances import TOLERANCES
from tests import heads
from tests.builders import contract_of, edited, to_onnx, with_contract
from tests.heads import METHODS, by_graph, by_reference, head_of, lay_out, raw_heads, specs
from tests.tails import V8, per_class, with_tail
from tests.test_conformance import assert_conforms

PITCH = 24


def crowd_head(objects, tied=False):
    """Objects in a grid, each with nine candidates that are all but equal."""
    rng = np.random.default_rng(0)
    centres = np.stack(np.divmod(np.arange(objects), round(objects**0.5)), 1) * PITCH
    boxes = np.hstack([centres.repeat(9, 0), np.full((9 * objects, 2), 20)])
    scores = np.zeros((9 * objects, 3))
    scores[:, 0] = (
        0.6 if tied else rng.uniform(0.4, 0.6, objects).repeat(9) + rng.uniform(0, 1e-3, len(boxes))
    )
    return lay_out(head_of(), (boxes + rng.uniform(-0.2, 0.2, boxes.shape))[None], scores[None])


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {}),
        (False, {"multi_label": True}),
        (False, {"max_det": 20_000}),
        (False, {"nms": "soft-gaussian"}),
        (True, {"nms": "diou"}),
    ],
    ids=str,
)
def test_every_object_of_a_crowd_comes_back_once(tied, options):
    raw, spec = crowd_head(6000, tied), Suppression(**{"max_det": 7000, **options})
    count, boxes, *_ = by_graph(raw, head_of(), spec)
    for found in boxes[0, : count.item()], by_reference(raw, head_of(), spec)[0].boxes_xyxy:
        cells = np.round((found[:, :2] + 10) / PITCH)
        assert len(found) == len(np.unique(cells, axis=0)) == 6000


def test_the_reference_compares_a_box_only_with_those_near_it(monkeypatch):
    compared = []

    def counting(box, others, *rest):
        compared.append(len(others))
        return iou(box, others, *rest)

    monkeypatch.setattr("deploytool.boxes.suppress.iou", counting)
    by_reference(crowd_head(2500), head_of(), Suppression(max_det=2500))
    assert len(compared) == 2500
    assert np.mean(compared) < 300


def test_judging_a_crowd_builds_no_table_of_all_pairs():
    anchors, spec = decode_batch(crowd_head(2500), head_of())[0], Suppression(max_det=3000)
    kept = postprocess(anchors, spec)
    assert is_valid_suppression(kept, anchors, spec, TOLERANCES["fp32"])
    assert not is_valid_suppression(kept.without(np.array([2000])), anchors, spec, TOLERANCES["fp32"])
    tracemalloc.start()
    matched = match(kept, kept[::-1], TOLERANCES["fp32"])
    pairs = find_pairs(candidates(anchors, spec), 0.6, 0.45)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (matched.expected + matched.actual == 2499).sum() == 2500
    assert len(pairs.iou) == 2500 * 9 * 8 // 2
    assert peak < 30e6


def test_tune_suppresses_as_deep_as_it_must():
    anchors, spec = decode_batch(crowd_head(2000), head_of())[0], Suppression(max_det=1500)
    assert Suppressor(head_of(), spec)(candidates(anchors, spec)).same_as(postprocess(anchors, spec))


@settings(max_examples=60)
@given(case=raw_heads(), spec=specs(METHODS[:4]))
def test_tiers_strips_and_leaves_change_no_box(case, spec):
    """They are made tiny, so that small heads with ties and broken values cross many of them."""
    (head, raw), spec = case, spec.model_copy(update={"max_candidates": None})
    plainly = by_reference(raw, head, spec)
    with pytest.MonkeyPatch.context() as patch:
        for module, name, value in [
            (rounds, "TIER", 4),
            (rounds, "STRIP", 7),
            (neighbours, "FEWEST_TO_INDEX", 1),
            (neighbours, "LEAF_SIZE", 3),
            (heads, "lowered", heads.lowered.__wrapped__),
        ]:
            patch.setattr(module, name, value)
        assert all(map(Detections.same_as, by_reference(raw, head, spec), plainly))
        assert_conforms(raw, head, spec, "onnxruntime")


@pytest.mark.parametrize("method", ["hard", "soft-gaussian"])
def test_oriented_boxes_act_as_far_in_a_crowd(method, monkeypatch):
    rng, spec = np.random.default_rng(0), Suppression(nms=method, conf=0.05, iou=0.01)
    corners = rng.uniform(0, 400, (300, 2))
    boxes = np.hstack([corners, corners + rng.uniform(1, 40, (300, 2))]).astype(np.float32)
    angles = {"angles": rng.uniform(0, 3, 300).astype(np.float32)}
    anchors = Anchors(boxes, rng.random((300, 1), np.float32), angles)
    plainly = postprocess(anchors, spec)
    monkeypatch.setattr(neighbours, "FEWEST_TO_INDEX", 1)
    monkeypatch.setattr(neighbours, "LEAF_SIZE", 2)
    monkeypatch.setattr(rounds, "TIER", 8)
    monkeypatch.setattr(rounds, "STRIP", 4)
    assert postprocess(anchors, spec).same_as(plainly)
    in_graph = Suppressor(FAMILIES["yolov8-obb"][0].with_classes(1), spec)(candidates(anchors, spec))
    assert in_graph.same_as(plainly, 1e-5)


@given(seed=st.integers(0, 1000), oriented=st.booleans())
@settings(max_examples=10)
def test_the_index_yields_each_overlapping_pair_once(seed, oriented):
    rng = np.random.default_rng(seed)
    corners, sizes = rng.uniform(0, 2000, (1100, 2)), 400 * rng.random((1100, 2)) ** 6
    shapes = np.hstack([corners, corners + sizes, rng.uniform(0, 3, (1100, int(oriented)))]).astype(
        np.float32
    )
    shapes[rng.integers(1100, size=5), rng.integers(4, size=5)] = np.nan
    visits, reach = np.zeros((1100, 1100), int), reach_of(shapes)
    for rows, columns in BoxIndex(reach).blocks_near(reach):
        visits[np.ix_(rows, columns)] += 1
    assert (visits[iou(shapes[:, None], shapes, pixel_offset=not oriented) > 0] == 1).all()
    assert visits.max() == 1
    assert oriented or visits.mean() < 0.5


def test_diagnose_refuses_more_pairs_than_it_can_hold():
    same = Detections(
        np.tile(np.float32([0, 0, 9, 9]), (5000, 1)), np.ones(5000, np.float32), np.zeros(5000, int)
    )
    with pytest.raises(InputError, match="5,000 boxes overlap in over"):
        find_pairs(same, 0.6, 0.45)


class Lit(torch.nn.Module):
    """Each bright block of 3x3 cells is one object with nine candidates."""

    def __init__(self, blocks):
        super().__init__()
        self.conv = torch.nn.Conv2d(3, 6, 8, 8)
        torch.nn.init.normal_(self.conv.weight, std=1e-3, generator=torch.Generator().manual_seed(0))
        self.conv.weight.data[4], self.conv.bias.data = 10 / 192, torch.tensor([0.0, 0, 0, 0, -8, -20])
        middles = (torch.arange(3 * blocks) // 3 + 0.5) * PITCH
        self.middles = torch.cartesian_prod(middles, middles).flip(1).T[None]

    def forward(self, images):
        maps = self.conv(images).flatten(2).sigmoid()
        return torch.cat([self.middles + maps[:, :2], maps[:, 2:4] + 19, maps[:, 4:]], 1)


@pytest.fixture(scope="module")
def lit(tmp_path_factory):
    """A model, and a folder with 576 objects in one image and 24 in the other."""
    folder = tmp_path_factory.mktemp("crowd")
    blocks = np.random.default_rng(0).integers(200, 256, (24, 24), np.uint8)
    for name, rows in ("full", 24), ("row", 1):
        picture = blocks * (np.arange(24) < rows)[:, None]
        Image.fromarray(picture.repeat(PITCH, 0).repeat(PITCH, 1)).save(folder / f"{name}.png")
    return to_onnx(Lit(24), folder / "raw.onnx", torch.zeros(1, 3, 576, 576)), folder


@pytest.fixture(scope="module")
def limited(lit):
    return deploytool.export(lit[0], lit[1] / "limited.onnx", target="tensorrt", max_det=1000).path


@pytest.fixture(scope="module")
def unlimited(lit):
    return deploytool.export(lit[0], lit[1] / "unlimited.onnx", max_det=1000).path


def boxes_of(found):
    return [len(image.detections) for image in found.images]


def test_by_default_a_crowd_is_exported_whole(lit, unlimited):
    raw, images = lit
    assert contract_of(unlimited)["suppression"]["max_candidates"] is None
    for found in deploytool.predict(unlimited, images), deploytool.predict(raw, images, max_det=1000):
        assert (boxes_of(found), found.warnings) == ([576, 24], ())
    (comparison,) = deploytool.verify(raw, unlimited, images).comparisons
    assert (comparison.passed, comparison.counts.matched) == (True, 600)


@pytest.mark.parametrize("target", ["tensorrt", "efficientnms", "portable", "plugin"])
def test_a_max_det_that_a_target_cannot_serve_is_refused(cli, lit, target, tmp_path):
    outcome = cli("export", lit[0], "-o", tmp_path / "m.onnx", "--target", target, "--max-det", 3841)
    assert outcome.refused("cannot serve --max-det 3841", "3840", "--target onnxruntime")


def test_build_refuses_it_too(cli, lit, tmp_path):
    path = deploytool.export(lit[0], tmp_path / "m.onnx", max_det=5000).path
    assert cli("build", path, "-o", tmp_path / "m.engine").refused("--max-det", "3840")


def test_a_limit_that_costs_boxes_fails_unless_it_is_stated(cli, lit, limited, unlimited, tmp_path):
    raw, images = lit
    lost = 600 - sum(boxes_of(deploytool.predict(limited, images)))
    assert lost > 100
    twin = deploytool.export(raw, tmp_path / "twin.onnx", target="portable", max_det=1000).path
    recorded = [
        deploytool.record(path, images, tmp_path / f"{path.stem}.rec").path for path in (twin, limited)
    ]
    (comparison,) = deploytool.verify(*recorded).comparisons
    assert [finding.code for finding in comparison.findings] == ["candidate-limit"]
    for reference in raw, unlimited, twin, recorded[0]:
        (comparison,) = deploytool.verify(reference, limited, images).comparisons
        assert comparison.findings[0].code == "candidate-limit"
        assert f"cost {lost} boxes on 1 images" in comparison.findings[0].message
        assert [(cause.code, cause.value) for cause in comparison.diagnosis] == [("max-candidates", 3840)]
    outcome = cli("verify", raw, limited, "--images", images, "--max-candidates", 3840)
    assert outcome.status == 0
    assert "--max-candidates 3840 was reached on 1 of 2 images" in outcome.out


def test_a_limit_that_costs_no_box_passes(lit, tmp_path):
    path = deploytool.export(lit[0], tmp_path / "m.onnx", target="tensorrt").path
    (comparison,) = deploytool.verify(lit[0], path, lit[1]).comparisons
    assert comparison.passed
    assert vars(comparison.caps_reached) == {"max_det": 1, "max_candidates": 1, "max_per_class": 0}


def test_a_contract_without_a_cap_holds_the_graph_to_that(lit, limited, unlimited, tmp_path):
    liar = edited(limited, tmp_path / "m.onnx", with_contract(contract_of(unlimited)))
    (comparison,) = deploytool.verify(lit[0], liar, lit[1] / "row.png").comparisons
    assert not comparison.passed
    assert "at most 3840 candidates" in comparison.findings[0].message


@pytest.mark.parametrize(
    ("options", "reached"),
    [
        ({}, {"max_det": 1, "max_candidates": 0}),
        ({"max_det": 24}, {"max_det": 2, "max_candidates": 0}),
        ({"max_candidates": 900}, {"max_det": 0, "max_candidates": 1}),
        ({"max_candidates": 90, "nms": "diou", "multi_label": True}, {"max_det": 0, "max_candidates": 2}),
        ({"iou": 1, "merge_iou": 0.5}, {"max_det": 1, "max_candidates": 0}),
    ],
    ids=str,
)
def test_each_command_says_on_how_many_images_a_cap_was_reached(lit, options, reached, tmp_path):
    raw, images = lit
    export = deploytool.export(raw, tmp_path / "m.onnx", **options).path
    recording = deploytool.record(export, images, tmp_path / "m.rec").path
    ((cap, count),) = ((cap, count) for cap, count in reached.items() if count)
    reached = {**reached, "max_per_class": 0}
    sentence = f"--{cap.replace('_', '-')} {options.get(cap, 300)} was reached on {count} of 2 images"
    for model, given_options in (raw, options), (export, {}), (recording, {}):
        found = deploytool.predict(model, images, **given_options)
        assert vars(found.caps_reached) == reached
        assert [sentence in warning for warning in found.warnings] == [True]
        diagnosis = deploytool.diagnose(model, images, **given_options)
        assert vars(diagnosis.caps_reached) == reached
        assert any(sentence in warning for warning in diagnosis.warnings)
    assert vars(deploytool.verify(raw, export, images, **options).comparisons[0].caps_reached) == reached


@pytest.mark.parametrize("target", ["tensorrt", "efficientnms", "portable", "plugin"])
def test_predict_says_that_the_limit_of_a_target_was_reached(cli, lit, target, tmp_path):
    outcome = cli("export", lit[0], "-o", tmp_path / "m.onnx", "--target", target, "--max-det", 1000)
    assert f"the limit of --target {target}" in outcome.out
    for command in "predict", "diagnose":
        outcome = cli(command, tmp_path / "m.onnx", "--images", lit[1], "--allow-emulated")
        assert "--max-candidates 3840 was reached on 1 of 2 images" in outcome.out + outcome.err


def test_an_older_contract_keeps_its_cap(lit, tmp_path):
    raw, images = lit
    path = deploytool.export(raw, tmp_path / "m.onnx", max_det=1000, max_candidates=3840).path
    older = edited(path, tmp_path / "old.onnx", with_contract(contract_of(path) | {"format_version": 2}))
    assert deploytool.verify(raw, older, images).passed
    again = deploytool.export(older, tmp_path / "again.onnx", replace=True)
    assert again.contract.suppression.max_candidates == 3840
    with pytest.raises(InputError, match="--max-det 5000 cannot be reached"):
        deploytool.export(older, tmp_path / "again.onnx", replace=True, max_det=5000)


def test_the_cap_per_class_of_another_tool_is_reported(lit, tmp_path):
    rows = """picked = Gather <axis = 1> (kept, i02)  boxes = GatherND(corners, picked)
        marks = GatherND(by_class, kept)  labels = Gather <axis = 1> (kept, s1)"""
    tail = with_tail("float[M,4] boxes, float[M] marks, int64[M] labels", f"{V8} {per_class()} {rows}")
    model = edited(lit[0], tmp_path / "m.onnx", tail)
    for result in deploytool.predict(model, lit[1]), deploytool.diagnose(model, lit[1]):
        assert result.warnings == ("the model's cap of 50 boxes a class was reached on 1 of 2 images",)
