"""From a network and its contract to a model that has passed every check, sparse if it can be."""

from collections.abc import Sequence
from dataclasses import replace

from deploytool.graph.opset import opset_of
from deploytool.graph.select import HeadFacts
from deploytool.graph.sparse.observed import UnprovenError
from deploytool.graph.splice import Spliced, postprocessing_alone, under_contract
from deploytool.heads.evidence import are_probabilities
from deploytool.heads.fitting import Fit
from deploytool.heads.probe import photo_like
from deploytool.heads.survey import Survey
from deploytool.release.check import check_conversion, check_postprocessing, check_whole_model
from deploytool.release.crowd import CROWD
from deploytool.release.optimise import with_sparse_head
from deploytool.runtimes.model import Model
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.contract import Contract
from deploytool.spec.head import SCORING, Head, Size
from deploytool.spec.suppression import Suppression


def spliced_and_checked(
    original: Model,
    network: OnnxModel,
    facts: HeadFacts,
    contract: Contract,
    shapes: Sequence[tuple[int, ...]],
    optimize: bool,
) -> tuple[Spliced, int, str | None]:
    """With the number of boxes that it was checked on, and why its head is not sparse."""
    facts, why_dense = replace(facts, head=contract.head), None
    if not all(isinstance(size, int) for size in network.input.shape[1:] or ["unknown"]):
        facts = replace(facts, anchors=None, size=None)
    probes = [photo_like(dims, contract.preprocess) for dims in shapes]

    def dense(spec: Suppression) -> Spliced:
        return under_contract(network.proto, facts, contract.model_copy(update={"suppression": spec}))

    try:
        if not optimize:
            raise UnprovenError("--no-optimize")
        spliced, boxes = with_sparse_head(network, facts, contract, probes)
    except UnprovenError as reason:
        why_dense = str(reason)
    if why_dense:
        spliced = dense(contract.suppression)
        boxes = check_whole_model(original, spliced, dense, probes)
    elif network is not original:
        check_conversion(original, network, facts.head, probes)
    return (
        spliced,
        boxes + _on_a_crowd(facts, contract, contract.input_size, opset_of(spliced.model)),
        why_dense,
    )


def _on_a_crowd(facts: HeadFacts, contract: Contract, size: Size | None, opset: int) -> int:
    anchors = sum(facts.head.anchors_by_level(size)) if facts.head.has_grid and size else CROWD
    crowd = replace(facts, anchors=anchors, size=size)
    alone = postprocessing_alone(crowd, contract.target, contract.suppression, opset, contract.outputs)
    return check_postprocessing(alone, crowd)


def probed_facts(surveyed: Survey, head: Head) -> HeadFacts:
    """Returns what the probe shows of the head, at the probe's size."""
    fit = Fit(head, surveyed.probed, surveyed.shape.size)
    bounded = head.scores != "probabilities" or are_probabilities(fit.values(*SCORING))
    return HeadFacts(head, fit.anchors, bounded, fit.size)
