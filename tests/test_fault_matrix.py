"""Faults planted under an unchanged contract, and honest exports that must pass."""

import shutil
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import onnx
import onnxruntime
import pytest

import deploytool
from deploytool.graph.opset import with_opset
from deploytool.runtimes.ort import OnnxModel
from deploytool.spec.contract import Contract
from deploytool.spec.suppression import Suppression
from models.scenes import write_scenes
from tests import faults
from tests.faults import FAULTS, HARD, planted, rounded_to_half
from tests.heads import METHODS

slow = pytest.mark.slow
YOLOV5N, YOLOX = "yolov5n/yolov5n.onnx", "yolox_nano/yolox_nano.onnx"
BATCH_FAULTS = {"only the first image", "unrolled for two images", "a batch that wraps"}
# The faults that change no box of a detector.
HARMLESS = {"bundled": {"areas in fp16"}, YOLOV5N: set(), YOLOX: BATCH_FAULTS}


@dataclass
class Bench:
    raw: Path
    images: Path
    contract: Contract
    networks: dict

    def write(self, fault, spec, path, precision="fp32"):
        return faults.write(fault, self.networks[precision], self.contract, spec, path)


@pytest.fixture(scope="module")
def bench_of(request, tmp_path_factory):
    @cache
    def prepare(detector):
        folder = tmp_path_factory.mktemp("bench")
        if detector == "bundled":
            raw = request.getfixturevalue("raw")
            write_scenes(folder, count=48, seed=3)
        else:
            data = request.getfixturevalue("data")
            raw = data / "models" / detector
            for photo in sorted((data / "coco").glob("*.jpg"))[::6]:
                shutil.copy(photo, folder)
        contract = deploytool.export(raw, folder / "out.onnx", optimize=False).contract
        network = with_opset(onnx.load(raw), 17)
        return Bench(raw, folder, contract, {"fp32": network, "fp16": rounded_to_half(network)})

    return prepare


@pytest.fixture(scope="module")
def yolov5n(bench_of):
    return bench_of(YOLOV5N)


@pytest.fixture(scope="module")
def all_photos(yolov5n, data, tmp_path_factory):
    path, images = tmp_path_factory.mktemp("all") / "torch.rec", data / "coco"
    return deploytool.record(
        yolov5n.raw.with_suffix(".torchscript"), images, path, input_shape=[640]
    ).path, images


def matrix(detector, precision, *marks):
    harmless = HARMLESS[detector] | ({"fp16 that is not declared"} if precision == "fp16" else set())
    return [pytest.param(detector, precision, name, marks=marks) for name in FAULTS if name not in harmless]


@pytest.mark.parametrize(
    ("detector", "precision", "name"),
    [
        *matrix("bundled", "fp32"),
        *matrix("bundled", "fp16", slow),
        *matrix(YOLOV5N, "fp32", slow),
        *matrix(YOLOX, "fp16", slow),
    ],
)
def test_each_fault_fails_with_its_cause(cli, bench_of, detector, precision, name, tmp_path):
    bench, (spec, fault, code, value) = bench_of(detector), FAULTS[name]
    model = bench.write(fault, spec, tmp_path / "m.onnx", precision)
    outcome = cli("verify", bench.raw, model, "--images", bench.images, "--precision", precision, "--json")
    assert outcome.status == 1, outcome.err
    (comparison,) = outcome.json["comparisons"]
    causes = comparison["diagnosis"]
    named, (first, *others) = [cause["code"] for cause in causes], code.split()
    # Whether a second fault shows on enough boxes to be named depends on the photos.
    assert (named[0], set(named[1:]) <= set(others)) == (first, True), causes
    assert named[1:] == others or detector != YOLOV5N, causes
    assert value is None or causes[0]["value"] == pytest.approx(
        value, rel=0.1 if precision == "fp32" else 0.3
    )
    if code == "network-drift":
        assert comparison["fault_in"] == ["network"]
    elif code not in ("no-boxes", "empty-image"):
        assert "network" not in comparison["fault_in"]


