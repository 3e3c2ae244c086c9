"""The test that a candidate is put to. The candidate proposes it, but does not get to set it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, get_args

from deploytool.errors import InputError
from deploytool.graph.audit import differences
from deploytool.heads.asked import Asked, asked_for
from deploytool.heads.settings import Layer, Settings, contract_settings, settle
from deploytool.parity.names import name_findings
from deploytool.parity.results import Finding
from deploytool.runs.subject import Facts, Subject
from deploytool.spec.contract import Contract
from deploytool.spec.frozen import flag, stated_value
from deploytool.spec.head import Head
from deploytool.spec.options import Request
from deploytool.spec.suppression import Cap, Suppression
from deploytool.spec.targets import as_run_on, require_fit_for_head

EXPORT_AGAIN = "export the model again with the settings that you expect"


@dataclass(frozen=True)
class Claims:
    settings: Settings
    contract: Contract | None
    head: Head | None
    lacks_nms: bool
    findings: tuple[Finding, ...]
    low_caps: Mapping[str, int]  # those in the graph that can cost a box which is expected

    @property
    def suppression_as_run(self) -> Suppression:
        """The expected settings, with the limit of the candidate's target where they have no cap."""
        return _as_run(self.settings, self.contract)


def _as_run(settings: Settings, contract: Contract | None) -> Suppression:
    return as_run_on(contract.target, settings.suppression) if contract else settings.suppression


def promised_caps(settings: Settings, contract: Contract | None) -> dict[Cap, float]:
    """Returns the caps that the user or the contract vouches for. A contract with none promises infinity."""
    spec = _as_run(settings, contract)
    return {
        cap: getattr(spec, cap) or math.inf
        for cap in get_args(Cap)
        if contract or settings.origins.get(cap) == "given"
    }


def examine(candidate: Subject, reference: Subject, request: Request) -> Claims:
    model, original = candidate.facts, reference.facts
    contract, in_graph = model.contract, model.in_graph
    found: list[Layer] = [
        ("graph", in_graph),
        ("recording", {"preprocess": candidate.preprocess or reference.preprocess}),
    ]
    if reference_contract := original.contract:
        found.append(
            ("reference", {"preprocess": reference_contract.preprocess, "names": reference_contract.names})
        )
    head = contract.head if contract else model.head or original.head
    settings = settle(request, model, head, contract, found)

    low_caps = dict(_caps_below_expected(promised_caps(settings, contract), model, original))
    lacks_nms = _lacks_nms(model, settings, original)
    if lacks_nms:
        findings = [
            nms_missing(
                model.label, certain=bool(model.head) or model.has_nms or settings.suppression.nms == "none"
            )
        ]
    else:
        if not model.head:
            _require_thresholds(model.label, settings)
        findings = [
            *_against_the_user(contract, settings, asked_for(request)),
            *_against_the_graph(settings, in_graph),
            *(_low_cap(settings, model, *pair) for pair in low_caps.items()),
        ]
        if contract and original.head:
            findings += _against_the_reference(contract.head, original.head)
        if contract and reference_contract:
            findings += _other_preprocessing(contract, reference_contract, settings)
        findings += name_findings(settings.given().get("names"), model, original, head)
    if not findings:
        settings.suppression.require_sense()
        if original.head:
            require_fit_for_head(settings.suppression, original.head)
    return Claims(
        settings, contract, head, lacks_nms, tuple(findings), {cap: model.caps[cap] for cap in low_caps}
    )


def nms_missing(label: str, certain: bool) -> Finding:
    if not certain:
        message = f"NMS is missing from '{label}', or is of plain operators and nothing here shows it at work"
        hint = "if it has one: a raw reference, --conf, --iou, and images with overlapping boxes"
        return Finding("nms-missing", message, hint)
    message = f"NMS is missing from '{label}', so it returns several boxes for one object"
    return Finding("nms-missing", message, "deploytool export MODEL -o OUT.onnx, then verify OUT.onnx")


