"""A contract that a release wrote opens in every later one."""

import json

from deploytool.spec.contract import METADATA_KEY, read_contract

FORMAT_1 = """{
    "format_version": 1,
    "target": "portable",
    "head": {"name": "yolov5", "layout": "channels-last", "objectness": true, "classes": 3},
    "preprocess": {"resize": "top-left", "pad": 0, "channels": "bgr", "mean": [1, 2, 3], "std": [4, 5, 6]},
    "input_size": [384, 640],
    "suppression": {
        "nms": "diou", "conf": 0.3, "iou": 0.6, "max_det": 50, "max_candidates": 900, "agnostic": false,
        "multi_label": true, "class_group": [[0, 2]], "diou_beta": 0.5, "sigma": 0.4, "small_box": 16,
        "small_box_iou": 0.2, "pixel_offset": true, "min_area": 4, "merge_iou": 0.5, "merge_ratio": 2
    },
    "names": ["a", "b", "c"],
    "source_sha256": "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
}"""


def test_format_1_opens_whole():
    assert read_contract({METADATA_KEY: FORMAT_1}, "m.onnx").model_dump(mode="json") == json.loads(FORMAT_1)
