"""The words and tables of `diagnose`, and its terminal report."""

from collections.abc import Iterator

from rich.console import RenderableType
from rich.padding import Padding

from deploytool.analysis.doubles.results import Diagnosis, Explained, LabelEvidence
from deploytool.boxes.pairs import NEAR
from deploytool.reports.text import Rows, counted, facts, number, plain, table
from deploytool.spec.frozen import as_flags

CONFUSIONS_LISTED = 8
KINDS = {"raw": "a raw head", "export": "an export, from inside its NMS", "final": "final boxes"}
SUPPRESSIONS = {"raw": "as export would add it", "export": "", "final": "tried on top of them"}


def headline(found: Diagnosis) -> str:
    pairs, left = (sum(getattr(each, name) for each in found.causes) for name in ("pairs", "surviving_pairs"))
    if not pairs and not left:
        return f"No boxes lie on each other in {counted(found.images, 'image')}"
    if found.kind == "export":
        return f"{counted(left, 'pair')} of boxes on each other after NMS, of {pairs:,} before it"
    return f"{counted(pairs, 'pair')} of boxes on each other, of which suppression would leave {left:,}"


def setup(found: Diagnosis) -> list[tuple[str, str]]:
    flags = as_flags(
        {name: value for name, value in found.suppression.in_effect().items() if not name.startswith("max_")}
    )
    return [
        ("source", f"{found.source} ({KINDS[found.kind]}), on {counted(found.images, 'image')}"),
        ("suppression", ", ".join(filter(None, [flags, SUPPRESSIONS[found.kind]]))),
        ("boxes", f"{found.boxes_before:,} before it, {found.boxes_after:,} after"),
        ("pairs", f"IoU over {found.overlap}, or nested, or tiny and near --iou"),
        *(("warning", line) for line in found.warnings),
    ]


def seen(found: Diagnosis) -> list[Explained]:
    return [each for each in found.causes if each.pairs or each.surviving_pairs]


def cause_table(found: Diagnosis) -> Rows:
    headers = [
        "cause",
        "pairs",
        "in images",
        "after suppression",
        *["on two labelled objects"] * bool(found.labels),
    ]
    counts = (
        (each.cause, each.pairs, each.images, each.surviving_pairs, each.on_two_objects or 0)
        for each in found.causes
    )
    return Rows(headers, [[cause, *(f"{each:,}" for each in own)][: len(headers)] for cause, *own in counts])


def confusion_table(found: Diagnosis) -> Rows:
    headers = [
        "confused classes",
        "pairs",
        "in images",
        *["images where both are real"] * bool(found.labels),
    ]
    rows = (
        [" and ".join(each.names), each.pairs, each.images, number(each.labelled_together)]
        for each in found.confusions
    )
    return Rows(headers, [row[: len(headers)] for row in rows][:CONFUSIONS_LISTED])


def label_rows(labels: LabelEvidence) -> Iterator[tuple[str, str]]:
    fates, close = labels.suppressed, counted(sum(labels.overlaps), "pair")
    yield "labels", f"{counted(labels.objects, 'object')}; {close} of one class with an IoU over {NEAR}"
    if twice := labels.labelled_twice:
        yield "", f"{counted(twice, 'object')} may be labelled twice, which trains a model to repeat itself"
    yield (
        "suppressed",
        f"{counted(fates.duplicate, 'duplicate')}, {fates.background:,} on no object of their class, "
        f"and {fates.real:,} on real objects that were left without a box",
    )
    lost = sum(map(len, labels.lost.values()))
    yield "lost", f"{counted(lost, 'object')}, or {lost / max(1, labels.objects):.1%} of recall"


def ceiling_table(labels: LabelEvidence) -> Rows:
    return Rows(
        ["recall that perfect boxes lose at --iou", *(f"{each.iou:g}" for each in labels.ceilings)],
        [
            ["per class", *(f"{each.per_class:.1%}" for each in labels.ceilings)],
            ["--agnostic", *(f"{each.agnostic:.1%}" for each in labels.ceilings)],
        ],
    )


def diagnosis_report(found: Diagnosis) -> Iterator[RenderableType]:
    yield facts([*setup(found), ("overlaps", found.overlaps_reading)])
    yield from ("", table(*cause_table(found)))
    for each in seen(found):
        yield from ("", plain(f"{each.cause}: {each.meaning}", "bold"))
        lines = [
            each.advice,
            *([f"In training: {each.in_training}"] if each.in_training else []),
            f"See {', '.join(example.image for example in each.examples[:3])}",
        ]
        yield from (Padding.indent(plain(line), 2) for line in lines)
    if found.confusions:
        yield from ("", table(*confusion_table(found)))
    if found.labels:
        yield from ("", facts(label_rows(found.labels)), "", table(*ceiling_table(found.labels)))
    yield from ("", plain(headline(found), "bold"))
