"""Making an export's head sparse, if that can be proved and then shown to change no box."""

from collections.abc import Sequence

import numpy as np

from deploytool.boxes.arrays import NUMPY
from deploytool.boxes.geometry import Floats
from deploytool.boxes.table import joined
from deploytool.errors import DeploytoolError, gist
from deploytool.graph.select import HeadFacts
from deploytool.graph.sparse.observed import Observed, UnprovenError, observing
from deploytool.graph.sparse.rewrite import Plan
from deploytool.graph.splice import Spliced, under_contract
from deploytool.graph.weights import stored
from deploytool.release.check import require_reference_boxes, woken_settings
from deploytool.runtimes.ort import OnnxModel, run_unoptimised
from deploytool.runtimes.steered import Steered
from deploytool.spec.contract import Contract


def with_sparse_head(
    network: OnnxModel, facts: HeadFacts, contract: Contract, probes: Sequence[Floats]
) -> tuple[Spliced, int]:
    """The model and the number of boxes that it was checked on. `UnprovenError` says why there is none."""
    if contract.target != "onnxruntime":
        raise UnprovenError(f"--target {contract.target} has fixed shapes")
    if facts.size is None:
        raise UnprovenError("its image size is free")
    if not facts.probabilities:
        raise UnprovenError("its scores are not probabilities")
    try:
        observed = run_unoptimised(observing(network.proto), network.feed(probes[0]))
        return _checked(
            network,
            facts,
            contract,
            Plan(Observed({**observed, **stored(network.proto)}), len(probes[0])),
            probes,
        )
    except (ValueError, LookupError, RecursionError) as error:
        # A graph that the pass was not written for still has its dense export.
        raise UnprovenError(f"its head could not be traced: {gist(error)}") from error
    except DeploytoolError as error:
        raise UnprovenError(
            f"the sparse head failed its check: {'; '.join([error.problem, *error.details])}"
        ) from error


def _checked(
    network: OnnxModel, facts: HeadFacts, contract: Contract, plan: Plan, probes: Sequence[Floats]
) -> tuple[Spliced, int]:
    """Against the head as it was: the model, then both its paths under a threshold that lets boxes in."""
    result, label = under_contract(network.proto, facts, contract, plan), f"the export of {network.label}"

    def table_for(tensor: Floats) -> Floats:
        """A head may be too large to keep while another model runs."""
        return np.asarray(joined(network.run(tensor), facts.head, NUMPY))

    outputs = OnnxModel(label, result.model).run(probes[0])
    table = table_for(probes[0])
    boxes = require_reference_boxes(outputs, table, result, facts.size)
    settings = woken_settings(table, result, facts.size) if len(probes) == 1 else None
    del table

    settings = settings or woken_settings(table_for(probes[-1][:1]), result, facts.size)
    woken = under_contract(network.proto, facts, contract.model_copy(update={"suppression": settings}), plan)
    steered, paths = Steered(label, woken.model), []
    for steered.sparse in (True, False):
        paths.append(steered.run(probes[-1]))
    table = table_for(probes[-1])
    return result, boxes + sum(require_reference_boxes(path, table, woken, facts.size) for path in paths)
