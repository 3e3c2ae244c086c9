"""Results and labels in another form, with other ids or of other images; and those that only look so."""

import json
import shutil

import numpy as np
import pytest

import deploytool
from deploytool.errors import InputError
from models.scenes import NAMES

# Some of COCO's own ids, each with its place among the 80 classes.
PLACES = {1: 0, 3: 2, 17: 15, 18: 16, 44: 39, 62: 56}


def world(seed=0, images=30):
    rng = np.random.default_rng(seed)
    return [
        {
            "image_id": image,
            "category_id": int(rng.choice(list(PLACES))),
            "bbox": rng.uniform([0, 0, 30, 30], [440, 280, 200, 200]).tolist(),
        }
        for image in range(1, images + 1)
        for _ in range(rng.integers(2, 8))
    ]


def seen(objects, seed, recall=0.9, conf=0.25):
    """What a model makes of them."""
    rng = np.random.default_rng(seed)
    rows = [
        own
        | {
            "bbox": np.maximum(own["bbox"] + rng.normal(0, 0.02, 4) * (own["bbox"][2:] * 2), 0).tolist(),
            "score": rng.uniform(0.25, 0.95),
        }
        for own in objects
        if rng.random() < recall
    ]
    return [row for row in rows if row["score"] > conf]


def changed(field, how):
    return lambda rows: [row | {field: how(row[field])} for row in rows]


def boxes(how):
    return changed("bbox", lambda box: how(*box))


def padded(rows):
    """As in a letterbox, by another amount in each image."""
    return [row | {"bbox": np.add(row["bbox"], [0, 40 + 4 * row["image_id"], 0, 0]).tolist()} for row in rows]


FORMS = {
    "corners": (boxes(lambda x, y, w, h: [x, y, x + w, y + h]), "corners"),
    "centres": (boxes(lambda x, y, w, h: [x + w / 2, y + h / 2, w, h]), "centres"),
    "y first": (boxes(lambda x, y, w, h: [y, x, h, w]), "y before x"),
    "normalised": (boxes(lambda x, y, w, h: [x / 640, y / 480, w / 640, h / 480]), "normalised"),
    "halved": (boxes(lambda *box: [value / 2 for value in box]), "another image scale"),
    "padded": (padded, "another image scale"),
    "percent": (changed("score", lambda score: 100 * score), "percent"),
    "images from 0": (changed("image_id", lambda id_: id_ - 1), "image ids that are shifted by"),
    "half of the images": (lambda rows: [row for row in rows if row["image_id"] <= 15], "lacks images"),
    "every other image": (lambda rows: [row for row in rows if row["image_id"] % 2], "lacks images"),
    "other images": (lambda _: seen(world(seed=9), 9), "other images"),
}
IDS = {
    "other image ids": (changed("image_id", lambda id_: 1000 + id_**2), "other ids for the same images"),
    "other ids and images": (lambda _: seen(world(9, 50)[-70:], 9), "no image_id in common"),
    "file names": (changed("image_id", "{:06}.png".format), "other types"),
    "padded numbers": (changed("image_id", "{:06}".format), "other types"),
    "category names": (changed("category_id", "class {}".format), "no category_id in common"),
    "categories from 0": (changed("category_id", lambda id_: id_ - 1), "one lower"),
    "80 from 0": (changed("category_id", PLACES.get), "80 classes from 0"),
    "80 from 1": (changed("category_id", lambda id_: PLACES[id_] + 1), "80 classes from 1"),
    "two swapped": (changed("category_id", lambda id_: {17: 44, 44: 17}.get(id_, id_)), "17 for 44"),
}
NORMAL = {
    "an empty image": lambda objects: [row for row in seen(objects, 2) if row["image_id"] not in (1, 2, 7)],
    "a weak model": lambda objects: seen(objects, 2, recall=0.1),
    "a high threshold": lambda objects: seen(objects, 2, conf=0.88),
    "one class": lambda objects: [row for row in seen(objects, 2) if row["category_id"] == 17],
    "another class": lambda _: changed("category_id", lambda _: 90)(seen(world(seed=5), 2)),
    "no NMS": lambda objects: seen(objects * 6, 2),
    "ids as text": lambda objects: changed("image_id", str)(seen(objects, 2)),
}


