"""Every layout gives the boxes that went into it, or is refused until it is named."""

import numpy as np
import onnx
import pytest
import torch

import deploytool
from deploytool.heads.probe import probe_tensor
from deploytool.runtimes.ort import OnnxModel
from tests.builders import anonymous, edited, to_onnx, with_metadata
from tests.zoo import LAYOUTS, Speaking, as_plain, by_level, cat, last, scrfd

WIDE = torch.zeros(1, 3, 224, 288)
PLAIN = {"preprocess": "yolo"}


@pytest.fixture(scope="module")
def few(scenes):
    return scenes / "00000[0-5].png"


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    made = {}

    def make(outputs):
        if outputs not in made:
            path = tmp_path_factory.mktemp("zoo") / "m.onnx"
            made[outputs] = edited(to_onnx(Speaking(outputs), path, WIDE), path, anonymous)
        return made[outputs]

    return make


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_layout_gives_the_boxes_that_went_into_it(model_of, few, tmp_path, name):
    layout, out = LAYOUTS[name], tmp_path / "out.onnx"
    model, named = model_of(layout.outputs), {"head": layout.head, "anchors": layout.anchors}
    if layout.recognised:
        head = deploytool.export(model, out, **PLAIN).reading.head
        assert head.name == layout.head
        assert deploytool.inspect(model, head=layout.head).reading.head.decoding == head.decoding
    else:
        with pytest.raises(
            deploytool.InputError, match=f"--head {layout.head if 'ssd' not in layout.head else ''}"
        ):
            deploytool.export(model, out)
        assert deploytool.export(model, out, **named, **PLAIN).reading.objections == ()
    (comparison,) = deploytool.verify(model_of(layout.same_as), out, few).comparisons
    assert (comparison.findings, comparison.counts.excused) == ((), 0)
    assert comparison.counts.matched > 30
    assert comparison.not_verified == ("decoding", "preprocessing")


ON_A_GRID = [
    "YOLOX",
    "v5, RKNN",
    "v8 seg, Hailo",
    "v8 OBB, Hailo",
    "SCRFD",
    "RetinaFace",
    "SSD, logits",
    "DeepStream-Yolo",
]


def named(name):
    return {"head": LAYOUTS[name].head, "anchors": LAYOUTS[name].anchors, **PLAIN}


@pytest.mark.parametrize("name", ON_A_GRID)
@pytest.mark.parametrize(
    ("opset", "options"),
    [
        (11, {"target": "portable", "nms": "soft-linear"}),
        (18, {"target": "tensorrt", "multi_label": True}),
        (17, {"nms": "soft-gaussian", "outputs": "packed", "embed_preprocess": "bgr"}),
    ],
    ids=["portable", "tensorrt", "packed"],
)
@pytest.mark.slow
def test_a_free_batch_and_size_stay_free(few, tmp_path, name, opset, options):
    def free(outputs, path):
        return to_onnx(
            Speaking(outputs), path, opset=opset, dynamic_axes={"images": {0: "n", 2: "h", 3: "w"}}
        )

    layout, out = LAYOUTS[name], tmp_path / "out.onnx"
    options = {**options, "names": "a,b,c" if layout.head == "deepstream" else None}
    deploytool.export(
        free(layout.outputs, tmp_path / "m.onnx"), out, input_shape=[256], **named(name), **options
    )
    onnx.checker.check_model(out, full_check=True)
    verdict = deploytool.verify(
        free(layout.same_as, tmp_path / "same.onnx"), out, few, input_shape=[192, 320]
    )
    (comparison,) = verdict.comparisons
    assert (comparison.findings, comparison.counts.matched > 20, comparison.probes[1].status) == (
        (),
        True,
        "passed",
    )


@pytest.mark.parametrize("name", ON_A_GRID)
def test_our_own_nodes_come_off_again_and_leave_the_source(model_of, few, tmp_path, name):
    source, first = model_of(LAYOUTS[name].outputs), tmp_path / "first.onnx"
    deploytool.export(source, first, outputs="packed", embed_preprocess=True, **named(name))
    again = deploytool.export(first, tmp_path / "again.onnx", replace=True, conf=0.4)
    assert (again.contract.outputs, again.contract.embedded_input, again.contract.suppression.conf) == (
        "packed",
        "rgb",
        0.4,
    )
    assert deploytool.verify(model_of(LAYOUTS[name].same_as), again.path, few).passed
    deploytool.export(again.path, tmp_path / "raw.onnx", strip=True)
    before, after = (OnnxModel.load(each) for each in (source, tmp_path / "raw.onnx"))
    assert before.inputs == after.inputs
    np.testing.assert_equal(
        dict(after.run(probe_tensor(WIDE.shape))), dict(before.run(probe_tensor(WIDE.shape)))
    )


