"""Choosing the one reading of a model's outputs that its values and operators support."""

from collections.abc import Sequence
from dataclasses import dataclass

from deploytool.boxes.decode import channels_first
from deploytool.boxes.geometry import Floats
from deploytool.boxes.outputs import Outputs, listing
from deploytool.errors import InputError
from deploytool.heads import evidence
from deploytool.heads.evidence import Size
from deploytool.heads.families import DECODINGS, YOLOV5, YOLOV8, YOLOX_DECODED
from deploytool.runtimes.model import Model
from deploytool.spec.head import BOX_CHANNELS, Family, Head
from deploytool.spec.metadata import read_notes
from deploytool.spec.tensors import bracketed

KNOWN = f"this version reads decoded {YOLOV5.pattern} and {YOLOV8.pattern} heads"


@dataclass(frozen=True)
class Reading:
    output: str
    head: Head
    evidence: tuple[str, ...]
    objections: tuple[str, ...] = ()  # only a head that the user named can have any


@dataclass(frozen=True, eq=False)
class _Fit:
    output: str
    shape: tuple[int, ...]
    head: Head
    channels: Floats

    def __str__(self) -> str:
        return f"'{self.output}' {bracketed(self.shape)}"


def obey(family: Family, outputs: Outputs, size: Size | None, label: str) -> Reading:
    """The named head, wherever rank and channel count fit, however unlikely the values."""
    fits = _fits([family], outputs)
    sound = [fit for fit in fits if not evidence.objections(fit.channels, size)]
    if len(sound or fits) != 1:
        raise InputError(
            f"--head {family.name} is {family.pattern}, which fits {len(sound or fits)} outputs of '{label}'",
            listing(outputs),
            hint="a model with exactly one such output",
        )
    (fit,) = sound or fits
    across = [other for other in DECODINGS if other.layout != family.layout]
    if not sound and fit.head.channels > fit.channels.shape[1]:
        others = _fits(across, {fit.output: outputs[fit.output]})
        if any(evidence.are_probabilities(other.channels[BOX_CHANNELS:]) for other in others):
            raise InputError(
                f"--head {family.name} is {family.pattern}, but {fit} has its channels on the other axis",
                hint=_flags(across),
            )
    return Reading(
        fit.output, fit.head, ("named, not recognised",), tuple(evidence.objections(fit.channels, size))
    )


def recognise(model: Model, outputs: Outputs, size: Size | None) -> Reading:
    """Raises when no reading fits, or more than one: a wrong guess would ship wrong boxes."""
    problem = f"cannot tell what '{model.label}' outputs"
    fits = _fits(DECODINGS, outputs)
    if fits and size is None:
        raise InputError(
            problem, f"its input {model.input} is not a float image [B,3,H,W]", hint=_flags(DECODINGS)
        )
    assert size or not fits
    doubts = {fit: _doubts(model, fit, size) for fit in fits if size}
    left = [fit for fit in fits if not doubts[fit]]
    if not left:
        likeliest = [fit for fit in fits if fit.head.channels <= fit.channels.shape[1]][:1]
        reasons = [f"{fit} is not a decoded head: {'; '.join(doubts[fit])}" for fit in likeliest]
        if len(outputs) == 1 and likeliest and _is_undecoded_yolox(likeliest[0]):
            reasons.append("YOLOX looks like this unless it is exported with --decode_in_inference")
        raise InputError(problem, listing(outputs), *reasons, hint=f"export it with its decoding; {KNOWN}")
    if len({(fit.output, fit.head.layout) for fit in left}) > 1:
        raise InputError(
            problem, *dict.fromkeys(f"{fit} could be the head" for fit in left), hint="a model with one head"
        )
    assert size
    return _settle_objectness(model, left, size, problem)


def _settle_objectness(model: Model, fits: Sequence[_Fit], size: Size, problem: str) -> Reading:
    """The fits read the same tensor and differ only in what channel 4 is."""
    first = fits[0]
    operators = _operators(model, first.output)
    grid = evidence.grid_of(first.channels.shape[1], size)
    seen = [
        f"{first} holds pixel centres that cover the {size[0]}x{size[1]} input, sizes, and scores in 0..1"
    ]
    if grid:
        seen.append(
            f"its anchors are {grid.anchors_per_cell} per cell at strides {', '.join(map(str, grid.strides))}"
        )
    if len(fits) == 1:
        return Reading(first.output, first.head, (*seen, "it has a single score"))

    by_values, reason = evidence.objectness_by_values(first.channels)
    by_structure, structure = _objectness_by_structure(operators, grid)
    seen += [reason, *structure]
    verdict = by_structure if by_values is None else by_values
    # Every maker with channels first has no objectness. With channels last, both kinds are common.
    usual = YOLOV8 if first.head.layout == YOLOV8.layout else YOLOV5
    by_convention = verdict is None and usual is YOLOV8 and "Exp" not in operators
    if verdict != usual.objectness and not by_convention:
        raise InputError(problem, *seen, hint=_flags([fit.head for fit in fits]))
    if usual is YOLOV8 and (background := evidence.background_class(first.channels)) is not None:
        reason = f"class {background} of {first} is certain wherever nothing is, as a background class is"
        raise InputError(problem, reason, hint="export it without that channel")
    if usual is YOLOV5 and "Exp" in operators and grid and grid.anchors_per_cell == 1:
        usual = YOLOX_DECODED
    head = usual.fit(first.shape)
    assert head
    return Reading(first.output, head, tuple(seen))


def _objectness_by_structure(
    operators: set[str], grid: evidence.Grid | None
) -> tuple[bool | None, list[str]]:
    if "Pow" in operators:
        return True, ["its decoding has a Pow, as YOLOv5's sizes do"]
    if "Exp" in operators:
        return None, ["its decoding has an Exp, as heads with and without an objectness do"]
    if "Softmax" in operators:
        return False, ["its decoding has a Softmax, as YOLOv8's distance bins do"]
    return (True if grid and grid.anchors_per_cell == 3 else None), []


def _doubts(model: Model, fit: _Fit, size: Size) -> list[str]:
    if found := evidence.objections(fit.channels, size):
        return found
    task = read_notes(model.metadata).task
    if task not in (None, "detect"):
        return [f"its metadata gives the task as {task}, so some channels are not classes"]
    if {"Sin", "Cos"} <= _operators(model, fit.output):
        return ["its decoding has Sin and Cos, so the boxes are oriented"]
    return list(filter(None, [evidence.coverage_doubt(fit.channels, size)]))


def _is_undecoded_yolox(fit: _Fit) -> bool:
    offsets, scores = fit.channels[:BOX_CHANNELS], fit.channels[BOX_CHANNELS:]
    small_and_signed = offsets.min() < 0 and offsets.max() < 16
    return fit.head.layout == YOLOV5.layout and small_and_signed and evidence.are_probabilities(scores)


def _fits(families: Sequence[Family], outputs: Outputs) -> list[_Fit]:
    return [
        _Fit(name, tensor.shape, head, channels_first(tensor[:1], head)[0])
        for name, tensor in outputs.items()
        for family in families
        if tensor.dtype.kind == "f" and (head := family.fit(tensor.shape))
    ]


def _operators(model: Model, output: str) -> set[str]:
    flow = model.flow
    return {step.op for step in flow.after_the_network([flow.outputs[output]])} if flow else set()


def _flags(families: Sequence[Family]) -> str:
    return " or ".join(f"--head {family.name} ({family.pattern})" for family in families)
