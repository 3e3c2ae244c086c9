"""Probes with inputs that photos may lack: a blank image, a full batch, other sizes, both paths of a head."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

import numpy as np

from deploytool.boxes.detections import Detections
from deploytool.boxes.outputs import FinalBoxes
from deploytool.compare.budgets import FEWEST_EXCUSES
from deploytool.compare.judging import Judge, Judgement, describe_counts
from deploytool.parity.reference import Expected
from deploytool.parity.results import Cause, Finding, Probe
from deploytool.runs.subject import BatchOutputs, Crash, HeadOutput, Output, Placed
from deploytool.spec.head import Size
from deploytool.spec.tolerances import Tolerances


@dataclass(frozen=True)
class Outcome:
    probe: Probe
    finding: Finding | None = None
    cause: Cause | None = None
    may_echo: bool = False  # any fault that changes the sample's boxes could fail this probe too


def describe_fault(judged: Judgement, tolerances: Tolerances) -> str | None:
    """Says how one image's boxes are wrong. A tail that holds most of them is a fault too."""
    if not judged.real and judged.tail <= FEWEST_EXCUSES + len(judged.expected) / 2:
        return None
    missing, extra, changed = np.add(judged.count("real"), judged.count("tail")).tolist()
    return f"gives {describe_counts(missing, extra, changed, judged.first_change(tolerances))}"


@dataclass(frozen=True)
class ProbeJudge:
    """Judges a candidate's outputs for the inputs of the probes."""

    judge: Judge
    boxes_of: Callable[[HeadOutput | FinalBoxes], Detections]  # of the candidate
    known_defects: Container[str]  # which are reported already

    def blank(self, output: Output, truth: Expected | None) -> Outcome:
        # Every pixel is rounded alike, so errors add up, and boxes that a network sees there are unsteady.
        imagines = truth is not None and len(truth[0]) > 0
        unsteady = imagines and self.judge.tolerances.tail_share > 0
        if (fault := self._fault(output, None if unsteady else truth)) is None:
            return Outcome(Probe("blank", "passed", "a blank image"))
        hint = "let the post-processing take an empty list of boxes, or export it with deploytool"
        return Outcome(
            Probe("blank", "failed", fault),
            Finding("blank-image", f"on a blank image, it {fault}", hint),
            Cause("empty-image", "it fails when there is nothing to detect", hint),
            may_echo=self._fault(output, None) is None,
        )

    def positions(self, outputs: BatchOutputs) -> Outcome:
        """The candidate is held to itself, so that none of its other faults is blamed on the batch."""
        places = 0
        for position, placed, baseline in outputs:
            places += 1
            fault = self._fault(placed, None) or self._fault(baseline, None)
            if not (fault or isinstance(placed, Crash) or isinstance(baseline, Crash)):
                expected = self.boxes_of(baseline)
                if not expected.defects():
                    fault = describe_fault(
                        self.judge(expected, self.boxes_of(placed), None), self.judge.tolerances
                    )
            if fault:
                message = f"an image {position} {fault}, compared with the same image by itself or elsewhere"
                hint = (
                    "look for a loop or an index that was fixed at export; export --replace, or a batch of 1"
                )
                return Outcome(
                    Probe("batch", "failed", message),
                    Finding("batch-dependent", message, hint),
                    Cause("batch-position", "an image's boxes depend on its batch", hint),
                )
        if not places:
            return Outcome(Probe("batch", "skipped", "it takes one image at a time"))
        return Outcome(Probe("batch", "passed", f"distinct images in {places} places"))

    def sizes(self, outputs: Mapping[Size, Output], truths: Mapping[Size, Expected | None]) -> Outcome:
        """A size that the reference cannot be run at is only checked for crashes and malformed rows."""
        compared = [size for size, truth in truths.items() if truth is not None]
        runs_somewhere = not all(isinstance(output, Crash) for output in outputs.values())
        for size, output in outputs.items():
            # A network may have a smallest size, or need multiples of a large stride.
            if isinstance(output, Crash) and runs_somewhere and size not in compared:
                continue
            if fault := self._fault(output, truths[size]):
                message = "it declares a free size, but at {}x{} it {}".format(*size, fault)
                hint = "export it again with deploytool, which fixes a size that does not work"
                return Outcome(
                    Probe("sizes", "failed", message),
                    Finding("size-dependent", message, hint),
                    Cause("baked-size", "one input size is built into its graph", hint),
                    may_echo=self._fault(output, None) is None,
                )
        listed = ", ".join("{}x{}".format(*size) for size in compared or outputs)
        if not compared:
            return Outcome(
                Probe("sizes", "inconclusive", f"it runs at {listed}, where the reference cannot be run")
            )
        return Outcome(Probe("sizes", "passed", listed))

    def paths(self, paths: Placed, truth: Expected, image: str) -> Outcome:
        """Photos may all take one branch of a sparse head. Busy images and `build` take the other."""
        faults = {name: fault for name, output in paths.items() if (fault := self._fault(output, truth))}
        if not faults:
            return Outcome(Probe("paths", "passed", f"'{image}' through the sparse and the dense head"))
        name, fault = next(iter(faults.items()))
        message = f"through its {name} head, '{image}' {fault}"
        if len(faults) == len(paths):
            return Outcome(Probe("paths", "inconclusive", message))
        hint = "export it again, and leave the file as it is"
        return Outcome(
            Probe("paths", "failed", message),
            Finding("paths-differ", message, hint),
            Cause("one-path", f"the {name} branch of its head is wrong, and the other is right", hint),
        )

    def _fault(self, output: Output, truth: Expected | None) -> str | None:
        if isinstance(output, Crash):
            return f"crashes: {output.message}"
        for defect in output.defects() if isinstance(output, FinalBoxes) else ():
            if defect not in self.known_defects:
                return f"returns {defect}"
        if truth is None:
            return None
        expected, anchors = truth
        return describe_fault(self.judge(expected, self.boxes_of(output), anchors), self.judge.tolerances)
