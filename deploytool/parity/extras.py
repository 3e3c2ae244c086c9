"""Whether a candidate's keypoints, angles and masks are the reference's."""

from collections import Counter
from collections.abc import Iterator

from deploytool.boxes.detections import Anchors
from deploytool.boxes.geometry import Floats
from deploytool.boxes.outputs import sampled
from deploytool.compare.budgets import allowance
from deploytool.compare.extras import close_prototypes, strays
from deploytool.compare.judging import Judgement
from deploytool.parity.results import Finding
from deploytool.spec.tensors import PROTOTYPES
from deploytool.spec.tolerances import TOLERANCES, Tolerances


class ExtrasTally:
    def __init__(self, tolerances: Tolerances, may_lack: bool) -> None:
        """A candidate `may_lack` them if its form of output has no room."""
        self._tolerances, self._may_lack = tolerances, may_lack
        self._reference: set[str] = set()
        self._candidate: set[str] = set()
        self._wrong, self._compared = Counter[str](), Counter[str]()
        self._first: dict[str, str] = {}
        self._exact = tolerances.score <= TOLERANCES["fp32"].score

    def add(
        self,
        image: str,
        judged: Judgement,
        anchors: Anchors | None,
        prototypes: tuple[Floats | None, Floats | None],
    ) -> None:
        for seen, side, own in zip(
            (self._reference, self._candidate), (judged.expected, judged.actual), prototypes, strict=True
        ):
            seen.update(side.extras, [] if own is None else [PROTOTYPES])
        self._exact &= anchors is not None
        found: list[tuple[str, int, int]] = [
            (name, wrong, len(judged.actual))
            for name, wrong in strays(judged.expected, judged.actual, judged.pairs, anchors, self._tolerances)
        ]
        ours, theirs = prototypes
        if ours is not None and theirs is not None:
            found.append(
                (PROTOTYPES, not close_prototypes(sampled(ours), sampled(theirs), self._tolerances), 1)
            )
        for name, wrong, compared in found:
            self._wrong[name] += wrong
            self._compared[name] += compared
            if wrong:
                self._first.setdefault(name, image)

    def not_verified(self) -> list[str]:
        return sorted(map(_spoken, self._reference ^ self._candidate))

    def findings(self) -> Iterator[Finding]:
        lacking = sorted(self._reference - self._candidate)
        if lacking and not self._may_lack:
            message = (
                f"the reference has {' and '.join(map(_spoken, lacking))}, and the candidate returns none"
            )
            yield Finding("extras-missing", message, "export it again with deploytool, which keeps them")
        for name, image in self._first.items():
            # Rounding can move a few a long way, or pick another anchor of the same object unseen.
            compared = self._compared[name]
            most = (
                0 if self._exact else min(allowance(self._tolerances.excused_share, compared), compared // 2)
            )
            if self._wrong[name] > most:
                unit = "images" if name == PROTOTYPES else "boxes"
                counted = f"{self._wrong[name]} of {self._compared[name]} {unit}"
                message = f"the {_spoken(name)} of {counted} are not the reference's, first on '{image}'"
                yield Finding(
                    "extras-differ", message, "gather them with the boxes' own indices, and decode them alike"
                )


def _spoken(name: str) -> str:
    return name.replace("mask_samples", "masks").replace("_", " ")
