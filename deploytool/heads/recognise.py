"""Choosing the one reading of a model's outputs that its values and operators support."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from deploytool.boxes.outputs import listing
from deploytool.errors import InputError
from deploytool.heads import decoded, evidence, sets, undecoded
from deploytool.heads.asked import ANCHORS
from deploytool.heads.clues import Clues, Opinion
from deploytool.heads.families import DECODINGS
from deploytool.heads.fitting import Fit
from deploytool.heads.locality import MISPLACED, misplaced
from deploytool.spec.head import Family, Head

# A model may return its raw maps as well as their decoding, so the first kind that fits is taken.
KINDS = (
    sets.as_a_set,
    decoded.in_one_tensor,
    decoded.in_two_tensors,
    decoded.with_labels,
    undecoded.on_a_grid,
)
DESCRIBE = "--head NAME, or a [head] table in a --config file; deploytool inspect prints one to start from"


@dataclass(frozen=True)
class Reading:
    output: str  # the first of the head's
    head: Head
    evidence: tuple[str, ...]
    objections: tuple[str, ...] = ()  # only a head that the user named can have any


def obey(forms: Sequence[Family], clues: Clues) -> Reading:
    """The named head, wherever ranks and channel counts fit, however unlikely the values."""
    name, label = forms[0].name, clues.model.label
    judged = {
        fit: tuple(evidence.objections(fit.table, fit.head, fit.size))
        for fit in clues.fits(_with_known_outputs(form, clues) for form in forms)
    }
    ranks = {
        fit: _rank(fit, [*objections, *clues.unexplained(fit)], forms) for fit, objections in judged.items()
    }
    best = _distinct(fit for fit in judged if ranks[fit] == min(ranks.values()))
    if not best:
        raise _misfit(forms, clues)
    if len({fit.head.keypoint_values for fit in best}) > 1:
        raise InputError(
            f"the keypoints of '{label}' may have two values each or three",
            hint=f'a --config file with head = {{ base = "{name}", keypoint_values = 2 }}, or 3',
        )
    if len(best) > 1:
        raise InputError(
            f"--head {name} is {_patterns(forms)}, which fits {len(best)} outputs of '{label}'",
            listing(clues.outputs),
            hint=_naming(best),
        )
    (fit,) = best
    if judged[fit] and fit.head.is_plain and fit.head.channels > fit.anchors:
        across = [other for other in DECODINGS if other.layout != fit.head.layout]
        if any(evidence.are_probabilities(each.values("classes")) for each in clues.fits(across)):
            raise InputError(
                f"--head {name} is {fit.head.pattern}, but {fit} has its channels on the other axis",
                hint=_flags(across),
            )
    order = fit.head.has_grid and not judged[fit] and misplaced(clues.model, fit, clues.batch)
    return _reading(
        fit, clues, ("named, not recognised",), (MISPLACED,) if order else judged[fit], forms[0].classes
    )


def recognise(clues: Clues) -> Reading:
    """Raises when no reading fits, or more than one: a wrong guess would ship wrong boxes."""
    problem = f"cannot tell what '{clues.model.label}' outputs"
    if clues.size is None:
        raise InputError(
            problem, f"its input {clues.model.input} is not a float image [B,3,H,W]", hint=_flags(DECODINGS)
        )
    doubted: list[Opinion] = []
    for kind in KINDS:
        opinions = list(kind(clues))
        if sound := {each.fit: each for each in opinions if not each.doubts}:
            left = [sound[fit] for fit in _distinct(sound)]
            if len(left) == 1 and not left[0].unsure:
                return _reading(left[0].fit, clues, left[0].evidence)
            raise _choice(problem, left)
        doubted += opinions
    likely = [each for each in doubted if each.fit.head.channels <= each.fit.anchors]
    # Those that would use the most outputs, one decoded and one not.
    likely.sort(
        key=lambda each: (-len(each.fit.head.output_names), not evidence.is_quiet(each.fit.decoded.scores))
    )
    reasons = {each.fit.head.has_grid: each for each in reversed(likely)}.values()
    raise InputError(
        problem,
        listing(clues.outputs),
        *(f"{each.fit} is not {each.fit.head.name}: {'; '.join(each.doubts)}" for each in reasons),
        hint=DESCRIBE,
    )


def _reading(
    fit: Fit,
    clues: Clues,
    seen: tuple[str, ...],
    objections: tuple[str, ...] = (),
    classes: int | None = None,
) -> Reading:
    if "label" in fit.head.roles:
        highest = fit.values("label").max()
        if not (classes or clues.labelled_classes) or (highest >= fit.head.classes and not objections):
            raise InputError(
                f"'{clues.model.label}' gives the label {highest:g}, and no count of its classes covers that",
                hint="--names with one name per class",
            )
    return Reading(fit.head.outputs[0][0], fit.head, seen, objections)


def _with_known_outputs(family: Family, clues: Clues) -> Family:
    """PyTorch's outputs have other names than its export's, and another export of the model may too."""
    missing = [name for name in family.output_names if name not in clues.outputs]
    if missing and clues.model.flow and not isinstance(family, Head):
        raise InputError(
            f"'{clues.model.label}' has no output '{missing[0]}'",
            listing(clues.outputs),
            hint="its own names in [head]",
        )
    return family.changed(outputs=(), prototypes=None) if missing else family


def _rank(fit: Fit, objections: Sequence[str], forms: Sequence[Family]) -> tuple[int, ...]:
    """Lower is better."""
    head = fit.head
    form = next(
        place for place, each in enumerate(forms) if (each.parts, each.powers) == (head.parts, head.powers)
    )
    loud = head.scores != "probabilities" and not evidence.is_quiet(fit.decoded.scores)
    gate = head.objectness and not evidence.is_quiet(
        evidence.as_probabilities(fit.values("objectness"), head).T
    )
    return (
        -len(head.output_names),
        len(objections),
        loud,
        gate,
        form,
    )


def _distinct(fits: Iterable[Fit]) -> list[Fit]:
    """A single class can change places with an objectness that counts alike, or with its own sum."""
    found: dict[object, Fit] = {}
    for fit in fits:
        head = fit.head
        swaps = head.classes == 1 and head.has_grid and len(head.parts) > 1
        outputs = (head.outputs[0], fit.decoded.scores.round(6).tobytes()) if swaps else head.outputs
        found.setdefault((head.name, head.parts, head.axes, head.keypoint_values, outputs), fit)
    return list(found.values())


def _choice(problem: str, left: Sequence[Opinion]) -> InputError:
    heads = {each.fit.head.name: each.fit.head for each in left}
    if len(heads) == 1 and len(left) > 1 and not left[0].unsure:
        return InputError(
            problem,
            *dict.fromkeys(f"{each.fit} could be the head" for each in left[:5]),
            hint=_naming([each.fit for each in left]),
        )
    reasons = [*dict.fromkeys([*left[0].evidence, *(line for each in left for line in each.evidence[-1:])])]
    return InputError(problem, *reasons[:5], hint=_flags(list(heads.values())))


def _misfit(forms: Sequence[Family], clues: Clues) -> InputError:
    first, size = forms[0], clues.size
    if first.needs_size and size is None:
        cause = [f"it decodes by the image's size, and {clues.model.input} is no image"]
    else:
        cause = (
            [f"its anchors must fill a grid over the {size[0]}x{size[1]} input"]
            if size and first.has_grid
            else []
        )
    return InputError(
        f"--head {first.name} is {_patterns(forms)}, which fits 0 outputs of '{clues.model.label}'",
        listing(clues.outputs),
        *cause,
        hint=ANCHORS if first.anchors else "another --head, or none",
    )


def _naming(fits: Sequence[Fit]) -> str:
    """Of two heads, YOLOv9's main one is the second. Of many, the final one usually comes first."""
    fit = fits[1 if len(fits) == 2 else 0]
    outputs = json.dumps(fit.head.outputs, ensure_ascii=False)
    return (
        f'the right ones in a --config file with head = {{ base = "{fit.head.name}", outputs = {outputs} }}'
    )


def _patterns(forms: Sequence[Family]) -> str:
    return " or ".join(dict.fromkeys(form.pattern for form in forms))


def _flags(families: Sequence[Family]) -> str:
    return " or ".join(
        f"--head {each.name} " + (ANCHORS if each.name == "yolov5-levels" else f"({each.summary})")
        for each in families
    )
