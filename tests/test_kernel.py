"""The kernel as PyTorch calls it and as TensorRT gets it. The conformance suite covers the rest."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from deploytool import InputError
from deploytool.boxes.decode import decode_batch
from deploytool.boxes.detections import Anchors
from deploytool.boxes.suppress import postprocess
from deploytool.spec.fused import KernelSettings
from deploytool.spec.suppression import Suppression
from tests.heads import METHODS, raw_heads, specs
from tests.kernel import DEVICE

triton = pytest.importorskip("triton")
FusedNMS = pytest.importorskip("deploytool.plugins.pytorch").FusedNMS


def assert_as_the_reference(boxes, scores, spec):
    """With one class, so that the kernel does all of the filtering itself."""
    options = {name: value for name, value in spec.in_effect().items() if name in KernelSettings._fields}
    kept = FusedNMS(spec.nms, **options)(*(torch.tensor(each, device=DEVICE) for each in (boxes, scores)))
    for image, (count, kept_scores, rows) in enumerate(
        zip(*(each.cpu().numpy() for each in kept), strict=True)
    ):
        expected = postprocess(
            Anchors(boxes[image], scores[image, :, None]), Suppression(nms=spec.nms, **options)
        )
        assert count.item() == len(expected)
        np.testing.assert_allclose(kept_scores[: len(expected)], expected.scores, atol=1e-6, rtol=0)
        np.testing.assert_array_equal(boxes[image, rows[: len(expected)]], expected.boxes_xyxy)


@settings(max_examples=100)
@given(case=raw_heads(), spec=specs(METHODS[:4]))
def test_unfiltered_boxes_with_ties_and_broken_values(case, spec):
    images = decode_batch(case[1], case[0])
    assert_as_the_reference(
        np.stack([each.boxes_xyxy for each in images]), np.stack([each.scores[:, 0] for each in images]), spec
    )


@pytest.mark.parametrize("candidates", [255, 256, 257, 1024, 1025, 3840])
def test_the_cap_cuts_through_ties_at_every_size_of_the_working_set(candidates):
    rng = np.random.default_rng(candidates)
    scores = rng.choice(np.float32([0.1, 0.5, 0.75]), (1, 9000), p=[0.3, 0.69, 0.01])
    boxes = np.tile(np.float32([0, 0, 9, 9]), (1, 9000, 1))
    # Only the last to get in and the first to stay out stand apart, so the result shows where the cut fell.
    last_in, first_out = np.argsort(-scores[0], kind="stable")[candidates - 1 : candidates + 1]
    boxes[0, last_in] += 20
    boxes[0, first_out] += 40
    assert_as_the_reference(boxes, scores, Suppression(max_candidates=candidates))


def test_views_half_precision_classes_and_empty_input():
    rows = torch.tensor([[[0, 0, 9, 9, 0.5], [0, 0, 9, 9, 0.75], [0, 0, 9, 8, 0.6]]], device=DEVICE).half()
    nms = FusedNMS(max_det=3)
    kept = nms(rows[..., :4], rows[..., 4], torch.tensor([[2**40, 0, 0]], device=DEVICE))
    assert [each.tolist() for each in kept] == [[[2]], [[0.75, 0.5, 0]], [[1, 0, 0]]]
    assert nms(rows[:, :0, :4], rows[:, :0, 4]).counts.tolist() == [[0]]
    assert nms(rows[:0, :, :4], rows[:0, :, 4]).scores.shape == (0, 3)


def test_misuse_is_refused():
    boxes, scores = torch.zeros(1, 5, 4, device=DEVICE), torch.zeros(1, 5, device=DEVICE)
    mistakes = {
        r"\[B,N,4\]": lambda: FusedNMS()(boxes[0], scores[0]),
        r"boxes \[1, 4, 4\]": lambda: FusedNMS()(boxes[:, :4], scores),
        "groups of torch.float32": lambda: FusedNMS()(boxes, scores.long(), scores),
        "one device": lambda: FusedNMS()(boxes.to("meta"), scores),
        "no option 'merge_iou'": lambda: FusedNMS(merge_iou=0.5),
        "--sigma has no effect": lambda: FusedNMS(sigma=0.5),
        "--conf": lambda: FusedNMS(conf=2),
        "3840": lambda: FusedNMS(max_candidates=5000),
        "always suppresses": lambda: FusedNMS("none"),
    }
    for phrase, mistake in mistakes.items():
        with pytest.raises(InputError, match=phrase):
            mistake()


COMPILE = """
import dataclasses, json, sys
from deploytool.plugins.ptx import compile_ptx
from deploytool.spec.fused import FUSED_NAMES, KernelSettings
from deploytool.spec.suppression import Suppression
rare = {"diou_beta": 0.6, "pixel_offset": True, "small_box": 9, "small_box_iou": 0.2}
settings = KernelSettings.of(Suppression(**rare if sys.argv[1] == "8.7" else {}))
compiled = [compile_ptx(method, settings, sys.argv[1]) for method in FUSED_NAMES]
print(json.dumps(list(map(dataclasses.asdict, compiled))))

# As PyTorch launches it, with thresholds passed at run time.
import triton
from triton.backends.compiler import GPUTarget
from deploytool.plugins.kernel import OPTIONS, fused_nms
from deploytool.plugins.ptx import ARGUMENTS
method = list(FUSED_NAMES)[int(sys.argv[2])]
constants = {"diou_beta": 1.0, "pixel_offset": 0, "method": method}
kinds = {name: "fp32" if isinstance(value, float) else "i32" for name, value in settings._asdict().items()}
signature = ARGUMENTS | {"groups": "*i64"} | kinds | dict.fromkeys(constants, "constexpr")
source = triton.compiler.ASTSource(fused_nms, signature, constants)
triton.compile(source, GPUTarget("cuda", int(sys.argv[1].replace(".", "")), 32), OPTIONS)
"""


@pytest.mark.parametrize(("turn", "capability"), list(enumerate(["7.5", "8.7", "8.9", "9.0"])))
@pytest.mark.slow
def test_every_method_compiles_to_ptx_that_tensorrt_can_launch(turn, capability, tmp_path):
    # In a process without the interpreter.
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    kernels = json.loads(
        subprocess.check_output([sys.executable, "-c", COMPILE, capability, str(turn)], env=environment)
    )
    assert len({kernel["text"] for kernel in kernels}) == 4
    for kernel in kernels:
        text = kernel["text"]
        (gpu,) = re.findall(r"\.target (\w+)", text)
        assert gpu.rstrip("a") == "sm_" + capability.replace(".", "")
        # Three inputs, one integer, four outputs.
        assert re.findall(rf"\.param \.u(\d+) .*{kernel['name']}_param", text) == [
            *["64"] * 3,
            "32",
            *["64"] * 4,
        ]
        assert f".reqntid {kernel['threads']}" in text
        assert kernel["shared_bytes"] < 48 * 1024
        assert not re.search(r"div\.(full|approx)|\.f64|\.file", text)
        assert capability == "8.7" or "fma." not in text  # only a DIoU power needs any, for its logarithm
        (tmp_path / "kernel.ptx").write_text(text)
        ptxas = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "ptxas"
        subprocess.run([ptxas, "-arch", gpu, "kernel.ptx", "-o", "kernel.cubin"], cwd=tmp_path, check=True)
