"""The settings of a model that returns final boxes, which no option can change any more."""

from collections.abc import Mapping
from typing import Any

from deploytool.errors import InputError
from deploytool.heads.asked import asked_for
from deploytool.heads.settings import Layer, Settings, settle
from deploytool.runs.subject import Subject
from deploytool.spec.frozen import flag
from deploytool.spec.head import Head
from deploytool.spec.options import Request
from deploytool.spec.suppression import Suppression


def settings_of_final(subject: Subject, request: Request, may_narrow: bool) -> Settings:
    """Refuses the options that would have no effect.

    With `may_narrow`, the caller applies a higher `conf` and a lower `max_det` to the boxes itself.
    """
    model, contract = subject.facts, subject.facts.contract
    found: list[Layer] = [("graph", model.in_graph), ("recording", {"preprocess": subject.preprocess})]
    settings = settle(request, model, contract.head if contract else None, contract, found)
    if contract:
        require_own_head(subject, contract.head, request)
    if (
        contract
        and contract.embedded_input
        and any(
            getattr(settings.preprocess, name) != getattr(contract.preprocess, name)
            for name in ("channels", "mean", "std")
        )
    ):
        raise InputError(
            f"the channel order, mean and std are built into '{model.label}': {contract.preprocess}",
            hint="export the model again with other ones",
        )
    given = {name: value for name, value in settings.given().items() if name in Suppression.model_fields}
    # Dropping the weakest boxes afterwards gives the same result, unless they were merged into others.
    _refuse_others(
        model.label, given, model.built_in(), may_narrow and settings.suppression.merge_iou is None
    )
    return settings


def require_own_head(subject: Subject, head: Head, request: Request) -> None:
    if asked_for(request).differs_from(head):
        raise InputError(
            f"--head is built into '{subject.facts.label}' as {head.name}", hint="leave --head out"
        )


def _refuse_others(
    label: str, given: Mapping[str, Any], built_in: Mapping[str, Any], may_narrow: bool
) -> None:
    for name, value in given.items():
        own = built_in.get(name)
        narrows = (name == "conf" and value >= (own or 0)) or (name == "max_det" and value <= (own or value))
        if value != own and not (narrows and may_narrow):
            raise InputError(
                f"{flag(name)} is built into '{label}'" + ("" if own is None else f" as {own}"),
                hint="leave it out, use the model that it was exported from, or export that again",
            )
