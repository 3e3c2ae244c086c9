"""Rules for an NMS that does not serve a batch."""

from deploytool.audit.findings import Audited, Fault, Faults, Rule
from deploytool.graph.flow import Flow, Step
from deploytool.spec.tensors import bracketed

ROW_WIDTHS = range(4, 8)  # a box, and perhaps its score, class and image


def _unrolled_batch(model: Audited) -> Faults:
    flow, batch = model.flow, model.image[0] if model.image else 1
    if batch == 1:
        return
    outside_loops = [step for step in model.nms if not {"Loop", "Scan"} & set(step.inside)]
    picks = flow.after_the_network(nms.input(0) for nms in outside_loops)
    images = {image for step in picks for image in _images_picked(flow, step, batch)}
    if not images or any(flow.shape(nms.input(0))[:1] == (batch,) for nms in outside_loops):
        return
    served = "image" if len(images) == 1 else f"{len(images)} images"
    if isinstance(batch, str) or len(images) < batch:
        size = "free" if isinstance(batch, str) else batch
        message = (
            f"the batch is {size}, but the NMS is written out for the first {served}; others get no boxes"
        )
    else:
        message = f"the NMS is written out once for each of {served}, which then take turns"
    yield Fault(outside_loops[0].location, message, certain=len(images) < model.batch)


def _images_picked(flow: Flow, step: Step, batch: int | str) -> list[float]:
    """As `head[0]`, `head[:1]` and `head.unbind()` do."""
    shape = flow.shape(step.input(0))
    other_axis = shape and (len(shape) < 3 or (isinstance(shape[0], int) and shape[0] not in (1, batch)))
    if other_axis or not flow.dtype(step.input(0)).startswith("float") or step.attribute("axis"):
        return []
    index = flow.scalar(step.input(1))
    picked: list[float] = []
    if step.op == "Split":
        picked = list(range(len(step.outputs)))
    elif index is not None and (step.op == "Gather" or _slices_one(flow, step, index)):
        picked = [index]
    return picked if picked and flow.depends_on_input(step.inputs[:1]) else []


def _slices_one(flow: Flow, step: Step, start: float) -> bool:
    return step.op == "Slice" and flow.scalar(step.input(2)) == start + 1 and not flow.scalar(step.input(3))


def _no_batch_axis(model: Audited) -> Faults:
    shapes = {name: model.flow.shape(tensor) for name, tensor in model.flow.outputs.items()}
    asked_for = model.contract and model.contract.outputs == "flat"
    if asked_for or not model.nms or any(len(shape) == 3 for shape in shapes.values()):
        return
    for name, shape in shapes.items():
        if len(shape) == 2 and shape[1] in ROW_WIDTHS:
            yield Fault(
                name,
                f"the boxes are {bracketed(shape)}, with no batch axis, so a server cannot batch requests",
            )
            return


UNROLLED_BATCH = Rule("unrolled-batch", _unrolled_batch)
RULES = (UNROLLED_BATCH, Rule("no-batch-axis", _no_batch_axis))