@pytest.mark.parametrize("name", ["YuNet", "v8 seg", "v8 OBB", "v8, RKNN", "SSD", "v8 pose, Hailo"])
def test_a_pytorch_model_is_exported_recorded_and_verified(few, tmp_path, name):
    (tmp_path / "made.py").write_text(f"from tests.zoo import *\nmodel = Speaking(LAYOUTS[{name!r}].outputs)")
    source, out = f"{tmp_path / 'made.py'}:model", tmp_path / "out.onnx"
    head = {} if LAYOUTS[name].recognised else named(name)
    deploytool.export(source, out, input_shape=[256], precision="fp16", **head | PLAIN)
    assert deploytool.verify(source, out, few).passed
    deploytool.record(source, few, tmp_path / "a.rec", input_shape=[256], **named(name))
    deploytool.record(out, few, tmp_path / "b.rec")
    (comparison,) = deploytool.verify(tmp_path / "a.rec", tmp_path / "b.rec").comparisons
    assert (comparison.findings, comparison.not_verified) == ((), ("decoding", "preprocessing"))


class Pooled(torch.nn.Module):
    """A YOLOX head on any strides. The brighter a cell, the higher its score, and its box is the cell."""

    def __init__(self, strides, round_up):
        super().__init__()
        self.strides, self.round_up = strides, round_up

    def forward(self, images):
        levels = []
        for stride in self.strides:
            bright = torch.nn.functional.max_pool2d(images[:, :1], stride, ceil_mode=self.round_up)
            levels.append(
                cat(bright * 0 + 0.5, bright * 0 + 0.5, bright * 0, bright * 0, bright, bright * 0 + 1)
            )
        return levels


