"""What the rules of the audit look at, and what they report."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from deploytool.graph.audit import NmsNode
from deploytool.graph.flow import Flow, Step
from deploytool.spec.contract import Contract
from deploytool.spec.tensors import Shape

REPLACE = "deploytool export MODEL -o OUT.onnx --replace"


@dataclass(frozen=True)
class Finding:
    code: str
    location: str | None  # a node or an output; None when it is about the whole model
    message: str
    fix: str


@dataclass(frozen=True)
class Audited:
    flow: Flow  # with the shapes that can be inferred
    image: Shape
    nms: Mapping[Step, NmsNode]  # those that select the final boxes
    contract: Contract | None

    def live_steps(self) -> list[Step]:
        """Those that reach an output, in the graph's order."""
        live = set(self.flow.upstream(self.flow.outputs.values()))
        return [step for step in self.flow.steps if step in live]


Faults = Iterator[tuple[str, str]]  # locations and messages


@dataclass(frozen=True)
class Rule:
    code: str
    check: Callable[[Audited], Faults]
    fix: str = REPLACE