@slow
@pytest.mark.parametrize(
    "name",
    [
        "a baked threshold at validation",
        "a lower IoU threshold",
        "agnostic ignored",
        "best-class",
        "hard for soft",
        "a cap of 100",
        "few candidates",
        "a cap per class",
        "floored corners",
    ],
)
def test_the_boxes_name_the_cause_where_no_graph_does(yolov5n, name, tmp_path):
    spec, fault, code, value = FAULTS[name]
    spec = Suppression(conf=0.05) if name == "a cap per class" else spec
    model = faults.as_boxes_alone(
        yolov5n.write(fault, spec, tmp_path / "m.onnx"), yolov5n.images, tmp_path / "m.rec"
    )
    (comparison,) = deploytool.verify(yolov5n.raw, model, yolov5n.images).comparisons
    assert [cause.code for cause in comparison.diagnosis] == [code]
    assert value is None or comparison.diagnosis[0].value == pytest.approx(value, rel=0.1)


@slow
@pytest.mark.parametrize(
    "name",
    [
        "a higher score threshold",
        "a lower score threshold",
        "a higher IoU threshold",
        "agnostic",
        "multi-label",
        "a background class",
        "normalised",
    ],
)
def test_final_boxes_alone_name_the_cause_too(yolov5n, name, tmp_path):
    spec, fault, code, _ = FAULTS[name]
    sides = [
        faults.as_boxes_alone(
            yolov5n.write(build, spec, tmp_path / f"{side}.onnx"), yolov5n.images, tmp_path / f"{side}.rec"
        )
        for side, build in (("reference", planted()), ("candidate", fault))
    ]
    (comparison,) = deploytool.verify(*sides).comparisons
    assert (comparison.passed, comparison.judged_by) == (False, "final boxes")
    assert [cause.code for cause in comparison.diagnosis] == [code]


@slow
@pytest.mark.parametrize("shift", [{"conf": 0.28}, {"conf": 0.22}, {"iou": 0.5}, {"iou": 0.4}], ids=str)
def test_a_slightly_shifted_threshold_shows_in_the_boxes(yolov5n, all_photos, shift, tmp_path):
    ((name, value),) = shift.items()
    model = yolov5n.write(planted(**shift), HARD, tmp_path / "m.onnx")
    candidate = faults.as_boxes_alone(model, all_photos[1], tmp_path / "m.rec")
    for precision in ("fp32", "fp16"):
        (comparison,) = deploytool.verify(all_photos[0], candidate, precision=precision).comparisons
        assert not comparison.passed
        assert [(cause.code, cause.value) for cause in comparison.diagnosis] == [
            ({"conf": "score-threshold", "iou": "iou-threshold"}[name], value)
        ]


@slow
@pytest.mark.parametrize("method", METHODS[:4])
def test_no_false_alarm_in_half_precision(yolov5n, all_photos, method, tmp_path):
    candidate = yolov5n.write(planted(), Suppression(nms=method), tmp_path / "m.onnx", "fp16")
    (comparison,) = deploytool.verify(all_photos[0], candidate, all_photos[1]).comparisons
    assert (comparison.precision, comparison.findings) == ("fp16", ())
    assert comparison.counts.excused > 0
    assert comparison.drift.score > 0.003


@slow
@pytest.mark.parametrize("conf", [0.25, 0.01])
def test_a_long_tail_is_no_false_alarm(data, conf, tmp_path):
    source = data / "models" / YOLOX
    half = deploytool.export(source, tmp_path / "half.onnx", precision="fp16", conf=conf).path
    (comparison,) = deploytool.verify(source, half, data / "coco").comparisons
    assert (comparison.findings, comparison.counts.tail > 0) == ((), True)


@slow
@pytest.mark.parametrize(
    ("method", "threads", "level"),
    [
        ("hard", 1, "DISABLE_ALL"),
        ("diou", 3, "ENABLE_BASIC"),
        ("soft-linear", 1, "ENABLE_EXTENDED"),
        ("soft-gaussian", 4, "ENABLE_ALL"),
    ],
)
def test_no_false_alarm_from_threads_or_optimisation(
    yolov5n, all_photos, method, threads, level, monkeypatch, tmp_path
):
    def start(_self, content, options):
        options.intra_op_num_threads = threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
        return onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])

    monkeypatch.setattr(OnnxModel, "_start", start)
    candidate = yolov5n.write(planted(), Suppression(nms=method), tmp_path / "m.onnx")
    (comparison,) = deploytool.verify(all_photos[0], candidate, all_photos[1]).comparisons
    assert (comparison.precision, comparison.findings) == ("fp32", ())
    assert comparison.counts.matched > 1000