@pytest.mark.parametrize("strides", [(8, 32), (12, 24, 48), (4, 8, 16, 32, 64)], ids=str)
@pytest.mark.parametrize("round_up", [False, True])
@pytest.mark.parametrize("exported_at", [(192, 384), (203, 331)], ids=str)
def test_any_strides_at_a_size_that_they_do_not_divide(tmp_path, strides, round_up, exported_at):
    model = to_onnx(Pooled(strides, round_up), tmp_path / "m.onnx", dynamic_axes={"images": {2: "h", 3: "w"}})
    done = deploytool.export(
        model, tmp_path / "out.onnx", head="yolox", nms="none", input_shape=exported_at, **PLAIN
    )
    assert done.contract.head.strides == strides
    image = np.zeros((1, 3, 250, 301), np.float32)
    image[0, 0, 170, 99] = 1
    outputs = OnnxModel.load(done.path).run(image)
    cells = [
        np.array([99 // stride, 170 // stride] * 2) * stride + [0, 0, stride, stride] for stride in strides
    ]
    assert outputs["num_dets"] == len(strides)
    np.testing.assert_allclose(outputs["det_boxes"][0, : len(strides)], cells)


def coarsest_first(s):
    return torch.cat(s.lists(cat(s.offsets, s.best, s.conditional))[::-1], 1)


def column_by_column(s):
    return last(
        torch.cat(
            [each.transpose(2, 3).flatten(2) for each in s.maps(cat(s.offsets, s.best, s.conditional))], 2
        )
    )


@pytest.mark.parametrize(
    ("outputs", "reason"),
    [
        (coarsest_first, "another order"),
        (column_by_column, "another order"),
        (lambda s: (last(s.boxes_xyxy), last(s.conditional), last(s.best)), "leaves out"),
        (lambda s: (last(s.with_background), last(s.offsets)), "cannot tell"),
        (
            lambda s: (last(s.with_background), last((s.boxes_xyxy / s.image)[:, [1, 0, 3, 2]])),
            "y came before x",
        ),
        (lambda s: last(cat(s.offsets[:, :2].sigmoid(), s.size / 256, s.best, s.conditional)), "cannot tell"),
        (lambda s: last(cat(s.cxcywh, s.best, s.points().flatten(1, 2), s.conditional)), "cannot tell"),
        (
            lambda s: by_level(
                s.maps(s.distances(s.centres) / s.strides), s.maps(s.class_logits), s.maps(s.best * 0)
            ),
            "cannot tell",
        ),
        (lambda s: last(s.ranked(cat(s.boxes_xyxy, s.labelled))), "--head deepstream.*--head yolov10"),
        (lambda s: (last(as_plain(s)) + 0, last(as_plain(s))), "outputs = "),
        (
            lambda s: (last(s.cxcywh), last(cat(s.best, s.conditional, s.conditional))),
            "seems to be an objectness",
        ),
        (lambda s: cat(s.middle - s.size, 2 * s.size, s.scores), "a corner stood for the centre"),
        (lambda s: [*s.maps(s.offsets), *s.maps(s.best), *s.maps(s.best**0.1)], "--head yolox.*--head yunet"),
        (
            lambda s: s.maps(cat(s.distances(s.centres) / s.strides, *[s.class_logits] * 27)),
            "--head yolo26-levels",
        ),
    ],
    ids=[
        "levels reversed",
        "columns first",
        "an objectness apart",
        "unknown priors",
        "y first",
        "cell-relative",
        "landmarks before classes",
        "FCOS",
        "a TopK",
        "two heads",
        "an objectness among the classes",
        "xywh",
        "a root or not",
        "distances joined",
    ],
)
def test_a_lookalike_is_refused(model_of, tmp_path, outputs, reason):
    with pytest.raises(deploytool.InputError, match=reason):
        deploytool.export(model_of(outputs), tmp_path / "out.onnx")


@pytest.mark.parametrize(
    ("outputs", "head", "classes"),
    [
        (lambda s: last(cat(s.cxcywh, s.best, s.best * 0 + 1)), "yolov5", 1),
        (lambda s: last(cat(s.cxcywh, s.scores[:, :2])), "yolov8-transposed", 2),
        (
            lambda s: last(cat(s.boxes_xyxy, s.best, s.scores[:, :2].argmax(1, keepdim=True).float())),
            "deepstream",
            2,
        ),
        (lambda s: cat(s.cxcywh, *[s.scores] * 17, s.best), "yolov8", 52),
        (lambda s: cat(s.cxcywh, s.best, s.pose, s.pose, s.pose, s.pose[:, :6]), "yolov8-pose", 1),
        (
            lambda s: (
                cat(s.cxcywh, *[s.best] * 20, *[s.coefficients[:, :4]] * 8),
                s.prototypes[:, :4].repeat(1, 8, 1, 1),
            ),
            "yolov8-seg",
            20,
        ),
        (lambda s: cat(s.cxcywh, *[s.best] * 16), "yolov8", 16),
        (lambda s: cat(s.turned, *[s.best] * 15, s.angle.clamp(0, 1)), "yolov8-obb", 15),
    ],
    ids=[
        "[N,6] v5",
        "[N,6] v8",
        "[N,6] labels",
        "[56,N]",
        "[56,N] pose",
        "[56,N] seg",
        "[20,N]",
        "[20,N] OBB",
    ],
)
def test_one_shape_with_several_meanings(model_of, outputs, head, classes):
    found = deploytool.inspect(model_of(outputs)).reading.head
    assert (found.name, found.classes) == (head, classes)


def test_keypoints_that_may_have_two_values_or_three_are_not_guessed(model_of, tmp_path):
    model = model_of(
        lambda s: by_level(s.maps(s.bins(16)), s.maps(s.class_logits), s.maps(s.offsets.repeat(1, 6, 1)))
    )
    with pytest.raises(deploytool.InputError, match="keypoint_values = 2"):
        deploytool.inspect(model, head="yolov8-pose-levels")
    described = deploytool.inspect(model, head={"base": "yolov8-pose-levels", "keypoint_values": 3})
    noted = edited(model, tmp_path / "m.onnx", with_metadata(task="pose", kpt_shape="[12, 2]"))
    assert described.reading.head.extras == {"keypoints": (8, 3)}
    assert deploytool.inspect(noted, head="yolov8-pose-levels").reading.head.extras == {"keypoints": (12, 2)}


@pytest.mark.parametrize("lower", [3, 8])
@pytest.mark.parametrize("optimize", [False, True])
def test_logits_that_are_very_low_on_the_probe_pass_the_check(model_of, tmp_path, lower, optimize):
    model = model_of(lambda s: [*s.maps(s.bins(16)), *s.maps(s.class_logits - lower)])
    assert deploytool.export(model, tmp_path / "out.onnx", optimize=optimize).checked_boxes


def test_anchors_in_another_order_fail_the_gate_although_both_sides_agree(model_of, few, tmp_path):
    model, options = model_of(coarsest_first), {"head": "yolox", **PLAIN}
    done = deploytool.export(model, tmp_path / "out.onnx", **options)
    (comparison,) = deploytool.verify(model, done.path, few, **options).comparisons
    assert "another order" in done.reading.objections[0]
    assert [finding.code for finding in comparison.findings] == ["implausible-boxes"]


def test_outputs_without_a_batch_axis_fix_a_free_batch_at_one(tmp_path):
    def flattened(s):
        return [each.flatten(0, 1) for each in scrfd(s)]

    model = to_onnx(Speaking(flattened), tmp_path / "m.onnx", dynamic_axes={"images": {0: "n"}})
    done = deploytool.export(model, tmp_path / "out.onnx")
    assert (done.input.shape[0], "no axis for it" in done.warnings[0]) == (1, True)
