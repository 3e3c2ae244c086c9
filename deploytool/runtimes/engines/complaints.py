"""The builder's errors, in the user's terms."""

import re

from deploytool.errors import CannotRunError, DeploytoolError, InputError
from deploytool.runtimes.engines.backends import PRODUCTS
from deploytool.runtimes.engines.job import Job, Outcome

EXPORT_AGAIN = "deploytool export on the model without NMS, and build that"
LINES_SHOWN = 2

# What TensorRT says, what that means, and what to do.
CAUSES = (
    (
        r"out ?of ?memory|insufficient (workspace|memory)|cudaError 2\b",
        "the GPU has too little free memory",
        "a smaller --max-shape, --precision fp16, or an idle GPU",
    ),
    (
        r"allowed \(3840|TopK.*\bk\b",
        "a TopK asks for more than 3840 values, or for more than it is given",
        f"a larger --min-shape, or {EXPORT_AGAIN}",
    ),
    (r"(?=.*no runners)(?=.*(NonMaxSuppression|NMS))", "it has no NonMaxSuppression", EXPORT_AGAIN),
    (r"NMS\w* node.*plugin|plugin.*NMS", "it has no such NMS plugin", EXPORT_AGAIN),
    (
        r"plugin.*not found|no (importer|runners)|UNSUPPORTED_NODE\b",
        "it has no implementation of an operator",
        "export the model with other operators or another opset",
    ),
    (
        r"profile|\bk(MIN|OPT|MAX)\b",
        "the model does not take every shape of the profile",
        "--min-shape, --input-shape and --max-shape that it runs at, such as multiples of its stride",
    ),
)


def explain(outcome: Outcome, job: Job, label: str) -> DeploytoolError:
    if outcome.hint:
        return (InputError if outcome.bad_input else CannotRunError)(*outcome.errors, hint=outcome.hint)
    problem = f"{PRODUCTS[job.backend]} {outcome.version} cannot build '{label}'"
    if outcome.version.startswith("8."):
        problem += ", and on TensorRT 8 --target efficientnms is the safest"
    lines = list(filter(None, dict.fromkeys(map(without_noise, outcome.errors))))
    for pattern, cause, hint in CAUSES:
        if telling := [line for line in lines if re.search(pattern, line, re.IGNORECASE)]:
            kind = CannotRunError if "memory" in cause else InputError
            return kind(f"{problem}: {cause}", telling[0][:400], hint=hint)
    return InputError(
        problem,
        *(line[:400] for line in lines[:LINES_SHOWN]),
        hint="check that the file runs on ONNX Runtime, then another --opset",
    )


def without_noise(message: str) -> str:
    """Places in NVIDIA's source files help no user, nor does TensorRT-RTX's note that there is no driver."""
    noise = r"\[\w+\.cpp::[^\]]*\]|\bIn \S+ at /\S+|Error Code \d+: ?|Cuda Runtime \(.*cudaError 35.*"
    return " ".join(re.sub(noise, "", message).split())
