"""`fuse` beside ensemble-boxes, from files to a file. It runs among the peers."""

import json
import sys
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from ensemble_boxes import weighted_boxes_fusion

import deploytool

SCALE = 4096  # it takes coordinates up to 1


def by_peer(paths: list[Path], output: Path) -> None:
    images: dict[int, list[list[Any]]] = defaultdict(lambda: [[] for _ in paths])
    for model, path in enumerate(paths):
        for row in json.loads(path.read_text()):
            images[row["image_id"]][model].append([*row["bbox"], row["score"], row["category_id"]])
    rows = []
    for id_, models in images.items():
        tables = [np.reshape(each, (-1, 6)) for each in models]
        corners = [np.hstack([each[:, :2], each[:, :2] + each[:, 2:4]]) / SCALE for each in tables]
        boxes, scores, kinds = weighted_boxes_fusion(
            corners, [each[:, 4] for each in tables], [each[:, 5] for each in tables]
        )
        boxes[:, 2:] -= boxes[:, :2]
        rows += [
            {"image_id": id_, "category_id": int(kind), "bbox": box, "score": score}
            for box, score, kind in zip(
                (boxes * SCALE).tolist(), scores.tolist(), kinds.tolist(), strict=True
            )
        ]
    output.write_text(json.dumps(rows))


def main(model: Path, images: Path, folder: Path) -> None:
    warnings.simplefilter("ignore")
    for conf in (0.25, 0.001):
        paths = [folder / f"{resize}.json" for resize in ("letterbox", "top-left", "stretch")]
        for path in paths:
            deploytool.save_predictions(deploytool.predict(model, images, conf=conf, resize=path.stem), path)
        times = np.zeros((5, 2))
        for turn, side in np.ndindex(times.shape):
            start = time.perf_counter()
            (by_peer if side else deploytool.fuse)(paths, folder / f"fused-{side}.json")
            times[turn, side] = time.perf_counter() - start
        ours, theirs = np.median(times, axis=0)
        print(f"fuse at --conf {conf}: {ours:.3f} s, ensemble-boxes {theirs:.3f} s, {theirs / ours:.1f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(sys.argv[1]), Path(sys.argv[2]), Path(name))
