"""How many classes lie behind the labels that a graph works out."""

from deploytool.graph.flow import KEEPS_VALUES, Flow, Step


def classes_behind_labels(flow: Flow) -> int | None:
    steps = flow.after_the_network(flow.outputs.values())
    found = {
        classes_of_pairs(flow, step) if step.op == "TopK" else classes_compared(flow, step) for step in steps
    } - {None}
    return found.pop() if len(found) == 1 else None


def classes_of_pairs(flow: Flow, topk: Step) -> int | None:
    """Where a `TopK` ranks (box, class) pairs, a class is the remainder of a flat index."""
    users = flow.downstream(topk.outputs[1:], stop=lambda step: step.op not in KEEPS_VALUES)
    sizes = (flow.scalar(step.input(1)) for step in users if step.op in ("Mod", "Div"))
    return next((int(size) for size in sizes if size and size > 1), None)


def classes_compared(flow: Flow, step: Step) -> int | None:
    """By an `ArgMax`."""
    if step.op != "ArgMax":
        return None
    shape, axis = flow.shape(step.input(0)), step.attribute("axis") or 0
    return size if -len(shape) <= axis < len(shape) and isinstance(size := shape[axis], int) else None
