"""Heads that need no NMS."""

import numpy as np
import onnxruntime
import pytest
import torch

import deploytool
from deploytool.data.batches import stream
from deploytool.data.images import find_images
from deploytool.spec.preprocess import PRESETS
from tests.builders import edited, to_onnx, with_metadata
from tests.zoo import Speaking, cat, last, logit

QUERIES, CLASSES = 60, 3
YOLO = {"preprocess": "yolo"}


def queries(s):
    """The best box of each object, as a set: [B,Q,4] in 0..1 and [B,Q,C], in no order of score."""
    rows = s.ranked(cat(s.cxcywh / s.image, s.scores), QUERIES)
    apart = (rows[:, :2, :, None] - rows[:, :2, None]).abs().amax(1) > 0.04
    later = torch.arange(QUERIES)[:, None] >= torch.arange(QUERIES)
    first = (apart | later).float().amin(1, keepdim=True)
    return last(rows[:, :4].clamp(0, 1)).flip(1), last(rows[:, 4:] * first + 1e-4).flip(1).clamp(max=1)


class Transformer(Speaking):
    """Its outputs come from a linear layer after attention, which changes nothing."""

    def __init__(self, outputs):
        super().__init__(queries)
        self.linear, self.finish = torch.nn.Linear(4 + CLASSES, 4 + CLASSES, bias=False), outputs
        torch.nn.init.eye_(self.linear.weight)

    def forward(self, images, *others):
        rows = self.linear(torch.cat(super().forward(images), 2))
        return self.finish(rows[..., :4], rows[..., 4:], *others)


def softmax_logits(boxes, scores):
    return torch.cat([scores, (1 - scores.sum(2, keepdim=True)).clamp(min=1e-6)], 2).log() + 4, boxes


def top_pairs(boxes, scores):
    best, pair = scores.flatten(1).topk(QUERIES)
    return pair % CLASSES, boxes.gather(1, (pair // CLASSES)[..., None].expand(-1, -1, 4)), best


def in_pixels(boxes, size):
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], 2) * size


def table(labels, boxes, scores):
    return torch.cat([boxes, scores[..., None], labels[..., None].float()], 2)


def deployed(boxes, scores, sizes):
    return top_pairs(in_pixels(boxes, sizes.repeat(1, 2)[:, None]), scores)


FORMS = {
    "DETR": ("detr", softmax_logits, ["logits", "pred_boxes"]),
    "RT-DETR": ("rtdetr", lambda boxes, scores: (logit(scores), boxes), ["logits", "pred_boxes"]),
    "RF-DETR": ("rf-detr", lambda boxes, scores: (boxes, logit(scores)), ["dets", "labels"]),
    "Ultralytics, older": ("rtdetr", lambda boxes, scores: torch.cat([boxes, scores], 2), None),
    "Ultralytics": ("rtdetr", lambda boxes, scores: table(*top_pairs(boxes, scores)), None),
    "YOLOv10": ("yolov10", lambda boxes, scores: table(*top_pairs(in_pixels(boxes, 256), scores)), None),
}


@pytest.fixture(scope="module")
def batch(scenes):
    return next(stream(find_images(scenes)[:4], (256, 256), PRESETS["yolo"], 4, None)).tensor


def export_of(form, path):
    return to_onnx(
        Transformer(FORMS[form][1]), path, output_names=FORMS[form][2], dynamic_axes={"images": {0: "n"}}
    )


def assert_has_the_objects(path, batch, feed=None):
    counts, boxes, scores, classes = onnxruntime.InferenceSession(path).run(None, feed or {"images": batch})
    expected_boxes, expected_scores = Speaking(queries)(torch.from_numpy(batch))
    for image, count in enumerate(counts[:, 0]):
        own = expected_scores[image]
        query, kind = torch.nonzero(own > 0.25).T
        order = own[query, kind].argsort(descending=True)
        assert count > 1
        assert classes[image, :count].tolist() == kind[order].tolist()
        np.testing.assert_allclose(scores[image, :count], own[query, kind][order], atol=1e-5)
        np.testing.assert_allclose(
            boxes[image, :count], in_pixels(expected_boxes, 256)[image, query[order]], atol=1e-3
        )


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_its_objects_without_nms(cli, scenes, batch, tmp_path, form):
    model, out = export_of(form, tmp_path / "m.onnx"), tmp_path / "out.onnx"
    assert cli("inspect", model, "--json").json["nms"]["status"] == "not-needed"
    done = deploytool.export(model, out, **YOLO)
    assert (done.contract.head.name, done.contract.suppression.nms) == (FORMS[form][0], "none")
    if form != "DETR":
        assert_has_the_objects(out, batch)
    assert deploytool.verify(model, out, scenes).passed
    assert cli("inspect", out, "--strict").status == 0


def test_a_softmax_s_background_is_skipped_and_not_renumbered(batch, tmp_path):
    model = export_of("DETR", tmp_path / "m.onnx")
    done = deploytool.export(model, tmp_path / "out.onnx", names="a,b,c")
    assert done.contract.names == ("a", "b", "c", "background")
    logits, _ = onnxruntime.InferenceSession(model).run(None, {"images": batch})
    best, classes = torch.from_numpy(logits).softmax(2)[..., :-1].max(2)
    counts, _, scores, labels = onnxruntime.InferenceSession(done.path).run(None, {"images": batch})
    for image, count in enumerate(counts[:, 0]):
        assert count == (best[image] > 0.25).sum() > 1
        order = best[image].argsort(descending=True)[:count]
        np.testing.assert_allclose(scores[image, :count], best[image, order], atol=1e-5)
        assert labels[image, :count].tolist() == classes[image, order].tolist()