@pytest.fixture
def saved(tmp_path):
    def save(name, document):
        (tmp_path / f"{name}.json").write_text(json.dumps(document))
        return tmp_path / f"{name}.json"

    return save


def labels_of(objects):
    return {
        "images": [{"id": id_, "file_name": f"{id_}.jpg"} for id_ in range(1, 31)],
        "categories": [{"id": id_, "name": f"class {id_}"} for id_ in PLACES],
        "annotations": objects,
    }


@pytest.mark.parametrize("fault", FORMS | IDS)
def test_fuse_names_the_difference_and_the_file(saved, tmp_path, fault):
    spoil, phrase = (FORMS | IDS)[fault]
    first, second = (saved(f"good{seed}", seen(world(), seed)) for seed in (1, 2))
    odd = saved("odd", spoil(seen(world(), 3, recall=1)))
    for files in ([first, odd], [odd, first], [first, odd, second], [first, second, odd]):
        with pytest.raises(InputError, match=phrase) as refusal:
            deploytool.fuse(files, tmp_path / "out.json")
        assert "odd.json" in refusal.value.problem
    assert not (tmp_path / "out.json").exists()
    assert deploytool.fuse([first, odd], tmp_path / "out.json", check=False).boxes


@pytest.mark.parametrize("fault", ["corners", "centres", "normalised", "halved", "percent"])
def test_one_image_shows_a_form(saved, tmp_path, fault):
    spoil, phrase = FORMS[fault]
    files = [saved("good", seen(world(images=1), 1)), saved("odd", spoil(seen(world(images=1), 2)))]
    with pytest.raises(InputError, match=phrase):
        deploytool.fuse(files, tmp_path / "out.json")


@pytest.mark.parametrize("other", NORMAL)
def test_what_models_really_differ_in_is_taken(saved, tmp_path, other):
    for images in (1, 3, 30):
        objects = world(seed=images, images=images)
        files = [saved("a", seen(objects, 1)), saved("b", NORMAL[other](objects))]
        assert deploytool.fuse(files, tmp_path / "out.json").images
    if other != "another class":
        assert deploytool.diagnose(files[1], labels=saved("labels", labels_of(objects))).labels


def test_a_shared_unit_is_fused_but_shared_corners_are_not(saved, tmp_path):
    def fused(fault):
        files = [saved(seed, FORMS[fault][0](seen(world(), seed))) for seed in (1, 2)]
        return deploytool.fuse(files, tmp_path / "out.json").boxes

    assert fused("normalised") == fused("percent") == fused("halved")
    with pytest.raises(InputError, match="corners"):
        fused("corners")


def test_large_objects_are_not_taken_for_corners(saved, tmp_path):
    portraits = boxes(lambda x, y, w, h: [x / 4, y / 4, w + 250, h + 250])(world())
    files = [saved(seed, seen(portraits, seed)) for seed in (1, 2)]
    assert deploytool.fuse(files, tmp_path / "out.json").boxes
    assert deploytool.diagnose(files[0]).boxes_before


def test_a_shift_that_pairs_one_image_is_not_named(saved, tmp_path):
    objects = world(images=3)
    others = changed("image_id", lambda id_: 1000 * id_**2)(objects[:-7])
    with pytest.raises(InputError, match="other ids for the same images"):
        deploytool.fuse(
            [saved("a", seen(world(images=4), 1)), saved("b", seen(others, 2))], tmp_path / "f.json"
        )


