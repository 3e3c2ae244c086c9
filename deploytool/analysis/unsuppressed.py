"""A model's candidates, as they are before any suppression."""

from deploytool.heads.settings import Settings, settle
from deploytool.runs.built_in import require_own_head
from deploytool.runs.subject import Subject
from deploytool.spec.head import Head
from deploytool.spec.options import Request
from deploytool.spec.targets import require_fit_for_head


def settings_of_raw(subject: Subject, head: Head, request: Request) -> Settings:
    settings = settle(request, subject.facts, head, None, [("recording", {"preprocess": subject.preprocess})])
    return _sensible(settings, head)


def unsuppressed(subject: Subject, request: Request) -> tuple[Subject, Head, Settings] | None:
    """A raw model, or the network of an export with its contract's settings. None for any other."""
    if head := subject.facts.head:
        return subject, head, settings_of_raw(subject, head, request)
    contract, network = subject.facts.contract, subject.network()
    if not (contract and network):
        return None
    require_own_head(subject, contract.head, request)
    settings = settle(request, subject.facts, contract.head, contract)
    return network, contract.head, _sensible(settings, contract.head)


def _sensible(settings: Settings, head: Head) -> Settings:
    settings.suppression.require_sense()
    require_fit_for_head(settings.suppression, head)
    return settings
