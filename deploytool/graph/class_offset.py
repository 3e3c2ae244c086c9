"""Finding `boxes + class * offset`, by which a single NMS keeps classes apart."""

from dataclasses import dataclass

from deploytool.graph.class_count import classes_compared
from deploytool.graph.flow import Flow, Step

LARGEST_STRIDE = 64


@dataclass(frozen=True)
class ClassOffset:
    step: Step
    per_class: float | None  # None when it is taken from the largest coordinate
    classes: int | None


def class_offset(flow: Flow, nms: Step) -> ClassOffset | None:
    additions = (step for step in flow.origins(nms.input(0)) if step.op == "Add")
    found = (_offset(flow, step, term) for step in additions for term in step.inputs)
    return next(filter(None, found), None)


def _offset(flow: Flow, addition: Step, term: str) -> ClassOffset | None:
    origins = _origins(flow, term)
    if origins and all(_gives_integers(flow, step) for step in origins):
        return ClassOffset(addition, 1, _classes(flow, term))
    for product in (step for step in origins if step.op == "Mul" and len(step.inputs) == 2):
        for labels, factor in (product.inputs, product.inputs[::-1]):
            if _separates(flow, factor) and any(
                _gives_integers(flow, step) for step in _origins(flow, labels)
            ):
                return ClassOffset(addition, flow.scalar(factor), _classes(flow, labels))
    return None


def _origins(flow: Flow, tensor: str) -> list[Step]:
    return flow.origins(tensor, stop=lambda step: _gives_integers(flow, step))


def _gives_integers(flow: Flow, step: Step) -> bool:
    return step.op == "ArgMax" or (step.op == "Cast" and flow.dtype(step.input(0)).startswith("int"))


def _separates(flow: Flow, factor: str) -> bool:
    """Half a size, or a cell times its stride, is decoding."""
    value = flow.scalar(factor)
    if value is None:
        return any(step.op == "ReduceMax" for step in flow.after_the_network([factor]))
    return value > LARGEST_STRIDE or (0 < value <= 1 and value != 0.5)


def _classes(flow: Flow, labels: str) -> int | None:
    return next(
        filter(None, (classes_compared(flow, step) for step in flow.after_the_network([labels]))), None
    )
