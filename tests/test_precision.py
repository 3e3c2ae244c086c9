"""Average precision against pycocotools, and labels as people have them."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deploytool.analysis.tuning.bootstrap import RESAMPLES, margins, resampled
from deploytool.boxes.detections import Detections
from deploytool.boxes.hits import find_hits
from deploytool.boxes.precision import Sample, summarised
from deploytool.data.images import find_images
from deploytool.data.truth import GroundTruth
from deploytool.errors import InputError
from models.scenes import NAMES
from tests.builders import average_precision


def random_case(seed, coarse):
    """With crowds, empty images, absent categories, ties, exact thresholds, and over 100 boxes of a class."""
    rng = np.random.default_rng(seed)

    def boxes(count):
        values = (
            rng.integers(1, 7, (count, 4)) * 4
            if coarse
            else rng.uniform([0, 0, 9, 9], [15, 15, 30, 30], (count, 4))
        )
        return (np.round(values * 64) / 64).tolist()

    ids = rng.permutation(30)[: rng.integers(1, 6)].tolist()
    objects = [
        {
            "image_id": id_,
            "category_id": int(rng.choice([3, 9])),
            "bbox": box,
            "iscrowd": int(rng.random() < 0.15),
        }
        for id_ in ids
        for box in boxes(rng.choice([0, 2, 12]))
    ]
    objects.append({"image_id": ids[0], "category_id": 9, "bbox": [4, 4, 16, 16], "iscrowd": 0})
    results = [
        {
            "image_id": id_,
            "category_id": int(rng.choice([3, 9, 9, 20])),
            "bbox": box,
            "score": rng.integers(1, 9 if coarse else 999) / 1024,
        }
        for id_ in ids
        for box in boxes(rng.choice([0, 5, 40, 250]) + (id_ == ids[0]))
    ]
    return ids, objects, results


def write_case(folder, ids, objects, results):
    labels = {
        "info": {},
        "images": [{"id": id_, "file_name": f"{id_}.jpg"} for id_ in ids],
        "categories": [{"id": id_, "name": str(id_)} for id_ in (20, 3, 9)],
        "annotations": [each | {"id": place, "area": 1} for place, each in enumerate(objects, 1)],
    }
    (folder / "labels.json").write_text(json.dumps(labels))
    (folder / "results.json").write_text(json.dumps(results))
    return folder / "labels.json", folder / "results.json"


def ours(labels, results, weights=None):
    truth = GroundTruth(labels, None)
    categories, found = truth.categories(["3", "9", "20"], None), []
    for id_ in truth.image_ids:
        own = [each for each in results if each["image_id"] == id_]
        boxes = np.array([each["bbox"] for each in own], np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        classes = np.array([[3, 9, 20].index(each["category_id"]) for each in own], np.intp)
        found.append(Detections(boxes, np.array([each["score"] for each in own], np.float32), classes))
    objects = [truth.objects(place, None) for place in range(len(found))]
    hits = find_hits(found, objects, categories, truth.numbers)
    return summarised(Sample(objects, truth.numbers, categories, weights).average_precisions(hits)[-1])


@settings(max_examples=60)
@given(seed=st.integers(0, 2**32), coarse=st.booleans())
def test_ap_is_that_of_pycocotools(tmp_path, seed, coarse):
    ids, objects, results = random_case(seed, coarse)
    files = write_case(tmp_path, ids, objects, results)
    assert ours(files[0], results) == pytest.approx(average_precision(*files), abs=1e-12)
    assert ours(files[0], []) == (0, 0, 0)


@pytest.mark.parametrize("seed", range(8))
def test_a_weight_is_that_many_copies_of_the_image(tmp_path, seed):
    ids, objects, results = random_case(seed, coarse=False)
    results = [each | {"score": (place + 1) / 4096} for place, each in enumerate(results)]
    times = dict(zip(ids, [2, 0, 3, 1, 0], strict=False))
    weights = np.array([[1, times[id_]] for id_ in sorted(ids)], np.float32)
    weighted = ours(write_case(tmp_path, ids, objects, results)[0], results, weights)
    copied = (
        [
            each | {"image_id": 10 * each["image_id"] + copy}
            for each in rows
            for copy in range(times[each["image_id"]])
        ]
        for rows in (objects, results)
    )
    files = write_case(tmp_path, [10 * id_ + copy for id_ in ids for copy in range(times[id_])], *copied)
    assert weighted == pytest.approx(average_precision(*files), abs=1e-9)


def test_noise_is_seldom_taken_for_a_gain_and_a_gain_is_seen():
    rng, weights = np.random.default_rng(0), resampled(100)
    assert weights.shape == (100, RESAMPLES + 1)

    def winners(true_gain):
        gains = rng.normal(0, 1, (40, 100)) @ weights / 100
        gains[0] += true_gain
        return gains[:, 0] > margins(gains)

    # An interval for each on its own would name a winner in two trials of three.
    assert np.mean([winners(0).any() for _ in range(200)]) < 0.08
    assert np.mean([winners(0.5)[0] for _ in range(200)]) > 0.9


@pytest.fixture
def dataset(scenes, tmp_path):
    """The first scenes in YOLO's layout."""
    coco = json.loads((scenes / "instances.json").read_text())
    for folder in ("images", "labels"):
        (tmp_path / folder / "val").mkdir(parents=True)
    for image in coco["images"][:3]:
        shutil.copy(scenes / image["file_name"], tmp_path / "images" / "val")
        rows = [
            f"{each['category_id']} {(x + w / 2) / 256} {(y + h / 2) / 256} {w / 256} {h / 256}"
            for each in coco["annotations"]
            for x, y, w, h in [each["bbox"]]
            if each["image_id"] == image["id"]
        ]
        (tmp_path / "labels" / "val" / f"{image['id']:06}.txt").write_text("\n".join(rows))
    (tmp_path / "data.yaml").write_text(f"val: images/val\nnames: {list(NAMES)}")
    return tmp_path


