"""Find missing NMS in a detector, splice it in, and prove that the boxes match.

Each function is the command of the same name, and its keyword arguments are that command's flags.
"""

import importlib
from typing import TYPE_CHECKING, Any

from deploytool.errors import CannotRunError, CheckFailedError, DeploytoolError, InputError

if TYPE_CHECKING:
    from deploytool.analysis.inspection import Inspection, inspect
    from deploytool.analysis.prediction import Predictions, predict
    from deploytool.parity.results import Verdict
    from deploytool.parity.verify import verify
    from deploytool.release.build import Build, build
    from deploytool.release.export import Export, export
    from deploytool.release.strip import Stripped
    from deploytool.reports.detections import save_predictions
    from deploytool.reports.saving import save_reports
    from deploytool.runs.record import Recorded, record

__version__ = "0.3.0"

# Loaded on first use, so that `deploytool --help` does not wait for ONNX Runtime.
_HOMES = {
    "Build": "release.build",
    "Export": "release.export",
    "Inspection": "analysis.inspection",
    "Predictions": "analysis.prediction",
    "Recorded": "runs.record",
    "Stripped": "release.strip",
    "Verdict": "parity.results",
    "build": "release.build",
    "export": "release.export",
    "inspect": "analysis.inspection",
    "predict": "analysis.prediction",
    "record": "runs.record",
    "save_predictions": "reports.detections",
    "save_reports": "reports.saving",
    "verify": "parity.verify",
}

__all__ = [
    "Build",
    "CannotRunError",
    "CheckFailedError",
    "DeploytoolError",
    "Export",
    "InputError",
    "Inspection",
    "Predictions",
    "Recorded",
    "Stripped",
    "Verdict",
    "build",
    "export",
    "inspect",
    "predict",
    "record",
    "save_predictions",
    "save_reports",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'deploytool' has no attribute '{name}'")
        return getattr(importlib.import_module(f"deploytool.{_HOMES[name]}"), name)
