"""`fuse`, on cases worked by hand. tests/peers compares it with ensemble-boxes."""

import json

import pytest


def row(left, score, image=1, category=7, **more):
    return {"image_id": image, "category_id": category, "bbox": [left, 0, 100, 100], "score": score, **more}


@pytest.fixture
def fuse(cli, tmp_path):
    def run(*files, flags=(), output="out.json"):
        paths = [tmp_path / f"{place}.json" for place in range(len(files))]
        for path, rows in zip(paths, files, strict=True):
            path.write_text(json.dumps(rows), "utf-8-sig")
        outcome = cli("fuse", *paths, "-o", tmp_path / output, *flags)
        return outcome if outcome.status else (json.loads((tmp_path / output).read_text()), outcome.out)

    return run


def test_boxes_move_to_their_weighted_mean_and_lone_ones_lose_score(fuse):
    first = [row(0, 0.9), row(500, 0.6), row(0, 0.3, image=2, keypoints=[1, 2, 2])]
    second = [row(10, 0.6, image="1", category="7"), row(0, 0.3, category=8), row(0, 0)]
    fused, report = fuse(first, second, flags=["--weights", "2,1"])
    expected = [row(2.5, 0.8), row(500, 0.4), row(0, 0.1, category=8), row(0, 0.2, image=2)]
    assert fused == [each | {"score": pytest.approx(each["score"])} for each in expected]
    assert "masks or keypoints" in report
    assert len(fuse(first, second, flags=["--iou", 0.9, "--min-score", 0.6])[0]) == 3


def test_a_pipeline_s_config_does_not_reach_it(fuse, tmp_path):
    (tmp_path / "c.toml").write_text('iou = 0.9\nweights = "w.pt"\n[fuse]\nscoring = "max"')
    assert fuse([row(0, 0.8)], [row(10, 0.8)], flags=["--config", tmp_path / "c.toml"])[0] == [row(5, 0.8)]


def test_empty_results(fuse):
    assert fuse([], [])[0] == []
    assert fuse([], [row(0, 0.8)])[0] == [row(0, 0.4)]


def test_bad_input(fuse):
    many = [row(0, 0.9, image=id_) for id_ in range(12)]
    assert fuse(many, [each | {"category_id": 6} for each in many]).refused(
        "number their categories differently"
    )
    assert fuse(many, [each | {"image_id": f"{each['image_id']}.jpg"} for each in many]).refused(
        "no image_id in common"
    )
    assert fuse(many, [row(0, float("nan"))]).refused("1.json", "[0].score")
    assert fuse(many, [row(0, 0.5)] * 20_000).refused("20000 boxes")
    for weights in ("1", "1,0", "1,nan"):
        assert fuse(many, many, flags=["--weights", weights]).refused("each of the 2 files")
    assert fuse(many, many, output="1.json").refused("overwrite an input")
    assert fuse(many, many, output="model.onnx").refused(".json")
