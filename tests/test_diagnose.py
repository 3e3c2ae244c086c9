"""`diagnose`: a constructed case for each cause, what the labels add, and its page."""

import json
import shutil

import pytest
import torch

import deploytool
from models.scenes import NAMES
from tests.builders import Then, to_onnx
from tests.zoo import Speaking, oriented

BOX = [100, 100, 100, 100]
# Left, top, width and height; score; category.
CASES = {
    "weak-duplicate": [(BOX, 0.9, 1), ([102, 101, 100, 98], 0.1, 1)],
    "strong-duplicate": [(BOX, 0.9, 1), ([100, 100, 100, 135], 0.8, 1)],
    "class-confusion": [(BOX, 0.9, 1), ([101, 100, 100, 100], 0.8, 2)],
    "neighbours": [(BOX, 0.9, 1), ([120, 100, 100, 100], 0.8, 1)],
    "split": [(BOX, 0.6, 1), ([105, 105, 40, 80], 0.9, 1), ([155, 105, 40, 80], 0.8, 1)],
    "nested": [(BOX, 0.9, 1), ([110, 110, 50, 50], 0.8, 1)],
    "tiny": [([10.4, 10, 5, 5], 0.9, 1), ([12.1, 10, 5, 5], 0.8, 1)],
    None: [
        (BOX, 0.9, 1),
        ([110, 110, 50, 50], 0.8, 2),
        ([160, 100, 100, 100], 0.8, 1),
        ([0, 0, 0, 0], 0.5, 1),
    ],
}


@pytest.fixture
def diagnosed(tmp_path):
    def run(*images, objects=None, **options):
        rows = [
            {"image_id": id_, "category_id": kind, "bbox": box, "score": score}
            for id_, boxes in enumerate(images)
            for box, score, kind in boxes
        ]
        (tmp_path / "results.json").write_text(json.dumps(rows))
        labels = {
            "images": [{"id": id_, "file_name": f"{id_}.jpg"} for id_ in range(len(images))],
            "categories": [{"id": id_, "name": name} for id_, name in enumerate(["cat", "dog", "sofa"], 1)],
            "annotations": [
                {"image_id": id_, "category_id": kind, "bbox": box}
                for id_, own in enumerate(objects or ())
                for box, kind in own
            ],
        }
        (tmp_path / "labels.json").write_text(json.dumps(labels))
        return deploytool.diagnose(
            tmp_path / "results.json", labels=objects and tmp_path / "labels.json", **options
        )

    return run


def counts(found, name="pairs"):
    return {each.cause: getattr(each, name) for each in found.causes if getattr(each, name)}


@pytest.mark.parametrize("cause", CASES)
def test_each_cause(diagnosed, cause):
    found = diagnosed(CASES[cause][::-1])
    assert counts(found) == ({cause: len(CASES[cause]) - 1} if cause else {})
    assert set(counts(found, "surviving_pairs")) == {cause} & {"class-confusion", "split", "nested"}
    assert [len(each.boxes) for each in found.causes[0].examples] == ([len(CASES[cause])] if cause else [])


def test_the_reading_of_the_overlaps(diagnosed):
    assert "plain duplicates" in diagnosed(CASES["weak-duplicate"]).overlaps_reading
    close = [(BOX, 0.9, 1), ([135, 100, 100, 100], 0.8, 1)]
    assert "cannot tell" in diagnosed(close).overlaps_reading
    assert counts(diagnosed(close, overlap=0.4)) == {"neighbours": 1}


def test_groups_are_not_chained_and_spare_what_is_labelled_together(diagnosed):
    cat_dog, dog_sofa = CASES["class-confusion"], [(BOX, 0.9, 2), (BOX, 0.8, 3)]
    images = [cat_dog] * 2 + [dog_sofa] * 3
    assert diagnosed(*images).class_groups == ("2,3",)
    found = diagnosed(*images, objects=[[(BOX, 1)]] * 2 + [[(BOX, 2), (BOX, 3)]] * 3)
    assert [(each.names, each.images, each.labelled_together) for each in found.confusions] == [
        (("dog", "sofa"), 3, 3),
        (("cat", "dog"), 2, 0),
    ]
    assert (found.class_groups, "--class-group cat,dog" in found.causes[0].advice) == (("cat,dog",), True)
    assert (
        counts(diagnosed(cat_dog, objects=[[(BOX, 1)]], class_group=found.class_groups), "surviving_pairs")
        == {}
    )


def test_advice_needs_evidence(diagnosed):
    confused, apart = CASES["class-confusion"], [(BOX, 0.9, 1), ([300, 0, 50, 50], 0.9, 2)]
    assert diagnosed(confused, objects=[[(BOX, 1)]]).class_groups == ()
    assert [diagnosed(*[confused] * images).class_groups for images in (1, 2, 3)] == [(), (), ("1,2",)]
    assert diagnosed(*[confused] * 3, *[apart] * 30).class_groups == ()
    for images in (1, 3):
        assert ("few pairs" in diagnosed(*[CASES["neighbours"]] * images).causes[0].advice) == (images == 1)


