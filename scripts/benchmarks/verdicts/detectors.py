"""The trained detectors that the gate is measured on."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

import deploytool
from deploytool.graph.opset import opset_of, with_opset
from deploytool.release.conversion import unloaded_onnx
from deploytool.runtimes.sources import open_models
from deploytool.spec.contract import Contract
from deploytool.spec.options import Request

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[3]
DETR_SHAPE = (1, 3, 320, 416)
OPSET = 13  # the first with bf16, and with weights that need not be inputs


@dataclass(frozen=True)
class Trained:
    name: str
    file: str | None  # in the data folder; DETR comes from the Hugging Face hub
    held_out: bool  # no constant of the gate was set on it
    options: Mapping[str, Any] = field(default_factory=dict)

    def prepare(self, data: Path, folder: Path) -> tuple[Path, Contract]:
        """Returns its raw ONNX file, and the contract of its default export."""
        raw = folder / "raw.onnx"
        if self.file:
            model = onnx.load(data / self.file)
        else:
            (source,) = open_models([f"{__file__}:detr"], Request())
            model = unloaded_onnx(source, DETR_SHAPE, None, None).proto
        onnx.save(with_opset(model, max(OPSET, opset_of(model))), raw)
        return raw, deploytool.export(raw, folder / "default.onnx", **self.options).contract


def detr() -> Any:
    from transformers import DetrForObjectDetection

    return DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")


FASTESTDET = tomllib.loads((ROOT / "docs" / "fastestdet.toml").read_text())
DETECTORS = (
    Trained("DETR", None, True),
    Trained("YOLO11n", "zoo/yolo11n.onnx", True),
    Trained("PicoDet-S", "zoo/picodet-s.onnx", True, {"head": "picodet"}),
    Trained("FastestDet", "models/fastestdet/FastestDet.onnx", True, FASTESTDET),
    Trained("SCRFD", "zoo/scrfd.onnx", True),
    Trained("RetinaFace", "zoo/retinaface.onnx", True),
    Trained("UltraFace, undecoded", "models/ultraface/version-RFB-320_without_postprocessing.onnx", True),
    Trained("YOLOv8n", "zoo/yolov8n.onnx", False),
    Trained("YOLOv5n", "models/yolov5n/yolov5n.onnx", False),
    Trained("YOLOX-nano", "models/yolox_nano/yolox_nano.onnx", False),
    Trained("NanoDet-m", "zoo/nanodet-m.onnx", False, {"head": "nanodet"}),
    Trained("DEIMv2", "zoo/deimv2.onnx", False),
    Trained("YuNet", "models/yunet/yunet_n_640_640.onnx", False),
    Trained("UltraFace", "models/ultraface/version-RFB-320.onnx", False),
)
