"""What a model is: its head, and whether NMS is missing, present or not needed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from deploytool.boxes.outputs import Outputs, listing, read_final
from deploytool.errors import InputError
from deploytool.graph.audit import NmsNode, agreed, find_nms
from deploytool.heads.probe import InputShape, probe_tensor
from deploytool.heads.recognise import Reading, obey, recognise
from deploytool.runtimes.model import Model
from deploytool.spec.engine import EngineContract
from deploytool.spec.head import Family
from deploytool.spec.metadata import read_notes

MOST_QUERIES = 1000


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


def survey(model: Model, shape: InputShape, family: Family | None, outputs: Outputs | None = None) -> Survey:
    """By its outputs for the probe, unless others are given."""
    nms = nms_in_graph(model)
    outputs = outputs or model.run(probe_tensor(shape.dims))
    finished = _looks_finished(outputs)
    if nms.status == "missing" and finished and model.flow is None and model.engine is None:
        nms = NmsState("present", ("it returns final boxes",))
    if nms.status == "present":
        refusal = None if read_final(outputs) else unknown_layout(model, outputs)
        return Survey(model, shape, outputs, nms, refusal=refusal)
    if finished and len(outputs) > 1:
        evidence = (*nms.evidence, "it returns ranked boxes, but nothing suppresses them")
        return Survey(model, shape, outputs, replace(nms, evidence=evidence))
    _refuse_classifier(model, outputs, shape.dims[0])
    if family:
        return Survey(model, shape, outputs, nms, obey(family, outputs, shape.size, model.label))
    try:
        return Survey(model, shape, outputs, nms, recognise(model, outputs, shape.size))
    except InputError as error:
        return _without_a_head(Survey(model, shape, outputs, nms, refusal=error))


def unknown_layout(model: Model, outputs: Outputs) -> InputError:
    return InputError(
        f"cannot read the boxes that '{model.label}' returns",
        listing(outputs),
        hint="count, boxes, scores and classes; or rows of xyxy, score, class; or boxes, scores and labels",
    )


def _without_a_head(unread: Survey) -> Survey:
    model, nms = unread.model, unread.nms
    refusal = unread.refusal
    if not nms.nodes and (reason := _why_not_needed(model, unread.probed)):
        nms = NmsState("not-needed", (*nms.evidence, reason))
        refusal = InputError(
            f"'{model.label}' needs no NMS: {reason}",
            hint="ship it as it is; this version does not export or run heads of that kind",
        )
    elif read_notes(model.metadata).embedded_nms and _rows(unread.probed) <= MOST_QUERIES:
        nms = NmsState("present", ("its metadata says nms=True, and its outputs are too few to be raw",))
    return replace(unread, nms=nms, refusal=refusal)


def _why_not_needed(model: Model, outputs: Outputs) -> str | None:
    """Only one-to-one training makes NMS needless. A TopK alone may be a mere filter."""
    if _rows(outputs) > MOST_QUERIES:
        return None
    if read_notes(model.metadata).end_to_end:
        return "its metadata says that it is end-to-end"
    if model.flow is None:
        return None
    steps = model.flow.after_the_network(model.flow.outputs.values())
    last_layers = {step.op for step in steps if model.flow.is_learned(step)}
    attention = any(step.op in ("Softmax", "Attention") for step in set(model.flow.steps) - set(steps))
    if last_layers and last_layers <= {"MatMul", "Gemm"} and attention:
        return f"linear layers after attention predict a set of {_rows(outputs)} boxes, as in DETR"
    if any(step.op == "TopK" for step in steps) and any("one2one" in name for name in model.flow.constants):
        return "it ranks the output of layers named one2one, as YOLOv10 and YOLO26 do"
    return None


def _rows(outputs: Outputs) -> int:
    """The most boxes that the outputs could hold. Mask prototypes and other maps hold none."""
    lists = [tensor for tensor in outputs.values() if tensor.ndim in (2, 3)]
    return max((max(tensor.shape) for tensor in lists), default=MOST_QUERIES + 1)


def _looks_finished(outputs: Outputs) -> bool:
    images = read_final(outputs)
    if images is None:
        return False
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