def objects_of(labels, images, names=NAMES):
    truth = GroundTruth(labels, find_images(images))
    classes = truth.categories(names, None).tolist()
    found = (truth.objects(place, (256, 256)) for place in range(len(truth.image_ids)))
    return [
        (place, classes.index(category), *box.round(6))
        for place, each in enumerate(found)
        for category, box in zip(each.categories, each.boxes_xyxy, strict=True)
    ]


@pytest.mark.parametrize("labels", ["data.yaml", "labels", "labels/val"])
def test_yolo_labels_are_the_coco_ones(dataset, scenes, labels):
    first = dataset / "labels" / "val" / "000001.txt"
    rows = first.read_text().splitlines()
    first.write_text(" \n\n".join([*rows, rows[0]]) + "\n", "utf-8-sig", newline="\r\n")
    images = dataset / "images" / "val"
    for names in (NAMES, NAMES[::-1]):
        assert objects_of(dataset / labels, images, names) == objects_of(
            scenes / "instances.json", images, names
        )


def test_outlines_keypoints_and_images_without_labels(dataset):
    texts = sorted((dataset / "labels" / "val").iterdir())
    texts[0].write_text("2.0 0.25 0.5 0.5 0.25 0.75 0.5")
    texts[1].write_text("")
    texts[2].unlink()
    assert objects_of(dataset / "data.yaml", dataset / "images") == [(0, 2, 64, 64, 192, 128)]
    truth = GroundTruth(dataset / "data.yaml", find_images(dataset / "images"))
    assert "000003.png" in next(truth.warnings(np.arange(3)))
    (dataset / "data.yaml").write_text("nc: 3\nkpt_shape: [1, 2]")
    assert objects_of(dataset / "data.yaml", dataset / "images") == [(0, 2, 0, 96, 128, 160)]


@pytest.mark.parametrize(
    ("row", "phrase"),
    [
        ("3 0.5 0.5 0.1 0.1", "has class 3"),
        ("circle 0.5 0.5 0.1 0.1", "circle"),
        ("0 120 80 30 30", "between 0 and 1"),
        ("0 0,5 0,5 0,1 0,1", "0,5"),
        ("0 0.5 0.5 0.1 nan", "between 0 and 1"),
        ("0 0.5 0.5 0.1", "4 values"),
        ("0 0.5 0.5 0.1 0.1 -0.7", "neither a score nor a track id"),
    ],
)
def test_a_bad_row_is_named(dataset, row, phrase):
    (dataset / "labels" / "val" / "000002.txt").write_text(f"\n{row}")
    with pytest.raises(InputError, match=rf"(?s)line 2 of .*000002\.txt.*{phrase}"):
        objects_of(dataset / "data.yaml", dataset / "images")


def test_coco_labels_as_other_tools_save_them(scenes, tmp_path):
    coco = json.loads((scenes / "instances.json").read_text())
    coco["images"] = [
        each | {"id": f"i{each['id']}", "file_name": f"C:\\x\\{each['file_name']}"} for each in coco["images"]
    ]
    named = [
        {"id": f"{each['id'] + 1}", "name": f"{each['name']} ", "supercategory": "circle"}
        for each in coco["categories"]
    ]
    coco["categories"] = [{"id": 0, "name": "circle", "supercategory": "none"}, *named]
    coco["annotations"] = [
        {
            "image_id": f"i{each['image_id']}",
            "category_id": each["category_id"] + 1,
            "bbox": list(map(str, each["bbox"])),
        }
        for each in coco["annotations"]
    ]
    (tmp_path / "labels.json").write_text(json.dumps(coco, indent=1), "utf-8-sig", newline="\r\n")
    assert objects_of(tmp_path / "labels.json", scenes) == objects_of(scenes / "instances.json", scenes)
