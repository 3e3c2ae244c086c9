"""The `tensorrt` target: `portable`, except that plain hard NMS is `NonMaxSuppression`."""

from deploytool.graph.builder import Value
from deploytool.graph.one_by_one import suppress_one_by_one
from deploytool.graph.pack import finish
from deploytool.graph.select import HeadFacts, select_fixed
from deploytool.graph.standard_nms import suppress_by_operator
from deploytool.spec.suppression import Suppression


def lower(raw: Value, facts: HeadFacts, spec: Suppression) -> list[Value]:
    candidates = select_fixed(raw, facts, spec)
    return finish(suppress_by_operator(candidates, facts.head.classes, spec, suppress_one_by_one), spec)
