"""The kernel as PTX that TensorRT can launch. Compiling needs no GPU."""

import re
from dataclasses import dataclass
from functools import cache

import triton
from triton.backends.compiler import GPUTarget

from deploytool.spec.fused import KernelSettings
from deploytool.spec.suppression import Method

from .kernel import OPTIONS, fused_nms

WARP = 32
# A driver refuses PTX newer than itself. 8.0, of CUDA 12.0, knows every GPU up to 9.0.
OLDEST_PTX = {100: 86, 103: 88, 110: 90, 120: 87, 121: 88}
ARGUMENTS = {
    "boxes": "*fp32",
    "scores": "*fp32",
    "groups": "*i32",
    "count": "i32",
    "kept_counts": "*i32",
    "kept_scores": "*fp32",
    "kept_rows": "*i32",
    "workspace": "*i32",
}


@dataclass(frozen=True)
class Ptx:
    name: str
    text: str
    threads: int
    shared_bytes: int


@cache
def compile_ptx(method: Method, settings: KernelSettings, compute_capability: str) -> Ptx:
    constants = {**settings._asdict(), "method": method}
    source = triton.compiler.ASTSource(
        fused_nms, ARGUMENTS | dict.fromkeys(constants, "constexpr"), constants
    )
    capability = int(compute_capability.replace(".", ""))
    version = 80 if capability <= 90 else OLDEST_PTX.get(capability)
    options = OPTIONS | {"ptx_version": version}
    with triton.knobs.compilation.scope():
        triton.knobs.compilation.disable_line_info = True  # it would put this machine's paths into the engine
        kernel = triton.compile(source, GPUTarget("cuda", capability, WARP), options)
    facts = kernel.metadata
    return Ptx(
        facts.name, _without_scratch(kernel.asm["ptx"], facts.name), facts.num_warps * WARP, facts.shared
    )


def _without_scratch(ptx: str, name: str) -> str:
    """Triton appends pointers to scratch memory, which TensorRT does not pass and nothing here uses."""
    entry = re.search(rf"\.entry {name}\(([^)]*)\)", ptx)
    assert entry
    parameters = entry[1].split(",")
    result = ptx[: entry.start(1)] + ",".join(parameters[: len(ARGUMENTS)]) + "\n" + ptx[entry.end(1) :]
    for unused in parameters[len(ARGUMENTS) :]:
        if unused.split()[-1] in result:
            raise RuntimeError(f"Triton {triton.__version__} makes the kernel use scratch memory")
    return result
