"""What a model is: its head, and whether NMS is missing, present or not needed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from deploytool.boxes.outputs import FinalBoxes, Outputs, flat_orders, listing, read_final
from deploytool.errors import InputError
from deploytool.graph.audit import NmsNode, agreed, find_nms
from deploytool.graph.caps import read_caps
from deploytool.heads.asked import Asked
from deploytool.heads.clues import Clues
from deploytool.heads.probe import InputShape, probe_tensor
from deploytool.heads.recognise import Reading, obey, recognise
from deploytool.heads.sets import MOST_QUERIES, most_rows, why_not_needed
from deploytool.runtimes.model import Model
from deploytool.spec.contract import METADATA_KEY
from deploytool.spec.engine import EngineContract
from deploytool.spec.metadata import read_notes
from deploytool.spec.tensors import OUTPUT_NAMES


@dataclass(frozen=True)
class NmsState:
    status: Literal["missing", "present", "not-needed"]
    evidence: tuple[str, ...]
    settings: Mapping[str, float | str] = field(default_factory=dict)  # as found in the graph
    nodes: tuple[NmsNode, ...] = ()


@dataclass(frozen=True, eq=False)
class Survey:
    model: Model
    shape: InputShape
    probed: Outputs
    nms: NmsState
    reading: Reading | None = None
    refusal: InputError | None = None  # why the outputs can be read neither as a head nor as final boxes

    def without_head_values(self) -> "Survey":
        """Returns the survey with only the shapes of a raw head's outputs, which may be very large."""
        if not self.reading:
            return self
        shapes = {
            name: np.broadcast_to(np.float32(np.nan), tensor.shape) for name, tensor in self.probed.items()
        }
        return replace(self, probed=shapes)


def nms_in_graph(model: Model) -> NmsState:
    """Present or missing, by the operators alone. Nothing is run."""
    if model.engine:
        return nms_in_engine(model.engine)
    if model.flow is None:
        return NmsState("missing", ())
    nodes = tuple(find_nms(model.flow, model.outputs))
    final = [node for node in nodes if node.final]
    evidence = tuple(dict.fromkeys(map(_describe, nodes)))
    if not final:
        return NmsState("missing", evidence or ("no NMS operator feeds an output",), nodes=nodes)
    shared = {name: agreed(node.settings.get(name) for node in final) for name in final[0].settings}
    return NmsState(
        "present", evidence, {name: value for name, value in shared.items() if value is not None}, nodes
    )


def nms_in_engine(engine: EngineContract) -> NmsState:
    return NmsState(engine.nms_status, ("as in the graph that it was built from",), engine.nms_settings)


def survey(model: Model, shape: InputShape, asked: Asked, outputs: Outputs | None = None) -> Survey:
    """By its outputs for the probe, unless others are given."""
    nms = nms_in_graph(model)
    outputs = outputs or model.run(probe_tensor(shape.dims))
    found = Survey(model, shape, outputs, nms)
    final = final_boxes(model, outputs, shape.dims[0])
    one_to_one = None if nms.nodes or nms.status == "present" else why_not_needed(model, outputs)
    ours = METADATA_KEY in model.metadata or OUTPUT_NAMES[0] in outputs
    # Ranked rows are a head still to be read if they come from one-to-one training, or the user says so.
    rows_to_read = not ours and (one_to_one or any("label" in form.roles for form in asked.forms))
    finished = final and not rows_to_read and _looks_finished(final, outputs)
    if final and nms.status == "missing" and not (one_to_one or rows_to_read):
        nms = _without_an_operator(model, outputs, bool(finished)) or nms
    if nms.status == "present":
        return replace(found, nms=nms, refusal=None if final else unknown_layout(model, outputs))
    needless = NmsState("not-needed", (*nms.evidence, one_to_one)) if one_to_one else nms
    if (final and ours) or (finished and len(outputs) > 1):
        unsuppressed = replace(
            nms, evidence=(*nms.evidence, "it returns ranked boxes, but nothing suppresses them")
        )
        return replace(found, nms=needless if one_to_one or model.engine else unsuppressed)
    _refuse_classifier(model, outputs, shape.dims[0])
    clues = Clues(model, outputs, shape.size, shape.dims[0], asked.classes)
    try:
        reading = obey(asked.forms, clues) if asked.forms else recognise(clues)
    except InputError as error:
        if asked.forms:
            raise
        return replace(found, nms=needless, refusal=error)
    if reading.head.one_to_one:
        nms = NmsState(
            "not-needed", (*nms.evidence, one_to_one or f"{reading.head.name} gives each object one box")
        )
    return replace(found, nms=nms, reading=reading)


