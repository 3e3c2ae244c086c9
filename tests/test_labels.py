"""Labels, lists and names in the forms that users have, and labels that would give wrong figures."""

import json
import os
import shutil
from pathlib import Path

import cv2
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import deploytool
from deploytool.boxes.detections import Detections
from deploytool.boxes.hits import find_hits
from deploytool.data.images import ImageFile, find_images
from deploytool.data.labels import Labels
from deploytool.data.names import read_names
from deploytool.data.path_ends import match_ends
from deploytool.data.truth import GroundTruth
from deploytool.errors import InputError
from models.scenes import NAMES
from tests.test_fuzz import fuzz, scrambled
from tests.test_precision import objects_of

FEW = {"methods": ["hard"], "ious": [0.5], "names": NAMES}


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding, newline="\r\n")
    return path


@pytest.fixture
def coco(scenes):
    return json.loads((scenes / "instances.json").read_text())


def boxes_by_image(coco):
    for image in coco["images"]:
        own = [box for box in coco["annotations"] if box["image_id"] == image["id"]]
        yield Path(image["file_name"]).stem, [(box["category_id"], *box["bbox"]) for box in own]


def copy_images(scenes, folder):
    return shutil.copytree(scenes, folder, ignore=shutil.ignore_patterns("*.json"), dirs_exist_ok=True)


def write_yolo(coco, folder, extra="", encoding="utf-8", suffix=".txt"):
    for stem, boxes in boxes_by_image(coco):
        rows = [
            f"{kind} {(x + w / 2) / 256} {(y + h / 2) / 256} {w / 256} {h / 256}{extra}"
            for kind, x, y, w, h in boxes
        ]
        write(folder / (stem + suffix), "\n".join(rows), encoding)
    return folder


def voc_object(name, *corners, inside=""):
    box = "".join(f"<{tag}> {value} </{tag}>" for tag, value in zip(VOC_TAGS, corners, strict=True))
    return f"<object>{inside}<name>{name}</name><bndbox>{box}</bndbox></object>"


VOC_TAGS = ("xmin", "ymin", "xmax", "ymax")
PART = voc_object("hand", 1, 1, 5, 5).replace("object", "part")


def write_voc(coco, folder, encoding="utf-8"):
    for stem, boxes in boxes_by_image(coco):
        objects = [
            voc_object(NAMES[kind], x + 1, y + 1, x + w, y + h, inside=PART) for kind, x, y, w, h in boxes
        ]
        start = '<?xml version="1.0" encoding="utf-8"?>\n<annotation><filename>stale.png</filename>'
        size = "<size><width>256</width><height>256</height></size>"
        write(folder / f"{stem}.xml", f"{start}{size}{''.join(objects)}</annotation>", encoding)
    return folder


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_text_as_powershell_saves_it(cli, raw, coco, scenes, tmp_path, encoding):
    expected = objects_of(scenes / "instances.json", scenes)
    images = copy_images(scenes, tmp_path / "images")
    lines = [f"images\\{image.name}" for image in images.iterdir()]
    listed = write(tmp_path / "val.txt", "\n".join(lines), encoding)
    write_yolo(coco, tmp_path / "labels", encoding=encoding)
    for labels in (
        write(tmp_path / "coco.json", coco, encoding),
        write(tmp_path / "data.yaml", f"names: {list(NAMES)}", encoding),
        write_voc(coco, tmp_path / "voc", encoding),
    ):
        assert objects_of(labels, listed) == expected
    write(tmp_path / "names.txt", "círculo\nb\nc\n", encoding)
    config = write(tmp_path / "c.toml", 'names = "names.txt"\n', encoding)
    rows = [box | {"score": 0.5} for box in coco["annotations"]]
    rows += [row | {"category_id": 0} for row in rows]
    outcome = cli("diagnose", write(tmp_path / "r.json", rows, encoding), "--config", config)
    assert (outcome.status, "círculo" in outcome.out) == (0, True)


def ids_of(entries, paths):
    images = [{"id": id_, "file_name": name} for id_, name in enumerate(entries)]
    return Labels(images=images, categories=[]).image_ids([ImageFile(Path(path), path) for path in paths])


@pytest.mark.parametrize(
    "entries",
    [
        ["a/é.png", "b/é.png"],
        ["./set/a/é.png", "../b/é.png", "other/a/é.png"],
        ["C:\\Data\\A\\É.PNG", "/home/b/e\u0301.png"],
        ["é.png", "b/é.png", "c/é.png"],
        ["a/é.png", "b/é.png", "a/É.png"],
    ],
)
def test_images_take_the_entry_with_the_longest_end(entries):
    assert ids_of(entries, ["/set/a/é.png", "/set/b/é.png"]) == [0, 1]


