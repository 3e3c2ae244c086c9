"""The optional packages, and how to get each."""

import importlib.util

from deploytool.errors import CannotRunError

INSTALL = {
    "torch": 'pip install ".[torch]" in the deploytool folder',
    "onnxscript": 'pip install ".[torch]" in the deploytool folder',
    "tensorrt": 'pip install ".[tensorrt]" in the deploytool folder; on a Jetson, use JetPack\'s',
    "tensorrt_rtx": 'pip install ".[rtx]" in the deploytool folder',
    "triton": 'pip install ".[plugin]" in the deploytool folder',
}


def require(module: str, needed_for: str, otherwise: str = "") -> None:
    if importlib.util.find_spec(module) is None:
        raise CannotRunError(
            f"{needed_for} needs {module}, which is not installed",
            hint=INSTALL.get(module, f"pip install {module}") + otherwise,
        )
