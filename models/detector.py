"""A small detector with a YOLOv8-style head. Like most exported detectors, it has no NMS."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

STRIDES = (8, 16, 32)
DISTANCE_BINS = 8


class Prediction(NamedTuple):
    """What the head says for each of N cells, finest stride first."""

    class_logits: Tensor  # [B,C,N]
    bin_logits: Tensor  # [B,4,bins,N]: distance to the left, top, right and bottom side
    boxes_xyxy: Tensor  # [B,4,N], pixels
    centres: Tensor  # [2,N], pixels
    strides: Tensor  # [N]


def conv(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(),
    )


class Stage(nn.Module):
    """Halves the resolution, then refines it with a residual convolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.down = conv(inputs, outputs, stride=2)
        self.refine = conv(outputs, outputs)

    def forward(self, features: Tensor) -> Tensor:
        smaller: Tensor = self.down(features)
        refined: Tensor = self.refine(smaller)
        return smaller + refined


class Detector(nn.Module):
    """RGB in 0..1, [B,3,H,W] with sides a multiple of 32, to [B,4+C,N]: cxcywh, probabilities."""

    def __init__(self, classes: int = 3) -> None:
        super().__init__()
        widths, neck, branch = (32, 48, 64), 32, 24
        self.stem = nn.Sequential(conv(3, 12, stride=2), Stage(12, 20))
        self.stages = nn.ModuleList(map(Stage, (20, *widths[:-1]), widths))
        self.laterals = nn.ModuleList(conv(width, neck, kernel=1) for width in widths)

        def branches(outputs: int) -> nn.ModuleList:
            return nn.ModuleList(
                nn.Sequential(conv(neck, branch), conv(branch, branch), nn.Conv2d(branch, outputs, 1))
                for _ in STRIDES
            )

        self.box_branches = branches(4 * DISTANCE_BINS)
        self.class_branches = branches(classes)

    def pyramid(self, images: Tensor) -> list[Tensor]:
        features, levels = self.stem(images), []
        for stage, lateral in zip(self.stages, self.laterals, strict=True):
            features = stage(features)
            levels.append(lateral(features))
        for finer in (1, 0):
            levels[finer] = levels[finer] + functional.interpolate(levels[finer + 1], scale_factor=2.0)
        return levels

    def predict(self, images: Tensor) -> Prediction:
        levels = self.pyramid(images)

        def per_cell(branches: nn.ModuleList) -> Tensor:
            return torch.cat([branches[i](level).flatten(2) for i, level in enumerate(levels)], 2)

        grids = [cell_grid(level, stride) for level, stride in zip(levels, STRIDES, strict=True)]
        grid = torch.cat(grids, 1)
        centres, strides = grid[:2], grid[2]
        bin_logits = per_cell(self.box_branches).reshape(images.shape[0], 4, DISTANCE_BINS, -1)
        bins = torch.arange(DISTANCE_BINS, dtype=images.dtype, device=images.device)
        distances = (bin_logits.softmax(2) * bins[:, None]).sum(2) * strides
        boxes_xyxy = torch.cat([centres - distances[:, :2], centres + distances[:, 2:]], 1)
        return Prediction(per_cell(self.class_branches), bin_logits, boxes_xyxy, centres, strides)

    def forward(self, images: Tensor) -> Tensor:
        prediction = self.predict(images)
        low, high = prediction.boxes_xyxy[:, :2], prediction.boxes_xyxy[:, 2:]
        return torch.cat([(low + high) / 2, high - low, prediction.class_logits.sigmoid()], 1)


def cell_grid(level: Tensor, stride: int) -> Tensor:
    """[3,H*W]: the x and y of each cell's centre in pixels, and its stride."""
    rows, columns = (
        (torch.arange(side, dtype=level.dtype, device=level.device) + 0.5) * stride
        for side in level.shape[2:]
    )
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack([x, y, torch.full_like(x, stride)]).flatten(1)