def final_boxes(model: Model, outputs: Outputs, images: int) -> list[FinalBoxes] | None:
    # Only seven columns need the contract, so one that is damaged does not make other outputs unreadable.
    contract = model.contract if _seven_columns(outputs) is not None else None
    packed = read_notes(model.metadata).packed_extras
    return read_final(outputs, images, packed, form=contract.outputs if contract else None)


def declared_rows(surveyed: Survey) -> int | None:
    """Returns the rows for each image in the final boxes, if the model declares a fixed number of them."""
    if surveyed.reading:
        return None
    images = final_boxes(surveyed.model, surveyed.probed, surveyed.shape.dims[0])
    rows = images[0].capacity if images else None
    declared = {output.shape[1] for output in surveyed.model.outputs if len(output.shape) == 3}
    return rows if rows in declared else None


def caps_of(surveyed: Survey) -> dict[str, int]:
    """Returns the caps in the model's graph, with `max_det` no higher than the rows that it declares."""
    model = surveyed.model
    caps = read_caps(model.flow, model.outputs) if model.flow else {}
    caps |= model.engine.caps if model.engine else {}
    if rows := declared_rows(surveyed):
        caps["max_det"] = min(rows, caps.get("max_det", rows))
    return caps


def unknown_layout(model: Model, outputs: Outputs) -> InputError:
    table = _seven_columns(outputs)
    if table is not None and len(orders := flat_orders(table)) > 1:
        return InputError(
            f"cannot tell the order of the seven columns that '{model.label}' returns",
            "after the image's number, the values fit " + " and ".join(f"({order})" for order in orders),
            hint="export --replace, whose contract states the order; or other images",
        )
    return InputError(
        f"cannot read the boxes that '{model.label}' returns",
        listing(outputs),
        hint="count, boxes, scores and classes; or rows of xyxy, score, class; or boxes, scores and labels",
    )


def _seven_columns(outputs: Outputs) -> NDArray[Any] | None:
    tables = list(outputs.values())
    return tables[0] if len(tables) == 1 and tables[0].shape[1:] == (7,) else None


def _without_an_operator(model: Model, outputs: Outputs, finished: bool) -> NmsState | None:
    """An NMS in PyTorch, in another tool's engine or of plain operators has no name to find."""
    if finished and model.flow is None and model.engine is None:
        return NmsState("present", ("it returns final boxes",))
    claimed = read_notes(model.metadata).embedded_nms and METADATA_KEY not in model.metadata
    if claimed and most_rows(outputs) <= MOST_QUERIES:
        return NmsState("present", ("its metadata says nms=True, and its outputs are too few to be raw",))
    return None


def _looks_finished(images: Sequence[FinalBoxes], outputs: Outputs) -> bool:
    # A raw one-class head also has six channels with whole numbers in the last, but is not ranked.
    return len(outputs) > 1 or all((np.diff(image.detections.scores) <= 0).all() for image in images)


def _refuse_classifier(model: Model, outputs: Outputs, batch: int) -> None:
    if all(
        tensor.ndim != 3 and tensor.size == batch * max(tensor.shape[1:], default=1)
        for tensor in outputs.values()
    ):
        raise InputError(
            f"'{model.label}' is not a detector: it returns one vector per image, as a classifier does",
            listing(outputs),
            hint="a model that predicts boxes",
        )


def _describe(node: NmsNode) -> str:
    place = "".join(f" inside {outer}" for outer in reversed(node.inside))
    role = "selects the final boxes" if node.final else "only selects proposals for a later stage"
    return f"{node.op}{place} {role}"
