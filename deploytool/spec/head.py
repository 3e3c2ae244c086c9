"""How a raw output tensor holds boxes and scores."""

from typing import Literal

from pydantic import Field

from deploytool.spec.frozen import Frozen

BOX_CHANNELS = 4


class Family(Frozen):
    """Per anchor: a box as pixel cxcywh, perhaps an objectness, then a probability per class."""

    name: str
    layout: Literal["channels-first", "channels-last"]
    objectness: bool

    @property
    def channel_axis(self) -> int:
        return 1 if self.layout == "channels-first" else 2

    @property
    def first_class_channel(self) -> int:
        return BOX_CHANNELS + self.objectness

    @property
    def pattern(self) -> str:
        channels = f"{self.first_class_channel}+C"
        return f"[B,{channels},N]" if self.channel_axis == 1 else f"[B,N,{channels}]"

    def fit(self, shape: tuple[int, ...]) -> "Head | None":
        """The head of this family that has the given output shape, if there is one."""
        if len(shape) != 3 or 0 in shape or shape[self.channel_axis] <= self.first_class_channel:
            return None
        classes = shape[self.channel_axis] - self.first_class_channel
        return Head(name=self.name, layout=self.layout, objectness=self.objectness, classes=classes)


class Head(Family):
    classes: int = Field(ge=1)

    @property
    def channels(self) -> int:
        return self.first_class_channel + self.classes