def test_a_fused_file_is_read_again(saved, tmp_path):
    files = [
        saved(1, seen(world() * 3, 1)),
        *(saved(seed, seen(world(), seed, recall=0.3)) for seed in (2, 3)),
    ]
    fused = deploytool.fuse(files, tmp_path / "fused.json", weights=[100, 1, 1]).path
    assert max(row["score"] for row in json.loads(fused.read_text())) > 2
    assert deploytool.fuse([fused, files[0]], tmp_path / "again.json").boxes
    assert deploytool.diagnose(fused, labels=saved("labels", labels_of(world()))).boxes_before


@pytest.mark.parametrize("fault", FORMS)
def test_diagnose_holds_results_against_the_labels(cli, saved, fault):
    spoil, phrase = FORMS[fault]
    results, labels = saved("odd", spoil(seen(world(), 3, recall=1))), saved("labels", labels_of(world()))
    assert cli("diagnose", results, "--labels", labels).refused(phrase, "odd.json", "--no-check")


@pytest.mark.parametrize("fault", ["corners", "centres", "normalised", "percent"])
def test_diagnose_sees_a_form_without_labels(saved, fault):
    spoil, phrase = FORMS[fault]
    at_the_edge = boxes(lambda x, y, w, h: [x * (x > 40), y, w, h])(seen(world(), 3))
    results = saved("odd", spoil(at_the_edge))
    with pytest.raises(InputError, match=phrase):
        deploytool.diagnose(results)
    assert deploytool.diagnose(results, check=False).boxes_before == len(at_the_edge)


def test_diagnose_holds_results_against_the_pictures(saved, scenes):
    with pytest.raises(InputError, match="far out of their image"):
        deploytool.diagnose(saved("large", seen(world(images=4), 1)), scenes)


@pytest.mark.parametrize("fault", ["corners", "centres"])
def test_a_model_is_held_against_the_labels(raw, exported, scenes, saved, fault):
    coco = json.loads((scenes / "instances.json").read_text())
    spoil, phrase = FORMS[fault]
    images = [{"id": image["id"], "file_name": image["file_name"]} for image in coco["images"]]
    labels = saved("odd", coco | {"images": images, "annotations": spoil(coco["annotations"])})
    for run in (
        lambda: deploytool.tune(raw, scenes, labels, methods=["hard"], ious=[0.45]),
        lambda: deploytool.diagnose(raw, scenes, labels=labels),
    ):
        with pytest.raises(InputError, match=f"{phrase}|lies on a labelled object"):
            run()
    (comparison,) = deploytool.verify(raw, exported, scenes, labels=labels).comparisons
    assert [finding.code for finding in comparison.findings] == ["labels-mismatch"]


def test_verify_fails_on_labels_that_leave_too_little_ap_to_lose(cli, raw, exported, scenes, saved):
    coco = json.loads((scenes / "instances.json").read_text())
    right, *others = coco["annotations"]
    shifted = changed("category_id", lambda id_: (id_ + 1) % len(NAMES))(others)
    labels = saved("odd", coco | {"annotations": [right, *shifted]})
    gate = ("verify", raw, exported, "--images", scenes, "--labels", labels)
    failed = cli(*gate)
    assert (failed.status, "labels-mismatch: the classes of the boxes" in failed.out) == (1, True)
    assert cli(*gate, "--no-check").status == 0


def test_boxes_that_lvis_does_not_judge_are_not_called_false(raw, scenes, saved):
    coco = json.loads((scenes / "instances.json").read_text())
    coco["images"] = [image | {"neg_category_ids": []} for image in coco["images"]]
    coco["annotations"] = [own for own in coco["annotations"] if own["category_id"] == 0]
    done = deploytool.tune(raw, scenes, saved("lvis", coco), methods=["hard"], ious=[0.45])
    assert not any("count as false" in warning for warning in done.warnings)


def confused(*categories):
    return [
        {"image_id": 1, "category_id": category, "bbox": [10, 10, 50, 50], "score": 0.9}
        for category in categories
    ]


