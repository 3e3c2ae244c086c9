"""Which setting to recommend.

AP counts boxes that nobody ships, and hardly minds a double one, so it does not decide alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from deploytool.analysis.tuning.results import Scored
from deploytool.errors import InputError

MANY_DUPLICATES = 0.02


@dataclass(frozen=True)
class Choice:
    results: Sequence[Scored]
    min_precision: float | None

    def recommended(self, current: Scored) -> Scored:
        better = (
            each
            for each in self.results
            if each.is_better and each.chosen and self._shipped(each) >= self._shipped(current)
        )
        best = max(better, key=self._merit, default=current)
        if self.min_precision and not best.chosen:
            raise InputError(
                f"no score threshold gives a precision of {self.min_precision}",
                f"the most with the current setting is about {max(current.curve.precision, default=0):.2f}",
                hint="a lower --min-precision",
            )
        return best

    def cleaner(self, than: Scored) -> Scored | None:
        """If that one leaves many duplicates, the best with half as many that is not clearly worse."""
        if not than.chosen or (rate := than.chosen.duplicate_rate) < MANY_DUPLICATES:
            return None
        clean = (
            each
            for each in self.results
            if each.chosen and each.chosen.duplicate_rate < rate / 2 and not each.is_worse
        )
        return max(clean, key=self._merit, default=None)

    def _shipped(self, each: Scored) -> float:
        return 0 if not each.chosen else each.chosen.recall if self.min_precision else each.chosen.f1

    def _merit(self, each: Scored) -> float:
        return each.ap + self._shipped(each)
