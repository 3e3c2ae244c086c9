from functools import cache

import cv2
import numpy as np
import pytest
import torch

from models.scenes import write_scenes


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, count=8, seed=1)
    return folder


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory, scenes):
    """A model of Ultralytics', by the name of its description."""
    from benchmarks.untrained import awakened

    pixels = np.stack([cv2.imread(str(path))[..., ::-1] for path in sorted(scenes.glob("*.png"))])

    @cache
    def checkpoint(name, share=0.01):
        path = tmp_path_factory.mktemp("yolo") / f"{name}.pt"
        awakened(name, torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255, share).save(path)
        return path

    return checkpoint
