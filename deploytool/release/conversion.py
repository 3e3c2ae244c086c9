"""Getting any source into ONNX."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Literal

from deploytool.errors import InputError
from deploytool.graph.builder import LOWEST_OPSET
from deploytool.heads.fitting import Fitter
from deploytool.heads.probe import InputShape, other_sizes, probe_tensor
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.head import Head

Dynamic = Literal["auto", "batch", "size", "all"]
ODD_PIXELS = 20
FREE_AXES = {"batch": (0,), "size": (2, 3), "all": (0, 2, 3)}


def unloaded_onnx(
    source: Model, dims: tuple[int, ...], dynamic: Dynamic | None, opset: int | None
) -> OnnxModel:
    """ONNX Runtime has not seen the result yet, and may not take it."""
    if isinstance(source, OnnxModel):
        _refuse_to_free_axes(source, dynamic)
        if opset:
            raise InputError(
                "--opset is for PyTorch sources; an ONNX file keeps its own", hint="leave it out"
            )
        return source

    from deploytool.runtimes.convert import to_onnx
    from deploytool.runtimes.pytorch import TorchModel

    assert isinstance(source, TorchModel)
    source.run(probe_tensor(dims))  # a wrong shape is clearer here than from the exporter
    if source.program:
        _refuse_to_free_axes(source, dynamic)
        dynamic = None
    if dynamic == "auto":
        sizes = other_sizes((dims[2], dims[3])).values()
        dynamic = "all" if all(runs_on(source, (*dims[:2], *size)) for size in sizes) else "batch"
    return to_onnx(source, dims, FREE_AXES[dynamic] if dynamic else (), opset and max(opset, LOWEST_OPSET))


def other_shapes(model: Model, shape: InputShape) -> list[tuple[int, ...]]:
    """One more shape for the batch and one for the image size, where those are free."""
    others = []
    if model.image_shape and model.fixed_batch is None:
        others.append((shape.dims[0] + 1, *shape.dims[1:]))
    if shape.size:
        # Larger and of other proportions at once, by multiples of every usual stride.
        others.append(_resized(model, shape, (shape.size[0] + 64, shape.size[1] + 128)))
    return [dims for dims in others if dims != shape.dims]


def resized_shapes(model: Model, shape: InputShape) -> list[tuple[int, ...]]:
    """Returns the shapes that a free image size must work at, and none if the size is fixed."""
    sizes = other_sizes(shape.size).values() if shape.size else ()
    shapes = dict.fromkeys(_resized(model, shape, size) for size in sizes)
    return [dims for dims in shapes if dims != shape.dims]


def _resized(model: Model, shape: InputShape, size: Sequence[int]) -> tuple[int, ...]:
    """Returns the shape with those sides of `size` that the model declares free."""
    sides = zip(model.image_shape[2:] or shape.dims[2:], size, strict=True)
    return (*shape.dims[:2], *(declared if isinstance(declared, int) else side for declared, side in sides))


def at_any_size(model: Model, head: Head, shape: InputShape) -> tuple[Head, list[tuple[int, ...]]]:
    """Which way a network rounds its maps shows only at a size that its strides do not divide."""
    odd = [side + ODD_PIXELS for side in shape.dims[2:]]
    dims = _resized(model, shape, odd) if model.image_shape else (*shape.dims[:2], *odd)
    if head.has_grid and dims != shape.dims:
        with suppress(InputError):
            for fit in Fitter(model.run(probe_tensor(dims)), (dims[2], dims[3]), dims[0]).fits(head):
                if shape.size and fit.head.anchors_by_level(shape.size) == head.anchors_by_level(shape.size):
                    return fit.head, [dims]
    return head, []


def runs_on(model: Model, dims: tuple[int, ...]) -> bool:
    try:
        model.run(probe_tensor(dims))
    except InputError:
        return False
    return True


def _refuse_to_free_axes(source: Model, dynamic: Dynamic | None) -> None:
    wanted = FREE_AXES.get(dynamic or "", (0,) if dynamic else ())
    if any(isinstance(size, int) for axis, size in enumerate(source.image_shape) if axis in wanted):
        raise InputError(
            f"--dynamic cannot free the sizes that '{source.label}' has fixed: {source.input}",
            hint="export from TorchScript, a factory or ultralytics:FILE.pt",
        )
