"""What recognition has to go on, and what it makes of each reading."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deploytool.boxes.outputs import Outputs
from deploytool.graph.class_count import classes_behind_labels
from deploytool.graph.flow import Flow, Step
from deploytool.graph.shapes import with_shapes
from deploytool.heads.fitting import Fit, Fitter
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.head import Family, Size
from deploytool.spec.metadata import read_notes


@dataclass(frozen=True, eq=False)
class Opinion:
    fit: Fit
    doubts: tuple[str, ...] = ()  # any one rules the reading out
    evidence: tuple[str, ...] = ()
    unsure: bool = False  # it fits, but only the user can vouch for it


class Clues:
    def __init__(
        self, model: Model, outputs: Outputs, size: Size | None, batch: int, named_classes: int | None
    ) -> None:
        self.model, self.outputs, self.size, self.batch = model, outputs, size, batch
        self.notes, self.fitter = read_notes(model.metadata), Fitter(outputs, size, batch)
        self._named_classes = named_classes

    def fits(self, families: Iterable[Family]) -> Iterator[Fit]:
        for family in filter(self._agrees_with_its_notes, map(self._on_its_final_outputs, families)):
            if "label" not in family.roles:
                yield from self.fitter.fits(family)
            elif any(self.fitter.fits(family)):
                yield from self.fitter.fits(family, self.labelled_classes)

    def _agrees_with_its_notes(self, family: Family) -> bool:
        noted = self.notes.packed_extras.get("keypoints")
        return not (noted and family.name == "yolov8-pose-levels") or family.keypoint_values == noted[1]

    def _on_its_final_outputs(self, family: Family) -> Family:
        """DETRs also return each layer's guesses and their encoder's, in the very same shapes."""
        scores = next((name for name in ("logits", "pred_logits") if name in self.outputs), None)
        if (
            family.one_to_one
            and not family.outputs
            and scores
            and "pred_boxes" in self.outputs
            and len(family.parts) == 2
        ):
            return family.changed(outputs=[["pred_boxes"], [scores]])
        return family

    @cached_property
    def labelled_classes(self) -> int | None:
        """How many classes the model's labels can name."""
        model = self.model
        in_graph = (
            classes_behind_labels(Flow(with_shapes(model.proto))) if isinstance(model, OnnxModel) else None
        )
        return in_graph or self._named_classes or len(self.notes.names or ()) or None

    def operators(self, fit: Fit) -> set[str]:
        """Those from the last learned layers on. None are known of a PyTorch model."""
        return {step.op for step in self._tail(fit)}

    def layer_widths(self, fit: Fit) -> set[int]:
        """How many channels each of the last convolutions gives."""
        if (flow := self.model.flow) is None:
            return set()

        def is_a_layer(step: Step) -> bool:
            return step.op == "Conv" and not any(each.op == "Softmax" for each in flow.origins(step.input(0)))

        last = flow.upstream((flow.outputs[name] for names in fit.head.outputs for name in names), is_a_layer)
        return {
            weights.dims[0] for step in filter(is_a_layer, last) if (weights := flow.constant(step.input(1)))
        }

    def unexplained(self, fit: Fit) -> list[str]:
        """Other outputs that say something of each of its anchors, which reading it so would ignore."""
        used = {
            (view.rows, view.cells)
            for view in self.fitter.views
            if view.name in fit.head.outputs[0] and view.axes == fit.head.axes[0]
        }
        others = {
            view.name: None
            for view in self.fitter.views
            if (view.rows, view.cells) in used
            and view.name not in fit.head.output_names
            and not self._is_a_sum(view.name, fit)
        }
        return [
            f"that leaves out '{name}', which has a value for each anchor too" for name in list(others)[:1]
        ]

    def _is_a_sum(self, name: str, fit: Fit) -> bool:
        """RKNN's exports add the sum of the classes, to skip cells by."""
        extra = self.outputs[name]
        return extra.ndim == 4 and any(
            (total := np.clip(self.outputs[other].sum(axis, keepdims=True, dtype=np.float32), 0, 1)).shape
            == extra.shape
            and total.any()
            and np.allclose(total, extra, rtol=0.02, atol=1e-5)
            for names, roles, axes in zip(
                fit.head.outputs, fit.head.roles_by_part, fit.head.axes, strict=True
            )
            if roles == ["classes"] and "H" in axes
            for other in names
            for axis in [axes.index("C")]
        )

    def _tail(self, fit: Fit) -> list[Step]:
        flow = self.model.flow
        return (
            flow.after_the_network(flow.outputs[name] for names in fit.head.outputs for name in names)
            if flow
            else []
        )
