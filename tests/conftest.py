import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import onnxruntime
import pytest
import torch
from hypothesis import HealthCheck, settings

import deploytool
from deploytool.cli.main import run
from models.scenes import NAMES, write_scenes
from tests.builders import FACTORY, WEIGHTS, to_onnx, trained

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
torch.set_num_threads(1)  # the tests already run on every core


@pytest.fixture(autouse=True, scope="session")
def one_thread_for_onnx_runtime():
    """For the same reason. Two sessions whose threads spin take twice as long."""

    class Options(onnxruntime.SessionOptions):
        def __init__(self):
            super().__init__()
            self.intra_op_num_threads = 1

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(onnxruntime, "SessionOptions", Options)
        yield


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def refused(self, *phrases, status=2):
        assert self.status == status, self.out + self.err
        assert "Traceback" not in self.err
        assert "try: " in self.err
        assert len(self.err.splitlines()) <= 8
        assert not self.out
        for phrase in phrases:
            assert phrase in self.err
        return True


@pytest.fixture
def cli(capfd):
    def call(*arguments):
        capfd.readouterr()
        status = run([str(argument) for argument in arguments])
        return Outcome(status, *capfd.readouterr())

    return call


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("DEPLOYTOOL_TEST_DATA"):
        pytest.skip("DEPLOYTOOL_TEST_DATA does not name a folder of real detectors and photos")
    return Path(os.environ["DEPLOYTOOL_TEST_DATA"])


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder, count=18, seed=1)
    return folder


@pytest.fixture(scope="session")
def raw(tmp_path_factory):
    """The reference detector as ONNX, without NMS, with a free batch."""
    return to_onnx(trained(), tmp_path_factory.mktemp("raw") / "raw.onnx", dynamic_axes={"images": {0: "n"}})


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("exported") / "exported.onnx"
    deploytool.export(FACTORY, path, weights=WEIGHTS, input_shape=[256], names=NAMES, dynamic="batch")
    return path


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("there is no Chromium on the PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
