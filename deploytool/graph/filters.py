"""Comparisons around an NMS. Most graphs filter scores that way, as PyTorch's NMS has no score threshold."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from deploytool.graph.flow import JOINS_VALUES, Flow, Step
from deploytool.spec.head import BOX_CHANNELS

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


def may_filter_scores(flow: Flow, nms: Step) -> bool:
    """Whether a comparison before or after it may be on scores. Whole numbers limit sizes and counts."""
    return any(
        step.op in COMPARISONS
        and any(name in flow.inputs or (flow.scalar(name) or 0) % 1 > 0 for name in step.inputs)
        and not _compares_boxes(flow, nms, step)
        for step in flow.after_the_network(flow.outputs.values())
    )


def _compares_boxes(flow: Flow, nms: Step, comparison: Step) -> bool:
    """Whether it is certain to be on positions, sides or areas, and so on no score."""
    computed_from = partial(_computed_from, flow)
    boxes, scores = (flow.lineage(nms.input(index), computed_from) for index in (0, 1))
    score_cuts = [flow.producer(name) for name in scores]

    def is_of_boxes(name: str) -> bool:
        step = flow.producer(name)
        if step is None or name in scores:
            return False
        # A score is never the difference of two of the network's values, but a side is.
        is_side = step.op == "Sub" and len(computed_from(step)) == 2
        # Other slices of the head than the NMS's own may hold the same columns.
        is_box_cut = (
            step.input(0) in boxes & scores
            and _cuts_box_columns(flow, step)
            and not any(
                cut and cut.input(0) == step.input(0) and _cuts_box_columns(flow, cut) for cut in score_cuts
            )
        )
        return name in boxes or is_side or is_box_cut

    def onward(step: Step) -> Sequence[str]:
        return [name for name in computed_from(step) if not is_of_boxes(name)]

    # Every way back must end in the boxes, before it reaches the scores or the network.
    compared = [name for name in _varying(flow, comparison.inputs) if not is_of_boxes(name)]
    reached = (name for start in compared for name in flow.lineage(start, onward))
    return not any(
        name in scores or not (step := flow.producer(name)) or not computed_from(step) for name in reached
    )


def _varying(flow: Flow, tensors: Iterable[str]) -> list[str]:
    return [name for name in tensors if name and flow.constant(name) is None]


def _computed_from(flow: Flow, step: Step) -> Sequence[str]:
    """The inputs whose values go into its result, unlike constants, indices and conditions."""
    if flow.is_learned(step) or step.op in (*COMPARISONS, "ArgMax"):
        return ()
    return _varying(flow, step.inputs[1:] if step.op == "Where" else step.moved or step.inputs)


def _cuts_box_columns(flow: Flow, step: Step) -> bool:
    first = flow.scalar(step.input(1))
    if step.op not in ("Slice", "Gather") or first is None:
        return False
    end = flow.scalar(step.input(2)) if step.op == "Slice" else first + 1
    axis = flow.scalar(step.input(3)) if step.op == "Slice" else step.attribute("axis")
    return bool(axis) and end is not None and 0 <= first < end <= BOX_CHANNELS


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
