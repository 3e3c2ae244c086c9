"""What a folder of photos may lack: nothing to detect, every place in a batch, both paths of a head."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from deploytool.boxes.outputs import FinalBoxes
from deploytool.compare.judging import Judgement
from deploytool.parity.results import Cause, Finding, Probe
from deploytool.runs.subject import Crash, Output, Placed

AgainstTheReference = Callable[[FinalBoxes], Judgement]


@dataclass(frozen=True)
class Outcome:
    probe: Probe
    finding: Finding | None = None
    cause: Cause | None = None


def judge_blank(output: Output, against: AgainstTheReference | None, known: Container[str]) -> Outcome:
    """`against` is None where the reference itself crashes. The `known` defects are reported already."""
    if (fault := _fault(output, against, known)) is None:
        return Outcome(Probe("blank", "passed", "a blank image"))
    hint = "let the post-processing take an empty list of boxes, or export it with deploytool"
    return Outcome(
        Probe("blank", "failed", fault),
        Finding("blank-image", f"on a blank image, it {fault}", hint),
        Cause("empty-image", "it fails when there is nothing to detect", hint),
    )


def judge_positions(
    placed: Placed, against: AgainstTheReference, known: Container[str], image: str
) -> Outcome:
    if not placed:
        return Outcome(Probe("batch", "skipped", "it takes one image at a time"))
    faults = {position: _fault(output, against, known) for position, output in placed.items()}
    good, bad = (
        [position for position, fault in faults.items() if bool(fault) == wanted] for wanted in (False, True)
    )
    if not bad:
        return Outcome(Probe("batch", "passed", f"'{image}' in {len(placed)} places"))
    if not good and not any(isinstance(output, Crash) for output in placed.values()):
        message = f"'{image}' is wrong wherever it stands in a batch: {bad[0]} it {faults[bad[0]]}"
        return Outcome(
            Probe("batch", "inconclusive", message), Finding("boxes-differ", message, "see the diagnosis")
        )
    message = f"'{image}' {f'is right {good[0]}, but ' if good else ''}{bad[0]} it {faults[bad[0]]}"
    hint = (
        "a loop over the batch was probably unrolled at export; deploytool export --replace, or fix it at 1"
    )
    return Outcome(
        Probe("batch", "failed", message),
        Finding("batch-dependent", message, hint),
        Cause("batch-position", "an image's boxes depend on its batch", hint),
    )


def judge_paths(paths: Placed, against: AgainstTheReference, known: Container[str], image: str) -> Outcome:
    """Photos may all take one branch of a sparse head. Busy images and `build` take the other."""
    faults = {name: fault for name, output in paths.items() if (fault := _fault(output, against, known))}
    if not faults:
        return Outcome(Probe("paths", "passed", f"'{image}' through the sparse and the dense head"))
    name, fault = next(iter(faults.items()))
    message, hint = (
        f"through its {name} head, '{image}' {fault}",
        "export it again, and leave the file as it is",
    )
    if len(faults) == len(paths):
        return Outcome(
            Probe("paths", "inconclusive", message), Finding("boxes-differ", message, "see the diagnosis")
        )
    return Outcome(
        Probe("paths", "failed", message),
        Finding("paths-differ", message, hint),
        Cause("one-path", f"the {name} branch of its head is wrong, and the other is right", hint),
    )


def _fault(output: Output, against: AgainstTheReference | None, known: Container[str]) -> str | None:
    if isinstance(output, Crash):
        return f"crashes: {output.message}"
    if not isinstance(output, FinalBoxes):
        return None
    if defects := [each for each in output.defects() if each not in known]:
        return f"returns {defects[0]}"
    judged = against(output) if against else None
    if judged and judged.real:
        return (
            f"has {judged.why_missing.count('real')} boxes missing and {judged.why_extra.count('real')} extra"
        )
    return None
