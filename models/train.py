"""Trains the reference detector from scratch: `python -m models.train`."""

import io
import zipfile
from pathlib import Path

import click
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from models.detector import DISTANCE_BINS, Detector, Prediction
from models.scenes import NAMES, Scene, make_scene

BATCH = 16
CELLS_PER_OBJECT = 8  # several cells answer for one object, which is why the model needs NMS


def overlap_and_enclosure(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """IoU and generalised IoU of xyxy boxes, broadcast over the leading axes."""
    (a_low, a_high), (b_low, b_high) = a.chunk(2, -1), b.chunk(2, -1)
    shared = (a_high.minimum(b_high) - a_low.maximum(b_low)).relu().prod(-1)
    union = (a_high - a_low).prod(-1) + (b_high - b_low).prod(-1) - shared
    hull = (a_high.maximum(b_high) - a_low.minimum(b_low)).prod(-1)
    return shared / union, shared / union - (hull - union) / hull


@torch.no_grad()
def assign(prediction: Prediction, index: int, scene: Scene) -> tuple[Tensor, Tensor]:
    """Each cell's target scores [C,N] and box [N,4]. An object takes the cells that fit it best."""
    scores, boxes = prediction.class_logits[index].sigmoid(), prediction.boxes_xyxy[index].T
    wanted_scores = torch.zeros_like(scores)
    if not len(scene.classes):
        return wanted_scores, boxes
    truth, classes = torch.from_numpy(scene.boxes_xyxy)[:, None], torch.from_numpy(scene.classes)
    centres = prediction.centres.T
    reach = torch.cat([centres - truth[..., :2], truth[..., 2:] - centres], -1) / prediction.strides[:, None]
    # The small margin gives a cell even to an object that lies between cell centres.
    reachable = (reach.amin(-1) > -0.1) & (reach.amax(-1) < DISTANCE_BINS - 1)
    iou = overlap_and_enclosure(truth, boxes)[0]
    fitness = scores[classes].sqrt() * iou**4 * reachable
    chosen = reachable & (fitness >= fitness.topk(CELLS_PER_OBJECT).values[:, -1:])
    owner = (iou * chosen).argmax(0)
    chosen &= owner == torch.arange(len(classes))[:, None]
    fitness = fitness * chosen
    quality = fitness / fitness.amax(1, True).clamp(min=1e-30) * (iou * chosen).amax(1, True)
    wanted_scores[classes[owner], torch.arange(len(owner))] = quality.amax(0)
    return wanted_scores, truth[owner, 0]


def loss(prediction: Prediction, scenes: list[Scene]) -> Tensor:
    targets = [assign(prediction, index, scene) for index, scene in enumerate(scenes)]
    wanted_scores, wanted_boxes = (torch.stack(part) for part in zip(*targets, strict=True))
    image, cell = wanted_scores.amax(1).nonzero(as_tuple=True)
    weight, truth = wanted_scores.amax(1)[image, cell], wanted_boxes[image, cell]

    class_loss = functional.binary_cross_entropy_with_logits(
        prediction.class_logits, wanted_scores, reduction="sum"
    )
    box_loss = 1 - overlap_and_enclosure(prediction.boxes_xyxy[image, :, cell], truth)[1]
    centres = prediction.centres.T[cell]
    distances = (
        torch.cat([centres - truth[:, :2], truth[:, 2:] - centres], 1) / prediction.strides[cell, None]
    )
    two_nearest_bins = (1 - (distances.relu()[..., None] - torch.arange(DISTANCE_BINS)).abs()).relu()
    log_bins = prediction.bin_logits[image, :, :, cell].log_softmax(-1)
    bin_loss = -(two_nearest_bins * log_bins).sum(-1).mean(-1)
    return (class_loss + (weight * (5 * box_loss + bin_loss)).sum()) / weight.sum().clamp(min=1)


def train(steps: int, seed: int) -> Detector:
    torch.manual_seed(seed)
    rng = np.random.default_rng(seed)
    model = Detector(len(NAMES))
    for name, parameter in model.class_branches.named_parameters():
        if name.endswith(".2.bias"):
            nn.init.constant_(parameter, -5)  # nearly every cell is background
    optimiser = torch.optim.AdamW(model.parameters(), weight_decay=0.02)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 5e-3, total_steps=steps, pct_start=0.1)
    for step in range(steps):
        scenes = [make_scene(rng) for _ in range(BATCH)]
        images = torch.from_numpy(np.stack([scene.image_rgb for scene in scenes])).permute(0, 3, 1, 2) / 255
        total = loss(model.predict(images), scenes)
        optimiser.zero_grad()
        torch.autograd.backward(total)
        nn.utils.clip_grad_norm_(model.parameters(), 10)
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            click.echo(f"step {step}/{steps}: loss {total.item():.3f}", err=True)
    return model


def save_small(state: dict[str, torch.Tensor], path: Path) -> None:
    """In half precision, as views of one tensor, and with the archive's members compressed."""
    floats = {name: value for name, value in state.items() if value.is_floating_point()}
    flat = torch.cat([each.half().flatten() for each in floats.values()])
    parts = torch.split(flat, [each.numel() for each in floats.values()])
    plain = io.BytesIO()
    torch.save(
        state | {name: part.view(floats[name].shape) for name, part in zip(floats, parts, strict=True)}, plain
    )
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w") as archive:
        for member in source.infolist():
            archive.writestr(zipfile.ZipInfo(member.filename), source.read(member), zipfile.ZIP_DEFLATED, 9)


@click.command()
@click.option("--steps", default=5000, show_default=True)
@click.option("--seed", default=0, show_default=True)
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), default=Path(__file__).with_name("weights.pt")
)
def main(steps: int, seed: int, output: Path) -> None:
    """Train on freshly generated scenes and save the state dict in half precision."""
    torch.set_num_threads(1)  # the order of sums, and so the result, depends on the thread count
    save_small(train(steps, seed).state_dict(), output)


if __name__ == "__main__":
    main()
