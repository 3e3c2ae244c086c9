"""The words and tables of `tune`, and its terminal report."""

import shlex
from collections.abc import Iterator

from rich.console import RenderableType

from deploytool.analysis.tuning.bootstrap import CONFIDENCE, RESAMPLES
from deploytool.analysis.tuning.results import SCORE_FLOOR, Point, Scored, Tuning
from deploytool.boxes.precision import COCO_MAX_DETS
from deploytool.reports.text import Rows, console, counted, facts, plain, table

FULL_WIDTH = 125
POINT_HEADERS = ["--conf", "precision", "recall", "F1", "duplicates"]


def headline(done: Tuning) -> str:
    best = done.recommended
    conf = f"--conf {best.chosen.conf:g}{_raised_limit(done)}" if best.chosen else ""
    return (
        f"Keep {best.flags}" + (f", with {conf}" if conf else "")
        if best is done.current
        else f"Change to {best.flags} {conf}"
    )


def reason(done: Tuning) -> str:
    merit = f"recall at a precision of {done.min_precision}" if done.min_precision else "F1"
    if done.recommended is not done.current:
        gain = _gain(done.recommended)
        return f"It gains {gain} in AP, which is beyond noise, and loses no {merit}."
    if any(each.is_better for each in done.results):
        return f"The settings that gain AP beyond noise lose {merit} at the threshold that you would ship."
    return "No other setting has a higher AP beyond noise." + " One leaves far fewer doubles." * bool(
        done.cleaner
    )


def setup(done: Tuning) -> list[tuple[str, str]]:
    goal = f"the best recall at a precision of {done.min_precision}" if done.min_precision else "the best F1"
    return [
        ("model", f"{done.model}, on {counted(done.images, 'image')} with {counted(done.objects, 'object')}"),
        ("preprocess", f"{done.settings.preprocess} ({done.settings.origins['preprocess']})"),
        *_counting(done),
        (
            "gain",
            f"over the current setting; joint {CONFIDENCE:.0%} intervals from {RESAMPLES} resamples",
        ),
        ("--conf", f"for {goal}, at IoU 0.5"),
        *(("warning", line) for line in done.warnings),
    ]


def _counting(done: Tuning) -> Iterator[tuple[str, str]]:
    max_det, crowd = done.current.suppression.max_det, f"an image has {done.most_objects} objects"
    if _raised_limit(done):
        yield "--max-det", f"raised from {done.settings.suppression.max_det} to {max_det}, as {crowd}"
    counted_as = (
        f"with its default maxDets={COCO_MAX_DETS}, which counts that many of each class"
        if done.ap_max_dets == COCO_MAX_DETS
        else f"with maxDets={done.ap_max_dets}, not its default {COCO_MAX_DETS}, as {crowd}"
    )
    yield "AP", f"of up to {max_det} boxes per image above {SCORE_FLOOR}; pycocotools' {counted_as}"


def _raised_limit(done: Tuning) -> str:
    """The flag to add to a setting, if it was scored with a higher --max-det than the current one."""
    max_det = done.current.suppression.max_det
    return f" --max-det {max_det}" if max_det != done.settings.suppression.max_det else ""


def result_table(done: Tuning) -> Rows:
    def row(each: Scored) -> list[str]:
        standing = "better" if each.is_better else "worse" if each.is_worse else ""
        standing = (
            "current" if each is done.current else "recommended" if each is done.recommended else standing
        )
        precisions = (f"{value:.4f}" for value in (each.ap, each.ap50, each.ap75))
        conf, _, _, f1, duplicates = _point(each.chosen)
        return [
            each.flags,
            *precisions,
            "" if each is done.current else _gain(each),
            conf,
            f1,
            duplicates,
            standing,
        ]

    return Rows(
        ["setting", "AP", "AP50", "AP75", "gain", "--conf", "F1", "duplicates", ""],
        list(map(row, done.results)),
    )


def choice_table(done: Tuning) -> Rows:
    raised = _raised_limit(done)
    return Rows(
        ["", "setting", *POINT_HEADERS],
        [
            ["now", done.current.flags, *_point(done.current_point)],
            ["recommended", done.recommended.flags + raised, *_point(done.recommended.chosen)],
            *(
                ["fewer doubles", each.flags + raised, *_point(each.chosen)]
                for each in [done.cleaner]
                if each
            ),
        ],
    )


def next_step(done: Tuning) -> str:
    if not done.recommended.chosen:
        return "deploytool inspect --images, which tries other preprocessings"
    if done.path is None:
        return "-o tuned.toml writes it as a config file for export"
    model, config = shlex.quote(done.model), shlex.quote(str(done.path))
    return f"deploytool export {model} --config {config}{' --replace' * done.is_export} -o OUT.onnx"


def _gain(each: Scored) -> str:
    margin = f" ±{each.gain_interval[1] - each.gain:.4f}" if each.gain_interval else ""
    return f"{each.gain:+.4f}{margin}"


def _point(point: Point | None) -> list[str]:
    if point is None:
        return ["-"] * len(POINT_HEADERS)
    shares = (f"{each:.3f}" for each in (point.precision, point.recall, point.f1))
    return [f"{point.conf:g}", *shares, f"{point.duplicate_rate:.1%}"]


def _fitted(results: Rows) -> list[RenderableType]:
    """Folded, the table could not be read."""
    if console().width >= FULL_WIDTH:
        return [table(*results)]
    rows = [
        [str(flags).removeprefix("--nms ").replace("--", ""), ap, gain, *rest]
        for flags, ap, _, _, gain, _, *rest in results.rows
    ]
    narrow = table(["setting", "AP", "gain", "F1", "doubles", ""], rows)
    narrow.collapse_padding = True
    return [narrow, plain("A wider terminal, --html and --json also have AP50, AP75 and each --conf.", "dim")]


def tuning_report(done: Tuning) -> Iterator[RenderableType]:
    yield from (facts(setup(done)), "", *_fitted(result_table(done)), "", table(*choice_table(done)), "")
    yield from (plain(headline(done), "bold"), plain(reason(done)), plain(f"next: {next_step(done)}"))
