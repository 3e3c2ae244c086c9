"""The kernel against torchvision. Triton's interpreter needs a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
ROOT = Path(__file__).parents[2]
SAME_INDICES = """
import torch
from torchvision.ops import batched_nms
from deploytool.plugins.pytorch import FusedNMS

torch.manual_seed(0)
corners = torch.rand(3, 500, 2) * 200
boxes = torch.cat([corners, corners + 30 + torch.rand(3, 500, 2) * 90], 2)
scores, classes = torch.rand(3, 500), torch.randint(3, (3, 500))
kept = FusedNMS(conf=0, iou=0.45)(boxes, scores, classes)
for image in range(3):
    expected = batched_nms(boxes[image], scores[image], classes[image], 0.45)
    assert 50 < len(expected) < 300
    assert kept.indices[image, : kept.counts[image, 0]].tolist() == expected.tolist()
"""


def python(*arguments):
    settings = {
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": "scripts",
        "DEPLOYTOOL_TEST_DATA": "",
    }
    return subprocess.check_output(
        [sys.executable, *arguments], cwd=ROOT, env=os.environ | settings, text=True
    )


def test_the_kernel_keeps_what_batched_nms_keeps():
    python("-c", SAME_INDICES)


def test_the_gpu_benchmark_runs_and_owns_up_to_having_no_gpu():
    output = python("-m", "benchmarks.gpu", "--images", "1", "--repeats", "1")
    assert "NO GPU" in output
    assert output.count("batched_nms") == 12
