"""What the builder's process is asked, and what it answers. The files lie in its working folder."""

from deploytool.spec.engine import Backend, Profile
from deploytool.spec.frozen import Frozen

JOB_FILE, MODEL_FILE, ENGINE_FILE, CACHE_FILE = "job.json", "model.onnx", "model.engine", "timing.cache"


class Job(Frozen):
    backend: Backend
    profile: Profile
    compute_capabilities: tuple[str, ...] = ()
    fused_kernel: bool = False
    timing_cache: bool = False
    may_be_misread: bool = False  # by some version, and only the builder's process knows its own
    # TensorRT 8 does not take precision from the graph.
    half_until: tuple[str, ...] = ()  # the outputs of the learned layers, if those are fp16
    quantised: bool = False


class Step(Frozen):
    done: int
    total: int


class Outcome(Frozen):
    version: str = ""
    errors: tuple[str, ...] = ()  # empty if the engine was written
    warnings: tuple[str, ...] = ()
    hint: str | None = None  # if the errors are ours, and need no explaining
    bad_input: bool = False
