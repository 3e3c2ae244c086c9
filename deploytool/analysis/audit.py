"""The audit of a model's post-processing. It reads the graph and runs nothing."""

from collections.abc import Iterator, Mapping

import onnx

from deploytool.analysis import batch_rules, nms_rules, precision_rules, tensorrt_rules
from deploytool.analysis.findings import REPLACE, Audited, Finding
from deploytool.graph.audit import differences, nms_steps
from deploytool.graph.caps import own_cap
from deploytool.graph.flow import Flow, Step
from deploytool.graph.load import describe, inputs_of
from deploytool.graph.shapes import with_shapes
from deploytool.heads.survey import NmsState
from deploytool.spec.contract import Contract
from deploytool.spec.frozen import as_flags, flag
from deploytool.spec.suppression import Suppression

RULES = (*nms_rules.RULES, *batch_rules.RULES, *precision_rules.RULES, *tensorrt_rules.RULES)
CODES = (
    "nms-missing",
    "baked-thresholds",
    "graph-differs",
    "preprocess-doubtful",
    *(rule.code for rule in RULES),
)

Shown = Mapping[str, float | str]  # the settings that an NMS shows


def audit(nms: NmsState, contract: Contract | None, graph: onnx.ModelProto | None) -> list[Finding]:
    """An engine has no graph, so only what its contract recorded is checked."""
    audited = _audited(graph, contract) if graph else None
    findings = list(_against_the_contract(nms, contract, audited))
    if audited:
        findings += [Finding(rule.code, *fault, rule.fix) for rule in RULES for fault in rule.check(audited)]
    # An unrolled loop has each fault once per image.
    distinct: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        distinct.setdefault((finding.code, finding.message), finding)
    return list(distinct.values())


def _audited(graph: onnx.ModelProto, contract: Contract | None) -> Audited:
    flow = Flow(with_shapes(graph))
    found = nms_steps(flow, describe(graph.graph.output))
    image = next((each.shape for each in inputs_of(graph)), ())
    return Audited(flow, image, {step: node for step, node in found.items() if node.final}, contract)


def _against_the_contract(
    nms: NmsState, contract: Contract | None, audited: Audited | None
) -> Iterator[Finding]:
    if nms.status == "missing":
        message = "nothing suppresses the final boxes, so one object gets several"
        yield Finding("nms-missing", None, message, "deploytool export MODEL -o OUT.onnx")
    elif audited and audited.nms:
        for step, node in audited.nms.items():
            if contract:
                shown = {**node.settings, **_other_cap(audited.flow, step, contract.suppression)}
                yield from _differences(step.location, shown, contract.suppression)
            elif node.settings.keys() != {"nms"}:
                yield _baked(step.location, node.settings)
    elif nms.status == "present":
        yield from (
            _differences(None, nms.settings, contract.suppression)
            if contract
            else [_baked(None, nms.settings)]
        )


def _other_cap(flow: Flow, nms: Step, spec: Suppression) -> Shown:
    """A target may lower the operator's cap to the number of candidates."""
    rows = flow.shape(flow.outputs.get("det_boxes", ""))[1:2]
    if rows and isinstance(rows[0], int) and rows[0] != spec.max_det:
        return {"max_det": rows[0]}
    cap = own_cap(flow, nms)
    return {} if cap is None or cap == spec.most_boxes else {"max_det": int(cap)}


def _differences(location: str | None, shown: Shown, spec: Suppression) -> Iterator[Finding]:
    for name in differences(shown, spec):
        message = f"the contract says {flag(name)} {getattr(spec, name)}, but the graph has {shown[name]}"
        yield Finding("graph-differs", location, message, f"{REPLACE} with the value that is right")


def _baked(location: str | None, shown: Shown) -> Finding:
    values = as_flags({name: shown[name] for name in ("conf", "iou") if name in shown})
    message = (
        f"the thresholds ({values or 'not shown'}) are fixed in the model and no contract declares them, "
        "so a consumer that asks for others does not get them"
    )
    return Finding("baked-thresholds", location, message, f"{REPLACE} to declare them, or --strip")
