"""The whole audit, as `inspect` lists it: every rule, and the graph against its contract."""

from collections.abc import Iterator, Mapping

import onnx

from deploytool.audit import batch_rules, nms_rules, precision_rules, tensorrt_rules
from deploytool.audit.findings import REPLACE, Audited, Finding
from deploytool.graph.audit import differences
from deploytool.graph.caps import own_cap
from deploytool.graph.flow import Flow, Step
from deploytool.graph.shapes import with_shapes
from deploytool.heads.survey import NmsState
from deploytool.spec.contract import Contract
from deploytool.spec.engine import MISREADS_MENDED, EngineContract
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
    audited = Audited(Flow(with_shapes(graph)), contract) if graph else None
    findings = list(_against_the_contract(nms, contract, audited))
    if audited:
        findings += [rule.finding(fault) for rule in RULES for fault in rule.check(audited)]
    # An unrolled loop has each fault once per image.
    distinct: dict[tuple[str, str], Finding] = {}
    for finding in findings:
        distinct.setdefault((finding.code, finding.message), finding)
    return list(distinct.values())


def audit_engine(engine: EngineContract, contract: Contract | None) -> list[Finding]:
    """Finds the loops that TensorRT 8.6 or 9 built before `build` knew what those versions misread."""
    if MISREADS_MENDED in engine.metadata or engine.backend != "tensorrt" or not contract:
        return []
    spec = contract.suppression
    by_operator = (
        spec.is_plain_hard and contract.target != "portable" and "angles" not in contract.head.extras
    )
    has_loop = spec.merge_iou is not None or not (by_operator or spec.nms == "none")
    if not (has_loop and engine.backend_version.startswith(("8.", "9."))):
        return []
    message = (
        f"an earlier deploytool built it with TensorRT {engine.backend_version}, which misreads that "
        "release's loops from opset 15 on, so that they suppress nothing"
    )
    return [Finding("tensorrt-misreads", None, message, "deploytool build again, from the same ONNX file")]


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
