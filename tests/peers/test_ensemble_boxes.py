import json

import numpy as np
import pytest
from ensemble_boxes import weighted_boxes_fusion

import deploytool


@pytest.mark.parametrize("scoring", ["avg", "max", "box-and-model-avg", "absent-model-aware-avg"])
@pytest.mark.parametrize(
    ("weights", "iou", "floor"), [(None, 0.55, 0), ([2, 1, 0.5], 0.4, 0.2), ([1, 3], 0.7, 0)]
)
def test_fuse_agrees(scoring, weights, iou, floor, tmp_path):
    rng, images = np.random.default_rng(len(scoring)), []
    for _ in range(12):
        objects, kinds = rng.uniform([50, 50, 60, 60], [500, 500, 300, 300], (9, 4)), rng.integers(1, 4, 9)
        picks = [rng.integers(9, size=rng.choice([0, 8, 40])) for _ in weights or range(3)]
        images.append(
            [
                (objects[each] + rng.normal(0, 9, (len(each), 4)), rng.random(len(each)), kinds[each])
                for each in picks
            ]
        )
    paths = [tmp_path / f"{model}.json" for model in range(len(images[0]))]
    for model, path in enumerate(paths):
        rows = [
            {"image_id": id_, "bbox": box, "score": score, "category_id": kind}
            for id_, image in enumerate(images)
            for box, score, kind in zip(*(each.tolist() for each in image[model]), strict=True)
        ]
        path.write_text(json.dumps(rows))
    done = deploytool.fuse(
        paths, tmp_path / "out.json", weights=weights, iou=iou, min_score=floor, scoring=scoring
    )
    assert done.boxes < 0.7 * sum(each.used for each in done.members)

    fused = json.loads(done.path.read_text())
    for id_, image in enumerate(images):
        boxes, scores, kinds = zip(*image, strict=True)
        corners = [np.hstack([each[:, :2], each[:, :2] + each[:, 2:]]) / 1000 for each in boxes]
        boxes, scores, kinds = weighted_boxes_fusion(
            corners, scores, kinds, weights, iou, floor, scoring.replace("-", "_")
        )
        expected = np.column_stack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2], scores, kinds])
        ours = [
            [*np.divide(each["bbox"], 1000), each["score"], each["category_id"]]
            for each in fused
            if each["image_id"] == id_
        ]
        np.testing.assert_allclose(np.reshape(ours, (-1, 6)), expected, atol=1e-6)
