"""Building an engine from a graph."""

import os
import subprocess
import sys
import tempfile
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path

import onnx
from pydantic import TypeAdapter

from deploytool.drafts import Drafts
from deploytool.errors import CannotRunError
from deploytool.graph.flow import Flow
from deploytool.graph.misread import misreadings
from deploytool.graph.save import save_onnx
from deploytool.graph.surgery import inlined
from deploytool.progress import Progress
from deploytool.runtimes.cuda import require_gpu
from deploytool.runtimes.engines.backends import MODULES, PRODUCTS
from deploytool.runtimes.engines.complaints import explain, without_noise
from deploytool.runtimes.engines.job import CACHE_FILE, ENGINE_FILE, JOB_FILE, MODEL_FILE, Job, Outcome, Step
from deploytool.runtimes.ort import OnnxModel
from deploytool.runtimes.packages import require
from deploytool.spec.engine import Backend, Profile
from deploytool.spec.fused import FUSED_NAMES

WITHOUT_A_GPU = ". --backend rtx builds without a GPU, for TensorRT-RTX only"


@dataclass(frozen=True)
class Compiled:
    engine: bytes
    version: str
    compute_capabilities: tuple[str, ...]
    timing_cache: bytes | None
    warnings: tuple[str, ...]


def require_builder(backend: Backend, needed_for: str) -> tuple[str, ...]:
    """Gives the compute capability that the engine will be tied to, if any."""
    if backend == "rtx":
        require(MODULES[backend], needed_for)
        return ()
    require(MODULES[backend], needed_for, WITHOUT_A_GPU)
    return (require_gpu(needed_for, WITHOUT_A_GPU),)


def compile_engine(
    graph: OnnxModel,
    backend: Backend,
    profile: Profile,
    compute_capabilities: tuple[str, ...] = (),
    timing_cache: bytes | None = None,
    progress: Progress | None = None,
) -> Compiled:
    """A `timing_cache` of b"" starts a new one."""
    fused = any(node.op_type in FUSED_NAMES.values() for node in graph.proto.graph.node)
    if fused:
        require("triton", "--target plugin")
    model = _for_any_parser(graph.proto)
    job = Job(
        backend=backend,
        profile=profile,
        compute_capabilities=require_builder(backend, f"building '{graph.label}'") or compute_capabilities,
        fused_kernel=fused,
        timing_cache=timing_cache is not None,
        may_be_misread=bool(misreadings(Flow(model))),
        half_until=tuple(sorted(graph.flow.learned_outputs())) if graph.precision == "fp16" else (),
        quantised=graph.flow.is_quantised(),
    )
    return run_job(job, model, graph.label, timing_cache, progress)


def _for_any_parser(source: onnx.ModelProto) -> onnx.ModelProto:
    """TensorRT 8 reads no functions. And without its body, the kernel's node cannot fall back unseen."""
    model = deepcopy(source)
    del model.functions[:]
    model.functions.extend(each for each in source.functions if each.name not in FUSED_NAMES.values())
    return inlined(model, ours_too=True)


def run_job(
    job: Job,
    model: onnx.ModelProto,
    label: str,
    timing_cache: bytes | None = None,
    progress: Progress | None = None,
) -> Compiled:
    with tempfile.TemporaryDirectory(prefix="deploytool-") as name:
        folder = Path(name)
        with Drafts() as drafts:
            save_onnx(model, folder / MODEL_FILE, drafts)
        if timing_cache:
            (folder / CACHE_FILE).write_bytes(timing_cache)
        outcome = _in_a_process(job, folder, label, progress)
        if outcome.errors:
            raise explain(outcome, job, label)
        cache = (folder / CACHE_FILE).read_bytes() if job.timing_cache else None
        engine = (folder / ENGINE_FILE).read_bytes()
    return Compiled(
        engine, outcome.version, job.compute_capabilities, cache, tuple(map(without_noise, outcome.warnings))
    )


def _in_a_process(job: Job, folder: Path, label: str, progress: Progress | None) -> Outcome:
    (folder / JOB_FILE).write_text(job.model_dump_json(), encoding="utf-8")
    command = [sys.executable, "-m", "deploytool.runtimes.engines.worker"]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path),
        "TRITON_INTERPRET": "0",
    }
    messages, log = TypeAdapter[Step | Outcome](Step | Outcome), folder / "log"
    with (
        log.open("wb") as chatter,
        subprocess.Popen(
            command,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=chatter,
        ) as process,
    ):
        try:
            for message in map(messages.validate_json, process.stdout or ()):
                if isinstance(message, Outcome):
                    return message
                if progress:
                    progress(message.done, message.total)
            process.wait()
        finally:
            process.kill()
    last_words = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-1:]
    raise CannotRunError(
        f"{PRODUCTS[job.backend]}'s builder died on '{label}', with status {process.returncode}",
        *(line[:400] for line in last_words),
        hint="more free memory, a smaller --max-shape, another --target or another version of the builder",
    )
