"""The terminal reports of `inspect`, `export` and `predict`."""

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING

from rich.console import RenderableType
from rich.text import Text

from deploytool.errors import printable
from deploytool.heads.recognise import Reading
from deploytool.heads.settings import Settings
from deploytool.reports.engines import engine_rows
from deploytool.reports.text import facts, plain, setting, table
from deploytool.spec.contract import Contract
from deploytool.spec.frozen import as_flags, flag
from deploytool.spec.tensors import bracketed

if TYPE_CHECKING:
    from deploytool.analysis.inspection import Inspection
    from deploytool.analysis.prediction import Predictions
    from deploytool.analysis.tryout import Tryout
    from deploytool.graph.sparse.rewrite import Moved
    from deploytool.release.export import Export
    from deploytool.release.recovery import Removal
    from deploytool.release.strip import Stripped
    from deploytool.release.written import Written

Row = tuple[str, object]
STAND_INS = {
    "efficientnms": ", with the plugin emulated",
    "plugin": ", with its function in place of the kernel",
}
STATUS_STYLES = {"missing": "bold red", "present": "bold green", "not-needed": "bold green"}


def inspection_report(found: "Inspection") -> Iterator[RenderableType]:
    form = "engine" if found.opset is None else f"opset {found.opset}"
    rows: list[Row] = [
        ("model", f"{found.model} ({form}, {found.precision or 'unknown precision'})"),
        *(engine_rows(found.engine) if found.engine else []),
        ("inputs", "\n".join(map(str, found.inputs))),
        ("outputs", "\n".join(map(str, found.outputs))),
    ]
    if found.reading:
        rows += _head_rows(found.reading)
    if found.preprocess:
        rows.append(("preprocess", f"{found.preprocess} ({found.preprocess_origin})"))
    if found.unrecognised:
        rows.append(("head", found.unrecognised))
    if found.names:
        rows.append(("names", _names(found.names)))
    nms = found.nms
    rows += [
        ("NMS", plain(nms.status, STATUS_STYLES[nms.status])),
        *(("", f"- {line}") for line in nms.evidence),
    ]
    rows += [("", f"- {as_flags(nms.settings)}")] if nms.settings else []
    if found.contract:
        rows.append(("contract", _contract(found.contract)))
    if found.reading:
        rows.append(("next", "deploytool export MODEL -o OUT.onnx"))
    yield facts([*rows, ("findings", len(found.findings) or "none")])
    if found.tryout:
        yield from _tryout_report(found.tryout)
    if found.description:
        yield ""
        yield plain("# For a --config file. Fill in each ?, then look at: deploytool predict --format images")
        yield Text(printable(found.description), no_wrap=True, overflow="ignore")
    for finding in found.findings:
        yield ""
        yield plain(str(finding), "red")
        yield plain(f"  try: {finding.fix}")


def _tryout_report(tryout: "Tryout") -> Iterator[RenderableType]:
    def verdict(place: int, worse: bool) -> str:
        return "" if tryout.inconclusive else "worse" if worse else "unclear" if place else "best"

    rows = [
        (f"{each.confidence:.3f}", verdict(place, each.clearly_worse), each.preprocess, each.flags)
        for place, each in enumerate(tryout.tried)
    ]
    yield ""
    yield table(["confidence", "", f"on {tryout.images} images", "flags"], rows)
    if tryout.inconclusive:
        yield plain(
            "it finds next to nothing with any of these; try images of objects that it knows", "yellow"
        )
    else:
        yield plain(
            f"{tryout.twins} of its {tryout.boxes} boxes above 0.25 lie on a better one of their class"
        )


