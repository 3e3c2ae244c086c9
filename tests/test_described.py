"""Heads that a config file describes."""

import pytest
import torch

import deploytool
from deploytool.heads.families import FAMILIES
from tests.builders import ROOT, to_onnx
from tests.zoo import ANCHORS, ANCHORS_FLAG, LAYOUTS, Speaking, as_plain, cat, last, logit, with_landmarks


def unheard_of(s):
    """Three kinds of output on each level, in an order and a coding that no family has."""
    boxes = cat((s.boxes_xyxy[:, :2] - s.centres) / 50, (s.boxes_xyxy[:, 2:] / s.image[:2] + 1).sqrt())
    points = (s.points() / s.image[:2]).flatten(1, 2)
    return [*s.maps(cat(logit(s.best), boxes)), *s.maps(points)[::-1]]


UNHEARD_OF = """
[head]
parts = ["classes, box", "keypoints"]
top-left = "50 * t + (cell + 0.5) * stride"
bottom_right = "(t^2 - 1) * image"
keypoint = "t * image"
keypoint-values = 2
"""


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "head.toml").write_text(text)
        return "--config", tmp_path / "head.toml"

    return write


def test_a_description_gives_the_boxes_and_travels_in_the_contract(cli, config, scenes, tmp_path):
    example, out = torch.zeros(1, 3, 224, 288), tmp_path / "out.onnx"
    model, same = (
        to_onnx(Speaking(each), tmp_path / f"{each.__name__}.onnx", example)
        for each in (unheard_of, with_landmarks)
    )
    assert cli("export", model, "-o", out).refused("[head]")
    assert cli("export", model, "-o", out, *config(UNHEARD_OF)).status == 0
    assert deploytool.verify(same, out, scenes).passed
    assert deploytool.verify(model, out, scenes).passed
    assert cli("verify", model, out, "--images", scenes, *config(UNHEARD_OF)).status == 0
    other = cli("verify", model, out, "--images", scenes, *config(UNHEARD_OF.replace("50", "51")))
    assert (other.status, "other top left" in other.out) == (1, True)


def test_a_description_can_start_from_a_family(cli, config, scenes, tmp_path):
    layout, out = LAYOUTS["v7, no grid"], tmp_path / "out.onnx"
    model, same = (
        to_onnx(Speaking(each), tmp_path / f"{place}.onnx")
        for place, each in enumerate((layout.outputs, layout.same_as))
    )
    nested = [[list(pair) for pair in level] for level in ANCHORS]
    flat = [[side for pair in level for side in pair] for level in ANCHORS]
    for text in (
        f'[head]\nbase = "yolov5-levels"\nanchors = {nested}',
        f'head = "yolov5-levels"\nanchors = {flat}',
    ):
        assert cli("export", model, "-o", out, *config(text)).status == 0
        assert deploytool.verify(same, out, scenes).passed
    assert cli("export", model, "-o", out, "--head", "yolov5-levels").refused("needs its anchors")
    assert cli("export", model, "-o", out, "--head", "yolov5-levels", "--anchors", "1,2,3").refused("pairs")
    assert cli("export", model, "-o", out, "--head", "yolov5-levels", "--anchors", "1,2").refused("--anchors")
    coarsest_first = "; ".join(ANCHORS_FLAG.split("; ")[::-1])
    assert cli("export", model, "-o", out, "--head", "yolov5-levels", "--anchors", coarsest_first).refused(
        "shrink"
    )


def test_one_of_two_heads_is_picked_as_the_refusal_says(cli, config, raw, scenes, tmp_path):
    model = to_onnx(Speaking(lambda s: (cat(s.cxcywh, s.scores / 2), as_plain(s))), tmp_path / "m.onnx")
    export = "export", model, "-o", tmp_path / "out.onnx"
    assert cli(*export, *config(cli(*export).err.partition("file with ")[2])).status == 0
    assert deploytool.verify(raw, tmp_path / "out.onnx", scenes).passed


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('center = "t"', "centre"),
        ('centre = "t +"', "should be a formula"),
        ('centre = "t * strides"', "cannot hold strides"),
        ('centre = "cell"', "should use t"),
        ('centre = "t.real"', "cannot hold t.real"),
        ("centre = \"open('ran', 'w') and t\"", "cannot hold"),
        ('centre = "exp(t, t)"', "cannot hold"),
        (f'centre = "{"-" * 5000}t"', "at most 200"),
        ('top_left = "t"', "top_left and bottom_right"),
        ('centre = "turn(t)"', "needs an angle"),
        ('centre = "t * anchor"', "needs its anchors"),
        ('parts = ["box"]', "either classes"),
        ('parts = ["box scores"]', "should each name"),
        ('parts = ["box classes"]\npowers = [2, 1]', "go with an objectness"),
        ('outputs = ["other"]', "no output 'other'"),
        ("classes = 9", "fits 0 outputs"),
        ("background = 3", "fits 0 outputs"),
        ("anchors = [[1]]", "pairs"),
        ('base = "yolov80"', "yolov8"),
        ('preprocess = "other"', "preprocess"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_description_names_its_cause(cli, config, raw, tmp_path, line, cause):
    assert cli("export", raw, "-o", tmp_path / "out.onnx", *config(f"[head]\n{line}")).refused(cause)


def test_every_family_is_a_description_that_a_user_could_write(tmp_path):
    model = to_onnx(Speaking(lambda s: last(cat(s.offsets, s.best, s.conditional))), tmp_path / "m.onnx")
    written = FAMILIES["yolox"][0].model_dump(mode="json", exclude_defaults=True, exclude={"objectness"})
    assert deploytool.inspect(model, head=written).reading.head == deploytool.inspect(model).reading.head


def test_the_manual_lists_every_family():
    manual = (ROOT / "docs" / "heads.md").read_text()
    assert [name for name in FAMILIES if f"`{name}`" not in manual] == []
