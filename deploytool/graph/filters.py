"""Comparisons around an NMS. Most graphs filter scores that way, as PyTorch's NMS has no score threshold."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from deploytool.graph.flow import JOINS_VALUES, Flow, Step

# For each comparison, the input that is the larger where it holds.
COMPARISONS = {"Greater": 0, "GreaterOrEqual": 0, "Less": 1, "LessOrEqual": 1}


def fractions(flow: Flow, steps: Iterable[Step]) -> Iterator[tuple[Step, float]]:
    """The comparisons among the steps whose limit could be a score, each with that limit."""
    for step in steps:
        for limit in map(flow.scalar, step.inputs if step.op in COMPARISONS else ()):
            if limit is not None and 0 < limit < 1:
                yield step, limit


def score_threshold(flow: Flow, nms: Step, own: float | None) -> float | None:
    """The highest of its `own` and the filters on its scores. None if another filter may be higher."""
    around = [*flow.after_the_network(nms.inputs), *flow.downstream(nms.outputs, stop=flow.is_learned)]
    passed_on = partial(_passed_on, flow)
    scores = {name for name in flow.lineage(nms.input(1), passed_on) if flow.scalar(name) is None}
    certain = [] if own is None else [own]
    possible: list[float] = []
    for step, limit in fractions(flow, around):
        compared = flow.lineage(
            step.input(COMPARISONS[step.op]), lambda each: () if _cuts(flow, each) else passed_on(each)
        )
        (possible if scores.isdisjoint(compared) else certain).append(limit)
    return max(certain) if certain and max(certain) >= max(possible, default=0) else None


def _passed_on(flow: Flow, step: Step) -> Sequence[str]:
    if step.op == "Concat" and step.attribute("axis") == 0:  # more rows of the same
        return step.inputs
    if step.op in JOINS_VALUES:
        # Of a table's columns, only a maximum over the classes is known to be a score.
        return [name for name in step.inputs if any(each.op == "ReduceMax" for each in flow.origins(name))]
    if step.op == "Where":
        return step.inputs[1:]
    if step.op == "ScatterElements":
        return step.inputs[2:]
    return step.inputs[:1] if step.op in ("ReduceMax", "TopK", "Pad") else step.moved


def _cuts(flow: Flow, step: Step) -> bool:
    """A width and a score are both cut from the head, which does not make them alike."""
    return step.op in ("Slice", "Split") or (
        step.op == "Gather" and not flow.depends_on_input([step.input(1)])
    )
