"""The targets, and what each cannot express."""

from typing import Literal

from deploytool.errors import InputError
from deploytool.spec.frozen import flag
from deploytool.spec.suppression import TENSORRT_TOPK_LIMIT, Suppression

Target = Literal["onnxruntime", "tensorrt", "efficientnms", "portable", "plugin"]


def require_expressible(target: Target, spec: Suppression) -> None:
    if target != "onnxruntime" and spec.max_candidates > TENSORRT_TOPK_LIMIT:
        raise InputError(
            f"--target {target} takes up to {TENSORRT_TOPK_LIMIT} candidates, as TensorRT's TopK does",
            hint="a lower --max-candidates, or --target onnxruntime",
        )
    if target == "efficientnms":
        beyond = [
            flag(name) for name in ("class_group", "small_box", "pixel_offset") if name in spec.in_effect()
        ]
        if beyond := ([] if spec.nms == "hard" else [f"--nms {spec.nms}"]) + beyond:
            raise InputError(
                f"--target efficientnms is plain hard NMS, and cannot do {' or '.join(beyond)}",
                hint="--target tensorrt, portable or plugin",
            )
