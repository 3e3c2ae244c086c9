"""The words and tables that every report of `verify` shares, as plain text."""

from collections.abc import Iterator

from deploytool.compare.heads import listed_classes
from deploytool.compare.reasons import Reason
from deploytool.parity.results import Box, Cause, Comparison, Finding, ImageDifference, Run, Verdict
from deploytool.reports.text import Rows, number
from deploytool.runtimes.catalogue import title_of
from deploytool.spec.frozen import as_flags, flag

IMAGES_LISTED = 5
REASONS: dict[Reason, str] = {
    "score-threshold": "on the score threshold",
    "iou-threshold": "on the IoU threshold",
    "near-tie": "swapped with a near tie",
    "class-tie": "between two tied classes",
    "cap": "cut by a cap",
    "tail": "in rounding's tail",
    "real": "unexplained",
}
EMULATED = ", with EfficientNMS_TRT emulated"
FINAL_BOXES = (
    "the reference's final boxes alone, so excuses are only plausible; a raw reference can prove them"
)
CAPS = {"max_candidates": "{} candidates", "max_per_class": "{} boxes of a class"}
OBSERVATIONS = {
    "conf": ("lowest_score", "lowest"),
    "iou": ("highest_iou", "highest"),
    "max_det": ("most_boxes", "most"),
}


def headline(verdict: Verdict) -> str:
    ran = " and ".join(title_of(runtime) for runtime in verdict.runtimes)
    if any(run.emulated for run in (verdict.reference, *(each.candidate for each in verdict.comparisons))):
        ran += EMULATED
    if verdict.passed:
        return f"PASS: the boxes agree on {verdict.images} images. Ran on {ran}."
    failed = sum(not comparison.passed for comparison in verdict.comparisons)
    return f"FAIL: {failed} of {len(verdict.comparisons)} candidates failed. Ran on {ran}."


def setup(verdict: Verdict) -> list[tuple[str, str]]:
    height, width = verdict.input_size
    return [
        ("reference", describe_run(verdict.reference)),
        ("images", f"{verdict.images}, at {height}x{width}"),
    ]


def describe_run(run: Run) -> str:
    recorded = f", a recording of {run.recorded_from}" if run.recorded_from else ""
    return (
        f"{run.model}{recorded} on {title_of(run.runtime)} {run.runtime_version}"
        + EMULATED * run.emulated
        + " (that model was not found, so it may have changed since)" * (not run.known_current)
    )


def details(comparison: Comparison) -> Iterator[tuple[str, str]]:
    settings, drift, limits = comparison.settings, comparison.drift, comparison.tolerances
    changed = ", overridden" * comparison.tolerances_overridden
    yield "expected", as_flags(settings.suppression.in_effect())
    yield "preprocess", f"{settings.preprocess} ({settings.origins['preprocess']})"
    yield (
        "tolerances",
        f"{comparison.precision}{changed}: score {limits.score:g}, "
        f"box {limits.box_px:g} px + {100 * limits.box_share:g}%, "
        f"IoU {limits.iou:g}, {100 * limits.excused_share:g}% excused, "
        f"{100 * limits.tail_share:g}% in the tail",
    )
    yield (
        "drift",
        "score {}, box {} px, lowest IoU {}".format(
            *map(number, (drift.score, drift.box_px, drift.lowest_iou))
        ),
    )
    if comparison.reasons:
        yield (
            "unmatched",
            ", ".join(f"{count} {REASONS[reason]}" for reason, count in comparison.reasons.items()),
        )
    if comparison.probes:
        yield "probes", ", ".join(f"{probe.name} {probe.status}" for probe in comparison.probes)
    if comparison.caps:
        yield "caps in graph", ", ".join(CAPS[name].format(cap) for name, cap in comparison.caps.items())
    reached = comparison.caps_reached.describe(comparison.caps_in_force, comparison.distributions.images)
    yield from (("cap reached", sentence) for sentence in reached)
    if comparison.judged_by == "final boxes":
        yield "judged by", FINAL_BOXES
    yield "not verified", f"{' and '.join(comparison.not_verified)}, which both sides share"
    unexercised = comparison.unexercised
    sizes = f"boxes of {', '.join(unexercised.sizes)}" if unexercised.sizes else ""
    if unseen := " and ".join(
        filter(None, [listed_classes(unexercised.classes, settings.names or ()), sizes])
    ):
        yield "not exercised", f"{unseen}, which these images do not show"
    for warning in comparison.accuracy.warnings if comparison.accuracy else ():
        yield "labels", warning