@pytest.mark.parametrize(
    ("ids", "names", "first", "expected"),
    [
        ((0, 1), "cat,dog,sofa", None, ("cat", "dog")),
        ((2, 3), "cat,dog,sofa", None, ("dog", "sofa")),
        ((1, 2), "cat,dog,sofa", 0, ("dog", "sofa")),
        ((1, 2), "cat,dog,sofa", 1, ("cat", "dog")),
        ((1, 2), "__background__,cat,dog,sofa", None, ("cat", "dog")),
    ],
)
def test_category_ids_are_named_by_evidence_or_as_stated(saved, ids, names, first, expected):
    found = deploytool.diagnose(saved("r", confused(*ids)), names=names, first_category=first)
    assert found.confusions[0].names == expected


@pytest.mark.parametrize(
    ("listed", "used", "expected"),
    [
        ((1, 3, 7), (3, 7), ("dog", "sofa")),
        ((1, 3, 7), (0, 2), ("cat", "sofa")),
        ((5, 6, 7), (5, 6), ("cat", "dog")),
        ((1, 3, 7), (1, 3), "id 3 could be 'dog' or 'sofa'"),
        ((0, 2, 5), (0, 2), "id 2 could be 'dog' or 'sofa'"),
    ],
)
def test_names_whose_ids_skip_numbers(cli, saved, listed, used, expected):
    categories = [{"id": id_, "name": name} for id_, name in zip(listed, ("cat", "dog", "sofa"), strict=True)]
    results, names = saved("r", confused(*used)), saved("instances", {"categories": categories})
    if isinstance(expected, str):
        assert cli("diagnose", results, "--names", names).refused(expected)
    else:
        assert deploytool.diagnose(results, names=names).confusions[0].names == expected


def test_ids_past_80_are_coco_s_own(saved):
    found = deploytool.diagnose(saved("r", confused(13, 90)), names=[f"c{kind}" for kind in range(80)])
    assert found.confusions[0].names == ("c11", "c79")


def test_category_ids_that_could_be_either_are_refused(cli, raw, saved, scenes):
    results, eighty = saved("r", confused(1, 2)), ",".join(f"c{kind}" for kind in range(80))
    assert cli("diagnose", results, "--names", "cat,dog,sofa").refused("'cat' or 'dog'", "--first-category")
    assert cli("diagnose", saved("c", confused(1, 80)), "--names", eighty).refused("COCO's own ids")
    assert cli("diagnose", results, "--names", "a,b", "--first-category", 0).refused("category_id 2")
    assert cli("diagnose", results, "--first-category", 1).refused("no effect")
    assert cli("diagnose", raw, "--images", scenes, "--first-category", 1).refused("results file")


@pytest.mark.parametrize("first", [0, 1])
def test_labels_show_where_the_ids_start(scenes, saved, tmp_path, first):
    """The results have only the middle class, so both readings are in range."""
    coco = json.loads((scenes / "instances.json").read_text())
    for image in coco["images"]:
        shutil.copy(scenes / image["file_name"], tmp_path)
        rows = (
            f"{own['category_id']} {(x + w / 2) / 256} {(y + h / 2) / 256} {w / 256} {h / 256}"
            for own in coco["annotations"]
            for x, y, w, h in [own["bbox"]]
            if own["image_id"] == image["id"]
        )
        (tmp_path / image["file_name"]).with_suffix(".txt").write_text("\n".join(rows))
    (tmp_path / "data.yaml").write_text(f"names: {list(NAMES)}")
    middle = [own | {"category_id": 1 + first} for own in coco["annotations"] if own["category_id"] == 1]
    results = saved("r", seen(middle * 2, 1))

    def named(**options):
        found = deploytool.diagnose(results, tmp_path, **options)
        return {box.name for scene in found.worst_images for box in scene.before}

    assert named(labels=tmp_path / "data.yaml") == {NAMES[1]}
    assert named(labels=scenes / "instances.json", first_category=first) == {NAMES[1]}
    if first:
        with pytest.raises(InputError, match="number their categories differently"):
            named(labels=scenes / "instances.json")
