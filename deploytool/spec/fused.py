"""What the `plugin` target's node tells the GPU kernel."""

from typing import NamedTuple

from deploytool.spec.suppression import Method, Suppression

FUSED_NAMES: dict[Method, str] = {
    "hard": "FusedHardNMS",
    "diou": "FusedDIoUNMS",
    "soft-linear": "FusedSoftNMSLinear",
    "soft-gaussian": "FusedSoftNMSGaussian",
}


class KernelSettings(NamedTuple):
    """The node's attributes. TensorRT has no optional ones, so a `small_box` of 0 stands for none."""

    conf: float
    iou: float
    diou_beta: float
    sigma: float
    small_box: float
    small_box_iou: float
    min_area: float
    pixel_offset: int
    max_det: int
    max_candidates: int

    @classmethod
    def of(cls, spec: Suppression) -> "KernelSettings":
        return cls(*(kind(getattr(spec, name) or 0) for name, kind in cls.__annotations__.items()))
