"""How a model's raw outputs hold boxes, scores and extras."""

import math
from functools import partial
from itertools import accumulate
from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, model_validator
from typing_extensions import Self

from deploytool.spec.formula import GRID_NAMES, checked, names_in
from deploytool.spec.frozen import Frozen
from deploytool.spec.preprocess import PRESETS, Preprocess, PresetName
from deploytool.spec.tensors import ExtraShapes

BOX_CHANNELS = 4
MOST_CLASSES = 100_000
MOST_LEVELS = 8

# In the order that a head's table has them.
Role = Literal["box", "objectness", "classes", "score", "label", "mask", "keypoints", "angle"]
ROLES: tuple[Role, ...] = get_args(Role)
SCORING: tuple[Role, ...] = ("objectness", "classes", "score")
# C is the channels. A, where it is not an axis, is folded into C before them.
Axes = Literal["BCN", "BNC", "BN1C", "BN", "CN", "NC", "BCHW", "BHWC", "BAHWC"]
Layout = Literal["channels-first", "channels-last"]
Size = tuple[int, int]  # height, width

Pair = Annotated[str, AfterValidator(partial(checked, variables=GRID_NAMES | {"t", "other", "image"}))]
Point = Annotated[str, AfterValidator(partial(checked, variables=GRID_NAMES | {"t", "image"}))]
Single = Annotated[str, AfterValidator(partial(checked, variables=frozenset({"t"})))]
Count = Annotated[int, Field(ge=1, le=4096)]