def export_report(done: "Export") -> Iterator[RenderableType]:
    shapes = ", ".join(map(bracketed, done.checked_shapes))
    rows: list[Row] = [
        *_written_rows(done, f"target {done.contract.target}"),
        *([("also wrote", done.triton_config)] if done.triton_config else []),
        *([("dropped", ", ".join(done.dropped_outputs))] if done.dropped_outputs else []),
        *_head_rows(done.reading),
        *_removal_rows("replaced", done.replaced),
        ("sparse", _moved(done.optimized) if done.optimized else f"no: {done.not_optimized}"),
        *(("warning", plain(line, "yellow")) for line in done.warnings),
        (
            "checked",
            f"against {done.source} at {shapes}, and against the reference on {done.checked_boxes} boxes"
            + STAND_INS.get(done.contract.target, ""),
        ),
    ]
    yield facts(rows)
    yield ""
    size = done.contract.input_size
    embedded = [("--embed-preprocess", order, "given")] if (order := done.contract.embedded_input) else []
    sized = [("--input-shape", f"{size[0]},{size[1]}", done.size_origin)] if size else []
    limit = (
        None if done.settings.suppression.max_candidates else done.contract.suppression_as_run.max_candidates
    )
    limited = [("--max-candidates", limit, f"the limit of --target {done.contract.target}")] if limit else []
    yield table(["setting", "value", "origin"], [*_setting_rows(done.settings), *limited, *embedded, *sized])


def strip_report(done: "Stripped") -> Iterator[RenderableType]:
    yield facts(
        [
            *_written_rows(done, "raw head"),
            *_head_rows(done.reading),
            *_removal_rows("removed", done.removed),
        ]
    )


def prediction_report(found: "Predictions", per_image: bool) -> Iterator[RenderableType]:
    if per_image:
        rows = []
        for image in found.images:
            counts = Counter(map(found.class_name, image.detections.classes.tolist()))
            summary = ", ".join(f"{name} x{count}" for name, count in counts.most_common())
            rows.append((image.file.name, len(image.detections), summary))
        yield table(["image", "boxes", "classes"], rows)
    yield plain(f"{sum(len(image.detections) for image in found.images)} boxes in {len(found.images)} images")


def _moved(moved: "Moved") -> str:
    return (
        f"{moved.nodes} nodes run only on the cells that pass, with {moved.convolutions} convolutions "
        f"that take {moved.megaproducts:g} million products for a whole image"
        + (f"; splits folded into convolutions: {moved.splits}" if moved.splits else "")
    )


def _written_rows(done: "Written", kind: str) -> list[Row]:
    return [
        ("wrote", f"{done.path} ({kind}, opset {done.opset}, {done.precision})"),
        *([("also wrote", f"{done.data_file}, which must stay beside it")] if done.data_file else []),
        ("input", done.input),
        ("outputs", "\n".join(map(str, done.outputs))),
    ]


def _head_rows(reading: Reading) -> list[Row]:
    head = reading.head
    classes = head.object_classes
    counts = [
        f"{classes} {'class' if classes == 1 else 'classes'}"
        + " and a background" * (classes < head.classes),
        *(
            f"{shape[0]} {name.replace('_', ' ')}" if shape else "oriented"
            for name, shape in head.extras.items()
        ),
    ]
    return [
        ("head", f"{head.name} {head.pattern}, {', '.join(counts)}"),
        *(("", f"- {line}") for line in reading.evidence),
        *(("warning", plain(f"as {head.name}, {line}", "yellow")) for line in reading.objections),
    ]


def _removal_rows(label: str, removal: "Removal | None") -> list[Row]:
    if removal is None:
        return []
    proof = f"- the head explains the {removal.explained_boxes} boxes of the old NMS on a test scene"
    return [
        (label, f"{', '.join(removal.operators) or 'the selection'} {as_flags(removal.settings)}"),
        ("", f"- cut at {removal.cut}"),
        *([("", proof)] if removal.explained_boxes else []),
    ]


def _setting_rows(settings: Settings) -> Iterator[tuple[str, object, str]]:
    values = {**settings.suppression.in_effect(), "preprocess": settings.preprocess}
    if settings.names:
        values["names"] = _names(settings.names)
    for name, value in values.items():
        yield flag(name), setting(value), settings.origins[name]


def _contract(contract: Contract) -> str:
    head = f"{contract.head.name}, {contract.head.classes} classes, for {contract.target}"
    pixels = (
        f"; in the graph, from {contract.embedded_input.upper()} pixels" if contract.embedded_input else ""
    )
    return f"{head}\n{as_flags(contract.suppression_as_run.in_effect())}\n{contract.preprocess}{pixels}"


def _names(names: tuple[str, ...]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
