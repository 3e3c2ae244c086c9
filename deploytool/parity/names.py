"""Comparing the class names of every source that has them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

from deploytool.data.names import BACKGROUND
from deploytool.parity.results import Finding
from deploytool.runs.subject import Facts
from deploytool.spec.head import Head
from deploytool.spec.metadata import read_notes

BACKGROUNDS = {BACKGROUND, "bg", "no object"}
FILLERS = {*BACKGROUNDS, "", "n/a", "unused"}  # these may stand at several indices
HINT = "export the model again with --names in the model's order, or correct the list that is wrong"


@dataclass(frozen=True)
class NameList:
    source: str
    names: tuple[str, ...]

    @property
    def is_placeholder(self) -> bool:
        """Whether the names only spell their indices, as exporters write them for a model that has none."""
        return all(
            re.fullmatch(rf"((class|label) ?)?{index}", _plain(name)) for index, name in enumerate(self.names)
        )


def name_findings(
    given: tuple[str, ...] | None, candidate: Facts, reference: Facts, head: Head | None
) -> Iterator[Finding]:
    """Yields the first disagreement between any two lists. A class may have a new name, but not another's."""
    lists = [
        *([NameList("--names", given)] if given else []),
        *_name_lists(candidate, "the candidate", head, may_be_stale=False),
        *_name_lists(reference, "the reference", head, may_be_stale=True),
    ]
    for pair in combinations(lists, 2):
        if message := _disagreement(*pair, head):
            yield Finding("names-differ", message, HINT)
            return


def _name_lists(model: Facts, role: str, head: Head | None, may_be_stale: bool) -> Iterator[NameList]:
    """Yields the names in the model's contract and in its metadata.

    A fine-tuned model may still carry the names of the data set before, and its export keeps them beside the
    contract's. They show by their number, and are left out unless they are all that a candidate ships with.
    """
    contract = model.contract
    if contract and contract.names:
        yield NameList(f"{role}'s contract", contract.names)
        may_be_stale = True
    if names := read_notes(model.metadata).names:
        classes = head.classes if head else len(names)
        objects = sum(_plain(name) not in BACKGROUNDS for name in names)
        if not may_be_stale or {len(names), objects} & {classes, head.object_classes if head else classes}:
            yield NameList(f"{role}'s metadata", names)


def _disagreement(first: NameList, second: NameList, head: Head | None) -> str | None:
    if (first.is_placeholder or second.is_placeholder) and sorted(first.names) != sorted(second.names):
        return None
    first, second = _with_background(first, second, head), _with_background(second, first, head)
    if len(first.names) != len(second.names):
        return (
            f"{first.source} has {len(first.names)} class names, but {second.source} has {len(second.names)}"
        )
    for one, other in ((first, second), (second, first)):
        if (index := _misplaced(one.names, other.names)) is not None:
            return (
                f"class {index} is '{one.names[index]}' in {one.source}, "
                f"but '{other.names[index]}' in {other.source}"
            )
    return None


def _with_background(short: NameList, full: NameList, head: Head | None) -> NameList:
    """Returns the first list with the second one's background put in, if that is what it leaves out."""
    if len(short.names) != len(full.names) - 1:
        return short
    named = (index for index, name in enumerate(full.names) if _plain(name) in BACKGROUNDS)
    index = head.background if head and head.background is not None else next(named, None)
    if index is None or index >= len(full.names):
        return short
    return replace(short, names=(*short.names[:index], full.names[index], *short.names[index:]))


def _misplaced(names: Sequence[str], others: Sequence[str]) -> int | None:
    """Returns the first class whose name belongs to another class in `others`."""
    spelled, meant = set(others), set(map(_plain, others)) - FILLERS
    for index, (name, other) in enumerate(zip(names, others, strict=True)):
        if name != other and _plain(name) in meant and (name in spelled or _plain(name) != _plain(other)):
            return index
    return None


def _plain(name: str) -> str:
    return name.casefold().replace("_", " ").strip()
