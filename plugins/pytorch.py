"""The kernel, called on CUDA tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton

from deploytool.errors import InputError
from deploytool.spec.fused import KernelSettings
from deploytool.spec.options import parse_options
from deploytool.spec.suppression import Method, Suppression
from deploytool.spec.targets import as_run_on, require_expressible

from .kernel import OPTIONS, fused_nms

MOST_ROWS = 2**29  # so that the place of a coordinate within an image fits 32 bits


class Kept(NamedTuple):
    """By falling score. Rows from `counts` on are zero."""

    counts: torch.Tensor  # int32 [B,1]
    scores: torch.Tensor  # float32 [B,max_det]; Soft-NMS lowers them
    indices: torch.Tensor  # int32 [B,max_det], into the N boxes


class FusedNMS:
    """Suppression of a whole batch in one launch, which never waits for the host."""

    def __init__(self, nms: Method = "hard", **options: float | None) -> None:
        """Takes `conf`, `iou`, `max_det` and the other suppression options that apply to scored boxes."""
        if unknown := options.keys() - set(KernelSettings._fields):
            raise InputError(
                f"FusedNMS has no option '{min(unknown)}'", hint=", ".join(KernelSettings._fields)
            )
        spec = Suppression(**parse_options({"nms": nms, **options}).suppression)
        if nms == "none":
            raise InputError("FusedNMS always suppresses", hint="hard, diou, soft-linear or soft-gaussian")
        spec.refuse_idle([name for name, value in options.items() if value is not None])
        spec.require_sense()
        require_expressible("plugin", spec)
        self._method, self._settings = nms, KernelSettings.of(as_run_on("plugin", spec))

    def __call__(self, boxes: torch.Tensor, scores: torch.Tensor, groups: torch.Tensor | None = None) -> Kept:
        """xyxy boxes [B,N,4] and scores [B,N]. Boxes compete where their integer `groups` [B,N] are equal."""
        if not all(
            isinstance(each, torch.Tensor) for each in (boxes, scores, scores if groups is None else groups)
        ):
            raise InputError("FusedNMS takes PyTorch tensors", hint="torch.as_tensor(array).cuda()")
        if groups is None:
            groups = torch.zeros_like(scores, dtype=torch.int32)
        _require_fitting(boxes, scores, groups)
        return launch(
            boxes.float().contiguous(),
            scores.float().contiguous(),
            groups.contiguous(),
            self._method,
            self._settings,
        )


def launch(
    boxes: torch.Tensor, scores: torch.Tensor, groups: torch.Tensor, method: Method, settings: KernelSettings
) -> Kept:
    images, count = scores.shape

    def empty(size: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.empty((images, size), dtype=dtype, device=scores.device)

    kept = Kept(empty(1), empty(settings.max_det, torch.float32), empty(settings.max_det))
    with torch.cuda.device_of(scores):  # type: ignore[no-untyped-call]
        fused_nms[(images,)](
            boxes, scores, groups, count, *kept, empty(settings.max_candidates), *settings, method, **OPTIONS
        )
    return kept


def _require_fitting(boxes: torch.Tensor, scores: torch.Tensor, groups: torch.Tensor) -> None:
    """The kernel trusts these, and would read memory that is not theirs."""
    shape = scores.shape
    if len(shape) != 2 or boxes.shape != (*shape, 4) or groups.shape != shape or shape[1] >= MOST_ROWS:
        shapes: Sequence[list[int]] = [list(each.shape) for each in (boxes, scores, groups)]
        raise InputError(
            "FusedNMS got boxes {}, scores {} and groups {}".format(*shapes), hint="[B,N,4], [B,N] and [B,N]"
        )
    if not boxes.device == scores.device == groups.device or not (
        scores.is_cuda or triton.knobs.runtime.interpret
    ):
        raise InputError("FusedNMS runs on CUDA tensors of one device", hint="tensor.cuda() on each")
    if groups.is_floating_point():
        raise InputError(f"FusedNMS got groups of {groups.dtype}", hint="the class indices, after the scores")
