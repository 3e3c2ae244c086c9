"""A made-up table for any head, to try post-processing on."""

import numpy as np

from deploytool.boxes.geometry import Floats
from deploytool.spec.head import BOX_CHANNELS, SCORING, Head

CROWD = 400
FAINT = 1e-6  # a probability whose logit is finite


def crowded_head(head: Head, conf: float, anchors: int) -> Floats:
    """An empty image, then one with clusters of boxes whose scores lie on both sides of `conf`."""
    rng, count = np.random.default_rng(0), min(anchors, CROWD)
    crowd = rng.uniform(0, 1, (2, head.channels, count)).astype(np.float32)
    crowd[:, head.span("box")] = _boxes(head, count, rng)
    crowd[:, head.span(*SCORING)] = 0
    if head.objectness:
        crowd[1, head.span("objectness")] = 1
    for kinds in rng.choice([0, head.classes // 2, head.classes - 1], (2, count)):
        scores = np.clip(conf + (1 - conf) * rng.uniform(-0.3, 1, count), 0, 1)
        if "label" in head.roles:
            crowd[:, head.span("label")], crowd[1, head.span("score")] = kinds, scores
        else:
            crowd[1, head.span("classes").start + kinds, np.arange(count)] = scores
    if head.powers[1] == 0:
        crowd[1, head.span("objectness")] = scores
    # One more anchor stands for all that lie beyond the crowd.
    channels = np.pad(crowd, [(0, 0), (0, 0), (0, 1)])
    if head.scores != "probabilities":
        values = np.clip(channels[:, head.span(*SCORING)], FAINT, 1 - FAINT)
        if head.background is not None and "classes" in head.roles:
            values[:, head.objectness + head.background] = 0.5
        channels[:, head.span(*SCORING)] = np.log(values / (1 - values))
    table = np.moveaxis(channels, 1, head.channel_axis)
    return table.take(np.minimum(np.arange(anchors), count), axis=3 - head.channel_axis)


def _boxes(head: Head, count: int, rng: np.random.Generator) -> Floats:
    """Neighbours overlap: in clusters, or on a grid by being a few cells wide."""
    if head.has_grid:
        return rng.uniform(0.5, 2.5, (BOX_CHANNELS * head.bins, count)).astype(np.float32)
    clusters = rng.uniform(30, 200, (BOX_CHANNELS, 12))
    boxes = clusters[:, rng.integers(12, size=count)] + rng.uniform(-12, 12, (BOX_CHANNELS, count))
    if head.corners:
        boxes[2:] += boxes[:2]
    return np.repeat(boxes / (400 if head.needs_size else 1), head.bins, axis=0).astype(np.float32)
