"""The `onnxruntime` target: sizes follow the data, and plain hard NMS is `NonMaxSuppression`."""

from deploytool.graph.builder import Value
from deploytool.graph.pack import finish
from deploytool.graph.rounds import suppress_in_rounds
from deploytool.graph.select import Candidates, HeadFacts, select_by_data
from deploytool.graph.standard_nms import suppress_by_operator
from deploytool.spec.suppression import Suppression


def lower(raw: Value, facts: HeadFacts, spec: Suppression) -> list[Value]:
    return lower_candidates(select_by_data(raw, facts, spec), facts, spec)


def lower_candidates(candidates: Candidates, facts: HeadFacts, spec: Suppression) -> list[Value]:
    return finish(suppress_by_operator(candidates, facts.head.classes, spec, suppress_in_rounds), spec)
