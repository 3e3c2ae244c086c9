"""`ultralytics:FILE.pt`, through the user's own installation of Ultralytics."""

import copy
import importlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from deploytool.boxes.detections import Detections, named_extras
from deploytool.errors import InputError
from deploytool.runtimes.pytorch import TorchModel, foreign_code
from deploytool.spec.head import Head
from deploytool.spec.suppression import RARE, Suppression

TASKS = ("detect", "segment", "pose", "obb")
# Left to itself, Ultralytics goes online, installs packages and logs to standard output.
QUIET = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_VERBOSE": "false"}


class UltralyticsModel(TorchModel):
    def __init__(self, label: str, path: Path, device: str) -> None:
        for name, value in QUIET.items():
            os.environ.setdefault(name, value)
        with foreign_code(f"Ultralytics cannot load '{path}'", hint="a .pt file that Ultralytics saved"):
            loaded = importlib.import_module("ultralytics").YOLO(str(path.resolve()))
            head = type(loaded.model.model[-1]).__name__
            if loaded.task not in TASKS:
                raise InputError(
                    f"'{path}' is a {loaded.task} model with a {head} head",
                    hint="a model that predicts boxes",
                )
            network = loaded.model.float().eval().fuse(verbose=False).requires_grad_(False)
            # It then returns what its export does, and not its maps for training as well.
            network.model[-1].export, network.model[-1].format = True, "onnx"
            size = dict(loaded.overrides).get("imgsz", 640)
            metadata = {
                "author": "Ultralytics",
                **{key: loaded.ckpt[key] for key in ("version", "license", "docs") if key in loaded.ckpt},
                "task": loaded.task,
                "head": head,
                "stride": int(network.stride.max()),
                "imgsz": [size, size] if isinstance(size, int) else list(size),
                "names": dict(loaded.names),
                "end2end": bool(getattr(network, "end2end", False)),
                **({"kpt_shape": list(network.model[-1].kpt_shape)} if loaded.task == "pose" else {}),
            }
        super().__init__(
            label, (path,), network, device, {key: str(value) for key, value in metadata.items()}
        )

    def prepare_for_export(self, dynamic: bool) -> torch.nn.Module:
        network: Any = copy.deepcopy(self.module)
        network.model[-1].dynamic = dynamic
        for layer in network.modules():
            if any(kind.__name__ == "C2f" for kind in type(layer).__mro__):
                layer.forward = layer.forward_split  # the same result, with fewer nodes
        return network  # type: ignore[no-any-return]

    def makers_postprocessing(self, raw: NDArray[Any], head: Head, spec: Suppression) -> Detections | None:
        # For oriented boxes it has only an approximation, in which a dropped box still suppresses.
        if head.name not in ("yolov8", "yolov8-seg", "yolov8-pose"):
            return None
        if spec.nms != "hard" or spec.in_effect().keys() & RARE:
            return None
        with foreign_code("Ultralytics' post-processing failed", hint="pip install --upgrade ultralytics"):
            (rows,) = importlib.import_module("ultralytics.utils.nms").non_max_suppression(
                torch.tensor(raw[None]),
                spec.conf,
                spec.iou,
                agnostic=spec.agnostic,
                multi_label=spec.multi_label,
                max_det=spec.max_det,
                max_nms=spec.max_candidates or raw.size,
                nc=head.classes,
            )
        table = rows.numpy()
        return Detections(
            table[:, :4], table[:, 4], table[:, 5].astype(np.intp), named_extras(table[:, 6:], head.extras)
        )
