"""What goes into an export and what comes out, in the forms that its consumers have."""

import cv2
import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import deploytool
from deploytool.boxes.outputs import read_final
from deploytool.spec.preprocess import PRESETS
from tests.builders import Then, contract_of, edited, to_onnx, with_contract, without_metadata


@pytest.fixture(scope="module")
def pixels(scenes):
    """RGB, with a blank image in the middle."""
    images = np.stack([cv2.imread(str(scenes / f"00000{number}.png"))[..., ::-1] for number in (1, 2, 3)])
    images[1] = 114
    return images


def run(path, pixels):
    session = onnxruntime.InferenceSession(path)
    planes = (pixels.transpose(0, 3, 1, 2) / np.float32(255)).astype(np.float32)
    return session.run(None, {"images": pixels if "uint8" in session.get_inputs()[0].type else planes})


def test_packed_and_flat_hold_the_four_tensors(raw, scenes, pixels, tmp_path):
    paths = [
        deploytool.export(raw, tmp_path / f"{form}.onnx", outputs=form).path
        for form in ("tensors", "packed", "flat")
    ]
    (counts, boxes, scores, classes), (packed,), (flat,) = (run(path, pixels) for path in paths)
    assert [bool(count) for count in counts[:, 0]] == [True, False, True]
    assert packed.dtype == flat.dtype == np.float32
    assert np.array_equal(packed, np.dstack([boxes, scores, classes]))
    rows = [[image, *row] for image, count in enumerate(counts[:, 0]) for row in packed[image, :count]]
    assert np.array_equal(flat, rows)
    assert run(paths[2], pixels[1:2])[0].shape == (0, 7)
    assert deploytool.verify(raw, paths, scenes).passed
    for path in paths:
        assert not deploytool.inspect(path).findings
        assert deploytool.verify(raw, edited(path, path, without_metadata), scenes).passed


def test_packed_says_when_ultralytics_would_feed_it_wrongly(raw, tmp_path):
    for options, warnings in (
        ({}, 0),
        ({"resize": "stretch"}, 0),
        ({"preprocess": "yolox"}, 1),
        ({"embed_preprocess": True}, 1),
    ):
        assert (
            len(deploytool.export(raw, tmp_path / "out.onnx", outputs="packed", **options).warnings)
            == warnings
        )


def test_flat_needs_a_target_whose_sizes_follow_the_data(cli, raw, tmp_path):
    flags = "--outputs", "flat", "--target", "portable"
    assert cli("export", raw, "-o", tmp_path / "out.onnx", *flags).refused("--outputs packed")


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4, 5, 6), (0, 1, 2, 3, 4, 6, 5), (0, 6, 5, 1, 2, 3, 4)])
def test_every_order_of_seven_columns_is_read(order):
    table = np.array([[1, 0.5, 0.25, 30, 40, 0.9, 1], [1, 5, 6, 70, 80, 0.6, 0]], np.float32)
    empty, found = read_final({"rows": table[:, order]}, images=2)
    assert (len(empty.detections), found.detections.classes.tolist()) == (0, [1, 0])
    assert np.array_equal(found.detections.boxes_xyxy, table[:, 1:5])
    assert np.array_equal(found.detections.scores, table[:, 5])


def test_dets_and_labels_are_final_boxes_only_with_five_columns():
    dets, labels = np.array([[[1, 2, 30, 40, 0.9], [0, 0, 0, 0, 0]]], np.float32), np.array([[7, -1]])
    (found,) = read_final({"dets": dets, "labels": labels}, images=1)
    assert (found.detections.classes.tolist(), found.detections.boxes_xyxy.tolist()) == (
        [7],
        [[1, 2, 30, 40]],
    )
    assert read_final({"dets": dets[..., :4], "labels": np.zeros((1, 2, 91), np.float32)}, images=1) is None


class Undoing(Then):
    """The detector, for an input that was preprocessed another way."""

    def __init__(self, preset):
        super().__init__(lambda head: head)
        self.preset = preset

    def forward(self, images):
        mean, std = (torch.tensor(each)[:, None, None] for each in (self.preset.mean, self.preset.std))
        planes = (images * std + mean) / 255
        return super().forward(planes.flip(1) if self.preset.channels == "bgr" else planes)