@pytest.mark.parametrize(
    "logits", [lambda scores: scores * 2 - 0.5, lambda scores: softmax_logits(0, scores)[0] - 9]
)
def test_logits_that_do_not_show_their_activation_are_asked_about(cli, tmp_path, logits):
    model = to_onnx(Transformer(lambda boxes, scores: (logits(scores), boxes)), tmp_path / "m.onnx")
    assert cli("export", model, "-o", tmp_path / "out.onnx").refused("--head detr", "--head rtdetr")
    assert cli("export", model, "-o", tmp_path / "out.onnx", "--head", "detr").status == 0


def test_a_second_input_is_kept_and_fed_or_worked_out_in_the_graph(cli, scenes, batch, tmp_path):
    model, out, names = tmp_path / "m.onnx", tmp_path / "out.onnx", ["images", "orig_target_sizes"]
    example = torch.zeros(1, 3, 256, 256), torch.tensor([[256, 256]])
    free = {"images": {0: "n", 2: "h", 3: "w"}, names[1]: {0: "n"}}
    torch.onnx.export(
        Transformer(deployed).eval(), example, model, dynamo=False, input_names=names, dynamic_axes=free
    )
    assert deploytool.export(model, out, input_shape=[256], **YOLO).contract.head.name == "d-fine"
    assert_has_the_objects(out, batch, {"images": batch, names[1]: np.full((4, 2), 256)})
    assert cli("build", out, "-o", tmp_path / "m.engine").refused("orig_target_sizes", "--embed-preprocess")

    deploytool.export(model, out, input_shape=[256], embed_preprocess=True, **YOLO)
    assert_has_the_objects(
        out, batch, {"images": (batch * 255).round().astype(np.uint8).transpose(0, 2, 3, 1)}
    )
    # Width comes before height, which only a picture that is not square shows.
    normalised = to_onnx(
        Transformer(FORMS["Ultralytics"][1]), tmp_path / "same.onnx", torch.zeros(1, 3, 192, 320)
    )
    assert deploytool.verify(normalised, [model, out], scenes, **YOLO).passed


def test_a_pytorch_model_that_returns_ranked_rows_is_read_like_its_export(scenes, tmp_path):
    (tmp_path / "made.py").write_text(
        "from tests.test_sets import *\nmodel = Transformer(FORMS['YOLOv10'][1])"
    )
    source = f"{tmp_path / 'made.py'}:model"
    deploytool.export(source, tmp_path / "out.onnx", input_shape=[256], conf=0.4)
    (comparison,) = deploytool.verify(source, tmp_path / "out.onnx", scenes).comparisons
    assert (comparison.findings, comparison.judged_by) == ((), "raw head")


def test_twins_from_a_head_that_should_have_none_fail_until_nms_is_added(cli, scenes, tmp_path):
    twins = to_onnx(Speaking(lambda s: last(s.ranked(cat(s.boxes_xyxy, s.labelled)))), tmp_path / "m.onnx")
    model, out = edited(twins, twins, with_metadata(end2end="True")), tmp_path / "out.onnx"
    found = deploytool.inspect(model, images=scenes)
    assert (found.nms.status, [each.code for each in found.findings]) == ("not-needed", ["nms-missing"])
    deploytool.export(model, out)
    gate = "verify", model, out, "--images", scenes
    failed = cli(*gate)
    assert (failed.status, "lie on a better one" in failed.out) == (1, True)
    assert cli(*gate, "--nms", "none").status == 0
    deploytool.export(model, out, nms="hard")
    assert cli(*gate).status == 0


def test_one_box_under_two_classes_is_one_with_agnostic_nms(scenes, tmp_path):
    def twice(boxes, scores):
        return FORMS["YOLOv10"][1](boxes, torch.maximum(scores, 0.8 * scores.roll(1, 2)))

    model, counts = to_onnx(Transformer(twice), tmp_path / "m.onnx"), []
    assert [each.code for each in deploytool.inspect(model).findings] == ["topk-over-pairs"]
    for options in ({}, {"nms": "hard", "agnostic": True, "iou": 0.99}):
        found = deploytool.predict(deploytool.export(model, tmp_path / "out.onnx", **options).path, scenes)
        boxes = np.concatenate([image.detections.boxes_xyxy for image in found.images])
        counts.append(len(boxes) / len(np.unique(boxes, axis=0)))
    assert counts[0] > 1.5
    assert counts[1] == 1


def test_a_contract_cannot_waive_nms_by_naming_such_a_head(raw, scenes, tmp_path):
    head = {"base": "yolov8", "one_to_one": True}
    out = deploytool.export(raw, tmp_path / "out.onnx", head=head).path
    for options in ({}, {"head": head}):
        (comparison,) = deploytool.verify(raw, out, scenes, **options).comparisons
        assert [each.code for each in comparison.findings] == ["nms-missing"]
