"""Engine files: a plain plan, a plan with its contract beside it, or a plan behind Ultralytics' header."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deploytool.errors import InputError
from deploytool.files import LARGEST_TEXT_BYTES, read_bytes, read_text
from deploytool.spec.contract import read_versioned
from deploytool.spec.engine import EngineContract
from deploytool.spec.tensors import Precision

ENGINE_SUFFIXES = (".engine", ".plan", ".trt")
LARGEST_ENGINE_BYTES = 2**36


@dataclass(frozen=True)
class Plan:
    content: bytes
    files: tuple[Path, ...]
    metadata: Mapping[str, str]
    precision: Precision | None
    contract: EngineContract | None = None


def is_engine(path: Path) -> bool:
    return path.suffix.lower() in ENGINE_SUFFIXES


def contract_path(engine: Path) -> Path:
    return engine.with_name(f"{engine.name}.deploytool.json")


def read_plan(path: Path) -> Plan:
    content, beside = read_bytes(path, LARGEST_ENGINE_BYTES), contract_path(path)
    if beside.exists():
        contract = read_versioned(EngineContract, read_text(beside), str(beside), "build the engine again")
        if contract.engine_sha256 != hashlib.sha256(content).hexdigest():
            raise InputError(
                f"'{beside}' is the contract of another engine than '{path}'",
                hint="copy both files again, or delete the contract if another tool built the engine",
            )
        return Plan(content, (path, beside), contract.metadata, contract.precision, contract)
    end = 4 + int.from_bytes(content[:4], "little")
    if content[4:6] != b'{"':
        return Plan(content, (path,), {}, None)
    try:
        header = json.loads(content[4 : min(end, LARGEST_TEXT_BYTES)])
    except (ValueError, RecursionError) as error:
        raise InputError(f"'{path}' is cut short or damaged", hint="copy or export it again") from error
    return Plan(
        content[end:], (path,), {key: str(value) for key, value in header.items()}, _precision(header)
    )


def _precision(header: Mapping[str, Any]) -> Precision | None:
    """Ultralytics leaves TF32 on, which rounds as fp16 does."""
    arguments = header.get("args")
    if not isinstance(arguments, dict):
        return None
    return "int8" if arguments.get("int8") or "8" in str(arguments.get("quantize")) else "fp16"