def _lacks_nms(candidate: Facts, settings: Settings, reference: Facts) -> bool:
    """Only the user or one-to-one training can waive suppression. A contract that says `none` cannot."""
    spec, given = settings.suppression, settings.given()
    if candidate.head:
        return not (spec.nms == "none" and ("nms" in given or candidate.one_to_one))
    if spec.nms == "none":
        return not ("nms" in given or candidate.one_to_one or reference.one_to_one)
    # An NMS of plain operators has no name in the graph. Against a raw head, the boxes can show it.
    if not candidate.has_nms and (not reference.head or _unknown_thresholds(settings)):
        return True
    return spec.iou == 1 and "iou" not in spec.idle_fields() and "iou" not in given


def _unknown_thresholds(settings: Settings) -> list[str]:
    needed = [name for name in ("conf", "iou") if name not in settings.suppression.idle_fields()]
    return [name for name in needed if not settings.is_stated(name)]


def _require_thresholds(label: str, settings: Settings) -> None:
    if unknown := _unknown_thresholds(settings):
        raise InputError(
            f"'{label}' has no contract, and its graph does not show its {' or '.join(unknown)} threshold",
            hint=f"{' and '.join(map(flag, unknown))} with what it should have",
        )


def _against_the_user(contract: Contract | None, settings: Settings, asked: Asked) -> Iterator[Finding]:
    if contract is None:
        return
    declared: dict[str, Any] = {**contract_settings(contract), "head": contract.head.name}
    declared["max_candidates"] = contract.suppression_as_run.max_candidates
    if settings.preprocess.agrees_with(contract.preprocess):
        declared["preprocess"] = settings.preprocess
    for name, expected in {**settings.given(), "head": asked.differs_from(contract.head)}.items():
        if expected not in (None, declared[name]) and (name, declared[name]) != ("names", None):
            wanted, found = stated_value(expected), stated_value(declared[name])
            message = f"{flag(name)} expects {wanted}, but the contract says {found}"
            yield Finding("contract-differs", message, EXPORT_AGAIN)


def _other_preprocessing(own: Contract, reference: Contract, settings: Settings) -> Iterator[Finding]:
    """One tensor goes to both, so no box would show it. The user can overrule only what is not in a graph."""
    overruled = settings.origins["preprocess"] == "given" and not reference.embedded_input
    if not (overruled or own.preprocess.agrees_with(reference.preprocess)):
        message = f"its preprocessing is {own.preprocess}, but the reference's is {reference.preprocess}"
        yield Finding("contract-differs", message, f"export it again with {reference.preprocess.flags}")


def _against_the_graph(settings: Settings, in_graph: Mapping[str, float | str]) -> Iterator[Finding]:
    for name in differences(in_graph, settings.suppression):
        expected = f"{getattr(settings.suppression, name)} ({settings.origins[name]})"
        message = f"{flag(name)} should be {expected}, but the graph has {in_graph[name]}"
        yield Finding("graph-differs", message, EXPORT_AGAIN)


def _caps_below_expected(
    promised: Mapping[Cap, float], candidate: Facts, reference: Facts
) -> Iterator[tuple[str, str]]:
    """Yields each cap in the graph that is below a stated setting, with that setting."""
    # The reference's head may end in the same TopK, and a cap per class may only repeat that per image.
    harmless = {"max_candidates": reference.anchors, "max_per_class": candidate.in_graph.get("max_det")}
    for cap, count in candidate.caps.items():
        setting: Cap = "max_candidates" if cap == "max_candidates" and cap in promised else "max_det"
        if count != harmless.get(cap) and count < promised.get(setting, 0):
            yield cap, setting


def _low_cap(settings: Settings, candidate: Facts, cap: str, setting: str) -> Finding:
    what = "boxes of a class" if cap == "max_per_class" else "candidates before its NMS"
    value = getattr(settings.suppression, setting)
    expected = f"{value} ({settings.origins[setting]})" if value else "unset (contract)"
    message = (
        f"{flag(setting)} should be {expected}, but the graph keeps at most {candidate.caps[cap]} {what}"
    )
    return Finding("graph-differs", message, EXPORT_AGAIN)


def _against_the_reference(declared: Head, actual: Head) -> Iterator[Finding]:
    """Heads that decode differently may be two cuts of one network, which the boxes then show."""
    if declared.classes != actual.classes:
        yield Finding(
            "head-differs",
            f"the contract reads the output as {declared.name} with {declared.classes} classes, "
            f"but the reference is {actual.name} with {actual.classes}",
            "export the reference again without --head, or give the same --head here if it is right",
        )