def test_the_labels_tell_duplicates_from_lost_objects(diagnosed):
    beside, stray = [120, 100, 100, 100], [([0, 0, 30, 30], 0.6, 3), ([1, 0, 30, 30], 0.5, 3)]
    # In a row of three, only the middle one has to go.
    row = [([300 + 20 * step, 0, 100, 100], 2) for step in range(3)]
    found = diagnosed(
        CASES["neighbours"],
        CASES["weak-duplicate"] + stray,
        objects=[[(BOX, 1), (beside, 1)], [(BOX, 1), *row]],
    )
    labels = found.labels
    assert vars(labels.suppressed) == {"duplicate": 1, "real": 1, "background": 1}
    assert {image: [box.xyxy for box in lost] for image, lost in labels.lost.items()} == {
        "image 0": [(120, 100, 220, 200)]
    }
    assert counts(found, "on_two_objects") == {"neighbours": 1}
    lost = {each.iou: round(each.per_class * labels.objects) for each in labels.ceilings}
    assert (lost[0.3], lost[0.45], lost[0.6], lost[0.7]) == (3, 2, 2, 0)


def test_the_cap_is_not_suppression(diagnosed):
    shelf = [[20 * step, 0, 10, 10] for step in range(400)]
    found = diagnosed([(box, 0.9, 1) for box in shelf], objects=[[(box, 1) for box in shelf]])
    assert (found.boxes_after, found.labels.lost) == (400, {})


def test_the_strides_that_answer_together(scenes, tmp_path):
    def strides(function):
        model = to_onnx(Then(function), tmp_path / "m.onnx")
        found = deploytool.diagnose(model, scenes, head="yolov8").strides
        return found and {each.strides for each in found}

    def finest_muted(head):
        return torch.cat(
            [head[:, :, :1024] * head.new_tensor([1] * 4 + [0] * 3)[:, None], head[:, :, 1024:]], 2
        )

    everywhere = strides(lambda head: head)
    assert {(8, 8), (16, 16)} < everywhere
    assert strides(finest_muted) == {pair for pair in everywhere if 8 not in pair}
    assert strides(lambda head: torch.cat(head.split([1024, 256, 64], 2)[::-1], 2)) == everywhere
    assert strides(lambda head: head.flip(2)) is None


def test_a_model_its_export_and_its_results_agree(cli, raw, exported, scenes, tmp_path):
    labels, results = scenes / "instances.json", tmp_path / "results.json"
    cli("predict", raw, "--images", scenes, "--labels", labels, "--nms", "none", "-o", results)
    found = [
        cli("diagnose", each, "--images", scenes, "--labels", labels, "--json").json
        for each in (raw, exported, results)
    ]
    assert [each["kind"] for each in found] == ["raw", "export", "final"]
    for key in ("boxes_before", "boxes_after"):
        assert len({each[key] for each in found}) == 1
    assert found[0]["labels"]["suppressed"] == found[1]["labels"]["suppressed"]
    assert (
        sum(found[0]["labels"]["suppressed"].values())
        == found[0]["boxes_before"] - found[0]["boxes_after"]
        > 500
    )
    assert "The model has no NMS" in cli("diagnose", raw, "--images", scenes).out
    assert "The model's NMS removes them all" in cli("diagnose", exported, "--images", scenes).out
    cli("record", exported, "--images", scenes, "-o", tmp_path / "run")
    final = deploytool.diagnose(tmp_path / "run", scenes)
    assert (final.kind, final.boxes_before) == ("final", found[0]["boxes_after"])


def test_oriented_boxes(scenes, tmp_path):
    found = deploytool.diagnose(to_onnx(Speaking(oriented), tmp_path / "m.onnx"), scenes)
    assert counts(found)["strong-duplicate"] > 100
    assert not counts(found).keys() & {"nested", "split", "tiny"}


def test_bad_input(cli, raw, scenes, tmp_path):
    def diagnose(rows, *flags):
        (tmp_path / "r.json").write_text(json.dumps(rows))
        return cli("diagnose", tmp_path / "r.json", *flags)

    row, labels = {"image_id": 1, "category_id": 1, "bbox": BOX, "score": 0.5}, scenes / "instances.json"
    assert "no boxes to examine" in diagnose([], "--html", tmp_path / "empty.html").out
    assert diagnose([row, row | {"bbox": [1, 1, -5, 5]}]).refused("[1].bbox[2]")
    assert diagnose([row | {"image_id": 99}], "--labels", labels).refused("99")
    assert diagnose([row | {"category_id": 7}], "--labels", labels).refused("category_id 7")
    assert diagnose([row], "--overlap", 60).refused("--overlap")
    assert diagnose([row], "--html", tmp_path / "r.json").refused(".html")
    assert cli("diagnose", labels).refused("not a COCO results file")
    assert cli("diagnose", raw).refused("--images")


@pytest.mark.parametrize("width", [1200, 380])
def test_the_page(browser, cli, raw, scenes, tmp_path, width):
    shutil.copy(scenes / "000002.png", tmp_path / "<b>&.png")
    names, html = ["<script>", '"><img src=x>', NAMES[2]], tmp_path / "d.html"
    found = deploytool.diagnose(raw, tmp_path, names=names, conf=0.02)
    deploytool.save_reports(found, html=html)
    page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url[:5]))
    page.goto(html.as_uri())
    assert [scheme for scheme in requests if scheme != "data:"] == ["file:"]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert (page.locator("script, img, h4 b").count(), page.locator(".plot").count()) == (0, 2)
    assert page.locator("h4").inner_text().startswith("<b>&.png")
    assert page.locator(".crops image").count() == sum(len(each.examples) for each in found.causes) > 1
    before, after = page.locator("article .picture").all()
    assert (before.locator("rect").count(), after.locator("rect").count()) == (
        found.boxes_before,
        found.boxes_after,
    )
    assert (before.bounding_box()["y"] == after.bounding_box()["y"]) == (width > 600)
