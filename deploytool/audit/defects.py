"""The findings that make a model's boxes wrong for certain, and so stop every command that would use them.

The others are risks on some runtime, which only `inspect` looks for.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from deploytool.audit.batch_rules import UNROLLED_BATCH
from deploytool.audit.findings import Audited, Finding, Rule
from deploytool.audit.nms_rules import NO_CAP, NO_IOU_THRESHOLD
from deploytool.audit.precision_rules import CLASS_OFFSET, SHARED_INT8_SCALE
from deploytool.errors import InputError
from deploytool.graph.audit import is_nms
from deploytool.graph.flow import Flow
from deploytool.graph.shapes import with_shapes
from deploytool.runtimes.model import Model


class _DefectError(InputError):
    """A refusal that already names a defect."""


def defects(model: Model, batch: int = 1, on_gpu: bool = False) -> list[Finding]:
    """Returns those that show when the model is given `batch` images at a time."""
    flow = model.flow
    if flow is None or not any(map(is_nms, flow.steps)):
        return _of_the_network(model)
    rules = [NO_IOU_THRESHOLD, NO_CAP]
    # These need inferred shapes, which take time, and deploytool's own NMS has neither fault.
    if not model.contract and (batch > 1 or on_gpu):
        flow = Flow(with_shapes(flow.model))
        rules += [UNROLLED_BATCH, *([CLASS_OFFSET] if on_gpu else [])]
    return [*_of_the_network(model), *_certain(rules, Audited(flow, model.contract, batch))]


def refuse_defects(model: Model, batch: int = 1, on_gpu: bool = False) -> None:
    _refuse(model, defects(model, batch, on_gpu))


@contextmanager
def blaming_the_network(*models: Model) -> Iterator[None]:
    """Reports a defect of a network ahead of any refusal, which may follow from it."""
    try:
        yield
    except _DefectError:
        raise
    except InputError as error:
        for model in models:
            _refuse(model, _of_the_network(model), f"besides, {error.problem}")
        raise


def _of_the_network(model: Model) -> list[Finding]:
    """Returns the defects that another NMS would not cure."""
    if model.flow is None or not model.flow.is_quantised():
        return []
    return _certain([SHARED_INT8_SCALE], Audited(model.flow, model.contract))


def _certain(rules: Sequence[Rule], model: Audited) -> list[Finding]:
    """Returns one finding for a rule at most, as an unrolled loop has each fault once per image."""
    first = ((rule, next((fault for fault in rule.check(model) if fault.certain), None)) for rule in rules)
    return [rule.finding(fault) for rule, fault in first if fault]


def _refuse(model: Model, found: Sequence[Finding], *besides: str) -> None:
    if found:
        raise _DefectError(
            f"'{model.label}' cannot give the right boxes", *map(str, found), *besides, hint=found[0].fix
        )
