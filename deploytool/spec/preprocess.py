"""How a picture becomes a network's input tensor."""

from typing import Literal

from pydantic import Field, PositiveFloat

from deploytool.spec.frozen import Frozen


class Preprocess(Frozen):
    """Resize with OpenCV's linear filter, then (pixel - mean) / std on the 0..255 scale."""

    resize: Literal["letterbox", "top-left", "stretch"] = "letterbox"
    pad: int = Field(default=114, ge=0, le=255)
    channels: Literal["rgb", "bgr"] = "rgb"
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0)
    std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (255.0, 255.0, 255.0)

    @property
    def preset(self) -> str | None:
        return next((name for name, preset in PRESETS.items() if preset == self), None)

    def __str__(self) -> str:
        def triple(values: tuple[float, ...]) -> str:
            return "/".join(f"{value:g}" for value in (values[:1] if len(set(values)) == 1 else values))

        resize = "stretch" if self.resize == "stretch" else f"{self.resize}, pad {self.pad}"
        centred = f"(x - {triple(self.mean)})" if any(self.mean) else "x"
        return f"{resize}, {self.channels.upper()}, {centred} / {triple(self.std)}"


PRESETS = {
    "yolo": Preprocess(),
    "yolox": Preprocess(resize="top-left", channels="bgr", std=(1, 1, 1)),
    "stretch": Preprocess(resize="stretch"),
    "imagenet": Preprocess(resize="stretch", mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375)),
}
