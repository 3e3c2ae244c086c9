"""What the rules of the audit look at, and what they report."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from deploytool.graph.audit import NmsNode, nms_steps
from deploytool.graph.flow import Flow, Step
from deploytool.graph.load import describe, inputs_of
from deploytool.spec.contract import Contract
from deploytool.spec.tensors import Shape

REPLACE = "deploytool export MODEL -o OUT.onnx --replace"


@dataclass(frozen=True)
class Finding:
    code: str
    location: str | None  # a node or an output; None when it is about the whole model
    message: str
    fix: str

    def __str__(self) -> str:
        place = f" at {self.location}" if self.location else ""
        return f"{self.code}{place}: {self.message}"


@dataclass(frozen=True)
class Audited:
    flow: Flow  # for some rules, with the shapes that can be inferred
    contract: Contract | None
    batch: int = 1  # the most images that it will be given at a time

    @cached_property
    def image(self) -> Shape:
        return next((each.shape for each in inputs_of(self.flow.model)), ())

    @cached_property
    def nms(self) -> Mapping[Step, NmsNode]:
        """Those that select the final boxes."""
        found = nms_steps(self.flow, describe(self.flow.model.graph.output))
        return {step: node for step, node in found.items() if node.final}

    def live_steps(self) -> list[Step]:
        """Those that reach an output, in the graph's order."""
        live = set(self.flow.upstream(self.flow.outputs.values()))
        return [step for step in self.flow.steps if step in live]


@dataclass(frozen=True)
class Fault:
    location: str
    message: str
    certain: bool = False  # it makes the boxes wrong, where others are risks
    fix: str | None = None  # if it is not the rule's


Faults = Iterator[Fault]


@dataclass(frozen=True)
class Rule:
    code: str
    check: Callable[[Audited], Faults]
    fix: str = REPLACE

    def finding(self, fault: Fault) -> Finding:
        return Finding(self.code, fault.location, fault.message, fault.fix or self.fix)
