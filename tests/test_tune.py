"""`tune`: its figures are those of the export, and it recommends only what the labels support."""

import json

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from pycocotools import mask

import deploytool
from deploytool.boxes.decode import decode_batch
from deploytool.boxes.suppress import candidates, postprocess
from deploytool.runtimes.suppressor import Suppressor
from models.scenes import NAMES, write_scenes
from tests.builders import CONFIG, FACTORY, Then, average_precision, contract_of, to_onnx
from tests.heads import raw_heads, specs
from tests.zoo import Speaking, one_class, oriented

FEW = {"methods": ["hard"], "ious": [0.5]}


@pytest.fixture(scope="module")
def labelled(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labelled")
    write_scenes(folder, count=40, seed=3)
    return folder, folder / "instances.json"


def predicted(model, labelled, path):
    deploytool.save_predictions(deploytool.predict(model, labelled[0], labels=labelled[1]), path)
    return path


def precision_and_recall(labels, results):
    objects, found = json.loads(labels.read_text())["annotations"], json.loads(results.read_text())
    free = list(objects)
    for box in sorted(found, key=lambda each: -each["score"]):
        own = [
            each
            for each in free
            if (each["image_id"], each["category_id"]) == (box["image_id"], box["category_id"])
        ]
        overlaps = [mask.iou([box["bbox"]], [each["bbox"]], [0])[0, 0] for each in own]
        if max(overlaps, default=0) >= 0.5:
            free.remove(own[np.argmax(overlaps)])
    return (len(objects) - len(free)) / len(found), 1 - len(free) / len(objects)


@settings(max_examples=60)
@given(case=raw_heads(), spec=specs())
def test_the_suppression_that_is_scored_is_the_reference(case, spec):
    head, raw = case
    suppressed, wider = Suppressor(head, spec), spec.model_copy(update={"conf": 0})
    for anchors in decode_batch(raw, head):
        assert suppressed(candidates(anchors, wider)).same_as(postprocess(anchors, spec), score_gap=1e-6)


def test_a_bad_setting_is_replaced_and_the_export_has_the_figures(cli, labelled, tmp_path):
    config, out = tmp_path / "deep" / "tuned.toml", tmp_path / "out.onnx"
    flags = ["--config", CONFIG, "--iou", 0.95, "--class-group", "circle,square", "--interpolation", "area"]
    done = cli(
        "tune", FACTORY, "--images", labelled[0], "--labels", labelled[1], "-o", config, "--json", *flags
    ).json
    results, best = done["results"], done["recommended"]
    assert len({each["flags"] for each in results}) == len(results) >= 40
    assert {each["suppression"]["nms"] for each in results} == {
        "hard",
        "diou",
        "soft-linear",
        "soft-gaussian",
        "none",
    }
    assert best["gain"] == pytest.approx(best["ap"] - done["current"]["ap"])
    assert 0 < best["gain_interval"][0] < best["gain"] < best["gain_interval"][1]
    assert done["current_point"]["duplicate_rate"] > 0.3 > 0.05 > best["chosen"]["duplicate_rate"]

    assert cli("export", FACTORY, "--config", config, "--conf", 0.001, "-o", out).status == 0
    assert contract_of(out)["suppression"] == best["suppression"]
    assert (contract_of(out)["names"], contract_of(out)["preprocess"]["interpolation"]) == (
        list(NAMES),
        "area",
    )
    measured = average_precision(labelled[1], predicted(out, labelled, tmp_path / "results.json"))
    assert measured == pytest.approx((best["ap"], best["ap50"], best["ap75"]), abs=1e-6)
    cli("export", FACTORY, "--config", config, "-o", out)
    shipped = precision_and_recall(labelled[1], predicted(out, labelled, tmp_path / "results.json"))
    assert shipped == pytest.approx((best["chosen"]["precision"], best["chosen"]["recall"]))


def test_an_export_is_tuned_from_its_contract_and_kept_within_noise(cli, raw, exported, labelled, tmp_path):
    flags = ["--images", labelled[0], "--labels", labelled[1], "--methods", "hard", "--ious", "0.44,0.46"]
    outcome = cli("tune", exported, *flags, "-o", tmp_path / "t.toml")
    assert "Keep --nms hard --iou 0.45, with --conf" in outcome.out
    assert "--replace" in outcome.out
    assert (
        cli(
            "export", exported, "--replace", "--config", tmp_path / "t.toml", "-o", tmp_path / "out.onnx"
        ).status
        == 0
    )
    assert deploytool.tune(exported, *labelled, **FEW).current.ap == pytest.approx(
        deploytool.tune(raw, *labelled, **FEW).current.ap, abs=1e-4
    )


@pytest.mark.parametrize("options", [{"target": "efficientnms"}, {"merge_iou": 0.5}], ids=str)
def test_an_export_gets_only_what_can_replace_its_nms(raw, labelled, tmp_path, options):
    out = deploytool.export(raw, tmp_path / "out.onnx", iou=0.95, **options).path
    done = deploytool.tune(out, *labelled, ious=[0.4, 0.6], sigmas=[0.5])
    again = deploytool.export(out, tmp_path / "again.onnx", replace=True, **done.config).contract
    assert again.suppression.at(0.001).in_effect() == done.recommended.suppression.in_effect()
    assert done.recommended is not done.current


def test_a_required_precision_also_with_merging(raw, labelled, tmp_path):
    done = deploytool.tune(
        raw, *labelled, min_precision=0.999, iou=0.6, merge_iou=0.5, ious=[0.4], methods=["hard"]
    )
    assert {each.suppression.merge_iou for each in done.results} == {0.5, None}
    out = deploytool.export(raw, tmp_path / "out.onnx", **done.config).path
    chosen = done.recommended.chosen
    assert precision_and_recall(labelled[1], predicted(out, labelled, tmp_path / "r.json")) == pytest.approx(
        (1, chosen.recall)
    )
    assert chosen.recall > 0.3


def test_a_few_images_change_nothing(raw, labelled):
    done = deploytool.tune(raw, labelled[0] / "00000[1-5].png", labelled[1], nms="none", **FEW)
    assert done.results[0].gain > 0.1
    assert (done.recommended, done.current.gain_interval) == (done.current, None)
    assert "too few" in done.warnings[0]
    assert done.cleaner.chosen.duplicate_rate < 0.05


def test_a_model_that_finds_nothing(labelled, tmp_path):
    model = to_onnx(
        Then(lambda head: head * head.new_tensor([1] * 4 + [1e-4] * 3)[:, None]), tmp_path / "m.onnx"
    )
    done = deploytool.tune(model, *labelled, tmp_path / "t.toml", head="yolov8", **FEW)
    assert {(each.ap, each.ap50, each.chosen) for each in done.results} == {(0, 0, None)}
    assert ((tmp_path / "t.toml").exists(), "finds none" in done.warnings[0]) == (False, True)


@pytest.mark.parametrize("outputs", [one_class, oriented])
def test_other_heads_get_forty_settings_too(outputs, labelled, tmp_path):
    model, coco = to_onnx(Speaking(outputs), tmp_path / "m.onnx"), json.loads(labelled[1].read_text())
    if outputs is one_class:
        coco |= {
            "categories": coco["categories"][:1],
            "annotations": [each | {"category_id": 0} for each in coco["annotations"]],
        }
    (tmp_path / "labels.json").write_text(json.dumps(coco))
    done = deploytool.tune(model, labelled[0] / "00000[1-4].png", tmp_path / "labels.json")
    assert len(done.results) >= 40
    assert done.current.ap50 > 0.1


def test_a_mismatch_is_an_error(cli, raw, labelled, tmp_path):
    coco = json.loads(labelled[1].read_text())

    def tune(*flags, images=labelled[0], **changes):
        (tmp_path / "labels.json").write_text(json.dumps(coco | changes))
        return cli(
            "tune", raw, "--images", images, "--labels", tmp_path / "labels.json", "--ious", 0.5, *flags
        )

    def each_box(**changes):
        return [
            each | {name: how(each[name]) for name, how in changes.items()} for each in coco["annotations"]
        ]

    assert tune("--names", "a,b,c").refused("no category called 'a'")
    assert tune(categories=[{"id": 9, "name": "all"}, *coco["categories"]]).refused(
        "4 categories", "3 classes"
    )
    assert tune(annotations=each_box(category_id=lambda id_: id_ + 1)).refused("category 3")
    assert tune(annotations=each_box(category_id=lambda id_: (id_ + 1) % 3)).refused(
        "not the labels' categories"
    )
    assert tune(annotations=each_box(bbox=lambda box: [value / 256 for value in box])).refused("only 0 of")
    assert tune(annotations=each_box(bbox=lambda box: box[:3])).refused("annotations[0].bbox")
    cv2.imwrite(tmp_path / "000001.png", np.zeros((128, 128, 3), np.uint8))
    assert tune(images=tmp_path / "000001.png").refused("128x128", "256x256")
    assert tune("-o", tmp_path / "labels.json").refused(".toml")
    assert tune(annotations=each_box(bbox=lambda box: [*box[:2], box[0] + box[2], box[1] + box[3]])).refused(
        "corners"
    )
    assert tune(images=labelled[0] / "000002.png", annotations=each_box(bbox=lambda _: [0, 0, 1, 1])).refused(
        "none of"
    )
    assert tune("--methods", "fast").refused("soft-linear")
    assert tune("--sigmas", "0").refused("--sigma")
    assert tune("--min-precision", 90).refused("--min-precision")


def test_the_page(browser, raw, labelled, tmp_path):
    done = deploytool.tune(raw, *labelled, iou=0.95, **FEW)
    deploytool.save_reports(done, html=tmp_path / "t.html")
    page = browser.new_page(viewport={"width": 380, "height": 800})
    page.goto((tmp_path / "t.html").as_uri())
    assert page.locator("h1").inner_text().startswith(f"Change to {done.recommended.flags} --conf")
    assert (page.locator(".interval circle").count(), page.locator("polyline").count()) == (
        len(done.results),
        5,
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_yolox_on_photos_with_crowds(data, tmp_path):
    model, labelled = (
        data / "models" / "yolox_nano" / "yolox_nano.onnx",
        (data / "coco", data / "coco" / "instances.json"),
    )
    done = deploytool.tune(model, *labelled, methods=["soft-linear"], ious=[0.5], multi_label=True)
    (soft,) = (each for each in done.results if each is not done.current)
    out = deploytool.export(model, tmp_path / "out.onnx", optimize=False, **soft.suppression.in_effect()).path
    measured = average_precision(labelled[1], predicted(out, labelled, tmp_path / "results.json"))
    assert measured == pytest.approx((soft.ap, soft.ap50, soft.ap75), abs=1e-6)
