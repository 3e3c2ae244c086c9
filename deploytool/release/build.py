"""`build`: an engine, and its contract beside it."""

import hashlib
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from deploytool.audit.defects import refuse_defects
from deploytool.drafts import Drafts, write_atomically
from deploytool.errors import DeploytoolError, InputError
from deploytool.files import (
    LARGEST_FILE_BYTES,
    PathLike,
    read_bytes,
    real,
    refuse_to_overwrite,
    require_writable,
)
from deploytool.graph.caps import read_caps
from deploytool.graph.strip import postprocessing_of, without_postprocessing
from deploytool.heads.asked import Asked
from deploytool.heads.probe import choose_shape, photo_like
from deploytool.heads.survey import NmsState, nms_in_graph, survey
from deploytool.progress import Progress
from deploytool.release.check import check_halved, follows_contract
from deploytool.release.earlier import require_replaceable_engine
from deploytool.runtimes.engines.compiler import Compiled, compile_engine, require_builder
from deploytool.runtimes.engines.plan import ENGINE_SUFFIXES, contract_path, is_engine
from deploytool.runtimes.engines.preparation import Prepared, export_again, head_facts, prepare
from deploytool.runtimes.ort import OnnxModel
from deploytool.runtimes.sources import open_onnx
from deploytool.spec.contract import Contract
from deploytool.spec.engine import MISREADS_MENDED, Backend, EngineContract, Profile
from deploytool.spec.options import parse_shape, require_choice
from deploytool.spec.targets import Target
from deploytool.spec.tensors import WrittenPrecision

CACHE_HEADER_BYTES = 8  # a tag and a version
NO_NMS = "the model has no NMS, so neither has the engine; deploytool export adds one"


@dataclass(frozen=True)
class Build:
    source: str
    path: Path
    contract_path: Path
    engine_bytes: int
    seconds: float
    engine: EngineContract
    contract: Contract | None
    lowered_from: Target | None  # the file's own target, if the engine has another
    warnings: tuple[str, ...]


def build(
    model: PathLike,
    output: PathLike,
    *,
    backend: Backend = "tensorrt",
    target: Target | None = None,
    precision: WrittenPrecision | None = None,
    input_shape: Sequence[int] | None = None,
    min_shape: Sequence[int] | None = None,
    max_shape: Sequence[int] | None = None,
    compute_capability: Sequence[str] = (),
    timing_cache: PathLike | None = None,
    progress: Progress | None = None,
) -> Build:
    """Builds a TensorRT engine from an ONNX file. It is not run: that is `verify`'s job."""
    require_choice("backend", backend, get_args(Backend))
    require_choice("target", target, get_args(Target))
    require_choice("precision", precision, get_args(WrittenPrecision))
    if compute_capability and backend != "rtx":
        raise InputError(
            "--compute-capability is for --backend rtx; TensorRT builds for the GPU that it finds",
            hint="leave it out",
        )
    path, cache = Path(output), Path(timing_cache) if timing_cache else None
    source = open_onnx(model, "build")
    _check_outputs(source, path, cache)
    profile = _profile(source, input_shape, min_shape, max_shape)
    refuse_defects(source, profile.max[0], on_gpu=True)
    prepared = prepare(source, backend, target, precision)
    _check_changes(source, prepared, profile)
    require_builder(backend, "build")

    graph, start = prepared.graph, time.perf_counter()
    earlier = read_bytes(cache, LARGEST_FILE_BYTES, may_be_empty=True) if cache and cache.exists() else b""
    capabilities = tuple(dict.fromkeys(map(str, compute_capability)))
    compiled = compile_engine(graph, backend, profile, capabilities, earlier if cache else None, progress)
    nms = _nms_of(graph, profile)
    engine = EngineContract(
        engine_sha256=hashlib.sha256(compiled.engine).hexdigest(),
        backend=backend,
        backend_version=compiled.version,
        compute_capabilities=compiled.compute_capabilities,
        precision=graph.precision,
        profile=profile,
        inputs=graph.inputs,
        outputs=graph.outputs,
        nms_status=nms.status,
        nms_settings=dict(nms.settings),
        caps=read_caps(graph.flow, graph.outputs),
        metadata={**graph.metadata, **({MISREADS_MENDED: "true"} if backend == "tensorrt" else {})},
    )
    with Drafts() as drafts:
        drafts.write(path, compiled.engine)
        drafts.write(contract_path(path), engine.model_dump_json(indent=2).encode())
    return Build(
        source=source.label,
        path=path,
        contract_path=contract_path(path),
        engine_bytes=len(compiled.engine),
        seconds=time.perf_counter() - start,
        engine=engine,
        contract=prepared.contract,
        lowered_from=prepared.lowered_from,
        warnings=(
            *([NO_NMS] if nms.status == "missing" else []),
            *(_save_cache(cache, earlier, compiled) if cache else []),
            *compiled.warnings,
        ),
    )