@pytest.mark.parametrize("preset", ["yolo", "yolox", "rtmdet", "imagenet"])
@pytest.mark.parametrize("order", ["rgb", "bgr"])
def test_an_embedded_preprocessing_takes_pixels(cli, raw, scenes, pixels, tmp_path, preset, order):
    model = to_onnx(Undoing(PRESETS[preset]), tmp_path / "m.onnx", dynamic_axes={"images": {0: "n"}})
    out, flags = tmp_path / "out.onnx", ["--embed-preprocess", *["bgr"] * (order == "bgr")]
    assert cli("export", *flags, model, "-o", out, "--preprocess", preset).status == 0
    assert str(deploytool.inspect(out).inputs[0]) == "images uint8 [n,256,256,3]"
    expected = run(deploytool.export(raw, tmp_path / "plain.onnx").path, pixels)
    for ours, theirs in zip(
        run(out, pixels[..., :: 1 if order == "rgb" else -1].copy()), expected, strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-2)
    assert deploytool.verify(model, out, scenes / "00000*.png").passed


def test_an_embedded_preprocessing_is_a_claim_that_the_gate_checks(cli, raw, scenes, tmp_path):
    out = deploytool.export(raw, tmp_path / "out.onnx", embed_preprocess=True).path
    assert cli("predict", out, "--images", scenes, "--mean", 20).refused("built into")
    assert cli("predict", out, "--images", scenes, "--resize", "stretch").status == 0
    lying = edited(out, out, with_contract(contract_of(out) | {"embedded_input": "bgr"}))
    assert not deploytool.verify(raw, lying, scenes).passed


def test_each_setting_overrides_its_preset(cli, raw, tmp_path):
    config = tmp_path / "c.toml"
    config.write_text('preprocess = "rtmdet"\nmean = [1, 2, 3]\npad = 7\ntruncate = true')
    flags = "--std", 2, "--channels", "rgb", "--margin", 4, "--interpolation", "area", "--config", config
    assert cli("export", raw, "-o", tmp_path / "out.onnx", *flags).status == 0
    assert contract_of(tmp_path / "out.onnx")["preprocess"] == {
        "resize": "top-left",
        "pad": 7,
        "channels": "rgb",
        "mean": [1, 2, 3],
        "std": [2, 2, 2],
        "interpolation": "area",
        "margin": 4,
        "truncate": True,
    }
    for bad in (["--std", 0], ["--mean", "1,2"], ["--resize", "crop"], ["--preprocess", "other"]):
        assert cli("export", raw, "-o", tmp_path / "out.onnx", *bad).refused(bad[0])


@pytest.mark.parametrize("truth", ["yolox", "nanodet", "ssd"])
def test_the_images_show_which_preprocessing_a_model_takes(cli, scenes, tmp_path, truth):
    model = to_onnx(Undoing(PRESETS[truth]), tmp_path / "m.onnx")
    found = cli(
        "inspect", model, "--images", scenes / "00000*.png", "--json", "--channels", PRESETS[truth].channels
    ).json
    assert [each["code"] for each in found["findings"]] == ["nms-missing", "preprocess-doubtful"]
    best = found["tryout"]["tried"][0]
    as_good = [each["preprocess"]["std"] for each in found["tryout"]["tried"] if not each["clearly_worse"]]
    assert list(PRESETS[truth].std) in as_good
    assert len(as_good) <= 3
    again = cli(
        "inspect",
        model,
        "--images",
        scenes / "00000*.png",
        *best["flags"].split(),
        "--strict",
        "--ignore",
        "nms-missing",
    )
    assert (again.status, "best" in again.out) == (0, True)


def test_a_triton_config_is_written_only_under_its_own_name(cli, raw, tmp_path):
    out = tmp_path / "repository" / "detector" / "1" / "model.onnx"
    assert cli("export", raw, "-o", out, "--triton-config", raw).refused("config.pbtxt")
    assert not out.exists()
    assert cli("export", raw, "-o", out, "--triton-config", out.parents[1] / "config.pbtxt").status == 0
    text = (out.parents[1] / "config.pbtxt").read_text()
    assert all(f'name: "{each.name}"' in text for each in onnx.load(out).graph.output)


def test_two_exports_that_embed_other_preprocessings_do_not_pass(raw, scenes, tmp_path):
    right, wrong = (
        deploytool.export(raw, tmp_path / f"{order}.onnx", embed_preprocess=True, channels=order).path
        for order in ("rgb", "bgr")
    )
    for stated in ({}, {"channels": "bgr"}):
        (comparison,) = deploytool.verify(right, wrong, scenes / "000002.png", **stated).comparisons
        assert "contract-differs" in [finding.code for finding in comparison.findings]