@pytest.mark.parametrize(
    ("entries", "paths", "phrase"),
    [
        (["a/1.png", "b/1.png"], ["/c/1.png"], "both 'a/1.png' .* and 'b/1.png'"),
        (["1.png", "1.png"], ["/c/1.png"], r"\(id 0\) and .* \(id 1\)"),
        (["1.png"], ["/a/1.png", "/b/1.png"], "'/a/1.png' and '/b/1.png'"),
        (["a/1.png", "b/1.png", "a/2.png"], ["/b/2.png"], "no entry"),
        (["11.png"], ["/1.png"], "no entry"),
    ],
)
def test_an_image_never_takes_an_entry_by_chance(entries, paths, phrase):
    with pytest.raises(InputError, match=phrase):
        ids_of(entries, paths)


PATHS = st.lists(st.sampled_from("abc"), min_size=1, max_size=4)


@given(PATHS, st.lists(PATHS, max_size=6))
def test_a_match_is_the_best_of_all_entries(path, entries):
    shared = [len(os.path.commonprefix([path[::-1], entry[::-1]])) for entry in entries]  # noqa: RUF071
    ranks = [(length, length == len(entry)) for length, entry in zip(shared, entries, strict=True)]
    names = ["/".join(entry) for entry in entries]
    try:
        (found,) = match_ends(["/".join(path)], names, names)
    except InputError:
        assert ranks.count(max(ranks)) > 1
    else:
        if found is None:
            assert not any(shared) or not max(ranks)[1]
        else:
            assert [index for index, rank in enumerate(ranks) if rank == max(ranks)] == [found]


