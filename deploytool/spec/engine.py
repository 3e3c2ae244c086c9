"""The shapes that an engine takes, and the contract that lies beside one that `build` wrote."""

from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from deploytool.errors import InputError
from deploytool.spec.frozen import Frozen
from deploytool.spec.tensors import Precision, Shape, TensorInfo, bracketed

Backend = Literal["tensorrt", "rtx"]
Wanted = Sequence[int | None] | None
USUAL_LARGEST_BATCH = 8
WIDEST_STRIDE = 64
# In the metadata of a TensorRT engine. Earlier releases built a graph as it was, and wrote no such entry.
MISREADS_MENDED = "deploytool.misreads_mended"


class Profile(Frozen):
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]

    @classmethod
    def around(
        cls, declared: Shape, opt: Sequence[int], smallest: Wanted = None, largest: Wanted = None
    ) -> "Profile":
        """Unless told: batches up to 8, and down to half a side, which covers rectangular letterboxes."""
        low, high = [1, *opt[1:]], [max(USUAL_LARGEST_BATCH, opt[0]), *opt[1:]]
        if len(opt) == 4:
            low[2:] = [min(side, -(-side // (2 * WIDEST_STRIDE)) * WIDEST_STRIDE) for side in opt[2:]]
        profile = cls(
            min=_bound("--min-shape", declared, smallest, low),
            opt=tuple(opt),
            max=_bound("--max-shape", declared, largest, high),
        )
        if not profile.holds(opt):
            raise InputError(
                f"the shape to optimise for, {bracketed(profile.opt)}, is not within {profile}",
                hint="--min-shape, --input-shape and --max-shape in rising order",
            )
        return profile

    def holds(self, dims: Sequence[int]) -> bool:
        return len(dims) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, dims, self.max, strict=True)
        )

    def __str__(self) -> str:
        return bracketed(self.min) + ("" if self.min == self.max else f" to {bracketed(self.max)}")


def _bound(option: str, declared: Shape, wanted: Wanted, usual: Sequence[int]) -> tuple[int, ...]:
    given = wanted or [None] * len(declared)
    if len(given) != len(declared) or any(
        isinstance(own, int) and size not in (None, own) for own, size in zip(declared, given, strict=True)
    ):
        raise InputError(
            f"{option} cannot change the sizes that the model has fixed: {bracketed(declared)}",
            hint="export it again with --dynamic",
        )
    return tuple(
        own if isinstance(own, int) else size or other
        for own, size, other in zip(declared, given, usual, strict=True)
    )


class EngineContract(Frozen):
    """What the ONNX file knew and an engine forgets. A claim, like the contract in its `metadata`."""

    format_version: Literal[1, 2] = 2
    engine_sha256: str
    backend: Backend
    backend_version: str
    compute_capabilities: tuple[str, ...]  # empty where TensorRT-RTX chose them
    precision: Precision
    profile: Profile
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    nms_status: Literal["missing", "present", "not-needed"]
    nms_settings: dict[str, bool | float | str]  # as the graph showed them
    caps: dict[str, int] = Field(default_factory=dict)  # the same; format 1 has none
    metadata: dict[str, str]
