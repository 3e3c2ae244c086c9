"""Runs what this machine can of the GPU tests and the benchmark, and says what ran.

Exit status: 0 all that ran passed, 1 something failed or ran out of time, 3 nothing could run.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]
SECONDS_IN_ALL, SECONDS_FOR_THE_BENCHMARK = 460, 120
NEEDED = [
    "click",
    "cv2",
    "hypothesis",
    "onnx",
    "onnx_graphsurgeon",
    "onnxruntime",
    "pydantic",
    "pytest",
    "rich",
    "scipy",
    "torch",
    "yaml",
]
KERNEL = ["tests/test_kernel.py", "tests/test_conformance.py", "-k", "kernel and not ptx"]
# A process each, because one cannot hold both kinds of TensorRT.
RUNTIMES = {
    "PyTorch on CUDA": "torch_cuda",
    "ONNX Runtime, CUDA provider": "ort_cuda",
    "ONNX Runtime, TensorRT provider": "ort_trt",
    "TensorRT, whole models": "standard_trt and not alone",
    "TensorRT, NMS operator and EfficientNMS": "standard_trt and alone and not portable and not plugin",
    "TensorRT, portable": "standard_trt and portable",
    "TensorRT, plugin": "standard_trt and plugin",
    "TensorRT-RTX": "trt_rtx and (portable or not alone)",
}


@dataclass(frozen=True)
class Result:
    name: str
    status: str  # RAN, FAILED or SKIPPED
    summary: str
    output: str = ""


def missing(*modules: str) -> str:
    absent = [name for name in modules if importlib.util.find_spec(name) is None]
    return f"not installed: {', '.join(absent)}" if absent else ""


def execute(arguments: list[str], folder: Path, seconds: float) -> tuple[int | None, str]:
    """The status is None if time ran out."""
    paths = [folder, folder / "scripts", *(Path(each).resolve() for each in sys.path[1:])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "TRITON_INTERPRET": "0",
        "PYTHONUNBUFFERED": "1",
    }
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            status = subprocess.call(
                [sys.executable, *arguments],
                cwd=folder,
                env=environment,
                stdout=log,
                stderr=log,
                timeout=max(seconds, 1),
            )
        except subprocess.TimeoutExpired:
            status = None
        log.seek(0)
        return status, log.read()


def run_tests(name: str, selection: list[str], folder: Path, deadline: float) -> Result:
    report = Path(tempfile.mkdtemp(dir=folder), "report.xml")
    options = [
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        f"--junitxml={report}",
        f"--basetemp={report.parent / 'files'}",
    ]
    status, output = execute(["-m", "pytest", *options, *selection], folder, deadline - time.monotonic())
    if not report.exists():
        return Result(
            name, "FAILED", "out of time" if status is None else f"died with status {status}", output
        )
    cases = list(ElementTree.parse(report).iter("testcase"))
    skips = Counter(skip.get("message") for case in cases for skip in case.iter("skipped"))
    failed = sum(any(child.tag in ("failure", "error") for child in case) for case in cases)
    passed = len(cases) - failed - skips.total()
    parts = [f"{passed} passed"] * bool(passed) + [f"{failed} failed"] * bool(failed)
    summary = "; ".join(parts + [f"{count} skipped: {reason}" for reason, count in skips.items()])
    if status:
        return Result(name, "FAILED", summary or f"pytest gave status {status}", output)
    return Result(name, "RAN" if passed else "SKIPPED", summary)


def check(folder: Path) -> list[Result]:
    deadline = time.monotonic() + SECONDS_IN_ALL
    status, gpu = execute(["-c", "import torch; print(torch.cuda.get_device_name())"], folder, 60)
    no_cuda = "" if status == 0 else "PyTorch finds no GPU"
    print(no_cuda or gpu.strip(), flush=True)

    # The benchmark first, with the GPU to itself.
    results = [Result("Kernel benchmark", "SKIPPED", no_cuda or missing("triton", "torchvision"))]
    if not results[0].summary:
        status, output = execute(["-m", "benchmarks.gpu"], folder, SECONDS_FOR_THE_BENCHMARK)
        results = [Result("Kernel benchmark", "RAN" if status == 0 else "FAILED", "see above", output)]
    suites = {name: ["tests/test_runtimes.py", "-k", words] for name, words in RUNTIMES.items()}
    if reason := no_cuda or missing("triton"):
        results.append(Result("Kernel tests", "SKIPPED", reason))
    else:
        suites = {"Kernel tests": KERNEL, **suites}
    with ThreadPoolExecutor(max(2, (os.cpu_count() or 2) // 2)) as pool:
        return results + list(pool.map(lambda name: run_tests(name, suites[name], folder, deadline), suites))


def main() -> int:
    if reason := missing(*NEEDED):
        print(f"Nothing ran. For {sys.executable}, {reason}")
        return 3
    if data := os.environ.get("DEPLOYTOOL_TEST_DATA"):
        os.environ["DEPLOYTOOL_TEST_DATA"] = str(Path(data).resolve())
    with tempfile.TemporaryDirectory(prefix="deploytool-") as name:
        # Laid out as the package is installed, which this checkout need not be.
        for part in ("deploytool", "models", "scripts", "tests"):
            shutil.copytree(ROOT / part, Path(name, part))
        shutil.copytree(ROOT / "plugins", Path(name, "deploytool", "plugins"))
        shutil.copy(ROOT / "pyproject.toml", name)
        results = check(Path(name))
    for result in results:
        if result.output:
            print(f"\n== {result.name}\n{result.output[-6000:]}")
    for result in results:
        print(f"{result.status:8} {result.name:40} {result.summary}")
    statuses = {result.status for result in results}
    return 1 if "FAILED" in statuses else 0 if "RAN" in statuses else 3


if __name__ == "__main__":
    sys.exit(main())
