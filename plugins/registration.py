"""The kernel as ahead-of-time TensorRT plugins. The engine holds their PTX, and needs no Python."""

import tensorrt as trt
import tensorrt.plugin as trtp
from tensorrt.plugin import TensorDesc

from deploytool.graph.builder import DOMAIN
from deploytool.spec.fused import FUSED_NAMES, KernelSettings
from deploytool.spec.suppression import Method

from .ptx import compile_ptx


def register(compute_capability: str) -> None:
    """Once in a process, before a model of the `plugin` target is parsed. The capability is such as "8.9"."""
    for method, name in FUSED_NAMES.items():
        _register(f"{DOMAIN}::{name}", method, compute_capability)


def _register(plugin: str, method: Method, compute_capability: str) -> None:
    # TensorRT reads the inputs and the attributes off these signatures.
    def describe(
        boxes: TensorDesc,
        scores: TensorDesc,
        groups: TensorDesc,
        conf: float,
        iou: float,
        diou_beta: float,
        sigma: float,
        small_box: float,
        small_box_iou: float,
        min_area: float,
        pixel_offset: int,
        max_det: int,
        max_candidates: int,
    ) -> tuple[TensorDesc, TensorDesc, TensorDesc, TensorDesc]:
        def per_image(size: int, dtype: trt.DataType) -> TensorDesc:
            return trtp.from_shape_expr((scores.shape_expr[0], size), dtype=dtype)

        return (
            per_image(1, trt.int32),
            per_image(max_det, trt.float32),
            per_image(max_det, trt.int32),
            per_image(max_candidates, trt.int32),
        )

    def launch(
        boxes: TensorDesc,
        scores: TensorDesc,
        groups: TensorDesc,
        conf: float,
        iou: float,
        diou_beta: float,
        sigma: float,
        small_box: float,
        small_box_iou: float,
        min_area: float,
        pixel_offset: int,
        max_det: int,
        max_candidates: int,
        outputs: tuple[TensorDesc],
        tactic: int,
    ) -> tuple[bytes, bytes, trtp.KernelLaunchParams, trtp.SymExprs]:
        settings = KernelSettings(
            conf,
            iou,
            diou_beta,
            sigma,
            small_box,
            small_box_iou,
            min_area,
            pixel_offset,
            max_det,
            max_candidates,
        )
        ptx = compile_ptx(method, settings, compute_capability)
        images, rows = scores.shape_expr[0], scores.shape_expr[1]
        grid = trtp.KernelLaunchParams()
        grid.grid_x, grid.block_x, grid.shared_mem = images, ptx.threads, ptx.shared_bytes
        return ptx.name.encode(), ptx.text.encode(), grid, trtp.SymIntExprs.from_tuple([trtp.SymInt32(rows)])

    trtp.register(plugin)(describe)
    trtp.aot_impl(plugin)(launch)
