"""The `onnxruntime` target: sizes follow the data, and plain hard NMS is `NonMaxSuppression`."""

from deploytool.boxes.decode import Decoded
from deploytool.graph.builder import Value
from deploytool.graph.pack import finish, finish_ranked
from deploytool.graph.rounds import suppress_in_rounds
from deploytool.graph.select import (
    Candidates,
    HeadFacts,
    best_pairs,
    decode_by_data,
    offers_by_class,
    select_by_data,
    suits_the_operator,
)
from deploytool.graph.standard_nms import suppress_by_operator, suppress_each_class
from deploytool.spec.suppression import Suppression


def lower(raw: Value, facts: HeadFacts, spec: Suppression) -> list[Value]:
    return lower_decoded(decode_by_data(raw, facts, spec), facts, spec)


def lower_decoded(found: Decoded, facts: HeadFacts, spec: Suppression) -> list[Value]:
    head = facts.head
    # With no cap, a row of all (anchor, class) pairs for each class would grow as the classes squared.
    by_class = spec.multi_label and not (spec.max_candidates or spec.agnostic)
    if by_class and suits_the_operator(spec, "angles" in head.extras):
        kept = suppress_each_class(offers_by_class(found, None, head, spec), spec)
        return finish_ranked(best_pairs(kept, head.classes, spec.max_det), spec)
    return lower_candidates(select_by_data(found, head, spec), facts, spec)


def lower_candidates(candidates: Candidates, facts: HeadFacts, spec: Suppression) -> list[Value]:
    return finish(suppress_by_operator(candidates, facts.head.classes, spec, suppress_in_rounds), spec)
