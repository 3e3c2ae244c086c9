"""How a picture becomes a network's input tensor."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveFloat

from deploytool.spec.frozen import Frozen, as_flags

ChannelOrder = Literal["rgb", "bgr"]


def _for_each_channel(given: Any) -> Any:
    values = given if isinstance(given, list | tuple) else str(given).split(",")
    return [*values] * 3 if len(values) == 1 else values


class Preprocess(Frozen):
    """Resize with OpenCV, then (pixel - mean) / std on the 0..255 scale, in the order of `channels`."""

    resize: Literal["letterbox", "top-left", "stretch"] = "letterbox"
    pad: int = Field(default=114, ge=0, le=255)
    channels: ChannelOrder = "rgb"
    mean: Annotated[tuple[float, float, float], BeforeValidator(_for_each_channel)] = (0.0, 0.0, 0.0)
    std: Annotated[tuple[PositiveFloat, PositiveFloat, PositiveFloat], BeforeValidator(_for_each_channel)] = (
        255.0,
        255.0,
        255.0,
    )
    interpolation: Literal["linear", "cubic", "area"] = "linear"
    margin: int = Field(default=0, ge=0, le=256)  # pixels of each side that the picture leaves free
    truncate: bool = False  # a resized side, instead of rounding it

    def agrees_with(self, other: "Preprocess") -> bool:
        """One pixel more or less on a side is the same to a model."""
        return self.model_copy(update={"truncate": other.truncate}) == other

    @property
    def options(self) -> dict[str, Any]:
        """The fewest that ask for it."""

        def beyond(preset: str) -> dict[str, Any]:
            return {name: value for name, value in self if value != getattr(PRESETS[preset], name)}

        nearest = min(PRESETS, key=lambda name: len(beyond(name)))
        return {"preprocess": nearest, **beyond(nearest)}

    @property
    def flags(self) -> str:
        return as_flags(
            {
                name: _triple(each, ",") if isinstance(each, tuple) else each
                for name, each in self.options.items()
            }
        )

    def __str__(self) -> str:
        words = [
            self.resize,
            *([] if self.resize == "stretch" else [f"pad {self.pad}"]),
            *([f"margin {self.margin}"] if self.margin else []),
            *(["truncated"] if self.truncate else []),
            *([] if self.interpolation == "linear" else [self.interpolation]),
        ]
        centred = f"(x - {_triple(self.mean, '/')})" if any(self.mean) else "x"
        return f"{', '.join(words)}, {self.channels.upper()}, {centred} / {_triple(self.std, '/')}"


def _triple(values: tuple[float, ...], separator: str) -> str:
    return separator.join(f"{value:g}" for value in (values[:1] if len(set(values)) == 1 else values))


_MEAN, _STD = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)
PRESETS = {
    "yolo": Preprocess(),
    "yolox": Preprocess(resize="top-left", channels="bgr", std=(1, 1, 1)),
    "stretch": Preprocess(resize="stretch"),
    "imagenet": Preprocess(resize="stretch", mean=_MEAN, std=_STD),
    "yolo-nas": Preprocess(margin=4),
    "ppyoloe-plus": Preprocess(resize="stretch", interpolation="cubic"),
    "damo-yolo": Preprocess(resize="stretch", std=(1, 1, 1)),
    "rtmdet": Preprocess(resize="top-left", channels="bgr", mean=_MEAN[::-1], std=_STD[::-1]),
    "nanodet": Preprocess(resize="stretch", channels="bgr", mean=_MEAN[::-1], std=_STD[::-1]),
    "ssd": Preprocess(resize="stretch", mean=(127, 127, 127), std=(128, 128, 128)),
    "scrfd": Preprocess(resize="top-left", pad=0, mean=(127.5, 127.5, 127.5), std=(128, 128, 128)),
    "yunet": Preprocess(resize="top-left", pad=0, channels="bgr", std=(1, 1, 1)),
    "retinaface": Preprocess(resize="top-left", pad=0, channels="bgr", mean=(104, 117, 123), std=(1, 1, 1)),
}


def _known(name: str) -> str:
    if name not in PRESETS:
        raise ValueError(f"should be one of {', '.join(PRESETS)}")
    return name


PresetName = Annotated[str, AfterValidator(_known)]
