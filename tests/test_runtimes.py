"""The same gate on every runtime that this machine has. One that it lacks must say so, and is skipped."""

import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

import deploytool
from deploytool.boxes.detections import Detections
from deploytool.graph.select import HeadFacts
from deploytool.graph.splice import postprocessing_alone
from deploytool.runtimes import cuda, ort_gpu, pytorch
from deploytool.runtimes.sources import open_models
from deploytool.spec.options import Request
from deploytool.spec.suppression import Suppression
from tests.builders import EXAMPLE, FACTORY, WEIGHTS, to_torchscript, trained
from tests.heads import by_reference, head_of, lay_out

# What shows that a runtime is absent. Any other exit 3 is a failure.
ABSENT = (
    "is not installed",
    "shows none",
    "finds none",
    "ONNX Runtime lacks",
    "10.9 or later",
    "install TensorRT libraries",
)


def or_skip(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except deploytool.CannotRunError as error:
        no_gpu = "provider did not start" in str(error) and not cuda.compute_capability()
        if not no_gpu and not any(phrase in str(error) for phrase in ABSENT):
            raise
        pytest.skip(error.problem.rpartition("' ")[2])


@pytest.mark.parametrize("form", ["factory", "torchscript", "pt2"])
@pytest.mark.parametrize("prefix", ["", "torch-cuda:"], ids=["cpu", "torch_cuda"])
def test_pytorch(prefix, form, exported, scenes, tmp_path):
    source = FACTORY
    if form == "torchscript":
        source = to_torchscript(trained(), tmp_path / "m.torchscript")
    elif form == "pt2":
        source = tmp_path / "m.pt2"
        torch.export.save(torch.export.export(trained(), (EXAMPLE,)), source)
    weights = WEIGHTS if form == "factory" else None
    verdict = or_skip(
        deploytool.verify, f"{prefix}{source}", exported, scenes, weights=weights, require=["pytorch"]
    )
    assert (verdict.passed, verdict.reference.runtime) == (True, "pytorch-cuda" if prefix else "pytorch")


@pytest.mark.parametrize("method", ["hard", "soft-gaussian"])
@pytest.mark.parametrize("prefix", ["", "ort-cuda:", "ort-trt:"], ids=["cpu", "ort_cuda", "ort_trt"])
def test_onnx_runtime(prefix, method, raw, scenes, tmp_path):
    out = deploytool.export(
        raw, tmp_path / "out.onnx", nms=method, target="tensorrt" if "trt" in prefix else "onnxruntime"
    )
    assert or_skip(deploytool.verify, raw, f"{prefix}{out.path}", scenes).passed


def test_efficientnms_on_ort_trt(raw, scenes, tmp_path):
    out = deploytool.export(raw, tmp_path / "out.onnx", target="efficientnms")
    (comparison,) = or_skip(deploytool.verify, raw, f"ort-trt:{out.path}", scenes).comparisons
    assert (comparison.passed, comparison.candidate.emulated) == (True, False)


def test_a_model_may_set_tf32_its_own_way(exported, scenes):
    cudnn = torch.backends.cudnn
    cudnn.rnn.fp32_precision = "ieee"  # after which PyTorch refuses to read its older, single flag
    try:
        assert deploytool.verify(FACTORY, exported, scenes, weights=WEIGHTS).passed
        with pytorch._without_tf32():
            assert cudnn.conv.fp32_precision == "ieee"
        assert cudnn.conv.fp32_precision == "tf32"
    finally:
        cudnn.rnn.fp32_precision = "tf32"


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("backend", ["tensorrt", "rtx"], ids=["standard_trt", "trt_rtx"])
def test_an_engine_from_build(backend, precision, exported, raw, scenes, tmp_path):
    or_skip(cuda.require_gpu, "an engine")
    done = or_skip(deploytool.build, exported, tmp_path / "m.engine", backend=backend, precision=precision)
    verdict = or_skip(deploytool.verify, raw, done.path, scenes)
    assert (verdict.passed, verdict.runtimes[-1]) == (
        True,
        "tensorrt-rtx" if backend == "rtx" else "tensorrt",
    )


LOWERINGS = [
    ("tensorrt", "hard", 0.25),
    ("efficientnms", "hard", 0.25),
    ("efficientnms", "hard", 0.001),
    *(
        (target, method, 0.25)
        for target in ("portable", "plugin")
        for method in ("hard", "diou", "soft-linear", "soft-gaussian")
    ),
]


@pytest.mark.parametrize(("target", "method", "conf"), LOWERINGS)
@pytest.mark.parametrize("prefix", ["", "trt:", "trt-rtx:"], ids=["cpu", "standard_trt", "trt_rtx"])
def test_post_processing_alone(prefix, target, method, conf, tmp_path):
    if prefix == "trt-rtx:" and target != "portable":
        pytest.skip("TensorRT-RTX takes only the portable target")
    head, spec, rng = head_of(classes=80), Suppression(nms=method, conf=conf), np.random.default_rng(0)
    onnx.save(postprocessing_alone(HeadFacts(head, 8400), target, spec, 17).model, tmp_path / "m.onnx")
    (model,) = or_skip(open_models, [f"{prefix}{tmp_path / 'm.onnx'}"], Request(), allow_emulated=True)

    # From none to more than the cap. Scores are distinct, because TensorRT orders ties its own way.
    scores = np.zeros((4, 8400, 80))
    for image, count in enumerate([0, 40, 900, 8400]):
        scores[image, np.arange(count), rng.integers(3, size=count)] = rng.permutation(
            np.linspace(0.1, 1, count)
        )
    raw = lay_out(
        head,
        np.concatenate([rng.uniform(0, 400, (4, 8400, 2)), rng.uniform(30, 300, (4, 8400, 2))], 2),
        scores,
    )
    for batch in (raw, raw[:1]):
        counts, *columns = or_skip(model.run, batch).values()
        for image, expected in enumerate(by_reference(batch, head, spec)):
            rows = [column[image] for column in columns]
            assert Detections(*rows)[: counts[image, 0]].same_as(expected, 1e-5)
            assert not any(column[counts[image, 0] :].any() for column in rows)


@pytest.mark.parametrize("prefix", ["trt:", "trt-rtx:", "ort-cuda:", "ort-trt:", "torch-cuda:"])
def test_without_a_gpu_nothing_runs_in_its_place(cli, prefix, raw, exported, scenes, tmp_path):
    if cuda.compute_capability():
        pytest.skip("a GPU is at hand")
    model = to_torchscript(trained(), tmp_path / "m.pt") if "torch" in prefix else exported
    assert cli("verify", raw, f"{prefix}{model}", "--images", scenes).refused(status=3)


def test_a_missing_tensorrt_says_how_to_get_it(cli, scenes, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    (tmp_path / "m.engine").write_bytes(b"ftrt")
    assert cli("predict", tmp_path / "m.engine", "--images", scenes).refused(
        'pip install ".[tensorrt]"', status=3
    )


@pytest.mark.parametrize(("provider", "status"), [("AzureExecutionProvider", 3), ("CPUExecutionProvider", 0)])
def test_a_provider_that_starts_and_leaves_the_work_to_the_cpu(
    cli, provider, status, raw, exported, scenes, monkeypatch
):
    # The Azure provider is in the CPU package, and takes no node.
    if provider not in onnxruntime.get_available_providers():
        pytest.skip(f"this ONNX Runtime has no {provider}")
    monkeypatch.setitem(ort_gpu.PROVIDERS, "onnxruntime-cuda", [(provider, {})])
    result = cli("verify", raw, f"ort-cuda:{exported}", "--images", scenes)
    assert result.refused("fell back", "convolutions ran on CPU", status=3) if status else result.status == 0


def test_a_prefix_must_fit(cli, raw, scenes, tmp_path):
    assert cli("predict", f"torch-cuda:{raw}", "--images", scenes).refused("does not run on")
    assert cli("predict", f"trt:{FACTORY}", "--images", scenes).refused("does not run on")
    assert cli("predict", f"trt:{tmp_path / 'no.onnx'}", "--images", scenes).refused("cannot read")
    assert cli("export", f"trt:{raw}", "-o", tmp_path / "m.onnx").refused("needs no runtime")