def tables(comparison: Comparison) -> Iterator[Rows]:
    kinds = ["reference", "candidate", "matched", "missing", "extra", "changed", "tail", "excused"]
    yield Rows(["boxes", *kinds], [["", *(getattr(comparison.counts, kind) for kind in kinds)]])
    headers = ["threshold", "expected", "contract", "graph", "seen in reference", "seen in candidate"]
    yield Rows(headers, list(_thresholds(comparison)))
    if accuracy := comparison.accuracy:
        sides = {"reference": accuracy.reference, "candidate": accuracy.candidate}
        rows = [
            [name, *(f"{value:.4f}" for value in (each.ap, each.ap50, each.ap75))]
            for name, each in sides.items()
        ]
        yield Rows([f"accuracy (maxDets={accuracy.ap_max_dets})", "AP", "AP50", "AP75"], rows)


def worst_images(comparison: Comparison) -> Iterator[Rows]:
    def row(image: ImageDifference) -> list[object]:
        kinds = {"missing": image.best_missing, "extra": image.best_extra, "changed": image.best_changed}
        kind, box = max(((kind, box) for kind, box in kinds.items() if box), key=lambda pair: pair[1].score)
        difference = f"{describe_box(box, comparison)}: {box.change or kind}"
        return [image.image, image.reference_boxes, image.candidate_boxes, difference]

    if images := comparison.worst_images[:IMAGES_LISTED]:
        headers = ["worst images", "reference", "candidate", "best box that differs"]
        yield Rows(headers, list(map(row, images)))


def problems(comparison: Comparison) -> Iterator[tuple[str, str | None]]:
    """What failed, then why, each with what to try. A hint is given once."""
    hints: set[str] = set()
    notes: list[Finding | Cause] = [*comparison.findings, *comparison.diagnosis]
    for note in notes:
        if isinstance(note, Cause) and any(note.code == finding.code for finding in comparison.findings):
            continue
        superseded = note.hint.startswith("see ") and bool(comparison.diagnosis)
        prefix = "likely cause, " if isinstance(note, Cause) else ""
        yield f"{prefix}{note.code}: {note.message}", None if superseded or note.hint in hints else note.hint
        hints.add(note.hint)
    if comparison.fault_in:
        yield f"the raw outputs put the fault in the {' and the '.join(comparison.fault_in)}", None


def class_name(index: int, comparison: Comparison) -> str:
    names = comparison.settings.names or ()
    return names[index] if 0 <= index < len(names) else f"class {index}"


def describe_box(box: Box, comparison: Comparison) -> str:
    corners = ",".join(f"{value:.0f}" for value in box.xyxy)
    return f"{class_name(box.class_index, comparison)} {box.score:.3f} at {corners}"


def _thresholds(comparison: Comparison) -> Iterator[list[str]]:
    spec = comparison.settings.suppression
    for name, (field, word) in OBSERVATIONS.items():
        if name not in spec.idle_fields():
            stated = (getattr(spec, name), comparison.declared.get(name), comparison.in_graph.get(name))
            seen = (
                getattr(side, field)
                for side in (comparison.observed_in_reference, comparison.observed_in_candidate)
            )
            yield [
                flag(name),
                *map(number, stated),
                *("-" if value is None else f"{word} {number(value)}" for value in seen),
            ]
