"""Find missing NMS in a detector, splice it in, and prove that the boxes match.

Each function is the command of the same name, and its keyword arguments are that command's flags.
"""

import importlib
from typing import TYPE_CHECKING, Any

from deploytool.errors import CannotRunError, CheckFailedError, DeploytoolError, InputError

if TYPE_CHECKING:
    from deploytool.analysis.doubles.diagnose import diagnose
    from deploytool.analysis.doubles.results import Diagnosis
    from deploytool.analysis.ensemble import Fusion, fuse
    from deploytool.analysis.inspection import Inspection, inspect
    from deploytool.analysis.prediction import Predictions, predict
    from deploytool.analysis.tuning.results import Tuning
    from deploytool.analysis.tuning.tune import tune
    from deploytool.parity.results import Verdict
    from deploytool.parity.verify import verify
    from deploytool.release.build import Build, build
    from deploytool.release.export import Export, export
    from deploytool.release.strip import Stripped
    from deploytool.reports.detections import save_predictions
    from deploytool.reports.saving import save_reports
    from deploytool.runs.record import Recorded, record

__version__ = "0.5.0"

# Loaded on first use, so that `deploytool --help` does not wait for ONNX Runtime.
_HOMES = {
    "Build": "release.build",
    "Diagnosis": "analysis.doubles.results",
    "Export": "release.export",
    "Fusion": "analysis.ensemble",
    "Inspection": "analysis.inspection",
    "Predictions": "analysis.prediction",
    "Recorded": "runs.record",
    "Stripped": "release.strip",
    "Tuning": "analysis.tuning.results",
    "Verdict": "parity.results",
    "build": "release.build",
    "diagnose": "analysis.doubles.diagnose",
    "export": "release.export",
    "fuse": "analysis.ensemble",
    "inspect": "analysis.inspection",
    "predict": "analysis.prediction",
    "record": "runs.record",
    "save_predictions": "reports.detections",
    "save_reports": "reports.saving",
    "tune": "analysis.tuning.tune",
    "verify": "parity.verify",
}

__all__ = [
    "Build",
    "CannotRunError",
    "CheckFailedError",
    "DeploytoolError",
    "Diagnosis",
    "Export",
    "Fusion",
    "InputError",
    "Inspection",
    "Predictions",
    "Recorded",
    "Stripped",
    "Tuning",
    "Verdict",
    "build",
    "diagnose",
    "export",
    "fuse",
    "inspect",
    "predict",
    "record",
    "save_predictions",
    "save_reports",
    "tune",
    "verify",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'deploytool' has no attribute '{name}'")
        from deploytool.api import guarded

        found = getattr(importlib.import_module(f"deploytool.{_HOMES[name]}"), name)
        return globals().setdefault(name, found if isinstance(found, type) else guarded(found))
