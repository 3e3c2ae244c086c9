"""The targets, and what each cannot express."""

from typing import Literal

from deploytool.errors import InputError
from deploytool.spec.frozen import flag
from deploytool.spec.head import Head
from deploytool.spec.suppression import TENSORRT_TOPK_LIMIT, Cap, Suppression
from deploytool.spec.tensors import OutputForm

Target = Literal["onnxruntime", "tensorrt", "efficientnms", "portable", "plugin"]


def as_run_on(target: Target, spec: Suppression) -> Suppression:
    """Returns the settings with the target's limit as `max_candidates`, unless they state a cap."""
    unlimited = target == "onnxruntime" or spec.max_candidates is not None
    return spec if unlimited else spec.model_copy(update={"max_candidates": TENSORRT_TOPK_LIMIT})


def beyond_limit(target: Target, spec: Suppression) -> Cap | None:
    """Returns the setting that asks for more candidates than the target can take, if one does."""
    # Whoever states a cap on the candidates accepts that it bounds the boxes too.
    setting: Cap = "max_det" if spec.max_candidates is None else "max_candidates"
    return setting if target != "onnxruntime" and getattr(spec, setting) > TENSORRT_TOPK_LIMIT else None


def require_expressible(target: Target, spec: Suppression) -> None:
    if setting := beyond_limit(target, spec):
        raise InputError(
            f"--target {target} cannot serve {flag(setting)} {getattr(spec, setting)}: "
            f"it takes up to {TENSORRT_TOPK_LIMIT} candidates, as TensorRT's TopK does",
            hint=f"a lower {flag(setting)}, or --target onnxruntime",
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


def require_fit_for_head(spec: Suppression, head: Head) -> None:
    upright_only = [flag(name) for name in ("pixel_offset", "merge_iou") if name in spec.in_effect()]
    if "angles" in head.extras and (beyond := ["--nms diou"] * (spec.nms == "diou") + upright_only):
        raise InputError(f"{beyond[0]} is not defined for oriented boxes", hint="leave it out")


def require_room(target: Target, head: Head, outputs: OutputForm) -> None:
    """For the head's extras, and for the form of the outputs."""
    if outputs == "flat" and target != "onnxruntime":
        raise InputError(
            f"--outputs flat has as many rows as there are boxes, and --target {target} has fixed shapes",
            hint="--target onnxruntime, or --outputs packed",
        )
    extras = [name.replace("_", " ") for name in head.extras]
    if outputs == "flat" and "angles" in extras:
        raise InputError("--outputs flat has no column for the boxes' angles", hint="--outputs packed")
    if outputs == "packed" and len(extras) > 1:
        raise InputError(
            f"no reader of --outputs packed takes both {' and '.join(extras)}", hint="leave --outputs out"
        )
    if extras and target == "efficientnms":
        raise InputError(
            f"--target efficientnms does not say which anchors it kept, so their {extras[0]} cannot follow",
            hint="--target tensorrt or portable",
        )
    if "angles" in extras and target == "plugin":
        raise InputError("--target plugin takes upright boxes only", hint="--target tensorrt or portable")