class Family(Frozen):
    """A kind of head. What is None is left to the model's outputs."""

    name: str = Field(default="described", max_length=100)
    parts: tuple[str, ...] = ("box classes",)  # for each kind of output, what its channels hold
    outputs: tuple[tuple[str, ...], ...] = ()  # for each part, a name per level
    layout: Layout | None = None  # of the part that holds the scores
    objectness: bool = False

    centre: Pair | None = None
    size: Pair | None = None
    top_left: Pair | None = None
    bottom_right: Pair | None = None
    bins: Count | None = 1  # per coordinate, which is their softmax's expectation

    strides: tuple[Count, ...] = Field(default=(), max_length=MOST_LEVELS)
    per_cell: Count | None = None
    anchors: tuple[tuple[tuple[PositiveFloat, PositiveFloat], ...], ...] = ()  # widths and heights, by level
    order: Literal["by-cell", "by-anchor"] | None = None  # within a level
    rounding: Literal["up", "down"] = "up"  # of a side that the stride does not divide

    classes: int | None = Field(default=None, ge=1, le=MOST_CLASSES)  # a background included
    scores: Literal["probabilities", "sigmoid", "softmax"] | None = None
    powers: tuple[PositiveFloat, NonNegativeFloat] = (1, 1)  # of the objectness and of the class
    background: int | None = Field(default=None, ge=-1)

    keypoints: Count | None = None
    keypoint_values: Literal[2, 3] | None = None
    keypoint: Point = "t"
    visibility: Single = "t"
    angle: Single = "t"
    mask_coefficients: Count | None = None
    prototypes: str | None = None  # the output that holds them

    one_to_one: bool = False
    multi_label: bool = False
    preprocess: PresetName | Preprocess = "yolo"

    @model_validator(mode="before")
    @classmethod
    def _implied(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = dict(given)
        parts = given.setdefault("parts", [f"box {'objectness ' * bool(given.get('objectness'))}classes"])
        if isinstance(parts, str):
            parts = given["parts"] = [parts]
        if isinstance(parts, list | tuple):
            given["objectness"] = any("objectness" in str(part) for part in parts)
        if given.get("top_left") is None and given.get("bottom_right") is None:
            given |= {name: given.get(name) or "t" for name in ("centre", "size")}
        return given

    @model_validator(mode="after")
    def _whole(self) -> Self:
        roles, pairs = self.roles, (self.centre, self.size, self.top_left, self.bottom_right)
        scoring = {"classes", "score", "label"}.intersection(roles)
        faults = {
            f"parts should each name some of {', '.join(ROLES)}, and none twice": (
                not all(self.roles_by_part) or not set(roles) <= set(ROLES) or len(set(roles)) < len(roles)
            ),
            "parts should name a box, and either classes or a score and a label": (
                "box" not in roles or scoring not in ({"classes"}, {"score", "label"})
            ),
            "an objectness goes with classes": self.objectness and "classes" not in roles,
            "powers go with an objectness": self.powers != (1, 1) and not self.objectness,
            "a softmax goes with classes": self.scores == "softmax" and "classes" not in roles,
            "a box should have centre and size, or top_left and bottom_right": (
                [bool(each) for each in pairs] not in ([1, 1, 0, 0], [0, 0, 1, 1])
            ),
            "turn() needs an angle among the parts": "turn" in self.uses and "angle" not in roles,
            "turn() is for the box": "turn"
            in set().union(*map(names_in, (self.keypoint, self.visibility, self.angle))),
            "outputs should have a list of names for each part": len(self.outputs)
            not in (0, len(self.parts)),
            "anchors should have a list of sizes for each stride": bool(self.anchors)
            and (not all(self.anchors) or len(self.strides) not in (0, len(self.anchors))),
            "background should be one of several classes": self.background is not None
            and (self.classes or math.inf) <= max(1, self.background),
        }
        if fault := next((message for message, found in faults.items() if found), None):
            raise ValueError(fault)
        return self

    @property
    def roles_by_part(self) -> list[list[Any]]:
        return [part.replace(",", " ").split() for part in self.parts]

    @property
    def roles(self) -> list[Role]:
        return [role for part in self.roles_by_part for role in part]

    @property
    def corners(self) -> bool:
        return self.top_left is not None

    @property
    def box_formulas(self) -> tuple[str, str]:
        return self.top_left or self.centre or "t", self.bottom_right or self.size or "t"

    @property
    def decoding(self) -> dict[str, Any]:
        """The keys that say what the values mean, wherever they stand."""
        keys = (
            "centre",
            "size",
            "top_left",
            "bottom_right",
            "powers",
            "anchors",
            "keypoint",
            "visibility",
            "angle",
        )
        return {key: getattr(self, key) for key in keys}

    @property
    def uses(self) -> set[str]:
        """The names in its formulas."""
        return set().union(*map(names_in, (*self.box_formulas, self.keypoint)))

    @property
    def has_grid(self) -> bool:
        return not GRID_NAMES.isdisjoint(self.uses)

    @property
    def needs_size(self) -> bool:
        return self.has_grid or "image" in self.uses

    @property
    def channel_axis(self) -> int:
        return 1 if self.layout == "channels-first" else 2

    @property
    def pattern(self) -> str:
        signs = {"box": "4" if self.bins == 1 else f"4x{self.bins or 'bins'}", "classes": "C"}
        signs |= {"mask": "M", "keypoints": "KD"}
        widths = ["+".join(signs.get(role, "1") for role in part) for part in self.roles_by_part]
        widths = [each.replace("4+1+C", "5+C").replace("4+1+1", "6") for each in widths]
        return " ".join(f"[B,{each},N]" if self.channel_axis == 1 else f"[B,N,{each}]" for each in widths)

    @property
    def usual_preprocess(self) -> Preprocess:
        return PRESETS[self.preprocess] if isinstance(self.preprocess, str) else self.preprocess

    @property
    def summary(self) -> str:
        """What sets it apart from others of the same shape."""
        if self.has_grid:
            return f"{'corners' if self.corners else 'centres'} at {self.box_formulas[0]}"
        rule = "" if self.scores in (None, "probabilities") else f", {self.scores}"
        return self.pattern + rule + (", no NMS" if self.one_to_one else "")

    @property
    def output_names(self) -> list[str]:
        return [*(name for names in self.outputs for name in names), *filter(None, [self.prototypes])]

    def with_classes(self, classes: int) -> "Head":
        """For a family of one tensor that leaves nothing else open."""
        return Head.model_validate({**dict(self), "classes": classes})

    def changed(self, **changes: Any) -> Self:
        return self.model_validate({**dict(self), **changes})


class Head(Family):
    """A family as one model has it. Its outputs join into a table of [channels,N], or [N,channels]."""

    layout: Layout
    classes: int = Field(ge=1, le=MOST_CLASSES)
    bins: Count = 1
    scores: Literal["probabilities", "sigmoid", "softmax"] = "probabilities"
    axes: tuple[Axes, ...] = ()  # of each part; none where the only output is the table

    @model_validator(mode="after")
    def _settled(self) -> Self:
        faults = (
            self.has_grid and not self.strides,
            "anchor" in self.uses and not self.anchors,
            "keypoints" in self.roles and not (self.keypoints and self.keypoint_values),
            "mask" in self.roles and not self.mask_coefficients,
            len(self.axes) != len(self.parts) and (bool(self.axes) or len(self.parts) > 1),
            self.background == -1,
        )
        if any(faults):
            raise ValueError("should give every count that its parts and formulas need")
        return self

    @property
    def widths(self) -> dict[Role, int]:
        """In the table's order."""
        many = {
            "box": BOX_CHANNELS * self.bins,
            "classes": self.classes,
            "mask": self.mask_coefficients or 0,
            "keypoints": (self.keypoints or 0) * (self.keypoint_values or 0),
        }
        roles = self.roles
        return {role: many.get(role, 1) for role in ROLES if role in roles}

    @property
    def object_classes(self) -> int:
        return self.classes - (self.background is not None)

    @property
    def channels(self) -> int:
        return sum(self.widths.values())

    def span(self, *roles: Role) -> slice:
        """The table's channels, from the first of these roles that it has to the last."""
        widths = self.widths
        ends = dict(zip(widths, accumulate(widths.values()), strict=True))
        own = [role for role in widths if role in roles]
        return slice(ends[own[0]] - widths[own[0]], ends[own[-1]])

    @property
    def extras(self) -> ExtraShapes:
        shapes: dict[Role, tuple[Any, tuple[Any, ...]]] = {
            "mask": ("mask_coefficients", (self.mask_coefficients,)),
            "keypoints": ("keypoints", (self.keypoints, self.keypoint_values)),
            "angle": ("angles", ()),
        }
        return dict(shapes[role] for role in self.widths if role in shapes)

    @property
    def extra_channels(self) -> int:
        return sum(map(math.prod, self.extras.values()))

    @property
    def is_plain(self) -> bool:
        """One tensor of pixel centres and sizes, and probabilities. Every runtime decodes it alike."""
        how = (self.centre, self.size, self.bins, self.scores, self.powers, self.background)
        return how == ("t", "t", 1, "probabilities", (1, 1), None) and self.parts in (
            ("box classes",),
            ("box objectness classes",),
        )

    @property
    def is_batched(self) -> bool:
        return all(axes.startswith("B") for axes in self.axes)

    def as_one_table(self, name: str) -> "Head":
        """The same decoding, of a tensor that holds the joined table."""
        return self.changed(parts=[" ".join(self.widths)], outputs=[[name]], axes=(), prototypes=None)

    @property
    def anchors_per_cell(self) -> list[int]:
        return [len(level) for level in self.anchors] or [self.per_cell or 1] * len(self.strides)

    def anchors_by_level(self, size: Size) -> list[int]:
        return [
            math.prod(cells_of(size, stride, self.rounding)) * count
            for stride, count in zip(self.strides, self.anchors_per_cell, strict=True)
        ]


def cells_of(size: Size, stride: int, rounding: str) -> Size:
    slack = stride - 1 if rounding == "up" else 0
    return (size[0] + slack) // stride, (size[1] + slack) // stride
