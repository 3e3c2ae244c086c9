"""A trained DETR from the Hugging Face hub, against the transformers library's own post-processing."""

import os
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import pytest
import torch
from transformers import (
    AutoImageProcessor,
    DetrForObjectDetection,
    RTDetrConfig,
    RTDetrForObjectDetection,
    RTDetrResNetConfig,
)

import deploytool

pytestmark = pytest.mark.filterwarnings("ignore")
NAME, HEIGHT, WIDTH = "facebook/detr-resnet-50", 416, 544


def detr():
    return DetrForObjectDetection.from_pretrained(NAME)


def rt_detr():
    """Untrained. It returns each layer's boxes and its encoder's too, in the same shapes."""
    backbone = RTDetrResNetConfig(
        depths=[1] * 4, hidden_sizes=[16, 32, 64, 128], embedding_size=16, out_indices=[2, 3, 4]
    )
    sizes = {"encoder_in_channels": [32, 64, 128], "decoder_layers": 2, "num_labels": 4, "num_queries": 50}
    model = RTDetrForObjectDetection(
        RTDetrConfig(backbone_config=backbone, freeze_backbone_batch_norms=False, **sizes)
    )
    # With its initial statistics every cell scores the same, and each runtime picks other queries.
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.randn(2, 3, 192, 256))
    return model


def test_rt_detr_is_read_from_its_final_outputs(tmp_path):
    head = deploytool.export(
        f"{__file__}:rt_detr", tmp_path / "out.onnx", input_shape=[192, 256]
    ).contract.head
    assert (head.name, head.scores, head.outputs) == ("rtdetr", "sigmoid", (("pred_boxes",), ("logits",)))


def test_detr_from_pytorch_to_the_library_s_own_boxes(tmp_path):
    if not os.environ.get("DEPLOYTOOL_TEST_DATA"):
        pytest.skip("DEPLOYTOOL_TEST_DATA does not name a folder of real photos")
    photos, source = Path(os.environ["DEPLOYTOOL_TEST_DATA"]) / "coco" / "00000000*.jpg", f"{__file__}:detr"
    done = deploytool.export(source, tmp_path / "out.onnx", input_shape=[HEIGHT, WIDTH])
    head = done.contract.head
    assert (head.name, head.scores, head.background, done.contract.names[1]) == (
        "detr",
        "softmax",
        91,
        "person",
    )
    (comparison,) = deploytool.verify(source, done.path, photos).comparisons
    assert (comparison.findings, comparison.counts.matched > 40) == ((), True)

    model, processor = detr().eval(), AutoImageProcessor.from_pretrained(NAME)
    session = onnxruntime.InferenceSession(done.path)
    for image in deploytool.predict(done.path, photos).images:
        # Resized here, since the library's filter is another.
        rgb = cv2.resize(cv2.imread(str(image.file.path)), (WIDTH, HEIGHT))[..., ::-1].copy()
        tensor = processor(rgb, do_resize=False, return_tensors="pt")["pixel_values"]
        with torch.no_grad():
            (theirs,) = processor.post_process_object_detection(
                model(tensor), 0.25, [(image.height, image.width)]
            )
        order, ours = theirs["scores"].argsort(descending=True), image.detections
        assert session.run(None, {"images": tensor.numpy()})[0] == len(order) == len(ours)
        assert ours.classes.tolist() == theirs["labels"][order].tolist()
        np.testing.assert_allclose(ours.scores, theirs["scores"][order], atol=1e-3)
        np.testing.assert_allclose(
            ours.boxes_xyxy, theirs["boxes"][order].numpy().clip(0, [image.width, image.height] * 2), atol=0.1
        )
