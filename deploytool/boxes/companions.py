"""The second inputs that some exporters add, and the values that leave boxes in the pixels of the first."""

from collections.abc import Sequence

from deploytool.boxes.arrays import Operations, Tensor

# For each, the axes of [B,C,H,W] that it holds. None is a 1.
PAIRS = {"orig_target_sizes": [3, 2], "im_shape": [2, 3], "scale_factor": None}
COMPANIONS = (*PAIRS, "pixel_mask")


def companion(name: str, declared: Sequence[object], dims: Tensor, ops: Operations) -> Tensor:
    """As integers, for an image input of these four `dims`."""

    def sizes(*axes: int) -> Tensor:
        return ops.pick(dims, ops.constant(axes))

    if name == "pixel_mask":
        fixed = [size for size in declared[1:] if isinstance(size, int)]
        return ops.expand(
            ops.constant(1),
            ops.concat([sizes(0), ops.constant(fixed) if len(fixed) == 2 else sizes(2, 3)], 0),
        )
    axes = PAIRS[name]
    return ops.expand(sizes(*axes) if axes else ops.constant(1), ops.concat([sizes(0), ops.constant([2])], 0))
