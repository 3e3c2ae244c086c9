import numpy as np
import torch

from deploytool.boxes.geometry import iou, sides
from models.scenes import make_scene
from models.train import train


def test_scenes_have_tiny_and_crowded_objects():
    rng = np.random.default_rng(0)
    scenes = [make_scene(rng).boxes_xyxy for _ in range(40)]
    assert sum((sides(boxes).max(1) < 12).sum() for boxes in scenes) > 40
    assert sum((np.triu(iou(boxes[:, None], boxes), 1) > 0.15).sum() for boxes in scenes) > 20


def test_training_follows_its_seed():
    first, again, other = (train(steps=3, seed=seed).stem[0][0].weight for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