def _check_outputs(source: OnnxModel, engine: Path, cache: Path | None) -> None:
    """Before the build, which may take an hour."""
    if not is_engine(engine):
        raise InputError(
            f"'{engine}' is not named as an engine", hint=f"-o with {', '.join(ENGINE_SUFFIXES)}"
        )
    outputs = [engine, contract_path(engine), *([cache] if cache else [])]
    if len({real(path) for path in outputs}) < len(outputs):
        raise InputError("--timing-cache names the engine or its contract", hint="a file of its own")
    refuse_to_overwrite(outputs, source.files)
    for path in outputs:
        require_writable(path)
    require_replaceable_engine(engine)


def _check_changes(source: OnnxModel, prepared: Prepared, profile: Profile) -> None:
    """On ONNX Runtime, for a file of deploytool's: what was lowered again or halved still means the same."""
    contract, halved = prepared.contract, prepared.graph.precision != source.precision
    if contract is None or not (halved or prepared.lowered_from):
        return
    if (network := without_postprocessing(source.proto, contract.head)) is None:
        return
    facts = head_facts(network, contract)
    if prepared.lowered_from:
        tail = postprocessing_of(source.proto, network.graph.output[0].name, facts.size)
        if not follows_contract(
            OnnxModel(source.label, tail, allow_emulated=True), facts, contract.suppression
        ):
            raise export_again(source, contract)
    if halved and (half := without_postprocessing(prepared.graph.proto, contract.head)):
        tensor = photo_like(source.channels_first(profile.opt), contract.preprocess)
        check_halved(OnnxModel(source.label, network), OnnxModel(source.label, half), facts.head, tensor)


def _nms_of(graph: OnnxModel, profile: Profile) -> NmsState:
    """Whether a model needs the NMS that it lacks shows only in a run, which ONNX Runtime may not manage."""
    nms = nms_in_graph(graph)
    if nms.status == "missing":
        with suppress(DeploytoolError):
            return survey(
                graph, replace(choose_shape(graph, None), dims=graph.channels_first(profile.opt)), Asked()
            ).nms
    return nms


def _profile(
    source: OnnxModel,
    usual: Sequence[int] | None,
    smallest: Sequence[int] | None,
    largest: Sequence[int] | None,
) -> Profile:
    low, high = parse_shape("min_shape", smallest), parse_shape("max_shape", largest)
    wanted = parse_shape("input_shape", usual)
    dims = list(choose_shape(source, wanted).dims)
    if wanted and wanted[0] not in (None, dims[0]):
        raise InputError(
            f"--input-shape asks for a batch of {wanted[0]}, but '{source.label}' has {source.input}",
            hint="export it again with --dynamic",
        )
    # What the user did not state gives way to the bounds that they did.
    for axis, declared in enumerate(source.image_shape[:4]):
        if isinstance(declared, str) and not (wanted and wanted[axis]):
            dims[axis] = max(dims[axis], (low and low[axis]) or 0)
            dims[axis] = min(dims[axis], (high and high[axis]) or dims[axis])
    return source.in_own_order(Profile.around(source.image_shape, dims, low, high))


def _save_cache(path: Path, earlier: bytes, compiled: Compiled) -> list[str]:
    cache = compiled.timing_cache or b""
    if earlier and earlier[:CACHE_HEADER_BYTES] != cache[:CACHE_HEADER_BYTES]:
        return [f"'{path}' is not a timing cache of this builder, and was left as it is"]
    write_atomically(path, cache)
    return []
