"""Makes the pictures in docs/ again: `.venv/bin/python -m scripts.pictures`."""

import tempfile
from pathlib import Path

import cv2
import numpy as np

import deploytool
from deploytool.data.decoding import read_bgr
from deploytool.data.pixels import Pixels
from deploytool.reports.pictures import captioned
from deploytool.spec.options import Options
from models.scenes import NAMES, write_scenes

DETECTOR, WEIGHTS = "models/detector.py:Detector", "models/weights.pt"
SCENE = 251  # one with two neighbours of the same class
METHODS: dict[str, Options] = {
    "--nms hard --iou 0.25": {"iou": 0.25},
    "--nms diou --iou 0.25": {"nms": "diou", "iou": 0.25},
    "--nms soft-linear --iou 0.25": {"nms": "soft-linear", "iou": 0.25},
    "--nms soft-gaussian": {"nms": "soft-gaussian"},
}


def drawn(scene: Path, options: Options, with_before: bool = False) -> tuple[Pixels, int]:
    """What an export with these options finds in the scene, and how many boxes that is."""
    folder = scene.parent / "drawn"
    settings = options | Options(weights=WEIGHTS, input_shape=[256], names=NAMES)
    model = deploytool.export(DETECTOR, folder / "model.onnx", **settings).path
    if with_before:
        found = deploytool.predict(model, scene, before=DETECTOR, weights=WEIGHTS)
    else:
        found = deploytool.predict(model, scene)
    deploytool.save_predictions(found, folder, "images")
    return read_bgr(folder / scene.name), len(found.images[0].detections)


def save(name: str, pixels: Pixels) -> None:
    cv2.imwrite(f"docs/{name}.webp", pixels, [cv2.IMWRITE_WEBP_QUALITY, 35])


def main() -> None:
    with tempfile.TemporaryDirectory() as temporary:
        scenes = Path(temporary)
        write_scenes(scenes, count=4, seed=1)
        save("before-after", drawn(scenes / "000004.png", {}, with_before=True)[0])
        write_scenes(scenes, count=SCENE, seed=2)
        panels = []
        for title, options in METHODS.items():
            pixels, boxes = drawn(scenes / f"{SCENE:06d}.png", options)
            panels.append(
                np.pad(captioned(pixels, title, boxes), ((0, 0), (4, 4), (0, 0)), constant_values=255)
            )
        save("methods", np.vstack([np.hstack(panels[:2]), np.hstack(panels[2:])]))


if __name__ == "__main__":
    main()