def test_lvis_judges_only_what_was_checked(tmp_path):
    image = {"id": 1, "coco_url": "http://example.org/val/a%20b.jpg"}
    labels = {
        "images": [image | {"neg_category_ids": [2], "not_exhaustive_category_ids": [1]}],
        "categories": [{"id": id_, "name": str(id_)} for id_ in range(4)],
        "annotations": [{"image_id": 1, "category_id": id_, "bbox": [0, 0, 9, 9]} for id_ in (0, 1)],
    }
    truth = GroundTruth(write(tmp_path / "lvis.json", labels), [ImageFile(Path("a b.jpg"), "a b.jpg")])
    boxes = np.float32([[0, 0, 9, 9], [20, 20, 30, 30]] * 4)
    found = Detections(boxes, np.float32([0.9, 0.8] * 4), np.arange(8) // 2)
    hits = find_hits([found], [truth.objects(0, None)], np.arange(4), truth.numbers)
    verdicts = np.select([hits.hit[:, 0], hits.ignored[:, 0]], ["right", "ignored"], "wrong")
    assert verdicts.reshape(4, 2).tolist() == [
        ["right", "wrong"],  # labelled in full
        ["right", "ignored"],  # labelled in part
        ["wrong", "wrong"],  # known to be absent
        ["ignored", "ignored"],  # never looked for
    ]


@pytest.mark.parametrize("labels", [".", "obj.names", "obj.data", "train.txt", "obj_train_data"])
def test_a_cvat_export(coco, scenes, tmp_path, labels):
    write_yolo(coco, copy_images(scenes, tmp_path / "obj_train_data"))
    write(tmp_path / "obj.names", "\n".join(NAMES))
    write(tmp_path / "obj.data", "classes = 3\nnames = data/obj.names")
    lines = [f"data/obj_train_data/{image['file_name']}" for image in coco["images"]]
    listed = write(tmp_path / "train.txt", "\n".join(lines))
    assert objects_of(tmp_path / labels, listed) == objects_of(scenes / "instances.json", scenes)


@pytest.mark.parametrize(
    ("extra", "suffix"), [(" 0.9", ".txt"), (" 17", ".TXT"), (" 0.9 1", ".png.txt"), (" 0.9 17", ".txt")]
)
def test_yolo_rows_with_scores_and_track_ids_in_folders_of_any_case(coco, scenes, tmp_path, extra, suffix):
    images = copy_images(scenes, tmp_path / "Images" / "Val")
    write_yolo(coco, tmp_path / "LABELS" / "val", extra, suffix=suffix)
    write(tmp_path / "data.yaml", f"names: {list(NAMES)}")
    for labels in ("data.yaml", "LABELS", "."):
        assert objects_of(tmp_path / labels, images) == objects_of(scenes / "instances.json", scenes)


def test_yolo_labels_that_would_be_misread(coco, scenes, tmp_path):
    write_yolo(coco, copy_images(scenes, tmp_path), " 0.5 0.5 1" * 4)
    names = write(tmp_path / "classes.txt", "\n".join(NAMES))
    with pytest.raises(InputError, match="kpt_shape"):
        objects_of(names, tmp_path)
    write_yolo(coco, tmp_path)
    with pytest.raises(InputError, match="class 0, and the classes are 1 to 3"):
        objects_of(write(tmp_path / "from_one.txt", "1: circle\n2: square\n3: triangle"), tmp_path)
    shutil.copy(tmp_path / "000001.png", tmp_path / "000001.jpg")
    with pytest.raises(InputError, match=r"'000001\.jpg' and '000001\.png'"):
        objects_of(names, tmp_path)


def test_images_without_a_label_file_must_look_like_backgrounds(cli, raw, exported, coco, scenes, tmp_path):
    write_yolo(coco, copy_images(scenes, tmp_path))
    labels = write(tmp_path / "classes.txt", "\n".join(NAMES))
    for number in range(4):
        cv2.imwrite(tmp_path / f"background{number}.png", np.full((256, 256, 3), 60 * number, np.uint8))
    assert deploytool.tune(raw, tmp_path, labels, **FEW).objects == len(coco["annotations"])
    passed = cli("verify", raw, exported, "--images", tmp_path, "--labels", labels)
    assert (passed.status, "4 images, such as 'background0.png'" in passed.out) == (0, True)
    for text in sorted(tmp_path.glob("0*.txt"))[::2]:
        text.rename(text.with_stem(f"frame_{text.stem}"))
    with pytest.raises(InputError, match="13 images have no label file"):
        deploytool.tune(raw, tmp_path, labels, **FEW)
    with pytest.raises(InputError, match="13 images have no label file"):
        deploytool.diagnose(raw, tmp_path, labels=labels)
    with pytest.raises(InputError, match="13 images have no label file"):
        deploytool.verify(raw, exported, tmp_path, labels=labels)


def test_pascal_voc(cli, raw, coco, scenes, tmp_path):
    images, labels = copy_images(scenes, tmp_path / "JPEGImages"), write_voc(coco, tmp_path / "Annotations")
    write(tmp_path / "notes.xml", "<notes/>")
    assert objects_of(tmp_path, images) == objects_of(scenes / "instances.json", scenes)
    subset = write(tmp_path / "ImageSets" / "Main" / "val.txt", "000002\n000003\n")
    assert objects_of(labels, subset) == objects_of(scenes / "instances.json", scenes / "00000[23].png")

    results, names = tmp_path / "results.json", ["--names", ",".join(NAMES)]
    assert cli("predict", raw, "--images", images, "--labels", labels, "-o", results).status == 0
    expected = cli("diagnose", results, "--labels", scenes / "instances.json", "--json").json["labels"]
    assert cli("diagnose", results, "--labels", labels, *names, "--json").json["labels"] == expected
    assert cli("diagnose", results, "--labels", labels).refused("--names")
    assert cli("tune", raw, "--images", images, "--labels", labels).refused("--names")


def test_a_voc_file_by_its_parts(scenes, tmp_path):
    def read(*objects, start=""):
        write(
            tmp_path / "a.xml",
            f"{start}<annotation><filename>000001.png</filename>{''.join(objects)}</annotation>",
        )
        truth = GroundTruth(tmp_path, find_images(scenes / "00000[12].png"))
        assert not len(truth.objects(1, None).crowds)
        return truth.categories(NAMES, None).tolist(), truth.objects(0, None)

    hard = voc_object("square", 5, 5, 4, 4, inside="<difficult>1</difficult>")
    categories, objects = read(voc_object("square", 1, 2.5, 10, 20), hard)
    assert categories == [-1, 0, -1]
    assert (objects.boxes_xyxy.tolist(), objects.crowds.tolist()) == (
        [[0, 1.5, 10, 20], [4] * 4],
        [False, True],
    )
    assert read(voc_object("square", 0, 2, 10, 20))[1].boxes_xyxy.tolist() == [[0, 2, 10, 20]]
    for content, phrase in (
        (voc_object("square", 9, 9, 2, 2), "no box"),
        (voc_object("square", "1,5", 1, 9, 9), "1,5"),
        (voc_object("Square", 1, 1, 9, 9), "no class called 'Square'"),
        ("<object><name>square</name></object>", "no bndbox"),
        ("<object>", "not a valid Pascal VOC file"),
    ):
        with pytest.raises(InputError, match=phrase):
            read(content)
    with pytest.raises(InputError, match="entities"):
        read(voc_object("&a;", 1, 1, 9, 9), start='<!DOCTYPE annotation [<!ENTITY a "square">]>')

    def read_scrambled(content):
        (tmp_path / "a.xml").write_bytes(content)
        GroundTruth(tmp_path, None).objects(0, None)

    fuzz(scrambled(f"<annotation>{voc_object('a', 1, 1, 9, 9)}</annotation>".encode()), read_scrambled, 100)


def test_boxes_of_no_image_are_refused(coco, scenes, tmp_path):
    expected = objects_of(scenes / "instances.json", scenes)
    for box in coco["annotations"]:
        box["image_id"] = str(box["image_id"])
    assert objects_of(write(tmp_path / "labels.json", coco), scenes) == expected
    coco["annotations"][-1]["image_id"] = "000018"
    with pytest.raises(InputError, match=r"1 of the \d+ boxes .* '000018'"):
        objects_of(write(tmp_path / "labels.json", coco), scenes / "000001.png")


def test_empty_boxes_and_names_that_differ_in_case(raw, coco, scenes, tmp_path):
    names = ("car", "Car", "CAR")
    coco["categories"] = [{"id": id_, "name": name} for id_, name in enumerate(names)][::-1]
    coco["annotations"] += [coco["annotations"][0] | {"bbox": [9, 9, width, 0]} for width in (0, 0, 5)]
    labels = write(tmp_path / "labels.json", coco)
    tuning = deploytool.tune(raw, scenes, labels, **FEW | {"names": names})
    assert (tuning.objects, tuning.current.ap50 > 0.8) == (len(coco["annotations"]), True)
    assert deploytool.diagnose(raw, scenes, labels=labels, names=names).labels.objects == tuning.objects


CATEGORIES = [{"id": 7, "name": "c"}, {"id": 1, "name": "a"}, {"id": 3, "name": "b b"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("config.json", {"model_type": "detr", "id2label": {"2": "c", "0": "a", "1": "b b"}}),
        ("from_one.json", {"1": "a", "2": "b b", "3": "c"}),
        ("data.yaml", "names:\n  1: a\n  2: b b\n  3: c"),
        ("categories.json", CATEGORIES),
        ("instances.json", {"images": [], "categories": CATEGORIES, "info": " " * 2**23}),
        ("colons.txt", "names:\n  1: 'b b'\n  0: a\n  2:c\n"),
        ("gaps.txt", "0 a\n1  b b\n2\tc"),
        ("commas.csv", "1,a\n2,b b\n3,c"),
        ("heading.csv", 'id,name\n0,a\n1,"b b"\n2,c'),
        ("points.txt", "1. a\n2. b b\n3. c"),
        ("dashes.txt", "0 - a\n1 - b b\n2 - c"),
        ("dict.txt", "{0: 'a', 1: 'b b',\n 2: 'c'}"),
        ("list.txt", "['a', 'b b', 'c']"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_numbered_names(tmp_path, name, content):
    assert read_names(write(tmp_path / name, content)) == ("a", "b b", "c")


@pytest.mark.parametrize("names", [("1 euro", "2 euro"), ("4:3", "16:9"), ("0", "1"), ("<none>", "7 up")])
def test_names_that_only_look_like_something_else(tmp_path, names):
    assert read_names(write(tmp_path / "names.txt", "\n".join(names))) == names


@pytest.mark.parametrize(
    ("text", "phrase"), [("0: a\n2: b", "from 0 to 2"), ("0: a\n0: b", "from 0 to 0"), ("0: a\nb", "not 'b'")]
)
def test_names_with_unclear_numbers(tmp_path, text, phrase):
    with pytest.raises(InputError, match=phrase):
        read_names(write(tmp_path / "names.txt", text))


def test_names_from_one_need_a_model_that_says_how_it_counts(cli, raw, exported, scenes, tmp_path):
    flags = ["--images", scenes / "000002.png", "--names", write(tmp_path / "n.txt", "1: a\n2: b\n3: c")]
    foreign = onnx.load(exported)
    del foreign.metadata_props[:]
    onnx.save(foreign, tmp_path / "foreign.onnx")
    assert [cli("predict", model, *flags).status for model in (raw, exported)] == [0, 0]
    assert cli("predict", tmp_path / "foreign.onnx", *flags).refused("from 1 to 3")


ROW = {"image_id": 1, "category_id": 0, "bbox": [1, 1, 5, 5], "score": 0.5}


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (f"{json.dumps(ROW)}\n{json.dumps(ROW)}\n", "is JSON Lines"),
        ({"shapes": [], "imagePath": "a.png"}, "is a LabelMe file"),
        ({"other": {}}, "JSON"),
        (json.dumps([ROW])[:30], "is cut short"),
        ("[{'image_id': 1}]", "is not valid JSON"),
        ("<annotation></annotation>", "is a Pascal VOC file"),
        ("0 0.5 0.5 0.1 0.1", "YOLO labels"),
    ],
)
def test_a_wrong_json_file_is_named(cli, tmp_path, content, phrase):
    wrong, results = write(tmp_path / "wrong.json", content), write(tmp_path / "results.json", [ROW])
    for arguments in ([wrong], [results, "--labels", wrong], [results, "--names", wrong]):
        outcome = cli("diagnose", *arguments)
        assert outcome.refused("wrong.json", phrase)
        assert ("cut short" in outcome.err) == ("cut short" in phrase)


def test_files_in_each_other_s_place(cli, scenes, tmp_path):
    results, labels = write(tmp_path / "results.json", [ROW]), scenes / "instances.json"
    assert cli("diagnose", labels).refused("is a COCO labels file, not a COCO results file")
    for option in ("--labels", "--names", "--config"):
        assert cli("diagnose", results, option, results).refused("is a COCO results file, not")
    listed, rows = write(tmp_path / "val.txt", "a.jpg\nb.jpg"), write(tmp_path / "a.txt", "0 0.5 0.5 0.1 0.1")
    assert cli("diagnose", results, "--names", listed).refused("is a list of images")
    assert cli("diagnose", results, "--images", rows).refused("YOLO labels, not a list of images")
    for option in ("--labels", "--names", "--config"):
        assert cli("diagnose", results, option, scenes / "000002.png").refused("is a PNG image, not text")
    assert cli("diagnose", write(tmp_path / "a.json", "<html>Sign in")).refused("is a web page, not")
    label_map = write(tmp_path / "map.pbtxt", "item {\n  id: 1\n  name: 'a'\n}")
    assert cli("diagnose", results, "--names", label_map).refused("is a TensorFlow label map")


def test_a_category_may_be_named_by_a_number(tmp_path):
    assert read_names(write(tmp_path / "a.json", [{"id": 1, "name": 7}, {"id": 2, "name": 8}])) == ("7", "8")


def test_one_voc_file_with_a_namespace_does_not_make_backgrounds_of_the_rest(scenes, tmp_path):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    text = f'<Annotation xmlns="urn:voc"><object><name>a</name>{box}</object></Annotation>'
    labels = write(tmp_path / "000001.xml", text)
    rows = [
        {"image_id": id_, "category_id": 0, "bbox": [0, 0, 9, 9], "score": 1 - id_ / 50}
        for id_ in range(1, 19)
    ]
    results = write(tmp_path / "results.json", rows)
    assert deploytool.diagnose(results, scenes / "000001.png", labels=labels, names="a").labels.objects == 1
    with pytest.raises(InputError, match="do not look like backgrounds"):
        deploytool.diagnose(results, scenes, labels=labels, names="a")


def test_our_own_results_for_a_name_that_is_not_utf8(cli, exported, scenes, tmp_path):
    image, results = tmp_path / os.fsdecode(b"caf\xe9.png"), tmp_path / "results.json"
    shutil.copy(scenes / "000002.png", image)
    assert cli("predict", exported, "--images", image, "-o", results).status == 0
    assert cli("fuse", results, results, "-o", tmp_path / "fused.json").status == 0
    rows = json.loads((tmp_path / "fused.json").read_text())
    assert {row["image_id"] for row in rows} == {image.name}
    doubled = write(tmp_path / "doubled.json", rows * 2)
    for flags in ([], ["--images", image]):
        assert (
            cli("diagnose", doubled, *flags, "--json", "--html", tmp_path / f"{len(flags)}.html").status == 0
        )

    boxes = [ROW | {"image_id": image.name, "bbox": [left, 0, 20, 20]} for left in (0, 2)]
    entry, category = {"id": image.name, "file_name": image.name}, {"id": 0, "name": "a"}
    labels = write(tmp_path / "l.json", {"images": [entry], "categories": [category], "annotations": boxes})
    outcome = cli("diagnose", write(doubled, boxes), "--images", image, "--labels", labels, "--json")
    assert list(outcome.json["labels"]["lost"]) == ["caf\\udce9.png"]
