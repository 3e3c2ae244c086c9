"""Generated scenes of coloured shapes, with loose, crowded and tiny objects, and their labels."""

import json
from dataclasses import dataclass
from pathlib import Path

import click
import cv2
import numpy as np
from numpy.typing import NDArray

NAMES = ("circle", "square", "triangle")
SIDE = 256
SUBPIXEL_BITS = 4
MAX_HIDDEN = 0.45  # more than this and nobody could tell the shape


@dataclass(frozen=True)
class Scene:
    image_rgb: NDArray[np.uint8]
    boxes_xyxy: NDArray[np.float32]
    classes: NDArray[np.int64]


def make_scene(rng: np.random.Generator) -> Scene:
    tint = rng.uniform(0, 110, (4, 4, 3)).astype(np.uint8)
    image = cv2.resize(tint, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC)
    boxes = without_hidden(propose_boxes(rng))
    classes = rng.integers(len(NAMES), size=len(boxes))
    for box, kind in zip(boxes, classes, strict=True):
        corners = np.round((outline(NAMES[kind], box) - 0.5) * 2**SUBPIXEL_BITS).astype(np.int32)
        colour = rng.permutation([rng.uniform(170, 255), rng.uniform(60, 255), rng.uniform(0, 255)])
        cv2.fillPoly(image, [corners], colour.tolist(), cv2.LINE_AA, SUBPIXEL_BITS)
        if box[2] - box[0] > 14:
            cv2.polylines(image, [corners], True, (20, 20, 20), 1, cv2.LINE_AA, SUBPIXEL_BITS)
    noise = rng.integers(-6, 7, image.shape, dtype=np.int16)
    return Scene(np.clip(image + noise, 0, 255).astype(np.uint8), boxes, classes)


def propose_boxes(rng: np.random.Generator) -> NDArray[np.float32]:
    loose, crowded, tiny = rng.integers(0, 5), rng.choice([0, 5, 9]), rng.choice([0, 3, 7])
    member = rng.uniform(20, 44)
    sizes = np.concatenate(
        [
            np.exp(rng.uniform(np.log(18), np.log(130), loose)),
            member * rng.uniform(0.85, 1.15, crowded),
            rng.uniform(7, 12, tiny),
        ]
    )
    centres = rng.uniform(0, SIDE, (len(sizes), 2))
    centres[loose : loose + crowded] = rng.normal(rng.uniform(60, SIDE - 60, 2), member * 0.8, (crowded, 2))
    halves = sizes[:, None] * rng.uniform(0.45, 0.55, (len(sizes), 2))
    centres = np.clip(centres, halves, SIDE - halves)
    largest_first = np.argsort(-sizes)
    return np.hstack([centres - halves, centres + halves])[largest_first].astype(np.float32)


def without_hidden(boxes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Drops each box that those drawn after it would mostly cover."""
    covered = np.zeros((SIDE, SIDE), bool)
    visible = np.zeros(len(boxes), bool)
    for index in reversed(range(len(boxes))):
        left, top, right, bottom = boxes[index].round().astype(int)
        region = covered[top:bottom, left:right]
        if region.mean() <= MAX_HIDDEN:
            visible[index] = region[:] = True
    return boxes[visible]


def outline(name: str, box: NDArray[np.float32]) -> NDArray[np.float64]:
    turn = np.linspace(0, 2 * np.pi, 40, endpoint=False)
    unit = {
        "circle": (np.stack([np.cos(turn), np.sin(turn)], 1) + 1) / 2,
        "square": np.array([[0.0, 0], [1, 0], [1, 1], [0, 1]]),
        "triangle": np.array([[0.5, 0], [1, 1], [0, 1]]),
    }[name]
    return np.asarray(box[:2] + unit * (box[2:] - box[:2]), np.float64)


def write_scenes(folder: Path, count: int, seed: int) -> None:
    """Writes PNG files and their COCO labels, `instances.json`."""
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    images: list[dict[str, object]] = []
    annotations: list[dict[str, object]] = []
    for image_id in range(1, count + 1):
        scene, name = make_scene(rng), f"{image_id:06d}.png"
        (folder / name).write_bytes(cv2.imencode(".png", scene.image_rgb[..., ::-1])[1].tobytes())
        images.append({"id": image_id, "file_name": name, "width": SIDE, "height": SIDE})
        for box, kind in zip(scene.boxes_xyxy.tolist(), scene.classes.tolist(), strict=True):
            width, height = box[2] - box[0], box[3] - box[1]
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": kind,
                    "bbox": [round(value, 2) for value in (*box[:2], width, height)],
                    "area": round(width * height, 2),
                    "iscrowd": 0,
                }
            )
    categories = [{"id": index, "name": name} for index, name in enumerate(NAMES)]
    labels = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "instances.json").write_text(json.dumps(labels))


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option("--count", default=32, show_default=True)
@click.option("--seed", default=1, show_default=True, help="Training uses seed 0.")
def main(folder: Path, count: int, seed: int) -> None:
    """Write labelled scenes to FOLDER."""
    write_scenes(folder, count, seed)


if __name__ == "__main__":
    main()
