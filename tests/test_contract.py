"""A contract that a release wrote opens in every later one."""

import json

import pytest

from deploytool.spec.contract import METADATA_KEY, read_contract, read_versioned
from deploytool.spec.engine import EngineContract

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


FORMAT_2 = """{
    "format_version": 2,
    "target": "tensorrt",
    "head": {
        "name": "mine", "parts": ["objectness box", "classes keypoints mask angle"],
        "outputs": [["a", "b"], ["c", "d"]], "axes": ["BCHW", "BCHW"], "layout": "channels-first",
        "objectness": true, "centre": "(t + cell) * stride", "size": "exp(t) * anchor", "top_left": null,
        "bottom_right": null, "bins": 4, "strides": [8, 16], "per_cell": 1, "anchors": [[[9, 8]], [[30, 40]]],
        "order": "by-anchor", "rounding": "down", "classes": 3, "scores": "softmax", "powers": [0.6, 0.4],
        "background": 2, "keypoints": 5, "keypoint_values": 3, "keypoint": "t * image",
        "visibility": "sigmoid(t)", "angle": "t * pi", "mask_coefficients": 32, "prototypes": "e",
        "one_to_one": true, "multi_label": true, "preprocess": "ssd"
    },
    "preprocess": {
        "resize": "letterbox", "pad": 0, "channels": "bgr", "mean": [1, 2, 3], "std": [4, 5, 6],
        "interpolation": "cubic", "margin": 4, "truncate": false
    },
    "input_size": [384, 640],
    "suppression": {"nms": "none", "conf": 0.3},
    "names": ["a", "b", "background"],
    "source_sha256": "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855",
    "outputs": "packed",
    "embedded_input": "bgr"
}"""
FORMAT_3 = FORMAT_1.replace('"format_version": 1', '"format_version": 3').replace("900", "null")

ENGINE_FORMAT_1 = """{
    "format_version": 1,
    "engine_sha256": "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855",
    "backend": "rtx", "backend_version": "1.7.1.116", "compute_capabilities": ["8.9"], "precision": "fp16",
    "profile": {"min": [1, 3, 320, 320], "opt": [1, 3, 640, 640], "max": [8, 3, 640, 640]},
    "inputs": [{"name": "images", "dtype": "float32", "shape": ["batch", 3, "height", "width"]}],
    "outputs": [{"name": "num_dets", "dtype": "int32", "shape": ["batch", 1]}],
    "nms_status": "present", "nms_settings": {"nms": "hard", "conf": 0.25, "iou": 1.0, "agnostic": true},
    "metadata": {"author": "someone"}
}"""


def test_format_1_of_an_engine_s_contract_opens_whole():
    contract = read_versioned(EngineContract, ENGINE_FORMAT_1, "m.json", "")
    assert contract.model_dump(mode="json") == json.loads(ENGINE_FORMAT_1) | {"caps": {}}


def holds(opened, stored):
    """Later formats add keys, and change none."""
    if isinstance(stored, dict):
        return all(holds(opened[key], value) for key, value in stored.items())
    return opened == stored


@pytest.mark.parametrize("stored", [FORMAT_1, FORMAT_2, FORMAT_3], ids=["1", "2", "3"])
def test_each_format_opens_whole(stored):
    assert holds(read_contract({METADATA_KEY: stored}, "m.onnx").model_dump(mode="json"), json.loads(stored))


def test_earlier_formats_keep_their_cap_on_candidates():
    contracts = [read_contract({METADATA_KEY: stored}, "m.onnx") for stored in (FORMAT_1, FORMAT_2, FORMAT_3)]
    assert [contract.suppression.max_candidates for contract in contracts] == [900, 3840, None]


def test_format_1_means_what_it_did():
    contract = read_contract({METADATA_KEY: FORMAT_1}, "m.onnx")
    assert (contract.head.is_plain, contract.head.widths) == (True, {"box": 4, "objectness": 1, "classes": 3})
    assert contract.preprocess.truncate
    assert (contract.outputs, contract.embedded_input, contract.preprocess.margin) == ("tensors", None, 0)
