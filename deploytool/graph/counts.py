"""What a count in a graph comes to when there are more boxes than any of its limits.

Graphs write "K, or all if there are fewer" in many ways. With every size taken as infinite, all give K.
"""

import math
import operator
from collections.abc import Callable
from functools import cache

from deploytool.graph.filters import COMPARISONS
from deploytool.graph.flow import KEEPS_VALUES, Flow, Step

DEEPEST_FORMULA = 24
ARITHMETIC: dict[str, Callable[[float, float], float]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
}
COUNTING = {"Min", "Max", "Concat", "Clip", "ReduceMin", "Where", *ARITHMETIC}
Evaluate = Callable[[str], float]


def count_in_a_crowd(flow: Flow, name: str) -> float:
    """Returns the value of a tensor that holds one count, or infinity if nothing bounds it."""

    @cache
    def value(tensor: str, depth: int) -> float:
        if (constant := flow.scalar(tensor)) is not None:
            return constant
        step = _producer(flow, tensor)
        if step is None or step.op not in COUNTING or not step.inputs or depth > DEEPEST_FORMULA:
            return math.inf
        return _result(flow, step, lambda operand: value(operand, depth + 1))

    return value(name, 0)


def _producer(flow: Flow, tensor: str) -> Step | None:
    """Returns the step that computes the tensor, looking through casts and reshapes."""
    steps = flow.upstream([tensor], stop=lambda step: step.op not in KEEPS_VALUES)
    data = flow.lineage(tensor, lambda step: step.moved if step.op in KEEPS_VALUES else ())
    return next((step for step in steps if step.op not in KEEPS_VALUES and data & {*step.outputs}), None)


def _result(flow: Flow, step: Step, value: Evaluate) -> float:
    operands = list(map(value, step.inputs))
    match step.op, operands:
        case ("Min", _) | ("Concat", [_]):
            return min(operands)
        case "Max", _:
            return max(operands)
        case "Clip", [number, *limits]:
            highest = limits[1] if len(limits) > 1 else step.attribute("max")
            return number if highest is None else min(number, highest)
        case "ReduceMin", _ if (listed := _producer(flow, step.input(0))) and listed.op == "Concat":
            return min(map(value, listed.inputs))
        case "Where", [_, chosen, otherwise]:
            holds = _holds(_producer(flow, step.input(0)), value)
            return max(chosen, otherwise) if holds is None else chosen if holds else otherwise
        case op, [first, second] if op in ARITHMETIC and math.isfinite(first + second):
            return ARITHMETIC[op](first, second)
    return math.inf


def _holds(test: Step | None, value: Evaluate) -> bool | None:
    """Returns None if the condition is not a comparison of two different values."""
    if test is None or test.op not in COMPARISONS:
        return None
    high, low = value(test.input(COMPARISONS[test.op])), value(test.input(1 - COMPARISONS[test.op]))
    return None if high == low else high > low
