"""Ultralytics' models from their descriptions, made to behave enough like trained ones."""

import importlib
from typing import Any

import torch


def awakened(name: str, images: torch.Tensor, share: float) -> Any:
    """With its statistics set from the images, and about that share of their anchors above 0.25."""
    torch.manual_seed(0)
    yolo = importlib.import_module("ultralytics").YOLO(f"{name}.yaml")
    network, head = yolo.model, yolo.model.model[-1]
    with torch.no_grad():
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
                layer.weight.fill_(0.3)  # at 1, rounding noise grows from layer to layer
        network.train()(images)
        network.eval()
        for branches in filter(None, (head.cv3, getattr(head, "one2one_cv3", None))):
            last = [branch[-1] for branch in branches]
            best: list[torch.Tensor] = []
            hooks = [
                layer.register_forward_hook(
                    lambda _layer, _input, logits, seen=best: seen.append(logits.amax(1).flatten())
                )
                for layer in last
            ]
            for layer in last:
                layer.bias.zero_()
                layer.weight *= 8
            network(images)
            for layer, hook in zip(last, hooks, strict=True):
                layer.bias += torch.tensor(0.25).logit() - torch.cat(best).quantile(1 - share)
                hook.remove()
    return yolo
